"""Numbers and labels out of cells that were saved as text."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?", "-"})
_TRUTH = {"true": 1.0, "false": 0.0}
_PLAIN = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity)", re.ASCII)
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(?:[, '’]\d{3})+(?:\.\d*)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(?:[. '’]\d{3})+(?:,\d*)?", re.ASCII),
}


def number(text: str, decimal: str) -> float | None:
    """The cell's value where `decimal` is the decimal mark, or None if it is not a number."""
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("−", "-")
    if text in _TRUTH:
        return _TRUTH[text]
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^\d+\-{decimal}]", "", text)
    text = text.replace(decimal, ".")
    return float(text) if _PLAIN.fullmatch(text) else None


def is_number(text: str) -> bool:
    return number(text, ".") is not None or number(text, ",") is not None


def decimal_evidence(cells: Iterable[str]) -> tuple[int, int, str | None]:
    """How many cells need a decimal point, how many a comma, and one like 1,234 that fits both."""
    points, commas, doubtful = 0, 0, None
    for cell in cells:
        if "," in cell or "." in cell:
            with_point, with_comma = number(cell, "."), number(cell, ",")
            if with_point is None:
                commas += with_comma is not None
            elif with_comma is None or with_comma == with_point:
                points += 1
            elif "," in cell:
                doubtful = cell
    return points, commas, doubtful


def numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """The column as floats, with NaN for every cell that holds no number."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy(np.result_type(column.dtype, np.float32))
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    codes, distinct = _distinct(column, decimal)
    values = [number(cell, decimal) for cell in distinct]
    return np.array([*values, None], dtype=np.float64)[codes]


def labels(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's place among the distinct texts, or −1 for an empty cell, and those texts."""
    codes, distinct = _distinct(column)
    places: dict[str, int] = {}
    texts = [unicodedata.normalize("NFC", cell).strip() for cell in distinct]
    merged = [places.setdefault(text, len(places)) if text else -1 for text in texts]
    return np.array([*merged, -1])[codes], list(places)


def blank(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.isna().to_numpy()
    return labels(column)[0] < 0


def _distinct(column: pd.Series, decimal: str = ".") -> tuple[np.ndarray, list[str]]:
    """Each distinct cell is judged once. An absent cell has the code −1."""
    try:
        codes, distinct = pd.factorize(column)
    except (TypeError, NotImplementedError):  # cells that hold lists or records
        codes, distinct = pd.factorize(column.map(str))
    return codes, [_text(cell, decimal) for cell in distinct]


def _text(cell: object, decimal: str) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    # In a long file pandas reads the clean stretches of a mixed column as numbers already.
    return str(cell).replace(".", decimal) if isinstance(cell, float) else str(cell)
