"""Timing configurations against each other and against PyTorch."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedmlp.errors import InputError
from fusedmlp.execution.derivatives import differentiable
from fusedmlp.execution.orders import Orders
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels import compat
from fusedmlp.timing import time_calls
from fusedmlp.trust import isolation
from fusedmlp.trust.samples import random_sample

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

DEFAULT_SECONDS = 20.0
_MOST_ROWS = 2**18  # enough to fill any GPU
_SECONDS_EACH = 0.025
_MARGIN = 1.05  # a smaller lead may be noise, and a winner is kept for good
_QUEUED_SAMPLES = 5
_LONGEST_LAUNCHING_SECONDS = 0.05  # a full queue makes the host wait for the spin itself
_CYCLES_PER_MICROSECOND = 3000  # more than any GPU's clock


class Times(NamedTuple):
    """Microseconds, for each program and last for PyTorch. Infinite where memory ran out."""

    latencies: list[float]  # until a call's result is ready
    on_device: list[float]  # without the host's share, as in a CUDA graph


class EntrantFailed(RuntimeError):
    def __init__(self, program: "Program", error: RuntimeError) -> None:
        super().__init__(str(error))
        self.program, self.error = program, error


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


def times(
    rows: int,
    programs: Sequence["Program"],
    *lower: "Program",
    guard: Callable[["Program"], AbstractContextManager[object]] = nullcontext,
) -> Times:
    """Each program's first call runs within `guard`, since no check has had this many rows.

    For a call with derivatives, the time is that of a whole training step with a loss on them, and
    `lower` holds the programs of the orders below. Call it through `isolated`.
    """
    call, place = programs[0].call, programs[0].device.tensors
    rows = min(rows, _MOST_ROWS)
    rows += -rows % (call.chain.members or 1)
    sample = random_sample(call, min(rows, 4096), place)
    sample = sample.of_rows(torch.arange(rows, device=place) % len(sample.x))
    x, dy = sample.x, sample.dy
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
    steps = [partial(step, each) for each in entrants]
    try:
        for program in programs:
            with guard(program):
                step(program)
                isolation.wait_for(program.device)
        latencies = [each.median_us for each in time_calls(steps, place, _SECONDS_EACH)]
        on_device = list(map(_queued, steps)) if place.type == "cuda" else latencies
    except RuntimeError as error:
        if started[0] is None:
            raise
        # Each entrant's work is waited for before the next one's starts.
        raise EntrantFailed(started[0], error) from error

    def of_finishers(found: list[float]) -> list[float]:
        return [math.inf if x in too_large else us for x, us in zip(entrants, found, strict=True)]

    return Times(of_finishers(latencies), of_finishers(on_device))


def _queued(step: Callable[[], None]) -> float:
    """The device's microseconds for a step whose launches all wait behind a kernel that spins.

    A real capture could break the work of the program's other threads.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    found, launching = [], 0.0
    for _ in range(_QUEUED_SAMPLES + 1):  # the first shows how long the host takes
        compat.spin(int(2e6 * launching * _CYCLES_PER_MICROSECOND))
        began = perf_counter()
        start.record()
        step()
        end.record()
        launching = min(perf_counter() - began, _LONGEST_LAUNCHING_SECONDS)
        end.synchronize()
        found.append(1e3 * start.elapsed_time(end))
    return min(found)  # a spin that ended too soon only adds time
