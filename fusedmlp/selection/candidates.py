"""Which shapes are considered, and in which order."""

from collections.abc import Iterable, Sequence

from fusedmlp.errors import InputError
from fusedmlp.selection.settings import DEFAULT_PARAMS, MAX_PARAMS, Space
from fusedmlp.shapes.family import Family, equal_parameter_family
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import plural

FRIENDLY_MULTIPLE = 16  # the side of a tensor-core tile


def smallest_shape(space: Space, inputs: int, outputs: int) -> Shape:
    if not space.depths:
        raise InputError("--depths is empty; give at least one, such as 1,2,4")
    return Shape([inputs, *[space.min_width] * space.depths[0], outputs])


def budget_of(space: Space, inputs: int, outputs: int) -> int:
    """The user's budget, else the default, raised where many inputs would leave no choice."""
    roomy = 4 * smallest_shape(space, inputs, outputs).parameters
    return space.params or min(max(DEFAULT_PARAMS, roomy), MAX_PARAMS)


def family_at(space: Space, budget: int, inputs: int, outputs: int, multiple: int = 1) -> Family:
    return equal_parameter_family(
        budget, inputs, outputs, space.depths, min_width=space.min_width, multiple=multiple
    )


def candidate_shapes(
    space: Space, budget: int, inputs: int, outputs: int, *, shrink: int = 4
) -> list[Shape]:
    """Exact widths at the budget, then friendly widths at it and at each `shrink`-th below."""
    exact = {shape.depth: shape for shape in family_at(space, budget, inputs, outputs).shapes}
    shapes = list(exact.values())
    while friendly := friendly_shapes(space, budget, inputs, outputs):
        # 4,992 wide is no other model than 4,999, and no faster.
        shapes += [s for s in friendly if s.sizes[1] < 0.99 * exact[s.depth].sizes[1]]
        budget //= shrink
    shapes.append(smallest_shape(space, inputs, outputs))
    return list(dict.fromkeys(shapes))


def friendly_shapes(space: Space, budget: int, inputs: int, outputs: int) -> Sequence[Shape]:
    try:
        return family_at(space, budget, inputs, outputs, FRIENDLY_MULTIPLE).shapes
    except InputError:  # the budget is too small for any
        return ()


def belongs(shape: Shape, space: Space, inputs: int, outputs: int) -> bool:
    return (
        (shape.sizes[0], shape.sizes[-1]) == (inputs, outputs)
        and shape.bias
        and shape.depth in space.depths
        and min(shape.sizes[1:-1]) >= space.min_width
        and shape.parameters <= (space.params or MAX_PARAMS)
    )


def check_own_shapes(space: Space, inputs: int, outputs: int) -> None:
    for shape in space.shapes:
        if not shape.depth or (shape.sizes[0], shape.sizes[-1]) != (inputs, outputs):
            meant = Shape([inputs, *(shape.sizes[1:-1] or shape.sizes), outputs])
            raise InputError(
                f"--shapes {shape} must run from the {plural(inputs, 'input')} through hidden "
                f"layers to the {plural(outputs, 'output')}, as {typed([meant])} does"
            )
        if shape.parameters > (most := space.params or MAX_PARAMS):
            raise InputError(
                f"--shapes {shape} has {shape.parameters:,} parameters, past the limit of {most:,}"
            )


def typed(shapes: Iterable[Shape]) -> str:
    return " ".join(str(shape).replace("×", "x") for shape in shapes)


def in_trial_order(shapes: Iterable[Shape], *, deep_first: bool, hurried: bool) -> list[Shape]:
    """The order matters only when time runs short; it never enters the choice."""
    sign = -1 if deep_first else 1
    ordered = sorted(shapes, key=lambda shape: (sign * shape.depth, -shape.parameters, shape.sizes))
    if hurried:  # the cheapest goes first, so that there is a model to ship
        ordered.sort(key=min(ordered, key=lambda shape: shape.parameters).__ne__)
    return ordered
