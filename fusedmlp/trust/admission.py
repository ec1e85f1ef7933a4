"""What must hold before a kernel sees the user's data: of the machine, and of the kernel."""

import importlib
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

import torch

from fusedmlp.errors import Refusal
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.encodings import Task
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.shapes.shape import Shape
from fusedmlp.trust import bans, isolation, verdicts
from fusedmlp.trust.checking import Mismatch, check
from fusedmlp.trust.checking_encodings import check_encoder

if TYPE_CHECKING:
    from fusedmlp.kernels.encoder import Encoder
    from fusedmlp.kernels.launch import Launch
    from fusedmlp.kernels.program import Program

_PASSED = "passed"
Candidate = TypeVar("Candidate", "Program", "Encoder")


class NoCompiler(Exception):
    """It stops every kernel, and not just the one that met it."""


def card_obstacle(device: Device) -> Refusal | None:
    """What no setting can mend."""
    if device.kind == "gpu" and torch.version.hip:
        return Refusal(f"the kernels are for NVIDIA GPUs, and {device.name} runs on ROCm")
    if device.architecture < 80:
        return Refusal(
            f"the kernels need sm_80 or newer, and {device.name} is sm_{device.architecture}"
        )
    try:
        importlib.import_module("triton")
    except (ImportError, OSError) as error:
        return Refusal(f"Triton cannot be imported ({error})")
    return None


def obstacle(device: Device) -> Refusal | None:
    """What keeps every kernel off a device, as far as can be told without compiling."""
    if refusal := card_obstacle(device):
        return refusal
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

    def build() -> "Program":
        from fusedmlp.kernels.derivative_program import program_of

        return program_of(call, configuration, device)

    named = _named(call, configuration, device)
    return _admit(build, check, (call.generic, configuration), named, device)


def admit_encoder(task: Task, device: Device) -> "Encoder | Refusal":
    """The same for a task of an encoding."""

    def build() -> "Encoder":
        from fusedmlp.kernels.encoder import Encoder

        return Encoder(task, device)

    return _admit(
        build, check_encoder, (task,), f"the kernel for a {task} on {device.name}", device
    )


def _admit(
    build: Callable[[], Candidate],
    judge: Callable[[Candidate], Mismatch | None],
    key: tuple[object, ...],
    named: str,
    device: Device,
) -> Candidate | Refusal:
    running: list[Launch] = []  # the kernel that the device has been given and has not finished
    programs: list[Candidate] = []
    watch = bans.Watch(device)

    @contextmanager
    def alone(launch: "Launch") -> Iterator[None]:
        isolation.wait_for(device)
        running.append(launch)
        with watch.noting("checked", launch):
            yield
            isolation.wait_for(device)
        running.clear()

    def load_and_check() -> str:
        programs.append(program := build())
        if reason := bans.reason_against(program.launches, device):
            return reason
        program.load(lambda launch: watch.noting("compiled", *suspects([launch])))
        if device.kind == "absent":
            return _PASSED
        question = "check", *key, [x.digest for x in program.launches]
        if not (verdict := verdicts.recall(device, question)):
            with ExitStack() as stack:
                for launch in program.launches:
                    stack.enter_context(launch.guarded(alone))
                verdict = mismatch.message if (mismatch := judge(program)) else _PASSED
            verdicts.remember(device, question, verdict)
        return verdict

    isolation.wait_for(device)  # a fault of the caller's own work must not be held against us
    try:
        with watch:
            verdict = isolation.isolated(device, load_and_check)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = isolation.cause_of(error)
        if programs and isolation.is_lost(device):
            raise _banned(programs[0], named, error, running) from error
        if _cannot_build(error):
            raise NoCompiler(f"Triton needs a C compiler and Python's headers ({cause})") from error
        verdict = f"it did not compile or run ({cause})"  # not remembered: that may pass
    if verdict == _PASSED:
        return programs[0]
    warnings.warn(f"fusedmlp dropped {named}: {verdict}", stacklevel=2)
    return Refusal(verdict)


def _cannot_build(error: Exception) -> bool:
    """Whether Triton could not build its launcher. It needs no compiler if that is in its cache."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if type(error) in (RuntimeError, FileNotFoundError):
        return not any(map(shutil.which, compilers))
    return isinstance(error, subprocess.CalledProcessError)


def suspects(launches: Sequence["Launch"]) -> list["Launch"]:
    """Without the kernel that only stores addresses, which the last resort needs too."""
    return [launch for launch in launches if launch.constants]


def banned(program: "Program", error: BaseException) -> RuntimeError:
    """Ban what has cost this process its GPU, and return what to raise."""
    return _banned(program, _named(program.call, program.configuration, program.device), error, ())


def _banned(
    program: "Program | Encoder", named: str, error: BaseException, culprits: Sequence["Launch"]
) -> RuntimeError:
    verdict = f"caused a CUDA fault ({isolation.cause_of(error)})"
    reason = verdict if culprits else f"was one of the kernels that {verdict}"
    if bans.ban(culprits or suspects(program.launches), program.device, reason):
        remedy = "Start the program again: that is remembered, and it will do without the kernel."
    else:
        remedy = (
            "That could not be remembered. Set FUSEDMLP_CACHE_DIR to a folder that can be "
            "written, or FUSEDMLP_BACKEND=torch, and start the program again."
        )
    return RuntimeError(
        f"fusedmlp tried {named} on generated data, and it {verdict}. "
        f"CUDA cannot recover from that within a process. {remedy}"
    )


def _named(call: Call, configuration: Configuration, device: Device) -> str:
    return (
        f"the kernel configuration [{configuration}] for {Shape(call.chain.sizes)} on {device.name}"
    )
