"""Compiling many programs at once, in processes of their own.

A kernel is either interpreted or compiled for the life of a process, and the caller's may be
interpreting. What the workers compile lands in Triton's cache, where a later load finds it.
"""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fusedmlp.kernels import devices
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.configurations import Configuration

if TYPE_CHECKING:
    from fusedmlp.kernels.machine_code import MachineCode

_MOST_WORKERS = 8  # each imports torch


@contextmanager
def compilers(workers: int | None = None) -> Iterator[Executor]:
    """Submit `machine_code_of` to it."""
    pool = ProcessPoolExecutor(
        workers or min(_MOST_WORKERS, len(os.sched_getaffinity(0))),
        multiprocessing.get_context("spawn"),
        initializer=_stop_interpreting,
    )
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _stop_interpreting() -> None:
    os.environ.pop("TRITON_INTERPRET", None)


def machine_code_of(
    call: Call, configuration: Configuration, architecture: int
) -> list["MachineCode"]:
    """Of each launch, the forward kernel's first."""
    from fusedmlp.kernels.machine_code import build
    from fusedmlp.kernels.program import Program

    try:
        program = Program(call, configuration, devices.absent(architecture))
        return [build(launch, architecture) for launch in program.launches]
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # Triton's own errors do not all survive the trip to another process.
        raise RuntimeError(f"{type(cause).__name__}: {cause}") from None
