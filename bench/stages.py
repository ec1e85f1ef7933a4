"""The stages of the GPU report that measure. The report runs each in a process of its own."""

import argparse
import logging
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import fusedmlp
from bench import STARTED_AT, host_time, targets, tuning
from bench.journal import GIVEN_UP, HOST_RECORDS, HUNG, RECORDS, STARTED
from bench.processes import show_life
from bench.targets import default_cases
from bench.warming import compile_ahead
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.latency.cases import Case, case_of
from fusedmlp.latency.ceilings import measure_ceiling, with_shares
from fusedmlp.latency.environment import describe_environment, resolve_device
from fusedmlp.latency.measure import heats, measure_cases
from fusedmlp.latency.opponents import builders_for
from fusedmlp.latency.records import (
    NOT_APPLICABLE,
    OURS,
    OUT_OF_MEMORY,
    Result,
    Run,
    read_run,
    write_run,
)
from fusedmlp.latency.sweeps import DEFAULT_ROWS
from fusedmlp.latency.variants import Builder, Variant, eager, fused, in_graph
from fusedmlp.latency.workload import Step, Workload, build_workload
from fusedmlp.reports.bench_table import conditions, rows_label

MORE_TO_DO = 3  # as an exit status
_REHEARSED_ROWS = 16
_REHEARSED_SECONDS = 0.002
_GRAPHS = ("fused-graph", "eager-graph", "frozen")
_COMPILERS = ("compile", "compile-autotune", "tiny-cuda-nn")

Heat = Sequence[Case]


@dataclass(frozen=True)
class Setting:
    device: torch.device
    seconds: float
    rehearse: bool


@dataclass(frozen=True)
class Stage:
    heats: Sequence[Heat]
    measure: Callable[[Heat, Setting], list[Result]]
    seconds: float  # for each result
    # Stages may share cases. These implementations are the ones that this stage adds to them.
    adds: tuple[str, ...] = ()
    heat_seconds: float = 20  # an estimate; no heat but the first starts with less time left
    rehearsed: slice | None = None  # of the heats
    on_cpu: bool = False

    @property
    def file(self) -> str:
        return HOST_RECORDS if self.on_cpu else RECORDS

    def rehearsal(self) -> "Stage":
        chosen = self.heats[self.rehearsed or slice(None)]
        small = (tuple(replace(c, rows=min(c.rows, _REHEARSED_ROWS)) for c in h) for h in chosen)
        return replace(self, heats=list(dict.fromkeys(small)), seconds=_REHEARSED_SECONDS)

    def own(self, run: Run, heat: Heat) -> list[Result]:
        added = (r for r in run.results if not self.adds or r.implementation in self.adds)
        return [result for result in added if case_of(result) in heat]

    def failures(self, run: Run) -> list[Result]:
        """All its results of each heat in which something failed."""
        harmless = (None, OUT_OF_MEMORY, NOT_APPLICABLE)
        by_heat = (self.own(run, heat) for heat in self.heats)
        return [r for own in by_heat if any(r.failure not in harmless for r in own) for r in own]

    def after_a_hang(self, run: Run) -> Run:
        begun = self.own(run, [case for heat in self.heats for case in heat])
        marked = (
            replace(r, error=HUNG) if r.error == STARTED and r in begun else r for r in run.results
        )
        return replace(run, results=tuple(marked))

    def without_failures(self, run: Run) -> Run:
        dropped = self.failures(run)
        return replace(run, results=tuple(r for r in run.results if r not in dropped))


def _against(others: tuple[str, ...], heat: Heat, setting: Setting) -> list[Result]:
    """Fused and eager are timed again each time, so that every ratio comes from one run."""
    names = {"fused", "eager", *others}
    if setting.rehearse:
        names -= {"compile", "compile-autotune"}  # which take a CPU half a minute
    builders = builders_for(heat[0], setting.device, baselines=True)
    chosen = {name: build for name, build in builders.items() if name in names}
    return measure_cases(heat, setting.device, chosen, setting.seconds)


def _pinned(configuration: Configuration, workload: Workload) -> Variant:
    def run(step: Step) -> torch.Tensor | tuple[torch.Tensor, ...]:
        with tuning.pinned(configuration):
            return step()

    with tuning.pinned(configuration):
        variant = fused(workload)
    steps = tuple(partial(run, step) for step in variant.steps)
    return replace(variant, steps=steps, chooser=None)


def _every_configuration(heat: Heat, setting: Setting) -> list[Result]:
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
    suffix = "-graph" if on_gpu else ""
    return [
        replace(result, implementation=result.implementation + suffix)
        if result.implementation in ("eager", "fused")
        else replace(result, implementation="fused" + suffix, configuration=result.implementation)
        for result in measure_cases(heat, setting.device, builders, setting.seconds)
    ]


def _alone(cases: Sequence[Case]) -> list[list[Case]]:
    return [[case] for case in cases]


_TARGETS = _alone((*targets.LARGE_BATCHES, *targets.DERIVATIVES, *targets.SMALL_BATCHES))
_FAMILY = [c for t in ("float16", "float32") for c in default_cases(t, DEFAULT_ROWS["cuda"])]
_SWEPT = (
    *(case for case in targets.LARGE_BATCHES if not case.grid and case.block == "plain"),
    replace(targets.WIDE_INFERENCE, mode="training"),
    replace(targets.DEEP_INFERENCE, rows=4_096),
    replace(targets.DEEP_INFERENCE, rows=256),
)
_FEW = slice(2, None, 9)
STAGES = {
    "targets": Stage(
        [*_TARGETS, [targets.DROPOUT], [targets.ENSEMBLE]],
        partial(_against, ()),
        0.5,
        ("fused", "eager"),
    ),
    "graphs": Stage(_TARGETS, partial(_against, _GRAPHS), 0.5, _GRAPHS, rehearsed=_FEW),
    "opponents": Stage(
        _alone((*targets.LARGE_BATCHES, targets.SMALL_BATCHES[-1])),
        partial(_against, _GRAPHS + _COMPILERS),
        0.5,
        _COMPILERS,
        heat_seconds=120,
        rehearsed=_FEW,
    ),
    "real": Stage(_alone(targets.REAL), partial(_against, ()), 0.2, rehearsed=slice(0, None, 9)),
    "family": Stage(list(heats(_FAMILY)), partial(_against, ()), 0.1, rehearsed=slice(1)),
    "sweep": Stage(
        _alone([replace(case, sweep="configurations") for case in _SWEPT]),
        _every_configuration,
        0.1,
        rehearsed=_FEW,
    ),
    "host": Stage(
        _alone(host_time.CASES),
        lambda heat, setting: host_time.measure_host_time(heat, setting.seconds),
        1.0,
        on_cpu=True,
    ),
}


def stage_of(name: str, rehearse: bool) -> Stage:
    return STAGES[name].rehearsal() if rehearse else STAGES[name]


def run_stage(
    stage: Stage, records: Path, *, deadline: float, rehearse: bool, commit: str | None = None
) -> bool:
    """Measure what `records` does not hold yet. False if time ran out first."""
    device = resolve_device("cpu" if rehearse or stage.on_cpu else "cuda")
    setting = Setting(device, stage.seconds, rehearse)
    if records.exists():
        run = read_run(records)
    else:
        environment = describe_environment(device)
        environment = replace(environment, commit=commit or environment.commit)
        run = Run(environment=environment, results=(), complete=False)
    todo = [heat for heat in stage.heats if all(r.error == STARTED for r in stage.own(run, heat))]
    if device.type == "cuda":
        cases, seconds = [case for heat in todo for case in heat], deadline - time.monotonic()
        compile_ahead(cases, devices.gpu(device.index), seconds / 2)
    for heat in todo:
        if heat is not todo[0] and time.monotonic() + stage.heat_seconds > deadline:
            return False
        run = _run_heat(stage, heat, setting, run, records)
    write_run(records, replace(run, complete=stage.on_cpu))
    return True


def _run_heat(stage: Stage, heat: Heat, setting: Setting, run: Run, records: Path) -> Run:
    earlier, first = stage.own(run, heat), heat[0]
    kept = [result for result in run.results if result not in earlier]
    name = stage.adds[0] if stage.adds else "fused"
    marks = (case.result(name, error=GIVEN_UP if earlier else STARTED) for case in heat)
    write_run(records, replace(run, results=(*kept, *marks)))
    others = f" and {len(heat) - 1} more" if len(heat) > 1 else ""
    print(f"{first.shape}{others}, {rows_label(first.rows)}, {conditions(first.result(name))}")
    measured = {ceiling.dtype for ceiling in run.ceilings}
    # A CPU takes long over a product in half precision, and one dtype rehearses it.
    wanted = first.dtype == "float32" or not setting.rehearse
    if wanted and not stage.on_cpu and first.dtype not in measured:
        ceiling = measure_ceiling(first.dtype, setting.device, setting.seconds)
        run = replace(run, ceilings=(*run.ceilings, ceiling))
    # What hung in an earlier stage would hang in this one, unless a compiler was to blame.
    hung = [r for r in kept if r.error == HUNG and r.implementation in OURS]
    sound = [c for c in heat if c not in [replace(case_of(r), sweep=c.sweep) for r in hung]]
    found = [case.result(name, error=HUNG) for case in heat if case not in sound]
    if sound:
        found += [with_shares(result, run.ceilings) for result in stage.measure(sound, setting)]
    again = {(case_of(result), result.implementation) for result in found}
    kept = [result for result in kept if (case_of(result), result.implementation) not in again]
    run = replace(run, results=(*kept, *found))
    write_run(records, run)
    return run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.stages", description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("records", type=Path)
    parser.add_argument("--seconds", type=float, required=True, help="try to end within this")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--commit")
    given = parser.parse_args()
    torch.set_float32_matmul_precision("highest")  # the targets mean full float32
    tracebacks = logging.getLogger("fusedmlp.latency")
    tracebacks.addHandler(logging.StreamHandler())
    tracebacks.setLevel(logging.DEBUG)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    if not given.rehearse:
        import triton

        triton.knobs.compilation.listener = show_life  # Inductor can tune for minutes in silence
    done = run_stage(
        stage_of(given.stage, given.rehearse),
        given.records,
        deadline=STARTED_AT + given.seconds,
        rehearse=given.rehearse,
        commit=given.commit,
    )
    return 0 if done else MORE_TO_DO


if __name__ == "__main__":
    sys.exit(main())
