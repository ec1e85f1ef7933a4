"""Named columns as they came from a file or an array, before any cell is judged."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fusedmlp.errors import InputError
from fusedmlp.wording import byte_size, plural

MAX_VALUES = 100_000_000
MAX_COLUMNS = 10_000
MAX_TEXT_BYTES = 2 * 10**9
DATE_ORDERS = ("dmy", "mdy", "ymd")
_LISTED = 100


class NoSuchColumn(InputError):
    """An option names a column that the table lacks."""


@dataclass(frozen=True, kw_only=True)
class Form:
    """What the user has said about a file. The `wanted` names help to find its header."""

    wanted: tuple[str, ...] = ()
    named: bool = False  # whether they once stood in a header, and are not just positions
    levels: frozenset[str] = frozenset()  # categories in training: no remark, and no total's label
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, "point", "comma", ".", ","):
            raise InputError(f"--decimal must be point or comma, not {self.decimal!r:.40}")
        if self.dates not in (None, *DATE_ORDERS):
            raise InputError(f"--dates must be dmy, mdy or ymd, not {self.dates!r:.40}")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, TypeError, ValueError):
            raise InputError(f"--encoding {self.encoding!r:.40} is no text encoding") from None


@dataclass(frozen=True, kw_only=True)
class Style:
    """How a column's cells were written, so that later rows are read alike. None is not known."""

    decimal: str | None = None  # the mark, where the numbers were text that showed or needed one
    unit: str | None = None  # a currency's sign, "s" for durations, or ""
    format: str | None = None  # of dates, and with it their order
    zone: str | None = None  # "" for times without one


@dataclass(frozen=True)
class Table:
    """`frame` holds the columns by position, and its index counts rows from 0."""

    source: str
    names: tuple[str, ...]
    frame: pd.DataFrame
    named: bool = True  # False where the names are made up from the columns' positions
    own_targets: int = 0  # the last columns, where the source itself says that they are y
    separator: str | None = None
    lines: np.ndarray | None = None  # of each row, in a text file or a sheet
    hole: int | None = None  # the first line between the header and the last row that starts no row
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    index: pd.Index | None = None  # a data frame's own

    def name(self, place: int) -> str:
        return self.names[place] or f"column {place + 1}"

    def where(self, row: int) -> str:
        if self.lines is None:
            return f"row {row + 1} (index {row})"
        return f"row {row + 1} (line {self.lines[row]})"

    def find(self, name: str, *, exactly: bool = False) -> list[int]:
        """The columns of that name; unless `exactly`, whatever its spaces and letter case."""
        found = self._places.get(name.strip(), [])
        return found if found or exactly else self._places.get(f" {name_key(name)}", [])

    def with_names(self, layouts: Sequence[Sequence[str]]) -> "Table":
        """If it has none of its own, with those of the first layout that is as wide."""
        if self.named:
            return self
        for names in layouts:
            if len(names) == len(self.names):
                return replace(self, names=tuple(names), named=True)
        raise InputError(
            f"{self.source} has {plural(len(self.names), 'column')} without names, and the model "
            f"takes {len(layouts[0])}: {listing(layouts[0], 20)}"
        )

    def with_index(self) -> "Table":
        """With each named level of the index as a last column, unless one has its name."""
        table = replace(self, index=None)
        for level, name in enumerate(() if self.index is None else self.index.names):
            if self.index is not None and name is not None and not self.find(str(name)):
                frame = table.frame.copy(deep=False)
                frame[len(table.names)] = self.index.get_level_values(level)
                table = replace(table, frame=frame, names=(*table.names, str(name).strip()))
        return table

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place in range(len(self.names)):
            for key in (self.name(place), f" {name_key(self.name(place))}"):
                places.setdefault(key, []).append(place)
        return places

    def positions(self, names: Iterable[str], flag: str) -> list[int]:
        """Commas separate names, unless a column's own name has them."""
        parts = [part for one in names for part in ([one] if self.find(one) else one.split(","))]
        return list(dict.fromkeys(self.position(part, flag) for part in parts))

    def position(self, name: str, flag: str) -> int:
        found = self.find(name)
        if len(found) == 1:
            return found[0]
        if found:
            places = " and ".join(str(place + 1) for place in found)
            raise InputError(
                f"{flag} {name!r} matches columns {places} of {self.source}; rename one"
            )
        close = difflib.get_close_matches(name, self.names, n=1)
        raise NoSuchColumn(
            f"{flag} {name!r} is not a column of {self.source}"
            + (f" (did you mean {close[0]!r}?)" if close else "")
            + f"; its columns are {listing(self.names, _LISTED)}"
        )


def name_key(name: str) -> str:
    key = "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
    return key.removeprefix("#").strip("'") or key  # np.savetxt puts one before the first name


def listing(items: Sequence[object], most: int = 5) -> str:
    """Quoted, so that line breaks and terminal codes in a name cannot reach the screen."""
    shown = [repr(item[:60] if isinstance(item, str) else item) for item in items]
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


def check_bytes(source: str, size: int, most: int = MAX_TEXT_BYTES) -> None:
    if size > most:
        remedy = "use a sample, or Parquet for numbers"
        raise InputError(
            f"{source} holds more than {byte_size(most)} of text; "
            + (remedy if most == MAX_TEXT_BYTES else "unpack it first")
        )
