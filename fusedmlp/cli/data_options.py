"""The options that say which data to use, shared by the commands that read tables."""

from pathlib import Path
from typing import Annotated, Any

import typer

_PANEL = "Data"


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=_PANEL)


DataFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="[DATA]",
        help="CSV or other text, JSON records, .xlsx, Parquet, or .npz with x and y.",
        show_default=False,
    ),
]
ResultFolder = Annotated[
    Path, typer.Argument(metavar="FOLDER", help="Where `select` or `shrink` saved its result.")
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
Ignore = Annotated[list[str] | None, _option("COLUMN", "Columns to leave out.")]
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
        help="Leave out rows with a gap, an infinity or text in place of a number.",
        rich_help_panel=_PANEL,
    ),
]
Categories = Annotated[
    list[str] | None, _option("COLUMN", "Columns of codes, to be taken as categories.")
]
Test = Annotated[Path | None, _option("FILE", "Test on these rows, not on a share of the data.")]
Group = Annotated[
    str | None, _option("COLUMN", "Keep rows with the same value on one side of the split.")
]
Time = Annotated[str | None, _option("COLUMN", "Train on the earliest rows, test on the latest.")]
Encoding = Annotated[
    str | None, _option("NAME", "Of a text file that is not Unicode, such as cp1251.")
]
Decimal = Annotated[str | None, _option("MARK", "point or comma, where 1.234 could mean either.")]
Dates = Annotated[str | None, _option("ORDER", "dmy, mdy or ymd, where 01/02/03 could mean any.")]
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
