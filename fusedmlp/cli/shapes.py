"""`fusedmlp shapes`: MLPs of different depths that spend the same parameter budget."""

from typing import Annotated, Any

import typer

from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.counting import aspect, say, shape_record, show_table
from fusedmlp.shapes.family import DEFAULT_DEPTHS, Family, equal_parameter_family, universal_width
from fusedmlp.shapes.parsing import parse_count, parse_counts
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import percent
from fusedmlp.wording import plural


def shapes(
    inputs: Annotated[str, typer.Option(metavar="N", help="Input features.")],
    outputs: Annotated[str, typer.Option(metavar="N", help="Outputs.")],
    params: Annotated[
        str, typer.Option(metavar="BUDGET", help="Parameters, such as 20000, 20k or 1.35M.")
    ],
    depths: Annotated[
        str, typer.Option(metavar="LIST", help="Numbers of hidden layers.")
    ] = ",".join(map(str, DEFAULT_DEPTHS)),
    min_width: Annotated[str, typer.Option(metavar="N", help="Reject narrower shapes.")] = "16",
    multiple: Annotated[
        str, typer.Option(metavar="N", help="Round widths down to a multiple of this.")
    ] = "1",
    as_json: JsonFlag = False,
) -> None:
    """List the widest MLP within a parameter budget at each depth."""
    family = equal_parameter_family(
        parse_count(params),
        parse_count(inputs, "number of inputs"),
        parse_count(outputs, "number of outputs"),
        parse_counts(depths, "depths"),
        min_width=parse_count(min_width, "minimum width"),
        multiple=parse_count(multiple, "width multiple"),
    )
    if as_json:
        print_json(_document(family))
    else:
        _show(family)


def _show(family: Family) -> None:
    inputs, *_, outputs = family.shapes[0].sizes
    say(
        f"{plural(inputs, 'input')}, {plural(outputs, 'output')}, "
        f"at most {family.budget:,} parameters",
        "",
    )
    show_table(
        ["shape", ">width", ">depth", ">aspect ratio", ">parameters", ">of budget", ""],
        [
            [
                str(shape),
                str(shape.sizes[1]),
                str(shape.depth),
                aspect(shape.sizes[1] / shape.depth),
                f"{shape.parameters:,}",
                percent(shape.parameters, family.budget, 1),
                "" if _is_universal(shape) else "*",
            ]
            for shape in family.shapes
        ],
    )
    say("Depth counts hidden layers. The aspect ratio is width / depth.")
    if not all(map(_is_universal, family.shapes)):
        say(
            f"* Under a width of {universal_width(inputs, outputs)}, a ReLU network cannot "
            "approximate every function of these inputs and outputs, however deep it is. "
            "It may still fit yours."
        )
    for rejected in family.rejected:
        say(f"Depth {rejected.depth} is rejected: {rejected.reason}.")


def _is_universal(shape: Shape) -> bool:
    return shape.sizes[1] >= universal_width(shape.sizes[0], shape.sizes[-1])


def _document(family: Family) -> dict[str, Any]:
    return {
        "budget": family.budget,
        "shapes": [
            shape_record(shape)
            | {
                "width": shape.sizes[1],
                "depth": shape.depth,
                "aspect_ratio": shape.sizes[1] / shape.depth,
                "share": shape.parameters / family.budget,
                "universal": _is_universal(shape),
            }
            for shape in family.shapes
        ],
        "rejected": [vars(rejected) for rejected in family.rejected],
    }
