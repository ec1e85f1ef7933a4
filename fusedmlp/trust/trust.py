"""A compiled kernel earns trust on the user's own device before it sees the user's data."""

import importlib
import subprocess
import threading
import warnings
from typing import TYPE_CHECKING

import torch

from fusedmlp.dispatch.backend import State
from fusedmlp.kernels import compat, devices
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.configurations import Configuration
from fusedmlp.kernels.devices import Device
from fusedmlp.shapes.shape import Shape
from fusedmlp.trust import verdicts
from fusedmlp.trust.checking import check
from fusedmlp.trust.isolation import isolated

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

_PASSED, _IMPRECISE = "passed", "imprecise"

programs: dict[tuple[Call, Configuration, Device], "Program | str"] = {}  # or why it was dropped
obstacles: dict[Device, str | None] = {}  # what keeps every kernel off a device
_lock = threading.RLock()


def device_for(place: torch.device, state: State) -> Device | str:
    """Where the kernels would run for tensors at `place`, or why they cannot."""
    if state.name == "torch":
        return "the backend is 'torch'"
    if place.type == "cuda":
        if torch.version.hip:
            return "the kernels are for NVIDIA GPUs"
        device = devices.gpu(place.index)
    elif place.type == "cpu" and state.stand_in:
        device = state.stand_in
    elif place.type == "cpu" and state.name == "triton":
        device = devices.INTERPRETER
    else:
        return f"the input is on the {place.type} device, and the kernels need CUDA"
    if device not in obstacles:
        _note_obstacle(device, _obstacle(device))
    return obstacles[device] or device


def _obstacle(device: Device) -> str | None:
    if device.architecture < 80:
        return f"the kernels need sm_80 or newer, and {device.name} is sm_{device.architecture}"
    try:
        importlib.import_module("triton")
    except (ImportError, OSError) as error:
        return f"Triton cannot be imported ({error})"
    if device.kind == "interpreter" and not compat.interpreting():
        return "the input is on the CPU, where the kernels need TRITON_INTERPRET=1"
    if device.kind == "gpu" and compat.interpreting():
        return "TRITON_INTERPRET=1 is set, and the interpreter cannot follow addresses on a GPU"
    return None


def _note_obstacle(device: Device, obstacle: str | None) -> None:
    obstacles[device] = obstacle
    if obstacle:
        warnings.warn(f"fusedmlp takes PyTorch's path: {obstacle}", stacklevel=2)


def capturing(device: Device) -> bool:
    if device.kind != "gpu":
        return False
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


def dtype_obstacle(dtype: torch.dtype, device: Device) -> str | None:
    if dtype == torch.bfloat16 and device.kind == "interpreter":
        from fusedmlp.kernels.probe import interpreter_knows_bfloat16

        if not isolated(device, interpreter_knows_bfloat16):
            return "Triton's interpreter computes bfloat16 wrongly"
    return None


def trusted(call: Call, configuration: Configuration, device: Device) -> "Program | str":
    """A loaded program that has passed the check, or why there is none.

    Raises OutOfMemoryError if there is no room for the check, which says nothing of the kernel.
    """
    key = (call, configuration, device)
    with _lock:
        if key not in programs:
            if obstacle := obstacles.get(device):
                return obstacle
            programs[key] = _qualify(*key)
        return programs[key]


def _qualify(call: Call, configuration: Configuration, device: Device) -> "Program | str":
    question = ("check", call, configuration)
    verdict = verdicts.recall(device, question)

    def load_and_check() -> tuple["Program", str]:
        from fusedmlp.kernels.program import Program

        program = Program(call, configuration, device)
        program.load()
        if verdict == _PASSED or device.kind == "absent" or not (mismatch := check(program)):
            return program, _PASSED
        # Three TF32 products may stand in for fp32 only where they are as precise. No fault.
        return (
            program,
            _IMPRECISE if mismatch.slight and configuration.split_fp32 else mismatch.message,
        )

    if verdict in (None, _PASSED):
        try:
            program, found = isolated(device, load_and_check)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # not remembered: the cause may be gone next time
            found = f"it did not compile or run ({_last_line(error)})"
            if "C compiler" in str(error) or isinstance(error, subprocess.CalledProcessError):
                cause = f"Triton needs a C compiler and Python's headers ({_last_line(error)})"
                _note_obstacle(device, cause)
                return cause
        else:
            if found != verdict:
                verdicts.remember(device, question, found)
            if found == _PASSED:
                return program
        verdict = found
    if verdict != _IMPRECISE:
        warnings.warn(
            f"fusedmlp dropped the kernel configuration [{configuration}] for "
            f"{Shape(call.chain.sizes)} on {device.name}: {verdict}",
            stacklevel=2,
        )
    return verdict


def _last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1][:300]}"
