"""Which shapes are considered, and in which order."""

import numbers
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.selection.settings import count, optional
from fusedmlp.shapes.family import Family, equal_parameter_family
from fusedmlp.shapes.parsing import parse_counts, parse_shape
from fusedmlp.shapes.shape import MAX_DEPTH, Shape
from fusedmlp.wording import plural

FRIENDLY_MULTIPLE = 16  # the side of a tensor-core tile
# With Adam's state and the saved trials, a larger budget would not fit an ordinary machine.
MAX_PARAMS = 100_000_000
_DEFAULT_PARAMS = 20_000


@dataclass(frozen=True, kw_only=True)
class Space:
    """Without `params` the selector picks the budget.

    `shapes` are the user's own. Without `depths` they are the only candidates.
    """

    params: int | None
    depths: tuple[int, ...] = ()
    min_width: int = 1
    shapes: tuple[Shape, ...] = ()
    ends: tuple[int, int] = (0, 0)  # the inputs and the outputs; 0 until they are known

    def smallest(self) -> Shape:
        if not self.depths:
            raise InputError("--depths is empty; give at least one, such as 1,2,4")
        return Shape([self.ends[0], *[self.min_width] * self.depths[0], self.ends[1]])

    def budget(self) -> int:
        """The user's, else the default, raised where many inputs would leave no choice."""
        roomy = 4 * self.smallest().parameters
        return self.params or min(max(_DEFAULT_PARAMS, roomy), MAX_PARAMS)

    def family(self, budget: int, multiple: int = 1) -> Family:
        widths = {"min_width": self.min_width, "multiple": multiple}
        return equal_parameter_family(budget, *self.ends, self.depths, **widths)

    def friendly(self, budget: int) -> Sequence[Shape]:
        try:
            return self.family(budget, FRIENDLY_MULTIPLE).shapes
        except InputError:  # the budget is too small for any
            return ()

    def candidates(self, budget: int, shrink: int = 4) -> list[Shape]:
        """Exact widths at the budget, then friendly widths at it and at each `shrink`-th below."""
        exact = {shape.depth: shape for shape in self.family(budget).shapes}
        shapes = list(exact.values())
        while friendly := self.friendly(budget):
            # 4,992 wide is no other model than 4,999, and no faster.
            shapes += [s for s in friendly if s.sizes[1] < 0.99 * exact[s.depth].sizes[1]]
            budget //= shrink
        return list(dict.fromkeys([*shapes, self.smallest(), *self.shapes]))

    def __contains__(self, shape: Shape) -> bool:
        return (
            (shape.sizes[0], shape.sizes[-1]) == self.ends
            and shape.bias
            and shape.depth in self.depths
            and min(shape.sizes[1:-1]) >= self.min_width
            and shape.parameters <= (self.params or MAX_PARAMS)
        )

    def check_own_shapes(self) -> None:
        (inputs, outputs), most = self.ends, self.params or MAX_PARAMS
        for shape in self.shapes:
            if not shape.depth or (shape.sizes[0], shape.sizes[-1]) != self.ends:
                meant = Shape([inputs, *(shape.sizes[1:-1] or shape.sizes), outputs])
                raise InputError(
                    f"--shapes {shape} must run from the {plural(inputs, 'input')} through hidden "
                    f"layers to the {plural(outputs, 'output')}, as {typed([meant])} does"
                )
            if shape.parameters > most:
                held = f"{shape.parameters:,} parameters"
                raise InputError(f"--shapes {shape} has {held}, past the limit of {most:,}")


def read_space(
    params: Any, depths: Any, min_width: Any, shapes: Any, inputs: Any, outputs: Any
) -> Space:
    if isinstance(depths, str):
        depths = parse_counts(depths, "depths")
    elif not isinstance(depths, Iterable):
        depths = [depths]
    return Space(
        params=None if params is None else count(params, "--params", most=MAX_PARAMS),
        depths=tuple(sorted({count(depth, "--depths", most=MAX_DEPTH) for depth in depths})),
        min_width=count(min_width, "--min-width"),
        shapes=() if shapes is None else tuple(dict.fromkeys(_shapes(shapes))),
        ends=(optional(count, inputs, "--inputs") or 0, optional(count, outputs, "--outputs") or 0),
    )


def _shapes(given: Any) -> list[Shape]:
    """A Shape, its sizes or its text; or a list of those."""
    if isinstance(given, Shape):
        return [Shape(given.sizes)]
    if isinstance(given, str):
        # Commas and spaces part shapes that are written with dashes, but 1,024 is a number.
        several = re.split(
            r"\s*;\s*|(?<=\d),\s+|(?<=\d),(?!\d{3}\b)|(?<=\d)\s+(?=\d)", given.strip()
        )
        return list(map(parse_shape, several if "-" in given else [given]))
    items = list(given) if isinstance(given, Iterable) else [given]
    if any(isinstance(item, numbers.Number) or item is None for item in items):
        return [Shape(items)]
    return [shape for item in items for shape in _shapes(item)]


def typed(shapes: Iterable[Shape]) -> str:
    return " ".join(str(shape).replace("×", "x") for shape in shapes)


def in_trial_order(shapes: Iterable[Shape], *, deep_first: bool, hurried: bool) -> list[Shape]:
    """The order matters only when time runs short; it never enters the choice."""
    sign = -1 if deep_first else 1
    ordered = sorted(shapes, key=lambda shape: (sign * shape.depth, -shape.parameters, shape.sizes))
    if hurried:  # the cheapest goes first, so that there is a model to ship
        ordered.sort(key=min(ordered, key=lambda shape: shape.parameters).__ne__)
    return ordered
