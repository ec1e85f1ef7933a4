"""`fusedmlp count`, `cut` and `shapes`. A shape is typed as one word or several, or is a file."""

import os
import re
from typing import Annotated

import typer

from fusedmlp.errors import InputError
from fusedmlp.reports.console import JsonFlag, print_json, warn
from fusedmlp.reports.count_text import count_record, print_checkpoint, print_shape
from fusedmlp.reports.cut_text import plan_record, print_plan
from fusedmlp.reports.shapes_text import family_record, print_family
from fusedmlp.shapes.family import DEFAULT_DEPTHS, equal_parameter_family
from fusedmlp.shapes.parsing import parse_count, parse_counts, parse_shape, parse_target
from fusedmlp.shapes.resizing import plan_cut, plan_growth
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import dense_chain, tally_shape

_WORDS = (
    "Sizes such as 40-1024-1024-250 or 32-64x16-4; or a safetensors file, a saved state_dict, or "
    "a folder that holds one."
)
_TO = "A share such as 50% or a count such as 700k. Above the size, it shows what growing costs."
_CUT_EXAMPLE = "fusedmlp cut 40-1024-1024-250 --to 50%"

Words = Annotated[
    list[str] | None, typer.Argument(metavar="SHAPE|CHECKPOINT", help=_WORDS, show_default=False)
]
BiasFlag = Annotated[bool, typer.Option("--bias/--no-bias", help="Whether a shape has biases.")]


def count(words: Words = None, bias: BiasFlag = True, as_json: JsonFlag = False) -> None:
    """Count the parameters of an MLP or a checkpoint, layer by layer."""
    text = _joined(words, "fusedmlp count 40-1024-1024-250")
    if shape := _typed_shape(text, bias):
        if as_json:
            return print_json(count_record(tally_shape(shape), shape))
        return print_shape(shape)
    from fusedmlp.counting.checkpoints import count_checkpoint  # a shape need not wait for it

    checkpoint = count_checkpoint(text)
    if not as_json:
        return print_checkpoint(text, checkpoint)
    record = count_record(checkpoint.count, dense_chain(checkpoint.count))
    print_json(record | {"buffers": checkpoint.buffers, "section": checkpoint.section})


def cut(
    words: Words = None,
    to: Annotated[str | None, typer.Option(metavar="TARGET", help=_TO)] = None,
    bias: BiasFlag = True,
    as_json: JsonFlag = False,
) -> None:
    """Find the width to cut so that an MLP meets a parameter budget."""
    shape = shape_or_checkpoint(_joined(words, _CUT_EXAMPLE), bias)
    if to is None:
        raise InputError(f"give a target with --to, as in: {_CUT_EXAMPLE}")
    budget = parse_target(to, shape.parameters)
    plan = plan_cut(shape, budget) if budget < shape.parameters else plan_growth(shape, budget)
    if as_json:
        return print_json(plan_record(plan))
    print_plan(plan)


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


def _joined(words: list[str] | None, example: str) -> str:
    if not words:
        raise InputError(f"give a shape, as in: {example}")
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            raise InputError(f"there is no option {word.partition('=')[0]}; --help lists them")
    if words[-1] == "-":  # all that the shell leaves of an unquoted arrow
        raise InputError("put a shape with arrows in quotes, as in '40 -> 1024 -> 250'")
    return " ".join(words)


def _typed_shape(text: str, bias: bool) -> Shape | None:
    """None if the text is no shape but a path."""
    try:
        return Shape(parse_shape(text).sizes, bias)
    except InputError:
        if not (os.path.exists(text) or re.search(r"[/\\]|\.[A-Za-z]\w+$", text)):
            raise
    if not bias:
        raise InputError("--no-bias is for a shape; a checkpoint is counted as it is")
    return None


def shape_or_checkpoint(text: str, bias: bool = True) -> Shape:
    """The shape that was typed, or that of the MLP in the checkpoint that was named."""
    if shape := _typed_shape(text, bias):
        return shape
    from fusedmlp.counting.checkpoints import count_checkpoint  # a shape need not wait for it

    tally = count_checkpoint(text).count
    if not (shape := dense_chain(tally)):
        raise InputError(
            f"{text} is not an MLP, in which each dense layer feeds the next; "
            "`fusedmlp count` lists its layers, and you can give a part of it as a shape"
        )
    if shape.parameters != tally.parameters:
        warn(
            f"note: {text} has {tally.parameters:,} parameters, but is read as the plain MLP "
            f"{shape}, which has {shape.parameters:,}"
        )
    return shape
