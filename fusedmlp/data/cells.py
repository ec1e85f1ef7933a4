"""Numbers and labels out of cells. Only text is parsed, a whole column at a time."""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "?", "-", "."})
CURRENCIES = tuple("$€£¥₹")
EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # a fraction, or a thousand times as much

# A number is digits, by decimal mark, within at most one sign and one unit, in either order.
_GROUPS = r"( \d{3})+|(['’]\d{3})+"
_DIGITS = {
    ".": r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity"
    r"|[1-9]\d{0,2}((,\d\d)*,\d{3}|(,\d{3})+|" + _GROUPS + r")(\.\d*)?)$",
    ",": r"^[+-]?((\d+|\d*,\d+)(e[+-]?\d+)?|inf|infinity"
    r"|[1-9]\d{0,2}((\.\d{3})+|" + _GROUPS + r")(,\d+)?)$",
}
_SIGNS = {"#": 1, "+#": 1, "-#": -1, "#-": -1, "(#)": -1}
_UNITS = {"#": 1, "$#": 1, "#$": 1, "#%": 100}
_DIVISORS = {
    outer.replace("#", inner): _SIGNS[sign] * _UNITS[unit]
    for sign in _SIGNS
    for unit in _UNITS
    for outer, inner in ((sign, unit), (unit, sign))
}
_AROUND = f"[-−–+() %{''.join(CURRENCIES)}]*"
# Full-width characters and spaces that do not break mean what their plain twins do. ³ does not.
_TWINS = r"^[ -~！-～￡￥\x{a0}\x{2007}-\x{200a}\x{202f}\x{3000}−–’€£¥₹]*$"
_DURATION = r"^-?\d+ days( \+?\d\d:\d\d:\d\d(\.\d+)?)"  # as pandas writes it
_SECOND = timedelta(seconds=1)


class Evidence(NamedTuple):
    """How many cells need a decimal point, how many a comma, and one like 1,234 that fits both."""

    points: int
    commas: int
    doubtful: str | None


def cell_text(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, float | np.floating):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    if isinstance(cell, Decimal) and abs(cell.adjusted()) < 100:
        return f"{cell:f}"
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return ""
    return str(cell).encode(errors="replace").decode()


def as_written(column: pd.Series) -> list[str]:
    if column.dtype.kind == "M":  # so that dates get no time of day
        column = column.astype(str).where(column.notna())
    return list(map(cell_text, column.array))


def cell_number(cell: Any) -> float:
    """Of a cell that is a number or a duration already, and else NaN."""
    try:
        if isinstance(cell, timedelta | np.timedelta64):
            return float(pd.Timedelta(cell) / _SECOND)
        return float(cell) if isinstance(cell, float | int | Real | Decimal | np.bool_) else np.nan
    except (OverflowError, ValueError):
        return np.inf


def texts(column: pd.Series) -> pa.ChunkedArray:
    """Every cell as text without outer spaces. An absent one is empty."""
    if _is_text(column):
        cells = pa.table([pa.array(column.array)], [""]).column(0).fill_null("")
    else:
        try:
            codes, distinct = pd.factorize(column)
        except (TypeError, NotImplementedError):  # cells that hold lists or records
            codes, distinct = pd.factorize(column.map(cell_text))
        each = pa.array([*map(cell_text, distinct), ""], pa.large_string())
        cells = pa.chunked_array([each.take(codes % len(each))])
    return pc.utf8_trim_whitespace(cells)


def apart(column: pd.Series) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The cells that are numbers already, with NaN between them, and the text of the others."""
    if _is_text(column) or pd.api.types.infer_dtype(column := column.astype(object)) == "string":
        return np.full(len(column), np.nan), texts(column)
    typed = np.fromiter(map(cell_number, column), np.float64, len(column))
    return typed, texts(column.where(np.isnan(typed), None))


def _is_text(column: pd.Series) -> bool:
    return column.dtype != object and column.dtype.type is str


def label(text: str) -> str:
    """With the two ways to write an accent made one."""
    return unicodedata.normalize("NFC", text)


def labels(cells: pa.ChunkedArray) -> np.ndarray:
    distinct = pc.unique(cells)
    composed = np.array(list(map(label, distinct.to_pylist())), dtype=object)
    return composed[pc.index_in(cells, distinct).to_numpy()]


def matching(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True), dtype=bool)


def missing(cells: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, cells.type)), dtype=bool)


def numbers(cells: pa.ChunkedArray, decimal: str, currency: str = "") -> tuple[np.ndarray, str]:
    """Floats, with NaN for every cell that holds no number, and their one currency. 5% is 0.05."""
    if decimal == "." and (plain := _plain(cells)) is not None:
        return plain, currency
    digits, divisors, currency = _parts(cells, currency)
    digits = pc.if_else(matching(digits, _DIGITS[decimal]), digits, "nan")
    for mark in " '’" + ",."[decimal == ","]:
        digits = pc.replace_substring(digits, mark, "")
    values = np.asarray(pc.cast(pc.replace_substring(digits, ",", "."), pa.float64()))
    return values / divisors, currency


def seconds(cells: pa.ChunkedArray, *, whole_days: bool) -> np.ndarray:
    """Of cells such as "2 days 03:00:00", or with `whole_days` "2 days", and else NaN."""
    fits = matching(cells, _DURATION + ("?$" if whole_days else "$"))
    found = np.full(len(cells), np.nan)
    found[fits] = pd.to_timedelta(cells.filter(fits).to_pylist(), errors="coerce").total_seconds()
    return found


def evidence(cells: pa.ChunkedArray) -> Evidence:
    marked = cells.filter(matching(cells, "[.,．，]"))
    if _plain(marked) is not None:  # so there is no comma
        either = matching(marked, f"^{EITHER.pattern}$")
        point, comma = np.ones(len(marked), dtype=bool), either
    else:
        digits = _parts(marked, "")[0]
        point, comma = (matching(digits, _DIGITS[mark]) for mark in ".,")
    both = point & comma
    doubtful = marked[int(both.argmax())].as_py() if both.any() else None
    return Evidence(int((point & ~comma).sum()), int((comma & ~point).sum()), doubtful)


def _plain(cells: pa.ChunkedArray) -> np.ndarray | None:
    """The quick way, for numbers as programs write them."""
    with suppress(pa.ArrowInvalid):
        pc.cast(cells[:1].filter(pc.not_equal(cells[:1], "")), pa.float64())  # fails early on text
        return np.asarray(pc.cast(pc.if_else(pc.equal(cells, ""), "nan", cells), pa.float64()))
    return None


def _parts(cells: pa.ChunkedArray, currency: str) -> tuple[pa.ChunkedArray, Any, str]:
    """Each cell's digits, what its sign and unit divide them by, and the currency.

    Without one given it is the first that is met: amounts in another are not the same numbers.
    """
    if not matching(cells, r"[^\d.,e+-]|-$").any():
        return pc.ascii_lower(cells), 1, currency
    distinct = pc.unique(cells)
    plain = pc.if_else(matching(distinct, _TWINS), pc.utf8_normalize(distinct, "NFKC"), "")
    plain = pc.ascii_lower(plain)
    for word, digit in (("true", "1"), ("false", "0")):
        plain = pc.if_else(pc.equal(plain, word), digit, plain)
    before, digits, after = pc.extract_regex(
        plain, f"^(?P<before>{_AROUND})(?P<digits>.*?)(?P<after>{_AROUND})$"
    ).flatten()
    digits = pc.if_else(matching(digits, r"^[\d.,]|^inf"), digits, "")
    frames = pc.binary_join_element_wise(before, after, pa.scalar("#", before.type))
    frames = pc.dictionary_encode(pc.if_else(pc.equal(digits, ""), "", frames))
    divisors = []
    for frame in frames.dictionary.to_pylist():
        currency = currency or next((sign for sign in CURRENCIES if sign in frame), "")
        own = {ord("−"): "-", ord("–"): "-", ord("$"): "?", ord(currency or "$"): "$"}
        divisors.append(_DIVISORS.get(re.sub(" *([$%]) *", r"\1", frame.translate(own)), np.nan))
    each, places = np.array(divisors)[frames.indices.to_numpy()], pc.index_in(cells, distinct)
    return pc.if_else(np.isnan(each), "", digits).take(places), each[places.to_numpy()], currency
