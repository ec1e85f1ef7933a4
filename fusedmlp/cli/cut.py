"""`fusedmlp cut`: which width to cut to meet a budget, or what growing to one costs."""

from typing import Annotated

import typer

from fusedmlp.cli.counting_arguments import SHAPE_SETTINGS, BiasFlag, joined, shape_or_checkpoint
from fusedmlp.cli.run_options import argument
from fusedmlp.errors import InputError
from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.cut_text import plan_record, print_plan
from fusedmlp.shapes.parsing import parse_target
from fusedmlp.shapes.resizing import plan_cut, plan_growth

CONTEXT_SETTINGS = SHAPE_SETTINGS
_EXAMPLE = "fusedmlp cut 40-1024-1024-250 --to 50%"
_WORDS = "Sizes such as 40-1024-1024-250 or 32-64x16-4, or the checkpoint of an MLP."
_TO = "A share such as 50% or a count such as 700k. Above the size, it shows what growing costs."


def cut(
    words: Annotated[list[str] | None, argument("SHAPE|CHECKPOINT", _WORDS)] = None,
    to: Annotated[str | None, typer.Option(metavar="TARGET", help=_TO)] = None,
    bias: BiasFlag = True,
    as_json: JsonFlag = False,
) -> None:
    """Find the width to cut so that an MLP meets a parameter budget."""
    shape = shape_or_checkpoint(joined(words, _EXAMPLE), bias)
    if to is None:
        raise InputError(f"give a target with --to, as in: {_EXAMPLE}")
    budget = parse_target(to, shape.parameters)
    plan = plan_cut(shape, budget) if budget < shape.parameters else plan_growth(shape, budget)
    if as_json:
        return print_json(plan_record(plan))
    print_plan(plan)
