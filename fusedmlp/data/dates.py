"""Dates and times as days since 1970. One format has to fit a whole column."""

import re
import warnings
from contextlib import suppress
from datetime import datetime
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
_ANY = re.compile(f"{_NUMERIC.pattern}|{COMPACT}|{_CLOCK.pattern}|{_WORDED.pattern}.*", re.I)
_FULL_ISO = re.compile(
    r"\d{4}-\d\d-\d\d([ T]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII
)
_ZONED = r"[ T]\d[\d:.,]* ?(Z|[+-]\d.*)$"
_EXAMPLES = 5
_LONGEST = 40


class Dates(NamedTuple):
    """`days` is NaN where a cell is no date. `doubtful` is a cell that another order also fits."""

    days: np.ndarray
    format: str
    zoned: np.ndarray
    zone: str = ""  # of the cells that have one, or UTC if they differ
    doubtful: str | None = None


def of_times(times: pd.Series) -> Dates:
    zone = getattr(times.dt, "tz", None)
    name = "" if zone is None else _zone_name(str(zone))
    return Dates(_days(times), ISO, np.full(len(times), zone is not None), name)


def read_dates(cells: pa.ChunkedArray, order: str | None, known: str | None = None) -> Dates:
    """By the format that fits most cells. One `known` from training lends the others its order."""
    distinct = pc.unique(cells)
    places = pc.index_in(cells, distinct).to_numpy()
    filled = distinct.filter(~cell.missing(distinct))
    examples = filled[:: max(1, len(filled) // _EXAMPLES)].to_pylist()
    known = None if order else known
    formats = [f for one in examples if len(one) <= _LONGEST for f in _formats(one, order, known)]
    if not formats:
        return Dates(np.full(len(cells), np.nan), ISO, np.zeros(len(cells), dtype=bool))
    if known is not None:
        formats.insert(0, known)
    tried = {form: _parse(distinct, form) for form in dict.fromkeys(formats)}
    fitted = {form: int(np.isfinite(days).sum()) for form, days in tried.items()}
    best, *rivals = (form for form in tried if fitted[form] == max(fitted.values()))
    differs = np.zeros(len(distinct), dtype=bool)
    for rival in rivals:
        differs |= np.abs(tried[rival] - tried[best]) >= 1
    doubtful = distinct[int(differs.argmax())].as_py() if differs.any() and best != known else None
    zoned = np.isfinite(tried[best]) & (
        cell.matching(distinct, _ZONED) if best == ISO else "%z" in best.lower()
    )
    offsets = pc.unique(pc.utf8_slice_codeunits(distinct.filter(zoned), -6)).to_pylist()
    zone = _zone_name(f"UTC{offsets[0]}" if len(offsets) == 1 else "UTC") if offsets else ""
    return Dates(tried[best][places], best, zoned[places], zone, doubtful)


def moment(text: str, known: str) -> datetime | None:
    """One cell in ISO 8601 or in the `known` format, as `read_dates` would take it."""
    try:
        if (len(text) == 10 and text[4] == text[7] == "-") or _FULL_ISO.fullmatch(text):
            return datetime.fromisoformat(text)
        plain = text.isascii() and len(text) <= _LONGEST and _ANY.fullmatch(text)
        return datetime.strptime(text, known) if plain else None
    except (ValueError, re.error):
        return None


def order_of(form: str | None) -> str | None:
    """Of a format in which only the order tells the day from the month."""
    found = re.match(r"%([dmy])\W%([dmy])\W%([dmy])", form or "", re.I)
    return "".join(found.groups()).lower() if found else None


def in_zone(days: np.ndarray, zone: str) -> np.ndarray:
    """From that zone's clock to UTC. A time that it skips or repeats is NaN."""
    times = pd.Series(pd.to_datetime(np.round(days * 86_400e6), unit="us", errors="coerce"))
    return _days(times.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT"))


def _zone_name(name: str) -> str:
    with suppress(ValueError, LookupError, TypeError, OSError):
        pd.Timestamp(0, tz=name)
        return name
    return "UTC"


def _days(times: pd.Series) -> np.ndarray:
    """A time with a zone counts in UTC."""
    moments = pd.DatetimeIndex(times).to_numpy("datetime64[us]")
    return np.asarray((moments - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def _parse(distinct: pa.Array, form: str) -> np.ndarray:
    # By itself pandas would also take "now" for a date, and in ISO 8601 take 1234 for a year.
    distinct = pc.if_else(cell.matching(distinct, _ISO if form == ISO else r"\d"), distinct, "")
    try:
        return _days(pd.to_datetime(distinct.to_pandas(), format=form, errors="coerce", utc=True))
    except (ValueError, re.error):  # a guessed format that names one field twice
        return np.full(len(distinct), np.nan)


def _formats(text: str, order: str | None, known: str | None) -> list[str]:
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
        if mark != "." or "." in str(known):  # dots have a custom of their own
            order = order or order_of(known)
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
    minutes = "%M:%S" if seconds else "%M"
    return f"%I:{minutes}{half[:-2]}%p" if half else f"%H:{minutes}"
