"""Shapes of different depths that spend the same parameter budget."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import isqrt

from fusedmlp.errors import InputError
from fusedmlp.shapes.shape import MAX_DEPTH, Shape, whole_number

DEFAULT_DEPTHS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Rejected:
    """A depth left out of a family, with the widest layers that the budget allowed it."""

    depth: int
    width: int
    reason: str


@dataclass(frozen=True)
class Family:
    """Both tuples run from shallow to deep."""

    budget: int
    shapes: tuple[Shape, ...]
    rejected: tuple[Rejected, ...]


def uniform(inputs: int, width: int, depth: int, outputs: int) -> Shape:
    return Shape([inputs, *[width] * whole_number(depth, "a depth", most=MAX_DEPTH), outputs])


def widest(budget: int, inputs: int, outputs: int, depth: int) -> int:
    """The largest equal width of `depth` hidden layers within the budget; 0 if none fits."""
    budget = whole_number(budget, "the parameter budget")
    inputs = whole_number(inputs, "inputs")
    outputs = whole_number(outputs, "outputs")
    depth = whole_number(depth, "a depth", most=MAX_DEPTH)
    # The count is (depth - 1)·w² + linear·w + outputs.
    linear = inputs + outputs + depth
    spare = max(budget - outputs, 0)
    if depth == 1:
        return spare // linear
    return (isqrt(linear**2 + 4 * (depth - 1) * spare) - linear) // (2 * (depth - 1))


def equal_parameter_family(
    budget: int,
    inputs: int,
    outputs: int,
    depths: Iterable[int] = DEFAULT_DEPTHS,
    *,
    min_width: int = 16,
    multiple: int = 1,
) -> Family:
    """For each depth, the widest shape within the budget whose width `multiple` divides."""
    budget = whole_number(budget, "the parameter budget")
    widths = {depth: widest(budget, inputs, outputs, depth) for depth in checked_depths(depths)}
    return family_of(
        budget,
        widths,
        lambda width, depth: uniform(inputs, width, depth, outputs),
        whole_number(min_width, "the minimum width"),
        whole_number(multiple, "the width multiple"),
    )


def checked_depths(depths: Iterable[int]) -> list[int]:
    if not (checked := {whole_number(depth, "a depth", most=MAX_DEPTH) for depth in depths}):
        raise InputError("no depth was given; give at least one, such as 1, 2, 4")
    return sorted(checked)


def family_of(
    budget: int,
    widths: dict[int, int],
    build: Callable[[int, int], Shape],
    min_width: int,
    multiple: int,
    extra: Callable[[Shape], int] = lambda shape: 0,
) -> Family:
    """`widths` has the most that each depth can afford, with its `extra` parameters."""
    narrowest = -(-min_width // multiple) * multiple
    shapes, rejected = [], []
    for depth, width in widths.items():
        if width >= narrowest:
            shapes.append(build(width - width % multiple, depth))
        else:
            rejected.append(Rejected(depth, width, _reason(width, min_width, multiple)))
    if not shapes:
        smallest = build(narrowest, min(widths))
        least = smallest.parameters + extra(smallest)
        raise InputError(
            f"no shape of width {narrowest} or more fits a budget of {budget:,}; "
            f"the smallest workable budget is {least:,} parameters, for {smallest}"
        )
    return Family(budget, tuple(shapes), tuple(rejected))


def universal_width(inputs: int, outputs: int) -> int:
    """Narrower ReLU networks miss some L^p functions at any depth (Park et al., 2021)."""
    return max(inputs + 1, outputs)


def _reason(width: int, min_width: int, multiple: int) -> str:
    if width == 0:
        return "even a width of 1 is over the budget"
    rounds = f"rounds down to {width - width % multiple} as a multiple of {multiple},"
    return f"width {width} {'is' if width < min_width else rounds} under the minimum of {min_width}"
