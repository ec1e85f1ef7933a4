"""Host time of a fused call or step with the launches left out: `python -m bench.host_time`.

At small batches this, not the kernel, is the latency. It needs no GPU.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

import fusedmlp
from bench.targets import COMPILED_HOST_ONLY, HOST_ONLY, HOST_TARGETS, judge, targets_table
from bench.tuning import launch_left_out
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import describe_environment
from fusedmlp.latency.measure import rotating
from fusedmlp.latency.records import Result, Run
from fusedmlp.latency.variants import Variant, eager, fused, path_of
from fusedmlp.latency.workload import Workload, build_workload
from fusedmlp.reports.bench_table import print_results
from fusedmlp.timing import time_calls

CPU = torch.device("cpu")
CASES = tuple(dict.fromkeys(case for target in HOST_TARGETS for case in target.cases))


class _Hollow(torch.autograd.Function):
    """Computes nothing: it has its gradients ready, and under `create_graph` adds another node."""

    @staticmethod
    def forward(ctx: Any, ready: tuple[Tensor, tuple[Tensor, ...]], *tensors: Tensor) -> Tensor:
        result, ctx.gradients = ready
        ctx.save_for_backward(*tensors)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        tensors, gradients = ctx.saved_tensors, ctx.gradients
        if torch.is_grad_enabled():  # only the input's gradient is differentiated again
            dx = _Hollow.apply((gradients[0], (*gradients, None)), *tensors, given)
            return None, dx, *[None] * (len(tensors) - 1)
        return None, *gradients


def hollow(workload: Workload) -> Variant:
    """A training step with as many nodes as a fused one, all hollow: the least that it can take."""
    parameters, case = list(workload.model.parameters()), workload.case
    dx, *gradients = map(torch.zeros_like, (workload.inputs[0], *parameters))
    y, flat = dx.new_zeros(case.rows, case.shape.sizes[-1]), dx.new_zeros(1)

    def model(x: Tensor) -> Tensor:
        if case.order:
            gate = _Hollow.apply((flat, tuple(gradients)), *parameters)
            return _Hollow.apply((y, (dx, flat)), x, gate)
        return _Hollow.apply((y, (dx, *gradients)), x, *parameters)

    return Variant("no work", workload.steps(model, parameters))


@contextmanager
def host_variants(case: Case) -> Iterator[dict[str, Variant]]:
    """Both front ends without their launch, which then compute nothing, and eager's whole call."""
    workload = build_workload(case, CPU)
    with torch.set_grad_enabled(case.training), launch_left_out():
        ours = {HOST_ONLY: fused(workload)}
        if not case.training:
            model = fusedmlp.compile(workload.model)
            steps = workload.steps(model, model.parameters())
            ours[COMPILED_HOST_ONLY] = Variant(path_of(model, workload), steps)
        for variant in ours.values():
            if variant.path != "triton":
                raise RuntimeError(f"{case.shape} took the path {variant.path}, not the GPU's")
        floor = {"autograd alone": hollow(workload)} if case.training else {}
        yield {**ours, **floor, "eager": eager(workload)}


def measure_host_time(cases: Sequence[Case], seconds: float) -> list[Result]:
    results = []
    for case in cases:
        with host_variants(case) as variants:
            timings = time_calls([rotating(variant) for variant in variants.values()], CPU, seconds)
        for (name, variant), timing in zip(variants.items(), timings, strict=True):
            path = "no launch" if variant.path == "triton" else variant.path
            results.append(case.result(name, path=path, **asdict(timing)))
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each result")
    seconds = parser.parse_args(arguments).seconds
    if not 0 < seconds <= 600:
        parser.error("--seconds must be above 0 and at most 600")
    results = measure_host_time(CASES, seconds)
    run = Run(environment=describe_environment(CPU), results=tuple(results))
    print(run.environment)
    print_results(run)
    print("\n" + targets_table((target, judge(target, results)) for target in HOST_TARGETS))


if __name__ == "__main__":
    main()
