"""What `fusedmlp cut` prints."""

from fractions import Fraction
from typing import Any

from fusedmlp.reports.counting import say, shape_record, show_table
from fusedmlp.shapes.resizing import CutPlan, GrowthPlan, Scaled, Width
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import percent
from fusedmlp.wording import plural

_MOST_ROWS = 6
_HEADERS = "shape", ">parameters", ">size"  # of `_cells`


def print_plan(plan: CutPlan | GrowthPlan) -> None:
    shape, budget = plan.shape, plan.budget
    say(
        f"{shape} has {shape.parameters:,} parameters. "
        f"The target is {budget:,} ({_size(budget, shape)}).",
        "",
    )
    if isinstance(plan, GrowthPlan):
        return _show_growth(plan)
    if plan.single:
        _show_single_cuts(plan)
    else:
        _show_wider_cuts(plan)
    _warn_of_bottlenecks(plan)
    _show_reasons(plan)


def _show_single_cuts(plan: CutPlan) -> None:
    shape, best = plan.shape, plan.widths[0]
    fitting = [width for width in plan.widths if width.fitted]
    rows = [
        [*_change(width), percent(width.fitted, width.current), *_cells(option, shape)]
        for width, option in zip(fitting[:_MOST_ROWS], plan.options, strict=False)
    ]
    show_table(["cut", "width", ">keeps", *_HEADERS], rows)
    say(f"Best: cut hidden width {best.layer} from {best.current} to {best.fitted}.")
    if len(fitting) > _MOST_ROWS:
        say(f"{len(fitting) - _MOST_ROWS:,} more single cuts fit, none of them better.")
    if plan.rounded:
        verdicts = [_round_verdict(option, best.layer, plan) for option in plan.rounded]
        say(f"Nearest round width: {'; '.join(verdicts)}.")
    say("")


def _round_verdict(option: Shape, layer: int, plan: CutPlan) -> str:
    if option.parameters <= plan.budget:
        verdict = "within the target"
    else:
        verdict = "just over" if 20 * option.parameters <= 21 * plan.budget else "over the target"
    if plan.bottleneck(option) and not plan.bottleneck(plan.options[0]):
        verdict += ", but a bottleneck"
    size = _size(option.parameters, plan.shape)
    return f"{option.sizes[layer]} gives {size} ({option.parameters:,}), {verdict}"


def _show_wider_cuts(plan: CutPlan) -> None:
    shape = plan.shape
    best = max(plan.widths, key=lambda width: (width.current - 1) * width.unit_cost)
    say(
        f"No single cut is enough: even hidden width {best.layer} at 1 leaves "
        f"{_left_at_one(best, shape):,} parameters. Cut several widths:",
        "",
    )
    labels = [f"every width × {_factor(plan.uniform.factor)}", "every width, but no bottleneck"]
    rows = [[labels[place], *_cells(option, shape)] for place, option in enumerate(plan.options)]
    show_table(["cut", *_HEADERS], rows)


def _warn_of_bottlenecks(plan: CutPlan) -> None:
    narrow = [option for option in plan.options[:_MOST_ROWS] if plan.bottleneck(option)]
    if not narrow:
        return
    others = f", and {plural(len(narrow) - 1, 'other cut')} in the table too" if narrow[1:] else ""
    say(
        f"Warning: {narrow[0]} has a bottleneck{others}: "
        f"{plural(plan.bottleneck(narrow[0]) or 0, 'unit')} before {plan.shape.sizes[-1]} outputs. "
        "`fusedmlp shrink` makes the smaller model and measures its accuracy.",
        "",
    )


def _show_reasons(plan: CutPlan) -> None:
    shape = plan.shape
    reasons = [
        f"The input and output sizes, {shape.sizes[0]} and {shape.sizes[-1]}, belong to the task."
    ]
    if plan.single:
        best = plan.widths[0].ratio
        losers = [width for width in plan.widths if width.ratio < best]
        reasons += [_why_it_loses(width, plan) for width in losers[:3]]
    tempting = plan.proportional.shape
    if shape.depth > 1 and 10 * tempting.parameters < 9 * plan.uniform.shape.parameters:
        factor = _factor(plan.proportional.factor)
        action = "Halving every width" if factor == "0.5" else f"Scaling every width by {factor}"
        reasons.append(
            f"{action} overshoots to {percent(tempting.parameters, shape.parameters)} "
            f"({tempting}): a layer between two hidden widths shrinks on both sides."
        )
    say("Why not the others:", *(f"- {reason}" for reason in reasons))
    if plan.single and shape.depth > 1:
        narrow = ", a bottleneck" if plan.bottleneck(plan.uniform.shape) else ""
        scaled, parameters, size = _cells(plan.uniform.shape, shape)
        scaling = f"{_factor(plan.uniform.factor)}: {scaled}, {parameters} parameters ({size})"
        say("", f"The uniform scale that meets the target is {scaling}{narrow}.")


def _why_it_loses(width: Width, plan: CutPlan) -> str:
    shape, best = plan.shape, plan.widths[0]
    # A width sizes the layers on both its sides. Blame the smaller one that the best cut lacks.
    own = {width.layer, width.layer + 1} - {best.layer, best.layer + 1}
    layers = shape.layers
    number = min(sorted(own), key=lambda number: layers[number - 1].parameters)
    name = {1: "the first layer", len(layers): "the last layer"}.get(number, f"layer {number}")
    cause = f"{name} holds only {percent(layers[number - 1].parameters, shape.parameters)}"
    if width.current * width.unit_cost >= best.current * best.unit_cost:
        cause = "it has too few units to cut finely"
    if not width.fitted:
        left = _size(_left_at_one(width, shape), shape)
        return f"Hidden width {width.layer} leaves {left} even at 1 unit: {cause}."
    return (
        f"Hidden width {width.layer} must fall to {percent(width.fitted, width.current)}, "
        f"not {percent(best.fitted, best.current)}: {cause}."
    )


def _show_growth(plan: GrowthPlan) -> None:
    shape = plan.shape
    spare = plan.budget - shape.parameters
    room = f"there is room for {spare:,} more" if spare else "it meets the target exactly"
    say(f"Nothing needs cutting: {room}.", "")
    growing = [width for width in plan.widths if width.ratio > 1][:_MOST_ROWS]
    rows = [
        [*_change(width), *_cells(option, shape)]
        for width, option in zip(growing, plan.options, strict=False)
    ]
    if shape.depth > 1 and plan.uniform.shape != shape:
        factor = f"× {_factor(plan.uniform.factor)}"
        rows.append(["every width", factor, *_cells(plan.uniform.shape, shape)])
    if plan.deeper in plan.options:
        rows.append(["one more layer", str(plan.deeper.sizes[-2]), *_cells(plan.deeper, shape)])
    if rows:
        show_table(["grow", "width", *_HEADERS], rows)
    if deeper := plan.deeper:
        verdict = "within" if deeper.parameters <= plan.budget else "over"
        say(
            f"One more layer of {deeper.sizes[-2]} adds {deeper.parameters - shape.parameters:,}, "
            f"for {deeper.parameters:,} in all: {verdict} the target."
        )
    for width in sorted(plan.widths[:_MOST_ROWS], key=lambda width: width.layer):
        say(f"One more unit in hidden width {width.layer} adds {width.unit_cost:,}.")


def _change(width: Width) -> list[str]:
    return [f"hidden {width.layer}", f"{width.current} → {width.fitted}"]


def _cells(option: Shape, original: Shape) -> list[str]:
    return [str(option), f"{option.parameters:,}", _size(option.parameters, original)]


def _left_at_one(width: Width, shape: Shape) -> int:
    return shape.parameters - (width.current - 1) * width.unit_cost


def _size(parameters: int, original: Shape) -> str:
    return percent(parameters, original.parameters, 1)


def _factor(factor: Fraction) -> str:
    return f"{float(factor):,.0f}" if factor >= 100 else f"{float(factor):.3g}"


def plan_record(plan: CutPlan | GrowthPlan) -> dict[str, Any]:
    def record(option: Shape) -> dict[str, Any]:
        parameters = option.parameters
        facts = {"share": parameters / plan.shape.parameters, "fits": parameters <= plan.budget}
        narrow = isinstance(plan, CutPlan) and plan.bottleneck(option) is not None
        return shape_record(option) | facts | {"bottleneck": narrow}

    def scaled(scaling: Scaled) -> dict[str, Any]:
        return record(scaling.shape) | {"factor": float(scaling.factor)}

    document = shape_record(plan.shape) | {
        "target": plan.budget,
        "direction": "cut" if isinstance(plan, CutPlan) else "grow",
        "options": [record(option) for option in plan.options],
        "uniform": scaled(plan.uniform),
        "widths": [vars(width) for width in plan.widths],
    }
    if isinstance(plan, GrowthPlan):
        return document | {"deeper": plan.deeper and record(plan.deeper)}
    return document | {
        "single": plan.single,
        "rounded": [record(option) for option in plan.rounded],
        "proportional": scaled(plan.proportional),
    }
