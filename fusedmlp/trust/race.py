"""Timing configurations against each other and against PyTorch."""

import math
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedmlp.errors import InputError
from fusedmlp.execution.autograd import FusedChain
from fusedmlp.execution.plain import run_chain
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.devices import Device
from fusedmlp.trust.samples import random_sample

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

DEFAULT_SECONDS = 20.0
_MOST_ROWS = 2**18  # enough to fill any GPU
_ROUNDS = 5
_ROUND_SECONDS = 0.005


def budget_seconds() -> float:
    """No further configuration is compiled after this long. 0 switches the race off."""
    text = os.environ.get("FUSEDMLP_RACE_SECONDS") or str(DEFAULT_SECONDS)
    try:
        if (seconds := float(text)) >= 0:
            return seconds
    except ValueError:
        pass
    raise InputError(f"FUSEDMLP_RACE_SECONDS must be 0 or more seconds, not {text!r}")


def seconds_per_call(
    call: Call, device: Device, rows: int, programs: Sequence["Program"]
) -> list[float]:
    """Wall time of each program, and last of PyTorch. Call it through `isolated`."""
    rows = min(rows, _MOST_ROWS)
    sample = random_sample(call, min(rows, 4096), device.tensors)
    repeated = torch.arange(rows, device=device.tensors) % len(sample.x)
    x, dy = sample.x[repeated], sample.dy[repeated]
    parameters = list(sample.parameters)
    asked = zip((x, *parameters), (call.input_gradient, *call.wanted), strict=True)
    leaves = [tensor.requires_grad_() for tensor, wanted in asked if wanted]

    def step(program: "Program | None") -> None:
        y: Tensor | None
        if program is None:
            y = run_chain(call, x, parameters)
        elif call.training:
            y = FusedChain.apply(program, x, *parameters)
        elif (y := program.infer(x, tuple(map(Tensor.data_ptr, parameters)))) is None:
            y = program.forward(x, parameters)[0]
        if leaves:
            torch.autograd.grad(y, leaves, dy)

    def timed(program: "Program | None", calls: int) -> float:
        try:
            began = _clock(device)
            for _ in range(calls):
                step(program)
            return (_clock(device) - began) / calls
        except torch.OutOfMemoryError:
            return math.inf

    entrants = [*programs, None]
    warm = [min(timed(entrant, 1), timed(entrant, 1)) for entrant in entrants]
    calls = [max(1, min(100, round(_ROUND_SECONDS / seconds))) for seconds in warm]
    # Interleaved, so that a clock that drifts or a neighbour that wakes affects all alike.
    rounds = [list(map(timed, entrants, calls)) for _ in range(_ROUNDS)]
    return [sorted(times)[_ROUNDS // 2] for times in zip(*rounds, strict=True)]


def _clock(device: Device) -> float:
    if device.kind == "gpu":
        torch.cuda.synchronize(device.index)
    return time.perf_counter()
