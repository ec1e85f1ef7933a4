"""The options that say which data to use, shared by the commands that read tables."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fusedmlp.cli.run_options import Shared, flag, option, text_option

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
Encoding = Annotated[
    str | None, option("Data", "NAME", "Of a text file that is not Unicode, such as cp1251.")
]
Decimal = Annotated[
    str | None, option("Data", "MARK", "point or comma, where 1.234 could mean either.")
]
Dates = Annotated[
    str | None, option("Data", "ORDER", "dmy, mdy or ymd, where 01/02/03 could mean any.")
]
_FUNCTIONS = "exp, sin-exp, poisson-2d, laplace-3d, oscillating or rough"
Function = Annotated[
    str | None,
    option("Data", "NAME", f"A built-in target in place of a file: {_FUNCTIONS}.", "exp"),
]


def _columns(text: str, default: str | bool = True) -> Any:
    return Annotated[list[str] | None, option("Data", "COLUMN", text, default)]


_TARGET = "The column to predict. Repeat it, or use commas, for several."
_DROP = "Leave out rows with a gap, an infinity or text in place of a number."
_AS_NUMBERS = "Make each column one input as it stands: no dates, categories or gaps."
_GROUP = "Keep rows with the same value on one side of the split."
_TIME = "Train on the earliest rows, test on the latest."
# One for each field of `TableOptions`.
TABLE: Shared = {
    "target": (_columns(_TARGET, "y, target, label or class"), None),
    "ignore": (_columns("Columns to leave out."), None),
    "categories": (_columns("Columns of codes, to be taken as categories."), None),
    "as_numbers": (Annotated[bool, flag("Data", "--as-numbers", _AS_NUMBERS)], False),
    "task": (text_option("Data", "NAME", "regression or classification.", "from the target"), None),
    "drop_bad_rows": (Annotated[bool, flag("Data", "--drop-bad-rows", _DROP)], False),
    "test": (text_option("Data", "FILE", "Test on these rows, not on a share of the data."), None),
    "group": (text_option("Data", "COLUMN", _GROUP), None),
    "time": (text_option("Data", "COLUMN", _TIME), None),
    "encoding": (Encoding, None),
    "decimal": (Decimal, None),
    "dates": (Dates, None),
}
