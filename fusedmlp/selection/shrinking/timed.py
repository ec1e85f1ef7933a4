"""Timing the original beside smaller shapes, and the largest of those that meet a latency."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fusedmlp.errors import InputError
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.nn.fusing import fuse_quietly
from fusedmlp.selection.deadline import Deadline, now
from fusedmlp.selection.request import Request
from fusedmlp.selection.scoring import costs
from fusedmlp.selection.settings import Limits
from fusedmlp.selection.shrinking.original import Original
from fusedmlp.selection.shrinking.plans import Plan, plans_for
from fusedmlp.shapes.shape import Shape
from fusedmlp.timing import time_calls
from fusedmlp.wording import duration

_STEP = 0.75  # of the parameters, from one budget to the next
_SMALLEST_SHARE = 1 / 3  # of the largest cut that fits; other kinds are sought down to there
_MARGIN = 0.95  # the candidates are timed again, and must not fail by chance
_SAFE_MARGIN = 0.75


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
