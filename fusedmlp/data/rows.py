"""One raw row to a network's inputs in microseconds, without a table in between.

It takes only cells whose meaning is plain, and leaves any other row to the reader of tables.
"""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from fusedmlp.data import cells, dates
from fusedmlp.data.encoding import DAYS, Category, Date, Encoder, Number

_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_EPOCH, _EPOCH_IN_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)
_LARGEST = 1e38  # it fits float32

# Puts a cell's inputs into the row, adds its doubts to the list, and says whether it could.
Writer = Callable[[Any, list[float], list[str]], bool]


class RowEncoder:
    """It works on lists: between two calls of a model, each use of NumPy costs microseconds."""

    def __init__(self, encoder: Encoder) -> None:
        self._width, self._names = 0, encoder.names
        # Each feature's first input, the floats that stand as they are, and its levels' inputs.
        self._slots: list[tuple[int, float, float, dict[str, int], Writer]] = []
        for one in encoder.features:
            start, (low, high), levels = self._width, (math.inf, -math.inf), {}
            if isinstance(one, Category):
                levels = {level: start + place for place, level in enumerate(one.levels)}
            elif not isinstance(one, Date):
                low, high = _usual(one)
            write = _level_writer(one, start) if isinstance(one, Category) else _writer(one, start)
            self._slots.append((start, low, high, levels, write))
            self._width += len(one.input_names)
        self._places: dict[int, list[int] | None] = {}  # of the features, by the length of a row
        for layout in (self._names, *encoder.layouts):
            places = {name: place for place, name in enumerate(layout)}
            distinct = len(places) == len(layout) and places.keys() >= set(self._names)
            self._places.setdefault(
                len(layout), [places[n] for n in self._names] if distinct else None
            )

    def __call__(self, rows: Any) -> tuple[list[list[float]], list[str]] | None:
        """[1, inputs], and what is doubtful about the row."""
        row, keys = self._row(rows)
        if not keys:
            return None
        x = [0.0] * self._width
        doubts: list[str] = []
        try:
            for key, (start, low, high, levels, write) in zip(keys, self._slots):  # noqa: B905
                cell = row[key]
                if type(cell) is float and low <= cell <= high:
                    x[start] = cell
                elif type(cell) is str and cell in levels:
                    x[levels[cell]] = 1.0
                elif not write(cell, x, doubts):
                    return None
        except KeyError:  # the reader also knows other spellings
            return None
        return [x], doubts

    def _row(self, rows: Any) -> tuple[Any, Sequence[Any] | None]:
        """If `rows` is one row: that, and where the features are in it."""
        if type(rows) is np.ndarray and rows.size in self._places and rows.dtype.kind in "biufUO":
            rows = rows.tolist()
        elif type(rows) is pd.DataFrame and len(rows) == 1 and rows.columns.is_unique:
            rows = dict(zip(rows.columns.tolist(), rows.to_numpy(object)[0], strict=True))
        elif type(rows) is pd.Series and len(self._names) > 1 and rows.index.is_unique:
            rows = rows.to_dict()
        if type(rows) in (list, tuple):
            if len(rows) == 1 and type(rows[0]) in (list, tuple, dict):
                rows = rows[0]
            elif len(rows) > 1 and len(self._names) == 1:  # the one column, and not one row
                return rows, None
        if type(rows) in (list, tuple):
            return rows, self._places.get(len(rows))
        if isinstance(rows, dict) and self._places[len(self._names)]:
            return rows if type(rows) is dict else dict(rows), self._names  # with no defaults
        return rows, None


def _usual(feature: Number) -> tuple[float, float]:
    return max(feature.usual[0], -_LARGEST), min(feature.usual[1], _LARGEST)


def _writer(feature: Number, start: int) -> Writer:
    (low, high), stop = _usual(feature), start + len(feature.input_names)
    gap = _inputs(feature, np.array([np.nan])) if feature.flags_gaps else None
    dated, origin, year = isinstance(feature, Date), feature.low or 0, DAYS["year"]
    periods = [DAYS[cycle] for cycle in feature.cycles] if isinstance(feature, Date) else []

    def write(cell: Any, x: list[float], doubts: list[str]) -> bool:
        value = _days(cell, feature) if dated else _number(cell, feature.decimal)
        if value is None:
            return False
        if low <= value <= high:
            x[start], place = (value - origin) / year if dated else value, start + 1
            for period in periods:
                angle = math.tau * value / period
                x[place], x[place + 1], place = math.sin(angle), math.cos(angle), place + 2
        elif value != value and gap:
            x[start:stop] = gap
        elif abs(value) > _LARGEST or (value != value and feature.fill is None):
            return False
        else:
            doubts += feature.doubts(np.array([value]))
            x[start:stop] = _inputs(feature, np.array([value]))
        return True

    return write


def _inputs(feature: Number, value: np.ndarray) -> list[float]:
    return [float(one[0]) for one in feature.encode(value)]


def _level_writer(feature: Category, start: int) -> Writer:
    def write(cell: Any, x: list[float], doubts: list[str]) -> bool:
        if not (isinstance(cell, str | int | float | np.integer | date) or _is_absent(cell)):
            return False
        text = cells.label(cells.cell_text(cell).strip())
        if (place := feature.place(text)) < 0:
            doubts += feature.doubts(np.array([text], dtype=object))
        elif place < len(feature.levels):
            x[start + place] = 1.0
        return True

    return write


def _number(cell: Any, decimal: str | None) -> float | None:
    if type(cell) is int and abs(cell) < _LARGEST:
        return float(cell)
    if type(cell) is str and _PLAIN_NUMBER.fullmatch(cell):
        return float(cell) if decimal == "." or not cells.EITHER.fullmatch(cell) else None
    value = cells.cell_number(cell)
    return value if value == value or _is_absent(cell) else None


def _days(cell: Any, feature: Number) -> float | None:
    if type(cell) is str and (moment := dates.moment(cell, str(feature.format))):
        cell = moment
    elif type(cell) is date:
        cell = datetime(cell.year, cell.month, cell.day)
    elif type(cell) is np.datetime64:
        cell = cell.astype("datetime64[us]").item()
    if not isinstance(cell, datetime) or not 1700 < cell.year < 2250:  # pandas 2 ends there
        return math.nan if _is_absent(cell) else None
    zoned = cell.tzinfo is not None
    if feature.zone is not None and zoned != bool(feature.zone):
        return None
    since = datetime.__sub__(cell, _EPOCH_IN_UTC if zoned else _EPOCH)
    return since / _DAY if since.seconds or since.microseconds else since.days


def _is_absent(cell: Any) -> bool:
    return cells.cell_text(cell).lower() in cells.MISSING
