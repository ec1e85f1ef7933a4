"""Host time of a fused call or step with the launches left out: `python -m bench.host_time`.

At small batches this, not the kernel, is the latency. It needs no GPU.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import torch

import fusedmlp
from bench.targets import COMPILED_HOST_ONLY, HOST_ONLY, HOST_TARGETS, judge, targets_table
from bench.tuning import launch_left_out
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import describe_environment
from fusedmlp.latency.measure import rotating
from fusedmlp.latency.records import Result, Run
from fusedmlp.latency.variants import Variant, eager, fused, path_of
from fusedmlp.latency.workload import build_workload
from fusedmlp.reports.bench_table import print_results
from fusedmlp.timing import time_calls

CPU = torch.device("cpu")
CASES = tuple(dict.fromkeys(case for target in HOST_TARGETS for case in target.cases))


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
        yield {**ours, "eager": eager(workload)}


def measure_host_time(cases: Sequence[Case], seconds: float) -> list[Result]:
    results = []
    for case in cases:
        with host_variants(case) as variants:
            timings = time_calls([rotating(variant) for variant in variants.values()], CPU, seconds)
        for (name, variant), timing in zip(variants.items(), timings, strict=True):
            path = variant.path if name == "eager" else "no launch"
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
