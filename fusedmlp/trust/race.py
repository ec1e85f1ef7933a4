"""Timing configurations against each other and against PyTorch."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedmlp.errors import InputError
from fusedmlp.execution.derivatives import differentiable
from fusedmlp.execution.orders import Orders
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.timing import time_calls
from fusedmlp.trust.samples import random_sample

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

DEFAULT_SECONDS = 20.0
_MOST_ROWS = 2**18  # enough to fill any GPU
_SECONDS_EACH = 0.025
_MARGIN = 1.05  # a smaller lead may be noise, and a winner is kept for good


class EntrantFailed(RuntimeError):
    def __init__(self, configuration: Configuration, error: RuntimeError) -> None:
        super().__init__(str(error))
        self.configuration = configuration


def budget_seconds() -> float:
    """No further configuration is compiled after this long. 0 switches the race off."""
    text = os.environ.get("FUSEDMLP_RACE_SECONDS") or str(DEFAULT_SECONDS)
    try:
        if (seconds := float(text)) >= 0:
            return seconds
    except ValueError:
        pass
    raise InputError(f"FUSEDMLP_RACE_SECONDS must be 0 or more seconds, not {text!r}")


def winner(times: Sequence[float]) -> int | None:
    """The earliest entrant that does not lose by the margin. None if none of them could run."""
    if (best := min(times)) == math.inf:
        return None
    return next(index for index, own in enumerate(times) if own <= _MARGIN * best)


def latencies(rows: int, programs: Sequence["Program"], *lower: "Program") -> list[float]:
    """Microseconds until a call's result is ready, for each program and last for PyTorch.

    Calls made back to back would show only the host's time wherever a kernel takes less.
    For a call with derivatives, the time is that of a whole training step with a loss on them, and
    `lower` holds the programs of the orders below. Call it through `isolated`.
    """
    call, place = programs[0].call, programs[0].device.tensors
    rows = min(rows, _MOST_ROWS)
    sample = random_sample(call, min(rows, 4096), place)
    repeated = torch.arange(rows, device=place) % len(sample.x)
    x, dy = sample.x[repeated], sample.dy[repeated]
    parameters, reference = list(sample.parameters), Reference(call.chain.layers)
    asked = zip((x, *parameters), (call.input_gradient, *call.wanted), strict=True)
    leaves = [tensor.requires_grad_() for tensor, wanted in asked if wanted]
    started: list[Program | None] = [None]  # the latest alone
    too_large: set[Program | None] = set()

    ladders = {each: [*lower, each] for each in programs}
    orders = {each: Orders.of(ladder) for each, ladder in ladders.items()}

    def step(program: "Program | None") -> None:
        if program in too_large:
            return
        started[0] = program
        y: Tensor | None
        try:
            if program is None:
                y = reference.like_kernels(call, x, parameters)
            elif call.training:
                y = differentiable(ladders[program][0], orders[program], x, parameters)
            elif (y := program.infer(x, tuple(map(Tensor.data_ptr, parameters)))) is None:
                y = program.forward(x, parameters)[0]
            if leaves:
                outputs, seeds = [y], [dy]
                for _ in range(call.order):
                    outputs += torch.autograd.grad(outputs[-1], x, seeds[-1], create_graph=True)
                    seeds.append(x.detach())
                torch.autograd.grad(outputs, leaves, seeds)
        except torch.OutOfMemoryError:
            too_large.add(program)

    entrants = [*programs, None]
    try:
        timings = time_calls([partial(step, each) for each in entrants], place, _SECONDS_EACH)
    except RuntimeError as error:
        if started[0] is None:
            raise
        # Each entrant's work is waited for before the next one's starts.
        raise EntrantFailed(started[0].configuration, error) from error
    return [
        math.inf if entrant in too_large else timing.median_us
        for entrant, timing in zip(entrants, timings, strict=True)
    ]
