"""What all commands share in how they print."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console

JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print one JSON object and nothing else on standard output.")
]


def console(*, stderr: bool = False) -> Console:
    """A console that prints names and labels as they are, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
