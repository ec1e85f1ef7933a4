"""Dates and times as days since 1970. One format has to fit a whole column."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from fusedmlp.data import cells as cell

ISO = "ISO8601"
COMPACT = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_ISO = r"^\d{4}(-\d\d(-\d\d?)?|-\d-\d\d?|/\d\d?/\d\d?|\.\d\d?\.\d\d?)($|[ T]\d)"
_NUMERIC = re.compile(
    r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)(?:(,? )\d\d?:\d\d(:\d\d)?( ?[ap]m)?)?", re.I
)
_WORDED = re.compile(r"(?=.*\d).*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.I)
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d)?( ?[ap]m)?", re.I)
_EXAMPLES = 5
_LONGEST = 40


class Dates(NamedTuple):
    """`days` is NaN where a cell is no date. `doubtful` is a cell that another order also fits."""

    days: np.ndarray
    format: str
    doubtful: str | None = None


def days_of(times: pd.Series) -> np.ndarray:
    """A time with a zone counts in UTC."""
    moments = pd.to_datetime(times, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.asarray((moments - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def read_dates(cells: pa.ChunkedArray, order: str | None, known: str | None = None) -> Dates | None:
    """By the format that fits most cells. A `known` one, from training, wins among equals."""
    distinct = pc.unique(cells)
    places = pc.index_in(cells, distinct).to_numpy()
    filled = distinct.filter(~cell.missing(distinct))
    examples = filled[:: max(1, len(filled) // _EXAMPLES)].to_pylist()
    formats = [form for text in examples if len(text) <= _LONGEST for form in _formats(text, order)]
    if not formats:
        return None
    if known is not None and order is None:
        formats.insert(0, known)
    tried = {form: _parse(distinct, form) for form in dict.fromkeys(formats)}
    fitted = {form: int(np.isfinite(days).sum()) for form, days in tried.items()}
    best, *rivals = (form for form in tried if fitted[form] == max(fitted.values()))
    for rival in rivals if best != known else ():
        differs = np.abs(tried[rival] - tried[best]) >= 1
        if differs.any():
            return Dates(tried[best][places], best, distinct[int(differs.argmax())].as_py())
    return Dates(tried[best][places], best)


def _parse(distinct: pa.Array, form: str) -> np.ndarray:
    if form == ISO:  # which by itself would also take 1234 for a year
        distinct = pc.if_else(cell.matching(distinct, _ISO), distinct, "")
    try:
        return days_of(pd.to_datetime(distinct.to_pandas(), format=form, errors="coerce", utc=True))
    except (ValueError, re.error):  # a guessed format that names one field twice
        return np.full(len(distinct), np.nan)


def _formats(text: str, order: str | None) -> list[str]:
    if re.match(_ISO, text):
        return [ISO]
    if re.match(COMPACT, text):
        return ["%Y%m%d"]
    if found := _CLOCK.fullmatch(text):
        return [_clock(found[1], found[2])]
    if found := _NUMERIC.fullmatch(text):
        mark, year, gap = found[1], "%Y" if len(found[2]) == 4 else "%y", found[3]
        if re.fullmatch(r"\d\.\d+\.\d\d", text):
            return []  # a version
        fields = {"d": "%d", "m": "%m", "y": year}
        orders = [order] if order else ["dmy"] if mark == "." else ["dmy", "mdy", "ymd"]
        time = gap + _clock(found[4], found[5]) if gap else ""
        return [mark.join(fields[letter] for letter in one) + time for one in orders]
    if _WORDED.match(text):
        with warnings.catch_warnings(action="ignore"):
            guessed = guess_datetime_format(text)
        # pandas guesses only whole dates with long years, and May is a short and a long name.
        forms = [guessed.replace("%B", "%b")] if guessed else ["%d-%b-%y", "%b %Y", "%b-%y"]
        return [*forms, *(form.replace("%b", "%B") for form in forms)]
    return []


def _clock(seconds: str | None, half: str | None) -> str:
    return (
        ("%I" if half else "%H")
        + ":%M"
        + ":%S" * bool(seconds)
        + (f"{half[:-2]}%p" if half else "")
    )
