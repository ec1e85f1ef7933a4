"""What `--to` asks for, and which smaller shapes are tried."""

import math
import numbers
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from fusedmlp.errors import InputError
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.nn.fusing import fuse_quietly
from fusedmlp.selection.candidates import FRIENDLY_MULTIPLE
from fusedmlp.selection.deadline import Deadline, now
from fusedmlp.selection.request import Request
from fusedmlp.selection.scoring import costs
from fusedmlp.selection.settings import Limits, parse_bytes, parse_latency
from fusedmlp.selection.shrinking.original import Original
from fusedmlp.shapes.family import equal_parameter_family, widest
from fusedmlp.shapes.parsing import parse_target
from fusedmlp.shapes.resizing import plan_cut
from fusedmlp.shapes.shape import Shape
from fusedmlp.timing import time_calls
from fusedmlp.wording import duration

_FORMS = "write a share (50%), a count (700k), a size (2MB) or a latency (200us)"
_MOST_SINGLE_CUTS = 3
_FRESH_DEPTHS = (1, 2, 4, 8)
_STEP = 0.75  # of the parameters, from one budget to the next
_SMALLEST_SHARE = 1 / 3  # of the largest cut that fits; other kinds are sought down to there
_MARGIN = 0.95  # the candidates are timed again, and must not fail by chance
_SAFE_MARGIN = 0.75


@dataclass(frozen=True)
class Budget:
    """One of the two is set."""

    parameters: int | None = None
    latency_us: float | None = None


@dataclass(frozen=True)
class Plan:
    """A smaller shape, and for each of its hidden layers the original's that it starts from."""

    name: str
    shape: Shape
    layers: tuple[int, ...] = ()  # counted from 1, as places in `sizes`; none for a fresh start


def read_budget(to: Any, original: Original, element_bytes: int) -> Budget:
    """A size is that of the weights. In Python, a number under 1 is a share."""
    share = isinstance(to, numbers.Real) and 0 < float(to) < 1
    text = f"{to}x" if share else str(to).strip()
    try:
        if re.search(r"[\d.] ?([nuµμm]?s|sec(onds?)?)$", text, re.IGNORECASE):
            return Budget(latency_us=parse_latency(text, "--to"))
        if re.search(r"[kmgt]i?b$", text, re.IGNORECASE):
            parameters = parse_bytes(text, "--to") // element_bytes
        else:
            parameters = parse_target(text, original.parameters)
    except InputError:
        raise InputError(f"cannot read the budget {to!r:.40}; {_FORMS}") from None
    if parameters >= original.parameters:
        raise InputError(
            f"{original} already fits {text}: it has {original.parameters:,} parameters, "
            f"and that allows {parameters:,}"
        )
    if parameters < (least := original.smallest.parameters):
        raise InputError(
            f"{text} allows {parameters:,} parameters, but even {original.smallest} has {least:,}"
        )
    return Budget(parameters)


def plans_for(original: Original, budget: int) -> list[Plan]:
    """Cuts of its chain, or without one a shape of each depth that spends the budget."""
    if original.chain:
        return plans_within(original.chain.shape, budget)
    sizes = budget, original.inputs, original.outputs
    narrowest = min(FRIENDLY_MULTIPLE, widest(*sizes, 1))
    family = equal_parameter_family(*sizes, _FRESH_DEPTHS, min_width=narrowest)
    return [Plan(f"depth {shape.depth}", shape) for shape in family.shapes]


def plans_within(original: Shape, budget: int) -> list[Plan]:
    """Each shape once, under the first name that gives it. All have biases."""
    plans: dict[Shape, Plan] = {}
    for plan in _plans(Shape(original.sizes), budget):
        if plan.shape.parameters <= budget:
            plans.setdefault(plan.shape, plan)
    return list(plans.values())


def _plans(original: Shape, budget: int) -> Iterator[Plan]:
    every = tuple(range(1, original.depth + 1))
    yield Plan("uncut", original, every)  # it may fit, if the module holds more than its chain
    with suppress(InputError):  # no cut of the widths alone is enough
        cut = plan_cut(original, budget)
        if cut.single:
            for width, shape in zip(cut.widths, cut.options[:_MOST_SINGLE_CUTS], strict=False):
                yield Plan(f"cut hidden {width.layer}", shape, every)
        yield Plan("uniform", cut.uniform.shape, every)
        if not cut.single:
            yield from (Plan("no bottleneck", shape, every) for shape in cut.options[1:])
        yield Plan("round widths", _rounded(cut.uniform.shape), every)
    # The first hidden layer always stays: no linear map of the inputs can stand in for it.
    fewer = {"one layer fewer": every[:-1], "half the layers": every[::2], "one layer": every[:1]}
    for name, layers in fewer.items():
        if 0 < len(layers) < len(every):
            shape = Shape([original.sizes[place] for place in (0, *layers, -1)])
            with suppress(InputError):
                fits = shape.parameters <= budget
                yield Plan(name, shape if fits else plan_cut(shape, budget).uniform.shape, layers)


def _rounded(shape: Shape) -> Shape:
    inputs, *hidden, outputs = shape.sizes
    return Shape([inputs, *(n - n % FRIENDLY_MULTIPLE or n for n in hidden), outputs])


@dataclass(frozen=True)
class Timer:
    """Median microseconds, which are infinite where they cannot be measured."""

    original: Original
    x: np.ndarray
    request: Request

    def shapes(self, shapes: Sequence[Shape]) -> dict[Shape, float]:
        deployment, activations = self.request.deployment, self.original.activations
        hurry = Deadline(max(self.request.deadline.at, now() + 1))
        found = dict(costs.measure_costs(shapes, deployment, Limits(), hurry, activations, {}))
        return {shape: (shape in found and found[shape].median_us) or math.inf for shape in shapes}

    def beside(self, shape: Shape) -> tuple[float, float]:
        """The original's and the shape's, timed in turns."""
        if chain := self.original.chain:
            times = self.shapes([plain := Shape(chain.shape.sizes), shape])
            return times[plain], times[shape]
        deployment, teacher = self.request.deployment, self.original.teacher
        device, dtype = deployment.device, resolve_dtype(deployment.dtype)
        if deployment.runtime != "torch" or teacher.like.device != device:
            return math.inf, self.shapes([shape])[shape]
        with torch.random.fork_rng(devices=[]):
            small = self.original.activations.network(shape, "cpu").to(device, dtype)
        fuse_quietly(small)
        rows = torch.tensor(self.x[np.arange(deployment.rows) % len(self.x)], device=device)
        calls = partial(teacher.module, rows.to(teacher.like)), partial(small, rows.to(dtype))
        with teacher.evaluating():
            theirs, own = time_calls(calls, device, costs.DEFAULT_SECONDS)
        return theirs.median_us, own.median_us


def plans_meeting(original: Original, limit_us: float, timer: Timer) -> list[Plan]:
    """The largest of each kind, and a safer one if all of those are near the limit."""
    least, times = original.smallest, {}
    own, times[least] = timer.beside(least)
    if own <= limit_us:
        raise InputError(
            f"{original} already fits {duration(limit_us)}: a call takes {duration(own)}"
        )
    if times[least] > limit_us:
        raise InputError(
            f"nothing fits {duration(limit_us)}: even {least} takes {duration(times[least])}"
        )
    found: dict[str, Plan] = {}
    safe: list[Plan] = []
    budget, largest = original.parameters, 0
    while budget > max(least.parameters, _SMALLEST_SHARE * largest):
        budget = max(int(budget * _STEP), least.parameters)
        plans = plans_for(original, budget)
        times |= timer.shapes([plan.shape for plan in plans if plan.shape not in times])
        for plan in plans:
            if times[plan.shape] <= _MARGIN * limit_us:
                found.setdefault(plan.name, plan)
                largest = max(largest, plan.shape.parameters)
            if times[plan.shape] <= _SAFE_MARGIN * limit_us:
                safe.append(plan)
    kept = [*found.values(), *safe[:1]] or plans_for(original, least.parameters)
    return list({plan.shape: plan for plan in kept}.values())
