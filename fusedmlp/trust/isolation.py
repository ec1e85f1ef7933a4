"""Running a check or a race in the middle of someone else's forward pass."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from fusedmlp.kernels.planning.devices import Device

Result = TypeVar("Result")


def isolated(device: Device, work: Callable[[], Result]) -> Result:
    """Run `work` in a new thread, and wait for it.

    Grad mode, autocast, dispatch modes and the saved-tensor hooks of activation checkpointing are
    all per thread. So none of them affects the work, and none of them sees it.
    """

    outcome: Future[Result] = Future()

    def alone() -> None:
        try:
            # The caller may be autograd's own thread for this device, and it is waiting for us.
            with torch.autograd.set_multithreading_enabled(False), torch.cuda.device(device.index):
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor: those refuse work once the main thread has ended, as a server's may have.
    threading.Thread(target=alone, name="fusedmlp").start()
    return outcome.result()


def wait_for(device: Device) -> None:
    """Until the calling thread's stream is idle. Raises the CUDA fault that it met, if any."""
    if device.index >= 0:
        torch.cuda.current_stream(device.index).synchronize()


def start_cublas(device: Device) -> None:
    """A thread's first product creates a handle for cuBLAS, which a capture cannot do.

    This thread gets one. So does a thread that then ends, and leaves its own for autograd's.
    """
    if device.index >= 0:
        with torch.cuda.device(device.index):
            torch.cuda.current_blas_handle()
        isolated(device, torch.cuda.current_blas_handle)


def is_lost(device: Device) -> bool:
    """After a fault such as an illegal address, every CUDA call in the process fails for good."""
    try:
        wait_for(device)
    except RuntimeError:
        return True
    return False


def cause_of(error: BaseException) -> str:
    """The line that names the cause: a compiler ends with it, and CUDA starts with it."""
    lines = str(error).strip().splitlines() or [""]
    line = lines[0] if isinstance(error, torch.AcceleratorError) else lines[-1]
    return f"{type(error).__name__}: {line[:300]}"
