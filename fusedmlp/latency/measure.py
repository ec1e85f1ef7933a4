"""From cases to results: build each implementation, check it, then time them all in turns."""

import gc
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from fusedmlp.compat import is_out_of_memory
from fusedmlp.errors import InputError
from fusedmlp.latency.agreement import Reference
from fusedmlp.latency.cases import DEFAULT_SECONDS, Case
from fusedmlp.latency.ceilings import measure_ceiling, with_shares
from fusedmlp.latency.memory import peak_bytes, require_host_memory
from fusedmlp.latency.opponents import NotApplicable, builders_for
from fusedmlp.latency.records import NOT_APPLICABLE, OUT_OF_MEMORY, Result, Run, write_run
from fusedmlp.latency.variants import Builder, Variant
from fusedmlp.latency.workload import Workload, build_workload
from fusedmlp.timing import Call, time_calls

Builders = Mapping[str, Builder]
_Entrant = tuple[Result, Variant | None]  # checked and ready to time, or with its failure

# The cases of a heat are in memory together.
_LARGEST_HEAT = 16
_log = logging.getLogger(__name__)  # has the progress, and tracebacks in full


def run_benchmark(
    run: Run,
    cases: Sequence[Case],
    device: torch.device,
    baselines: bool,
    seconds: float,
    records: Path,
    progress: Callable[[str, int, int], None],
) -> Run:
    """`run` with the results. If it is cut short, `records` holds the heats that it finished."""

    def show(before: int, size: int, share: float) -> None:
        progress("Timing", before + int(size * share), len(cases))

    show(done := 0, 0, 0)
    builders = builders_for(cases[0], device, baselines=baselines)
    if baselines:
        run = replace(run, ceilings=(measure_ceiling(cases[0].dtype, device, seconds),))
    for heat in heats(cases):
        found = measure_cases(heat, device, builders, seconds, partial(show, done, len(heat)))
        done += len(heat)
        results = (*run.results, *(with_shares(result, run.ceilings) for result in found))
        run = replace(run, results=results, complete=done == len(cases))
        write_run(records, run)
    return run


def heats(cases: Iterable[Case]) -> Iterator[list[Case]]:
    """Groups of cases that compete, and so should be timed under the same conditions."""
    rivals: dict[object, list[Case]] = {}
    for case in cases:
        # Exact widths, rounded ones and the user's own are there to be compared with each other.
        sweep = "parameters" if case.sweep in ("rounded", "shapes") else case.sweep
        rivals.setdefault((sweep, case.source, case.rows, case.mode, case.dtype), []).append(case)
    for group in rivals.values():
        for start in range(0, len(group), _LARGEST_HEAT):
            yield group[start : start + _LARGEST_HEAT]


def measure_cases(
    cases: Sequence[Case],
    device: torch.device,
    builders: Builders,
    seconds: float = DEFAULT_SECONDS,
    on_progress: Callable[[float], None] = lambda share: None,
) -> list[Result]:
    """A result for each case, all of one mode, and each builder.

    One that fails gets its `error`, and the others go on.
    """
    (training,) = {case.training for case in cases}
    on_gpu = device.type == "cuda"
    with (
        torch.cuda.device(device) if on_gpu else nullcontext(),
        torch.inference_mode(False),
        torch.set_grad_enabled(training),
    ):
        try:
            results = _measure(cases, device, builders, seconds, on_progress)
        except (MemoryError, RuntimeError) as error:
            results = [_without_memory(case, builders, error) for case in cases]
        if on_gpu:
            gc.collect()  # a graph that was freed during a later capture would break it
            torch.cuda.empty_cache()
    for index, case in enumerate(cases):
        # The others' memory must not count against a case, so it gets a second try alone.
        if len(cases) > 1 and any(result.out_of_memory for result in results[index]):
            results[index] = measure_cases([case], device, builders, seconds)
    return list(itertools.chain.from_iterable(results))


def _measure(
    cases: Sequence[Case],
    device: torch.device,
    builders: Builders,
    seconds: float,
    on_progress: Callable[[float], None],
) -> list[list[Result]]:
    entrants = []
    for index, case in enumerate(cases, start=1):
        entrants.append(_enter(case, device, builders))
        on_progress(index / len(cases) / 2)
    calls = [rotating(variant) for row in entrants for _, variant in row if variant]
    timings = iter(time_calls(calls, device, seconds, lambda share: on_progress((1 + share) / 2)))

    def timed(case: Case, result: Result, variant: Variant | None) -> Result:
        if variant is None:
            return result
        # On the CPU it takes a profiler run, which is worth its cost only for training.
        countable = not variant.own_memory and (case.training or device.type == "cuda")
        peak = peak_bytes(variant.steps[0], device) if countable else None
        return replace(result, peak_bytes=peak, **asdict(next(timings)))

    return [[timed(case, *one) for one in row] for case, row in zip(cases, entrants, strict=True)]


def _enter(case: Case, device: torch.device, builders: Builders) -> list[_Entrant]:
    try:
        require_host_memory(case, device)
        workload = build_workload(case, device)
        reference = Reference(workload, workload.model)
    except (MemoryError, RuntimeError) as error:
        return [(result, None) for result in _without_memory(case, builders, error)]
    return [_checked(name, build, workload, reference) for name, build in builders.items()]


def _without_memory(case: Case, builders: Builders, error: Exception) -> list[Result]:
    """Any other error is raised again."""
    if not is_out_of_memory(error):
        raise error
    return [case.result(name, error=_describe(error)) for name in builders]


def _checked(name: str, build: Builder, workload: Workload, reference: Reference) -> _Entrant:
    path = None
    _log.debug("  %s", name)
    try:
        variant = build(workload)
        path, step = variant.path, variant.steps[0]
        if variant.twin is None:
            problem = reference.disagreement(step)
        else:
            problem = Reference(workload, variant.twin).disagreement(step, gradients=False)
    except InputError:
        raise
    except NotApplicable as error:
        problem = f"{NOT_APPLICABLE}: {error}"
    except Exception as error:  # a compiler or another library can raise anything
        _log.debug("%s failed", name, exc_info=True)
        problem = _describe(error)
    return workload.case.result(name, path=path, error=problem), None if problem else variant


def rotating(variant: Variant) -> Call:
    """A call that takes the next input buffer each time."""
    steps = itertools.cycle(variant.steps)
    return lambda: next(steps)()


def _describe(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")[:200]
    if isinstance(error, MemoryError) and first_line:
        return f"{OUT_OF_MEMORY}: {first_line}"
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    return f"failed: {type(error).__name__}: {first_line}"
