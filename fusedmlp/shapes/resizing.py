"""Fitting an MLP to another parameter budget: which width to cut, or what growing costs."""

from dataclasses import dataclass
from fractions import Fraction

from fusedmlp.errors import InputError
from fusedmlp.shapes.family import widest
from fusedmlp.shapes.shape import MAX_DEPTH, Shape, whole_number

# Each option holds every size, so a very deep network would otherwise need depth² numbers.
MAX_OPTIONS = 64


@dataclass(frozen=True)
class Width:
    """One hidden width, and the most it can be if it alone changes."""

    layer: int  # counted from 1, which makes it the index into `sizes`
    current: int
    unit_cost: int  # parameters per unit: its weights in, its bias and its weights out
    fitted: int  # 0 if even one unit is over the budget

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.fitted, self.current)


@dataclass(frozen=True)
class Scaled:
    """Every hidden width times one factor."""

    factor: Fraction
    shape: Shape


@dataclass(frozen=True)
class CutPlan:
    shape: Shape
    budget: int
    options: tuple[Shape, ...]  # within the budget, best first; never empty
    widths: tuple[Width, ...]  # every hidden width, best to cut first
    rounded: tuple[Shape, ...]  # the best cut at round widths, nearest first; may be over
    uniform: Scaled  # the largest factor within the budget
    proportional: Scaled  # the tempting factor, budget / parameters

    @property
    def single(self) -> bool:
        """Whether the options cut one width each. If not, no single cut is enough."""
        return self.widths[0].fitted > 0

    def bottleneck(self, option: Shape) -> int | None:
        """The narrowest width that `option` cuts to below the number of outputs, if any."""
        pairs = zip(option.sizes, self.shape.sizes, strict=True)
        return min((new for new, old in pairs if new < min(old, option.sizes[-1])), default=None)


@dataclass(frozen=True)
class GrowthPlan:
    shape: Shape
    budget: int
    options: tuple[Shape, ...]  # within the budget: single widths as ranked, then `deeper`
    widths: tuple[Width, ...]  # every hidden width, the one that can grow most first
    uniform: Scaled
    deeper: Shape | None  # with one more layer; may be over. None at the depth limit


def plan_cut(shape: Shape, budget: int) -> CutPlan:
    """Rank the cuts that meet `budget`: the best keeps the most of the width that it cuts."""
    budget = whole_number(budget, "the parameter budget")
    _check_cuttable(shape, budget)
    widths = _ranked_widths(shape, budget)
    uniform = _uniform(shape, budget)
    if (best := widths[0]).fitted:
        options = [_resized(shape, w.layer, w.fitted) for w in widths[:MAX_OPTIONS] if w.fitted]
        rounded = [_resized(shape, best.layer, width) for width in _round_widths(best)]
    else:
        options, rounded = [uniform.shape], []
        # Scaling starves a layer that was narrow already, so offer to spare it too.
        floor = shape.sizes[-1]
        if _scaled(shape, Fraction(0), floor).parameters <= budget:
            options.append(_uniform(shape, budget, floor).shape)
    share = Fraction(budget, shape.parameters)
    hidden = [max(round(width * share), 1) for width in shape.sizes[1:-1]]
    proportional = Scaled(share, _with_hidden(shape, hidden))
    distinct = tuple(dict.fromkeys(options))
    return CutPlan(shape, budget, distinct, widths, tuple(rounded), uniform, proportional)


def plan_growth(shape: Shape, budget: int) -> GrowthPlan:
    """What more width, or one more layer, costs, and how much of it `budget` pays for."""
    budget = whole_number(budget, "the parameter budget", least=shape.parameters)
    widths = _ranked_widths(shape, budget)
    options = [_resized(shape, w.layer, w.fitted) for w in widths[:MAX_OPTIONS] if w.ratio > 1]
    deeper = _deeper(shape, budget)
    if deeper and deeper.parameters <= budget:
        options.append(deeper)
    return GrowthPlan(shape, budget, tuple(options), widths, _uniform(shape, budget), deeper)


def _check_cuttable(shape: Shape, budget: int) -> None:
    if budget >= shape.parameters:
        raise InputError(f"{shape} already fits {budget:,}: it has {shape.parameters:,} parameters")
    if not shape.depth:
        raise InputError(
            f"{shape} has no hidden width to cut, and its inputs and outputs belong to the task; "
            "give a shape with hidden layers, such as 40-1024-1024-250"
        )
    smallest = _scaled(shape, Fraction(0)).parameters
    if budget < smallest:
        raise InputError(
            f"no cut reaches a budget of {budget:,}: with every hidden width at 1 there are "
            f"still {smallest:,} parameters, so give a target of {smallest:,} or more"
        )


def _ranked_widths(shape: Shape, budget: int) -> tuple[Width, ...]:
    sizes, spare = shape.sizes, budget - shape.parameters
    widths = []
    for layer in range(1, len(sizes) - 1):
        cost = sizes[layer - 1] + shape.bias + sizes[layer + 1]
        widths.append(Width(layer, sizes[layer], cost, max(sizes[layer] + spare // cost, 0)))
    # The ratio, as an integer fine enough to order any two: sorting Fractions is slow.
    grain = max(sizes) ** 2
    # Among equal ratios, the width that carries more parameters came closer to a better one.
    return tuple(
        sorted(widths, key=lambda w: (-(w.fitted * grain // w.current), -w.current * w.unit_cost))
    )


def _round_widths(width: Width) -> list[int]:
    """The nearest round width that is still a cut, and the one below if that is over."""
    # Four round widths to each doubling (256, 320, 384, 448, 512), all multiples of 8.
    step = max(8, (1 << width.fitted.bit_length()) // 8)
    below = width.fitted - width.fitted % step
    above = below + step
    if above - width.fitted < width.fitted - below and above < width.current:
        return [above, below] if below else [above]
    return [below] if 0 < below < width.fitted else []


def _uniform(shape: Shape, budget: int, floor: int = 1) -> Scaled:
    if not shape.depth:
        return Scaled(Fraction(1), shape)
    hidden = shape.sizes[1:-1]
    most = max(hidden)
    grain = most**2  # two factors at which some width changes are at least 1/grain apart
    low, high = 0, budget * most + 1  # in grains; past that, the widest layer alone is over
    while high - low > 1:
        middle = (low + high) // 2
        fits = _scaled(shape, Fraction(middle, grain), floor).parameters <= budget
        low, high = (middle, high) if fits else (low, middle)
    # Name the least factor that gives these widths, so that 1024 → 512 reads as 1/2.
    factor = max(Fraction(width * low // grain, width) for width in set(hidden))
    return Scaled(factor, _scaled(shape, factor, floor))


def _scaled(shape: Shape, factor: Fraction, floor: int = 1) -> Shape:
    hidden = shape.sizes[1:-1]
    new = {width: max(int(width * factor), min(width, floor)) for width in set(hidden)}
    return _with_hidden(shape, [new[width] for width in hidden])


def _deeper(shape: Shape, budget: int) -> Shape | None:
    if shape.depth == MAX_DEPTH:
        return None
    if shape.depth:
        return _with_hidden(shape, [*shape.sizes[1:-1], shape.sizes[-2]])
    inputs, outputs = shape.sizes
    width = widest(budget, inputs, outputs, 1) if shape.bias else budget // (inputs + outputs)
    return _with_hidden(shape, [max(width, 1)])


def _resized(shape: Shape, layer: int, width: int) -> Shape:
    return Shape([*shape.sizes[:layer], width, *shape.sizes[layer + 1 :]], shape.bias)


def _with_hidden(shape: Shape, hidden: list[int]) -> Shape:
    return Shape([shape.sizes[0], *hidden, shape.sizes[-1]], shape.bias)
