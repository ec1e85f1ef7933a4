"""Named columns as they came from a file or an array, before any cell is judged."""

import difflib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fusedmlp.errors import InputError

MAX_VALUES = 100_000_000
MAX_COLUMNS = 10_000
_LISTED = 100


@dataclass(frozen=True)
class Table:
    """`frame` holds the columns by position, and its index counts rows from 0."""

    source: str
    names: tuple[str, ...]
    frame: pd.DataFrame
    decimal: str = "."
    first_line: int | None = None  # of the first row, where the source is a text file
    notes: tuple[str, ...] = ()

    def where(self, row: int) -> str:
        if self.first_line is None:
            return f"row {row + 1} (index {row})"
        return f"row {row + 1} (line {row + self.first_line})"

    def position(self, name: str, flag: str) -> int:
        """The column that the user means, whatever its spaces and letter case."""
        exact = [place for place, have in enumerate(self.names) if have == name.strip()]
        found = exact or [
            place for place, have in enumerate(self.names) if name_key(have) == name_key(name)
        ]
        if len(found) == 1:
            return found[0]
        if found:
            places = " and ".join(str(place + 1) for place in found)
            raise InputError(
                f"{flag} {name!r} matches columns {places} of {self.source}; rename one"
            )
        close = difflib.get_close_matches(name, self.names, n=1)
        raise InputError(
            f"{flag} {name!r} is not a column of {self.source}"
            + (f" (did you mean {close[0]!r}?)" if close else "")
            + f"; its columns are {listing(self.names, _LISTED)}"
        )


def name_key(name: str) -> str:
    key = "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
    return key.removeprefix("#") or key  # np.savetxt puts one before the first name


def listing(items: Sequence[object], most: int = 5) -> str:
    """Quoted, so that line breaks and terminal codes in a name cannot reach the screen."""
    shown = [repr(item) for item in items]
    if len(shown) > most:
        shown = [*shown[: most - 1], f"... {shown[-1]} ({len(shown):,} in all)"]
    return ", ".join(shown)


def check_size(source: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns, past the limit of {MAX_COLUMNS:,}")
    if rows * columns > MAX_VALUES:
        raise InputError(
            f"{source} is past the limit of {MAX_VALUES:,} values (rows × columns); "
            f"use a sample of at most {MAX_VALUES // columns:,} rows"
        )
