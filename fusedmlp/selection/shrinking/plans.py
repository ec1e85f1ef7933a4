"""What `--to` asks for, and which smaller shapes are tried."""

import numbers
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.selection.shrinking.original import Original
from fusedmlp.selection.units import parse_bytes, parse_latency
from fusedmlp.shapes.family import equal_parameter_family, widest
from fusedmlp.shapes.parsing import parse_target
from fusedmlp.shapes.resizing import plan_cut
from fusedmlp.shapes.shape import Shape

_FORMS = "write a share (50%), a count (700k), a size (2MB) or a latency (200us)"
_MOST_SINGLE_CUTS = 3
_ROUND_MULTIPLE = 16  # the side of a tensor-core tile
_FRESH_DEPTHS = (1, 2, 4, 8)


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
    narrowest = min(_ROUND_MULTIPLE, widest(*sizes, 1))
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
    return Shape([inputs, *(width - width % _ROUND_MULTIPLE or width for width in hidden), outputs])
