"""The options that say which data to use, shared by `select` and `probe`."""

from pathlib import Path
from typing import Annotated

import typer

_PANEL = "Data"

DataFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="[DATA]", help="CSV, TSV, Parquet, or .npz with x and y.", show_default=False
    ),
]
Target = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN",
        help="The column to predict. Repeat it, or use commas, for several.",
        show_default="y, target, label or class",
        rich_help_panel=_PANEL,
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Columns to leave out.", rich_help_panel=_PANEL),
]
Task = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="regression or classification.",
        show_default="from the target",
        rich_help_panel=_PANEL,
    ),
]
DropBadRows = Annotated[
    bool,
    typer.Option(
        "--drop-bad-rows",
        help="Leave out rows with a missing value, an infinity, or text in place of a number.",
        rich_help_panel=_PANEL,
    ),
]
Function = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A built-in target in place of a file: exp, sin-exp, poisson-2d, laplace-3d, "
        "oscillating or rough.",
        show_default="exp",
        rich_help_panel=_PANEL,
    ),
]
