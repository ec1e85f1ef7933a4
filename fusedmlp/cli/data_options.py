"""The options that say which data to use, shared by the commands that read tables."""

from pathlib import Path
from typing import Annotated

from fusedmlp.cli.run_options import Shared, argument, flags, lists, option, texts

_FILES = "CSV or other text, JSON records, .xlsx, Parquet, or .npz with x and y."
DataFile = Annotated[Path | None, argument("[DATA]", _FILES)]
ResultFolder = Annotated[Path, argument("FOLDER", "Where `select` or `shrink` saved its result.")]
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
FUNCTION = texts(
    "Data", function=("NAME", f"A built-in target in place of a file: {_FUNCTIONS}.", "exp")
)
_TARGET = "The column to predict. Repeat it, or use commas, for several."
_AS_NUMBERS = "Make each column one input as it stands: no dates, categories or gaps."
_DROP = "Leave out rows with a gap, an infinity or text in place of a number."
# One for each field of `TableOptions`.
TABLE: Shared = {
    **lists("Data", target=("COLUMN", _TARGET, "y, target, label or class")),
    **lists("Data", ignore=("COLUMN", "Columns to leave out.")),
    **lists("Data", categories=("COLUMN", "Columns of codes, to be taken as categories.")),
    **flags("Data", as_numbers=_AS_NUMBERS),
    **texts("Data", task=("NAME", "regression or classification.", "from the target")),
    **flags("Data", drop_bad_rows=_DROP),
    **texts("Data", test=("FILE", "Test on these rows, not on a share of the data.")),
    **texts("Data", group=("COLUMN", "Keep rows with the same value on one side of the split.")),
    **texts("Data", time=("COLUMN", "Train on the earliest rows, test on the latest.")),
    "encoding": (Encoding, None),
    "decimal": (Decimal, None),
    "dates": (Dates, None),
}
