"""What must hold before a kernel sees the user's data: of the machine, and of the kernel."""

import importlib
import subprocess
import warnings
from typing import TYPE_CHECKING

import torch

from fusedmlp.errors import Refusal
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.shapes.shape import Shape
from fusedmlp.trust import isolation, verdicts
from fusedmlp.trust.checking import check

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

_PASSED = "passed"


class NoCompiler(Exception):
    """It stops every kernel, and not just the one that met it."""


def obstacle(device: Device) -> Refusal | None:
    """What keeps every kernel off a device, as far as can be told without compiling."""
    if device.architecture < 80:
        return Refusal(
            f"the kernels need sm_80 or newer, and {device.name} is sm_{device.architecture}"
        )
    try:
        importlib.import_module("triton")
    except (ImportError, OSError) as error:
        return Refusal(f"Triton cannot be imported ({error})")
    if device.kind == "interpreter" and not compat.interpreting():
        return Refusal("the input is on the CPU, where the kernels need TRITON_INTERPRET=1")
    if device.kind == "gpu" and compat.interpreting():
        return Refusal(
            "TRITON_INTERPRET=1 is set, and the interpreter cannot follow addresses on a GPU"
        )
    return None


def dtype_obstacle(dtype: torch.dtype, device: Device) -> Refusal | None:
    if dtype == torch.bfloat16 and device.kind == "interpreter":
        from fusedmlp.kernels.ops.probe import interpreter_knows_bfloat16

        if not isolation.isolated(device, interpreter_knows_bfloat16):
            return Refusal("Triton's interpreter computes bfloat16 wrongly", lasting=False)
    return None


def admit(call: Call, configuration: Configuration, device: Device) -> "Program | Refusal":
    """A loaded program that has passed the check, now or in an earlier process.

    Raises OutOfMemoryError if there is no room for the check, which says nothing of the kernel.
    """
    question = _question(call, configuration)
    verdict = verdicts.recall(device, question)

    def load_and_check() -> tuple["Program", str]:
        from fusedmlp.kernels.derivative_program import program_of

        program = program_of(call, configuration, device)
        program.load()
        if verdict == _PASSED or device.kind == "absent" or not (mismatch := check(program)):
            return program, _PASSED
        return program, mismatch.message

    if verdict in (None, _PASSED):
        isolation.wait_for(device)  # a fault of the caller's own work must not be held against us
        try:
            program, found = isolation.isolated(device, load_and_check)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = isolation.cause_of(error)
            if isolation.is_lost(device):
                raise banned(call, configuration, device, error) from error
            if "C compiler" in str(error) or isinstance(error, subprocess.CalledProcessError):
                need = f"Triton needs a C compiler and Python's headers ({cause})"
                raise NoCompiler(need) from error
            found = f"it did not compile or run ({cause})"  # not remembered: that may pass
        else:
            if found != verdict:
                verdicts.remember(device, question, found)
            if found == _PASSED:
                return program
        verdict = found
    warnings.warn(
        f"fusedmlp dropped {_named(call, configuration, device)}: {verdict}", stacklevel=2
    )
    return Refusal(str(verdict))


def banned(
    call: Call, configuration: Configuration, device: Device, error: BaseException
) -> RuntimeError:
    """Remember a configuration that has cost this process its GPU, and return what to raise."""
    verdict = f"it caused a CUDA fault ({isolation.cause_of(error)})"
    if verdicts.remember(device, _question(call, configuration), verdict):
        remedy = "Start the program again: that configuration is remembered and will not be used."
    else:
        remedy = (
            "That could not be remembered. Set FUSEDMLP_CACHE_DIR to a folder that can be "
            "written, or FUSEDMLP_BACKEND=torch, and start the program again."
        )
    return RuntimeError(
        f"fusedmlp tried {_named(call, configuration, device)} on generated data, and {verdict}. "
        f"CUDA cannot recover from that within a process. {remedy}"
    )


def _question(call: Call, configuration: Configuration) -> object:
    return "check", call.generic, configuration


def _named(call: Call, configuration: Configuration, device: Device) -> str:
    return (
        f"the kernel configuration [{configuration}] for {Shape(call.chain.sizes)} on {device.name}"
    )
