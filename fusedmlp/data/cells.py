"""Numbers and labels out of cells that were saved as text, a whole column at a time."""

import re
import unicodedata
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "?", "-", "."})
_CURRENCY = "[$€£¥₹]"
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # a fraction, or a thousand times as much
_NUMBER = {
    ".": r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity"
    r"|[1-9]\d{0,2}((,\d\d)*,\d{3}|([, '’]\d{3})+)(\.\d*)?)$",
    ",": r"^[+-]?((\d+|\d*,\d+)(e[+-]?\d+)?|inf|infinity|[1-9]\d{0,2}([. '’]\d{3})+(,\d+)?)$",
}


class Evidence(NamedTuple):
    """How many cells need a decimal point, how many a comma, and one like 1,234 that fits both."""

    points: int
    commas: int
    doubtful: str | None


def cell_text(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, float | np.floating):
        # A cell that is a number already must never be read as one with a thousands mark.
        return str(cell).removesuffix(".0") + "e0" * bool(_EITHER.fullmatch(str(cell)))
    return "" if cell is None else str(cell).encode(errors="replace").decode()


def texts(column: pd.Series) -> pa.ChunkedArray:
    """Every cell as text without outer spaces. An absent one is empty."""
    if column.dtype != object and column.dtype.type is str:
        cells = pa.chunked_array(pa.table({"": column}).column(0)).fill_null("")
    else:
        try:
            codes, distinct = pd.factorize(column)
        except (TypeError, NotImplementedError):  # cells that hold lists or records
            codes, distinct = pd.factorize(column.map(str))
        each = pa.array([*map(cell_text, distinct), ""], pa.large_string())
        cells = pa.chunked_array([each.take(codes % len(each))])
    return pc.utf8_trim_whitespace(cells)


def labels(cells: pa.ChunkedArray) -> np.ndarray:
    """Python strings, with the two ways to write an accent made one."""
    distinct = pc.unique(cells)
    composed = [unicodedata.normalize("NFC", text) for text in distinct.to_pylist()]
    return np.array(composed, dtype=object)[pc.index_in(cells, distinct).to_numpy()]


def matching(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True), dtype=bool)


def missing(cells: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, cells.type)), dtype=bool)


def numbers(cells: pa.ChunkedArray, decimal: str) -> np.ndarray:
    """Floats, with NaN for every cell that holds no number. 5% is 0.05."""
    if decimal == "." and (plain := _plain(cells)) is not None:
        return plain
    bare = _bare(cells)
    bare = pc.if_else(matching(bare, _NUMBER[decimal]), bare, "nan")
    for mark in " '’" + ",."[decimal == ","]:
        bare = pc.replace_substring(bare, mark, "")
    values = np.asarray(pc.cast(pc.replace_substring(bare, ",", "."), pa.float64()))
    return np.where(pc.ends_with(cells, "%"), values / 100, values)


def evidence(cells: pa.ChunkedArray) -> Evidence:
    marked = cells.filter(pc.or_(*(pc.match_substring(cells, mark) for mark in ".,")))
    if _plain(marked) is not None:  # so there is no comma, and one sure point settles it
        first = marked[:100].to_pylist()
        if not first or not all(map(_EITHER.fullmatch, first)):
            return Evidence(len(marked), 0, None)
    bare = _bare(marked)
    point, comma = (matching(bare, _NUMBER[mark]) for mark in ".,")
    both = point & comma
    doubtful = marked[int(both.argmax())].as_py() if both.any() else None
    return Evidence(int((point & ~comma).sum()), int((comma & ~point).sum()), doubtful)


def _plain(cells: pa.ChunkedArray) -> np.ndarray | None:
    """The quick way, for numbers as programs write them."""
    with suppress(pa.ArrowInvalid):
        pc.cast(cells[:1].filter(pc.not_equal(cells[:1], "")), pa.float64())  # fails early on text
        return np.asarray(pc.cast(pc.if_else(pc.equal(cells, ""), "nan", cells), pa.float64()))
    return None


def _bare(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without what a spreadsheet puts around a number."""
    cells = pc.ascii_lower(cells)
    dressed = matching(cells, r"[^\d.,e+-]|-$")
    if not dressed.any():
        return cells
    cells = pc.utf8_normalize(cells, "NFKC")
    changes = [
        ("^[−–]", "-"),
        (r"^\((.*)\)$", r"-\1"),
        (r"^([\d.,]+)-$", r"-\1"),
        (" ?%$", ""),
        ("^true$", "1"),
        ("^false$", "0"),
    ]
    priced = cells.filter(matching(cells, _CURRENCY))
    if len(priced):  # one currency only: amounts in another are not the same numbers
        changes.append((f" ?[{re.findall(_CURRENCY, priced[0].as_py())[0]}] ?", ""))
    for pattern, replacement in changes:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells
