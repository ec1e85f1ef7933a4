"""`fusedmlp shapes`: MLPs of different depths that spend the same parameter budget."""

from typing import Annotated

import typer

from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.shapes_text import family_record, print_family
from fusedmlp.shapes.family import DEFAULT_DEPTHS, equal_parameter_family
from fusedmlp.shapes.parsing import parse_count, parse_counts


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
        return print_json(family_record(family))
    print_family(family_record(family))
