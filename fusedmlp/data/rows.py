"""One raw row to a network's inputs in microseconds, without a table in between.

It takes only cells whose meaning is plain, and leaves any other row to the reader of tables.
"""

import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from fusedmlp.data import cells, dates
from fusedmlp.data.columns import LARGEST_VALUE
from fusedmlp.data.encoding import DAYS, Category, Date, Encoder, Feature, Number

# Writes a cell's inputs into the row, adds its doubts to the list, and says whether it could.
Writer = Callable[[Any, np.ndarray, list[str]], bool]

_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_EPOCH, _EPOCH_IN_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)


class RowEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self._width, self._names, self._writers = 0, encoder.names, []
        for feature in encoder.features:
            if isinstance(feature, Category):
                self._writers.append(_category_writer(feature, self._width))
            else:
                self._writers.append(_number_writer(feature, self._width))
            self._width += len(feature.input_names)
        self._places: dict[int, list[int] | None] = {}  # of the features, by the length of a row
        for layout in (self._names, *encoder.layouts):
            places = {name: place for place, name in enumerate(layout)}
            distinct = len(places) == len(layout) and places.keys() >= set(self._names)
            self._places.setdefault(
                len(layout), [places[n] for n in self._names] if distinct else None
            )

    def __call__(self, rows: Any) -> tuple[np.ndarray, list[str]] | None:
        """[1, inputs] in float64, and what is doubtful about the row."""
        if (row := self._cells(rows)) is None:
            return None
        x = np.zeros(self._width)
        doubts: list[str] = []
        for write, cell in zip(self._writers, row, strict=True):
            if not write(cell, x, doubts):
                return None
        return x[None], doubts

    def _cells(self, rows: Any) -> list[Any] | None:
        """In the order of the features, if `rows` is one row."""
        if type(rows) is np.ndarray:
            if rows.size not in self._places or rows.dtype.kind not in "biufUO":
                return None
            rows = rows.tolist()
        if type(rows) in (list, tuple):
            if len(rows) == 1 and type(rows[0]) in (list, tuple, dict):
                rows = rows[0]
            elif len(rows) > 1 and len(self._names) == 1:  # the one column, and not one row
                return None
        if type(rows) in (list, tuple):
            places = self._places.get(len(rows))
            return places and [rows[place] for place in places]
        if isinstance(rows, dict) and self._places[len(self._names)]:
            return [rows.get(name, ...) for name in self._names]  # no writer takes `...`
        return None


def _number_writer(feature: Number, start: int) -> Writer:
    """Also of dates."""
    low, high = np.clip(feature.usual, -LARGEST_VALUE / 2, LARGEST_VALUE / 2).tolist()
    flagged = [one[0] for one in feature.encode(np.array([np.nan]))] if feature.flags_gaps else []
    gap, origin, year = np.array(flagged, dtype=np.float64), feature.low or 0, DAYS["year"]
    periods = [DAYS[cycle] for cycle in feature.cycles] if isinstance(feature, Date) else []

    def write_unusual(value: float | None, x: np.ndarray, doubts: list[str]) -> bool:
        if value is None or abs(value) >= LARGEST_VALUE:
            return False
        if value != value and feature.flags_gaps:
            x[start : start + len(gap)] = gap
        elif value != value and feature.fill is None:
            return False
        else:
            _as_a_column(feature, np.array([value]), x[start:], doubts)
        return True

    def write_number(cell: Any, x: np.ndarray, doubts: list[str]) -> bool:
        value = cell if type(cell) is float else _number(cell, feature.decimal)
        if value is None or not low <= value <= high:
            return write_unusual(value, x, doubts)
        x[start] = value
        return True

    def write_date(cell: Any, x: np.ndarray, doubts: list[str]) -> bool:
        days = _days(cell, feature)
        if days is None or not low <= days <= high:
            return write_unusual(days, x, doubts)
        x[start], place = (days - origin) / year, start + 1
        for period in periods:
            angle = math.tau * days / period
            x[place], x[place + 1], place = math.sin(angle), math.cos(angle), place + 2
        return True

    return write_date if isinstance(feature, Date) else write_number


def _category_writer(feature: Category, start: int) -> Writer:
    places = {level: start + place for place, level in enumerate(feature.levels)}

    def write(cell: Any, x: np.ndarray, doubts: list[str]) -> bool:
        if type(cell) is str and cell in places:
            x[places[cell]] = 1
            return True
        if not (isinstance(cell, str | int | float | np.integer | date) or _is_absent(cell)):
            return False
        text = cells.label(cells.cell_text(cell).strip())
        if (place := feature.place(text)) < 0:
            _as_a_column(feature, np.array([text], dtype=object), x[start:], doubts)
        elif place < len(places):
            x[start + place] = 1
        return True

    return write


def _as_a_column(feature: Feature, values: np.ndarray, x: np.ndarray, doubts: list[str]) -> None:
    doubts += feature.doubts(values)
    for place, one in enumerate(feature.encode(values)):
        x[place] = one[0]


def _number(cell: Any, decimal: str | None) -> float | None:
    if type(cell) is str and _PLAIN_NUMBER.fullmatch(cell):
        return float(cell) if decimal == "." or not cells.EITHER.fullmatch(cell) else None
    value = cells.cell_number(cell)
    return value if value == value or _is_absent(cell) else None


def _days(cell: Any, feature: Number) -> float | None:
    if _is_absent(cell):
        return math.nan
    if type(cell) is str:
        cell = dates.moment(cell, str(feature.format))
    elif type(cell) is date:
        cell = datetime(cell.year, cell.month, cell.day)
    elif type(cell) is np.datetime64:
        cell = cell.astype("datetime64[us]").item()
    if not isinstance(cell, datetime) or not 1700 < cell.year < 2250:  # pandas 2 ends there
        return None
    zoned = cell.tzinfo is not None
    if feature.zone is not None and zoned != bool(feature.zone):
        return None
    return datetime.__sub__(cell, _EPOCH_IN_UTC if zoned else _EPOCH) / _DAY


def _is_absent(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lower() in cells.MISSING
    return (
        cell is None
        or cell is pd.NA
        or cell is pd.NaT
        or (isinstance(cell, float) and cell != cell)
    )
