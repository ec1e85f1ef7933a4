"""Filling Triton's cache on all cores, so that first use finds every kernel compiled."""

import time
from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import replace

import torch

from fusedmlp import resources
from fusedmlp.dispatch.backend import standing_in
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.kernels.precompile import compile_program, compilers
from fusedmlp.latency.cases import Case
from fusedmlp.latency.variants import fused
from fusedmlp.latency.workload import build_workload
from fusedmlp.trust.programs import offered, programs_on


def programs_of(cases: Iterable[Case], architecture: int) -> list[tuple[Call, Configuration]]:
    """All that a fused step of these cases may try. It is found by a step that launches nothing."""
    device = replace(devices.absent(architecture), name="a device that only plans")
    tried = programs_on(device).tried
    found: dict[tuple[Call, Configuration], None] = {}
    for case in cases:
        tried.clear()
        workload = build_workload(replace(case, rows=2), torch.device("cpu"))
        with standing_in(device), torch.set_grad_enabled(case.training):
            step = fused(workload).steps[0]
            for _ in range(1 + bool(case.order)):  # a second step is planned for its derivatives
                step()
        for call, _ in tried:
            found |= {(call, each): None for each in offered(call, device, case.rows)}
    return list(found)


def compile_ahead(cases: Iterable[Case], architecture: int, seconds: float) -> None:
    """What fails here, or is not reached in time, is left for first use to compile and report."""
    start, programs = time.monotonic(), programs_of(cases, architecture)
    if not programs:
        return
    workers = min(len(programs), resources.workers())
    with compilers(workers) as pool:
        builds = [pool.submit(compile_program, *each, architecture) for each in programs]
        done, _ = wait(builds, timeout=seconds)
    compiled = sum(build.exception() is None for build in done)
    spent = f"{time.monotonic() - start:.0f} s on {workers} of the cores"
    print(f"Compiled {compiled} of {len(builds)} configurations in {spent}")
