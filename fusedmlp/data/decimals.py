"""Whether 1.234 and 1,234 are fractions or thousands."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from fusedmlp.data import cells
from fusedmlp.data.table import Style, Table

_CUSTOM: dict[str | None, str] = {",": ".", ";": ","}  # by separator
_WORDY_SHARE = 0.1


class Mark(NamedTuple):
    """`decimal` is None where no cell shows or needs one."""

    decimal: str | None
    note: str | None = None
    doubt: str | None = None


@dataclass
class Decimals:
    table: Table

    def mark(self, texts: pa.ChunkedArray, name: str, known: Style | None) -> Mark:
        """The column's own cells decide, then the other columns, then the separator's custom.

        With a style `known` from training, no other cell changes what one would mean alone.
        """
        own, trained = cells.evidence(texts), known.decimal if known else None
        if own.doubtful is None:
            if trained and own.points and own.commas:
                return Mark(trained)
            return Mark("," if own.commas > own.points else "." if own.points else None)
        seen, custom = "," if "," in own.doubtful else ".", _CUSTOM.get(self.table.separator)
        points, commas = own.points > 0, own.commas > 0
        settled = points != commas
        if not (settled or (trained and self.table.separator is None)):
            points, commas = self._in_use
        shown = None if points == commas else "," if commas else "."
        if settled and not known:
            return Mark(shown)

        if trained:
            alone = trained if custom in (None, trained) else None
        elif custom:
            alone = custom if custom in (".", seen) else None
        else:  # 950 beside 1.011 looks like thousands; a fixed three decimals would give 950.000
            alone = "." if seen == "." and not cells.matching(texts, r"^[+-]?\d+$").any() else None
        if shown is None:
            evident = alone == trained or alone == seen == custom == "."
            taken = alone if evident or not points else None
        elif known:
            evident = shown in (alone, trained) or shown == seen == (custom or ".")
            taken = shown if alone in (None, shown) else None
        else:
            taken, evident = shown, not seen == custom != shown
        if taken is None:
            return Mark(
                shown or ".",
                doubt=f"in column {name!r}, cannot tell whether the "
                f"{'comma' if seen == ',' else 'point'} of {own.doubtful!r} is a decimal mark; "
                "pass --decimal point or --decimal comma",
            )
        role = "a decimal" if taken == seen else "a thousands"
        note = f"Took the {seen!r} of {own.doubtful!r} in {name!r} for {role} mark: see --decimal."
        return Mark(taken, None if evident else note)

    @cached_property
    def _in_use(self) -> tuple[bool, bool]:
        """Whether any column of numbers needs a decimal point, and whether any needs a comma."""
        points = commas = False
        for _, stored in self.table.frame.items():
            if stored.dtype.kind in "OU":
                texts = cells.apart(stored)[1]
                found = cells.evidence(texts)
                # A stray 1.5 among names or part numbers proves nothing.
                if (found.points or found.commas) and not _is_wordy(texts):
                    points, commas = points or found.points > 0, commas or found.commas > 0
        return points, commas


def _is_wordy(texts: pa.ChunkedArray) -> bool:
    filled = texts.filter(~cells.missing(texts))
    return bool(cells.matching(filled, "[a-df-z]").mean() > _WORDY_SHARE)
