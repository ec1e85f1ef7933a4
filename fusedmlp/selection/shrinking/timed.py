"""The largest cuts that meet a latency, found by timing ever smaller ones."""

from collections.abc import Callable, Sequence

from fusedmlp.errors import InputError
from fusedmlp.selection.shrinking.plans import Plan, plans_within, smallest
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import duration

# Median microseconds for each shape; infinite where it could not be measured.
Timer = Callable[[Sequence[Shape]], dict[Shape, float]]

_STEP = 0.75  # of the parameters, from one budget to the next
_SMALLEST_SHARE = 1 / 3  # of the largest cut that fits; other kinds are sought down to there
_MARGIN = 0.95  # the candidates are timed again, and must not fail by chance
_SAFE_MARGIN = 0.75


def plans_meeting(original: Shape, limit_us: float, timer: Timer) -> list[Plan]:
    """The largest of each kind, and a safer one if all of those are near the limit."""
    plain, least = Shape(original.sizes), smallest(original)
    times = timer([plain, least])
    if times[plain] <= limit_us:
        raise InputError(
            f"{original} already fits {duration(limit_us)}: a call takes {duration(times[plain])}"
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
        plans = plans_within(original, budget)
        times |= timer([plan.shape for plan in plans if plan.shape not in times])
        for plan in plans:
            if times[plan.shape] <= _MARGIN * limit_us:
                found.setdefault(plan.name, plan)
                largest = max(largest, plan.shape.parameters)
            if times[plan.shape] <= _SAFE_MARGIN * limit_us:
                safe.append(plan)
    kept = [*found.values(), *safe[:1]] or plans_within(original, least.parameters)
    return list({plan.shape: plan for plan in kept}.values())
