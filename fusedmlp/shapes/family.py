"""Shapes of different depths that spend the same parameter budget."""

from collections.abc import Iterable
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
    min_width = whole_number(min_width, "the minimum width")
    multiple = whole_number(multiple, "the width multiple")
    depths = sorted({whole_number(depth, "a depth", most=MAX_DEPTH) for depth in depths})
    if not depths:
        raise InputError("no depth was given; give at least one, such as 1, 2, 4")
    narrowest = -(-min_width // multiple) * multiple
    shapes, rejected = [], []
    for depth in depths:
        width = widest(budget, inputs, outputs, depth)
        if width >= narrowest:
            shapes.append(Shape([inputs, *[width - width % multiple] * depth, outputs]))
        else:
            rejected.append(Rejected(depth, width, _reason(width, min_width, multiple)))
    if not shapes:
        smallest = Shape([inputs, *[narrowest] * depths[0], outputs])
        raise InputError(
            f"no shape of width {narrowest} or more fits a budget of {budget:,}; "
            f"the smallest workable budget is {smallest.parameters:,} parameters, for {smallest}"
        )
    return Family(budget, tuple(shapes), tuple(rejected))


def universal_width(inputs: int, outputs: int) -> int:
    """Narrower ReLU networks miss some L^p functions at any depth (Park et al., 2021)."""
    return max(inputs + 1, outputs)


def _reason(width: int, min_width: int, multiple: int) -> str:
    if width == 0:
        return "even a width of 1 is over the budget"
    if width < min_width:
        return f"width {width} is under the minimum of {min_width}"
    return (
        f"width {width} rounds down to {width - width % multiple} as a multiple of {multiple}, "
        f"under the minimum of {min_width}"
    )
