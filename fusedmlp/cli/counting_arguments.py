"""A shape on the command line: quoted, as separate words, or as a checkpoint."""

import os
import re
import sys
from typing import Annotated

import typer

from fusedmlp.errors import InputError
from fusedmlp.reports.console import visible
from fusedmlp.shapes.parsing import parse_shape
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import dense_chain

# So that `->` and `-5` reach the shape parser, which says what is wrong with them.
SHAPE_SETTINGS = {"ignore_unknown_options": True}

BiasFlag = Annotated[bool, typer.Option("--bias/--no-bias", help="Whether a shape has biases.")]


def joined(words: list[str] | None, example: str) -> str:
    if not words:
        raise InputError(f"give a shape, as in: {example}")
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            raise InputError(f"there is no option {word.partition('=')[0]}; --help lists them")
    if words[-1] == "-":  # all that the shell leaves of an unquoted arrow
        raise InputError("put a shape with arrows in quotes, as in '40 -> 1024 -> 250'")
    return " ".join(words)


def typed_shape(text: str, bias: bool) -> Shape | None:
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
    if shape := typed_shape(text, bias):
        return shape
    from fusedmlp.counting.checkpoints import count_checkpoint  # a shape need not wait for it

    tally = count_checkpoint(text).count
    if not (shape := dense_chain(tally)):
        raise InputError(
            f"{text} is not an MLP, in which each dense layer feeds the next; "
            "`fusedmlp count` lists its layers, and you can give a part of it as a shape"
        )
    if shape.parameters != tally.parameters:
        note = (
            f"note: {text} has {tally.parameters:,} parameters, but is read as the plain MLP "
            f"{shape}, which has {shape.parameters:,}"
        )
        print(visible(note), file=sys.stderr)
    return shape
