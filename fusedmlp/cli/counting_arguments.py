"""A shape on the command line, quoted or as separate words."""

import re
from typing import Annotated

import typer

from fusedmlp.errors import InputError
from fusedmlp.shapes.parsing import parse_shape
from fusedmlp.shapes.shape import Shape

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


def typed_shape(text: str, bias: bool) -> Shape:
    return Shape(parse_shape(text).sizes, bias)
