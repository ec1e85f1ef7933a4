"""The options that say how to read and split a table. docs/reference/data.md describes them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Names = str | int | Iterable[str | int] | None


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    target: Names = None
    ignore: Names = None
    categories: Names = None
    as_numbers: bool = False
    task: str | None = None
    drop_bad_rows: bool = False
    test: Any = None
    group: str | int | None = None
    time: str | int | None = None
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None

    def given(self) -> list[str]:
        """The names of those that are set."""
        return [name for name, one in vars(self).items() if one is not None and one is not False]
