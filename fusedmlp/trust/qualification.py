"""Qualifying a machine: every configuration on offer, against PyTorch."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusedmlp.kernels.chain import Activation, Call, uniform_call
from fusedmlp.kernels.compiling import compilers, machine_code_of
from fusedmlp.kernels.configurations import Configuration
from fusedmlp.kernels.devices import Device
from fusedmlp.trust.checking import check
from fusedmlp.trust.isolation import isolated
from fusedmlp.trust.programs import offered

# Between them they reach every tiling, a loop over layers, ragged tiles and both chunked ends.
_SHAPES = ((27, *[64] * 6, 4), (70, 128, 128, 96, 3), (14, 224, 256, 130), (2, 333, 1))
_ACTIVATIONS = (
    Activation("leaky_relu", 0.01),
    Activation("elu", 1.0),
    Activation("tanh"),
    Activation("softplus", 1.0, 20.0),
    Activation("silu"),
    Activation("gelu"),
    Activation("gelu_tanh"),
)
_ROWS_FOR_RACES = 50_021  # several tiles for every program of a large GPU


@dataclass(frozen=True)
class Case:
    call: Call
    configuration: Configuration


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: str  # "passed", "failed", or "unused": tf32x3 that is not as precise as fp32 here
    detail: str = ""


def cases(device: Device, *, quick: bool = False) -> list[Case]:
    """A GPU gets every dtype in both modes. The interpreter is slow, and has no bf16."""
    on_gpu = device.kind == "gpu"
    kinds = [(torch.float16, False), (torch.float32, False)]
    if on_gpu and not quick:
        kinds += [(torch.bfloat16, False), (torch.float32, True)]
    found = []
    for sizes in _SHAPES[: 1 if quick else None]:
        for dtype, tf32 in kinds:
            for training in (False, True):
                call = uniform_call(sizes, dtype, training=training, tf32=tf32)
                # Training runs the forward kernel too, in the same tiling.
                every = not quick and (on_gpu or training)
                configurations = offered(call, device, _ROWS_FOR_RACES)[: None if every else 1]
                found += [Case(call, configuration) for configuration in configurations]
    if quick:
        return found

    small = uniform_call((10, 32, 3), torch.float16, training=True)
    others = [replace(small, parameter_dtype=torch.float32)]  # autocast
    others.append(uniform_call(small.chain.sizes, torch.float32, training=True, tf32=True))
    others += [
        uniform_call(
            small.chain.sizes,
            dtype,
            activation=each,
            output_activation=Activation("sigmoid"),
            training=True,
        )
        for each in _ACTIVATIONS
        for dtype in (torch.float16, torch.float32)[: 1 + on_gpu]
    ]
    return found + [Case(call, offered(call, device, _ROWS_FOR_RACES)[0]) for call in others]


def qualify(todo: Sequence[Case], device: Device, repeats: int) -> Iterator[Outcome]:
    """Nothing that was remembered counts. Under the interpreter, each case is also compiled."""
    with compilers() as pool:
        builds = [
            pool.submit(machine_code_of, case.call, case.configuration, device.architecture)
            for case in todo
        ]
        for case, build in zip(todo, builds, strict=True):
            try:
                yield _run(case, build, device, repeats)
            except Exception as error:
                yield Outcome(case, "failed", f"{type(error).__name__}: {str(error)[-300:]}")


def _run(case: Case, build: Future[Any], device: Device, repeats: int) -> Outcome:
    from fusedmlp.kernels.program import Program

    for code in build.result():
        if not code.fits(device):
            return Outcome(case, "failed", f"{code.kernel} does not fit on the chip")
        if code.drops_nan:
            return Outcome(case, "failed", f"{code.kernel} has a maximum that drops NaN")
    program = Program(case.call, case.configuration, device)
    program.load()
    if device.kind == "gpu":
        mismatch = isolated(
            device, lambda: check(program) or check(program, rows=_ROWS_FOR_RACES, repeats=repeats)
        )
    else:
        mismatch = isolated(device, lambda: check(program, repeats=repeats))
    if mismatch is None:
        return Outcome(case, "passed")
    unused = mismatch.slight and case.configuration.split_fp32
    return Outcome(case, "unused" if unused else "failed", mismatch.message)
