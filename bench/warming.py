"""Filling Triton's cache on all cores, so that first use finds every kernel compiled."""

import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace

import torch

from bench.processes import LIFE_SECONDS, show_life
from fusedmlp import resources
from fusedmlp.dispatch.backend import standing_in
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.kernels.precompile import HANG_SECONDS, abandon, compile_for, compilers, launches_of
from fusedmlp.latency.cases import Case
from fusedmlp.latency.variants import fused
from fusedmlp.latency.workload import build_workload
from fusedmlp.trust import bans
from fusedmlp.trust.programs import offered, programs_on

_PATIENCE_SECONDS = HANG_SECONDS - 2 * LIFE_SECONDS  # or the report would end this process first


def compile_kernel(call: Call, configuration: Configuration, architecture: int, index: int) -> None:
    """One of a program's launches, only for the cache's sake."""
    with launches_of(call, configuration, architecture) as launches:
        compile_for(launches[index], architecture)


def programs_of(cases: Iterable[Case], architecture: int) -> list[tuple[Call, Configuration]]:
    """All that a fused step of these cases may try. It is found by a step that launches nothing."""
    device = replace(devices.absent(architecture), name="a device that only plans")
    tried = programs_on(device).tried
    found: dict[tuple[Call, Configuration], None] = {}
    for case in cases:
        tried.clear()
        workload = build_workload(replace(case, rows=2), torch.device("cpu"))
        with standing_in(device), torch.set_grad_enabled(case.training):
            fused(workload).steps[0]()
        show_life()
        for call, _ in tried:
            found |= {(call, each): None for each in offered(call, device, case.rows)}
    return list(found)


def compile_ahead(cases: Iterable[Case], device: devices.Device, seconds: float) -> None:
    """What fails here, or is not reached in time, is left for first use to compile and report."""
    from fusedmlp.kernels.derivative_program import program_of

    start, architecture = time.monotonic(), device.architecture
    kernels = {
        launch.recipe: (launch, (call, configuration, architecture, index))
        for call, configuration in programs_of(cases, architecture)
        for index, launch in enumerate(program_of(call, configuration, device).launches)
        if not bans.reason_against([launch], device)
    }
    if not kernels:
        return
    workers = min(len(kernels), resources.workers())
    with compilers(workers) as pool:
        builds = {pool.submit(compile_kernel, *task): launch for launch, task in kernels.values()}
        waiting = list(builds)
        while waiting and (left := start + seconds - time.monotonic()) > 0:
            show_life()
            done, _ = wait(waiting, min(left, _PATIENCE_SECONDS), FIRST_COMPLETED)
            if not done and left > _PATIENCE_SECONDS:
                hung = [builds[build] for build in waiting[:workers]]  # they start in order
                bans.ban(hung, device, f"was not compiled within {_PATIENCE_SECONDS} s")
                break
            waiting = [build for build in waiting if build not in done]
        compiled = sum(build.exception() is None for build in builds if build not in waiting)
        if waiting:
            abandon(pool)
    spent = f"{time.monotonic() - start:.0f} s on {workers} of the cores"
    print(f"Compiled {compiled} of {len(builds)} kernels in {spent}")
