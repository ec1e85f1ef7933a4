"""A whole run of the benchmark: heat after heat, saved as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fusedmlp.latency import measure
from fusedmlp.latency.cases import Case
from fusedmlp.latency.ceilings import measure_ceiling, with_shares
from fusedmlp.latency.opponents import builders_for
from fusedmlp.latency.records import Run, write_run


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
    for heat in measure.heats(cases):
        found = measure.measure_cases(
            heat, device, builders, seconds, partial(show, done, len(heat))
        )
        done += len(heat)
        results = (*run.results, *(with_shares(result, run.ceilings) for result in found))
        run = replace(run, results=results, complete=done == len(cases))
        write_run(records, run)
    return run
