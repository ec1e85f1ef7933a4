"""The stages of the GPU report that measure. The report runs each in a process of its own."""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import fusedmlp
from bench import host_time, targets
from fusedmlp.cli.bench_table import rows_label
from fusedmlp.latency.cases import Case, case_of
from fusedmlp.latency.ceilings import measure_ceiling, with_shares
from fusedmlp.latency.environment import describe_environment, resolve_device
from fusedmlp.latency.measure import heats, measure_cases
from fusedmlp.latency.opponents import builders_for
from fusedmlp.latency.records import Result, Run, read_run, write_run
from fusedmlp.latency.sweeps import DEFAULT_ROWS, default_cases
from fusedmlp.latency.variants import Builder, Variant, eager, fused, in_graph
from fusedmlp.latency.workload import Step, Workload, build_workload
from fusedmlp.nn import tuning

# Saved before a heat starts. If the process dies, the next one tries again, and then moves on.
STARTED = "unfinished: the process ended during this case"
GIVEN_UP = "unfinished: the process ended during this case twice"
_REHEARSED_ROWS = 16
_REHEARSED_SECONDS = 0.005


@dataclass(frozen=True)
class Setting:
    device: torch.device
    seconds: float
    rehearse: bool


@dataclass(frozen=True)
class Stage:
    heats: Sequence[Sequence[Case]]
    measure: Callable[[Sequence[Case], Setting], list[Result]]
    seconds: float
    on_cpu: bool = False


def _shrunk(case: Case) -> Case:
    """The case as a rehearsal runs it."""
    return replace(case, rows=min(case.rows, _REHEARSED_ROWS))


def _against_eager(heat: Sequence[Case], setting: Setting) -> list[Result]:
    builders = builders_for(heat[0], setting.device, baselines=False)
    return measure_cases(heat, setting.device, builders, setting.seconds)


def _against_everyone(heat: Sequence[Case], setting: Setting) -> list[Result]:
    builders = builders_for(heat[0], setting.device, baselines=True)
    if setting.rehearse and heat[0] != _shrunk(targets.PAPER_INFERENCE):
        # One case shows that the compilers run. Each further one would take them a minute.
        builders = {name: build for name, build in builders.items() if "compile" not in name}
    return measure_cases(heat, setting.device, builders, setting.seconds)


def _pinned(configuration: tuning.Configuration, workload: Workload) -> Variant:
    def run(step: Step) -> torch.Tensor | tuple[torch.Tensor, ...]:
        with tuning.pinned(configuration):
            return step()

    with tuning.pinned(configuration):
        variant = fused(workload)
    return replace(variant, steps=tuple(partial(run, step) for step in variant.steps))


def _every_configuration(heat: Sequence[Case], setting: Setting) -> list[Result]:
    """In graphs, so that kernels are compared without the host's share or the cost of pinning."""
    (case,), on_gpu = heat, setting.device.type == "cuda"
    workload = build_workload(case, setting.device)
    as_on_a_gpu = nullcontext() if on_gpu else tuning.launch_left_out()
    with torch.set_grad_enabled(case.training), workload.autocast(), as_on_a_gpu:
        offered = tuning.configurations(fusedmlp.fuse(workload.model), workload.inputs[0])
    del workload
    plain: dict[str, Builder] = {"eager": eager, "fused": fused}
    plain |= {str(configuration): partial(_pinned, configuration) for configuration in offered}
    builders = {name: in_graph(build) if on_gpu else build for name, build in plain.items()}
    suffix = "-graph" * on_gpu
    return [
        replace(result, implementation=result.implementation + suffix)
        if result.implementation in ("eager", "fused")
        else replace(result, implementation="fused" + suffix, configuration=result.implementation)
        for result in measure_cases(heat, setting.device, builders, setting.seconds)
    ]


def _alone(cases: Sequence[Case]) -> list[list[Case]]:
    return [[case] for case in cases]


_TARGET_CASES = (*targets.LARGE_BATCHES, *targets.SMALL_BATCHES)
_FAMILY = [
    case for dtype in ("float16", "float32") for case in default_cases(dtype, DEFAULT_ROWS["cuda"])
]
_SWEPT = (
    *targets.LARGE_BATCHES,
    replace(targets.WIDE_INFERENCE, mode="training"),
    replace(targets.DEEP_FLOAT32, mode="training"),
    replace(targets.DEEP_INFERENCE, rows=4_096),
    replace(targets.DEEP_INFERENCE, rows=256),
    *(case for case in targets.REAL if case.source == "nerfacto head" and case.rows == 2**20),
)
STAGES = {
    "targets": Stage(_alone(_TARGET_CASES), _against_everyone, 0.5),
    "host": Stage(
        _alone(host_time.CASES),
        lambda heat, setting: host_time.measure_host_time(heat, setting.seconds),
        1.0,
        on_cpu=True,
    ),
    "family": Stage(list(heats(_FAMILY)), _against_eager, 0.1),
    "real": Stage(_alone(targets.REAL), _against_eager, 0.2),
    "sweep": Stage(
        _alone([replace(case, sweep="configurations") for case in _SWEPT]),
        _every_configuration,
        0.1,
    ),
}


def run_stage(
    stage: Stage, records: Path, *, deadline: float, rehearse: bool, commit: str | None = None
) -> None:
    """Measure what `records` does not hold yet, and start nothing after the deadline."""
    device = resolve_device("cpu" if rehearse or stage.on_cpu else "cuda")
    setting = Setting(device, _REHEARSED_SECONDS if rehearse else stage.seconds, rehearse)
    if records.exists():
        run = read_run(records)
    else:
        environment = describe_environment(device)
        environment = replace(environment, commit=commit or environment.commit)
        run = Run(environment=environment, results=(), complete=False)
    for planned in stage.heats:
        heat = [_shrunk(case) for case in planned] if rehearse else planned
        earlier = [result for result in run.results if case_of(result) in heat]
        if earlier and earlier[0].error != STARTED:
            continue
        if time.monotonic() > deadline:
            return
        kept = tuple(result for result in run.results if result not in earlier)
        marks = (case.result("fused", error=GIVEN_UP if earlier else STARTED) for case in heat)
        write_run(records, replace(run, results=(*kept, *marks)))
        first = heat[0]
        others = f" and {len(heat) - 1} more" * (len(heat) > 1)
        print(f"{first.shape}{others}, {rows_label(first.rows)}, {first.dtype}, {first.mode}")
        if not stage.on_cpu and first.dtype not in {ceiling.dtype for ceiling in run.ceilings}:
            ceiling = measure_ceiling(first.dtype, device, setting.seconds)
            run = replace(run, ceilings=(*run.ceilings, ceiling))
        found = [with_shares(result, run.ceilings) for result in stage.measure(heat, setting)]
        run = replace(run, results=(*kept, *found))
        write_run(records, run)
    write_run(records, replace(run, complete=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.stages", description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("records", type=Path)
    parser.add_argument("--seconds", type=float, required=True, help="start no case after this")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--commit")
    given = parser.parse_args()
    torch.set_float32_matmul_precision("highest")  # the targets mean full float32
    run_stage(
        STAGES[given.stage],
        given.records,
        deadline=time.monotonic() + given.seconds,
        rehearse=given.rehearse,
        commit=given.commit,
    )


if __name__ == "__main__":
    main()
