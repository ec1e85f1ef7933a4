"""Compiling many programs at once, in processes of their own.

A kernel is either interpreted or compiled for the life of a process, and the caller's may be
interpreting. What the workers compile lands in Triton's cache, where a later load finds it.
"""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from fusedmlp import resources
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.hazards import fault_in
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import Configuration

if TYPE_CHECKING:
    from fusedmlp.kernels.launch import Launch

# Work that takes longer has hung. The slowest configuration compiled in 10 s on two cores.
HANG_SECONDS = 55


@contextmanager
def compilers(workers: int | None = None) -> Iterator[ProcessPoolExecutor]:
    """Submit this module's functions to it. A worker starts when it is needed."""
    pool = ProcessPoolExecutor(
        workers or resources.workers(),
        multiprocessing.get_context("spawn"),
        initializer=_stop_interpreting,
    )
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def abandon(pool: ProcessPoolExecutor) -> None:
    """End its workers now. `shutdown` would wait for one that hangs."""
    workers = list(pool._processes.values())  # `kill_workers` is new in Python 3.14
    pool.shutdown(wait=False, cancel_futures=True)
    for worker in workers:
        worker.kill()


def _stop_interpreting() -> None:
    os.environ.pop("TRITON_INTERPRET", None)


def first_fault(call: Call, configuration: Configuration, device: devices.Device) -> str | None:
    """Why the program must not run on the device, if its machine code shows a reason."""
    with launches_of(call, configuration, device.architecture) as launches:
        kernels = (compile_for(launch, device.architecture) for launch in launches)
        return next(filter(None, (fault_in(kernel, device) for kernel in kernels)), None)


def compile_for(launch: "Launch", architecture: int) -> Any:
    """Needs a process that imported the kernels without TRITON_INTERPRET."""
    compat.use_writable_cache()
    with compat.compiling_for(architecture):
        return launch.compile()


@contextmanager
def launches_of(
    call: Call, configuration: Configuration, architecture: int
) -> Iterator[list["Launch"]]:
    from fusedmlp.kernels.derivative_program import program_of

    try:
        yield program_of(call, configuration, devices.absent(architecture)).launches
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # Triton's own errors do not all survive the trip to another process.
        raise RuntimeError(f"{type(cause).__name__}: {cause}") from None
