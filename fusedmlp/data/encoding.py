"""From raw columns to a network's inputs. It is learned on the training rows, and kept as JSON."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fusedmlp.data.cells import MISSING
from fusedmlp.data.columns import CATEGORY, DATE, NUMBER, Column, Reader
from fusedmlp.data.table import MAX_COLUMNS, MAX_VALUES, Style, check_size, listing, name_key
from fusedmlp.errors import InputError
from fusedmlp.wording import plural

FORMAT = "fusedmlp-encoding"
FORMAT_VERSION = 2  # version 1 has no units and no time zones
_MOST_LEVELS = 100
_FAR = 0.5  # of the training range, beyond either end
DAYS = {"year": 365.2425, "week": 7, "day": 1}


@dataclass(frozen=True, kw_only=True)
class Number(Style):
    """A gap gets `fill`, and a 1 in an input of its own if training had gaps."""

    kind: ClassVar[str] = NUMBER
    name: str
    low: float | None = None
    high: float | None = None
    fill: float | None = None
    flags_gaps: bool = False

    @property
    def input_names(self) -> list[str]:
        return [self.name, *[f"{self.name}: missing"] * self.flags_gaps]

    @property
    def usual(self) -> tuple[float, float]:
        """The values that get no warning."""
        if self.low is None or self.high is None:
            return -math.inf, math.inf
        margin = _FAR * (self.high - self.low) + 1e-6 * abs(self.high)
        return self.low - margin, self.high + margin

    def encode(self, values: np.ndarray) -> list[np.ndarray]:
        gaps = np.isnan(values)
        if gaps.any() and self.fill is None:
            raise InputError(f"{self.name!r} has missing values, which this model cannot take")
        filled = np.where(gaps, self.fill or 0, values) if gaps.any() else values
        return [*self._inputs(filled), *[gaps] * self.flags_gaps]

    def doubts(self, values: np.ndarray) -> list[str]:
        found = []
        if (gaps := int(np.isnan(values).sum())) and not self.flags_gaps:
            found.append(
                f"{self.name!r} is missing in {plural(gaps, 'row')}, but never was in training: "
                "used its median."
            )
        if len(far := values[(values < self.usual[0]) | (values > self.usual[1])]):
            low, high, first = map(self._show, (self.low, self.high, far[0]))
            found.append(
                f"{self.name!r} is far outside the training range ({low} to {high}) in "
                f"{plural(len(far), 'row')}, such as {first}."
            )
        return found

    def _inputs(self, values: np.ndarray) -> list[np.ndarray]:
        return [values]

    def _show(self, value: Any) -> str:
        return f"{value:.6g}"


@dataclass(frozen=True, kw_only=True)
class Date(Number):
    """In days since 1970. The inputs are years since `low`, and the place in each cycle."""

    kind: ClassVar[str] = DATE
    cycles: Sequence[str]

    @property
    def input_names(self) -> list[str]:
        waves = [f"{self.name}: {c} {wave}" for c in self.cycles for wave in ("sin", "cos")]
        return [f"{self.name}: years", *waves, *super().input_names[1:]]

    def _inputs(self, values: np.ndarray) -> list[np.ndarray]:
        angles = [2 * np.pi * values / DAYS[cycle] for cycle in self.cycles]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        return [(values - self.low) / DAYS["year"], *waves]

    def _show(self, value: float) -> str:
        return str(np.datetime64(math.floor(value), "D"))


@dataclass(frozen=True, kw_only=True)
class Category:
    """An input of 0 or 1 for each level. A `rare` or unseen value has 0 in all."""

    kind: ClassVar[str] = CATEGORY
    name: str
    levels: Sequence[str]
    rare: Sequence[str] = ()

    @property
    def input_names(self) -> list[str]:
        return [f"{self.name}={level}" for level in self.levels]

    def encode(self, values: np.ndarray) -> list[np.ndarray]:
        places = self._places(values)
        return [places == place for place in range(len(self.levels))]

    def doubts(self, values: np.ndarray) -> list[str]:
        unseen = values[self._places(values) < 0]
        if not len(unseen):
            return []
        return [
            f"{self.name!r} has values that training never saw, in {plural(len(unseen), 'row')}: "
            f"{listing(list(pd.unique(unseen)))}."
        ]

    def place(self, text: str) -> int:
        """Among the levels and then the rare values; -1 if it is neither."""
        exact, alike = self._known
        return exact[text] if text in exact else alike.get(_level_key(text), -1)

    @cached_property
    def _known(self) -> tuple[dict[str, int], dict[object, int]]:
        known = list(enumerate([*self.levels, *self.rare]))
        alike = {_level_key(level): place for place, level in reversed(known)}
        return {level: place for place, level in known}, alike

    def _places(self, values: np.ndarray) -> np.ndarray:
        codes, distinct = pd.factorize(values)
        return np.array(list(map(self.place, distinct)), dtype=int)[codes]


def _level_key(text: str) -> object:
    """The same for what another program may make of a level: 7 of 007, or a gap of NA."""
    if text.lower() in MISSING:
        return ""
    try:
        if re.match(r"\d{4}-\d\d-\d\d", text):
            return datetime.fromisoformat(text)
        if duration := re.fullmatch(r"(-?\d+ days)(?: \+?(\d\d:\d\d:[\d.]+))?", text):
            return duration[1], (duration[2] or "").rstrip("0:.")
        return float(text) if len(text) < 16 else text.casefold()
    except ValueError:
        return text.casefold()


Feature = Number | Category
_FEATURES: dict[str, type[Feature]] = {one.kind: one for one in (Number, Date, Category)}


@dataclass(frozen=True)
class Encoder:
    """`layouts` are the orders in which the columns may come where they have no names."""

    features: tuple[Feature, ...]
    layouts: Sequence[Sequence[str]] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for feature in self.features for name in feature.input_names)

    @cached_property
    def levels(self) -> frozenset[str]:
        levelled = (one for one in self.features if isinstance(one, Category))
        return frozenset(level for one in levelled for level in (*one.levels, *one.rare))

    @property
    def named(self) -> bool:
        """Whether the names are the training table's own, and not its columns' numbers."""
        names = self.layouts[-1] if self.layouts else self.names
        return any(name != str(number) for number, name in enumerate(names, 1))

    def read(self, reader: Reader, targets: Sequence[str] = ()) -> list[Column]:
        """The features' columns out of another table. The reader gathers what is wrong."""
        wanted = [(f.name, f.kind, f if isinstance(f, Style) else None) for f in self.features]
        return read_columns(reader, wanted, (self.names, *self.layouts), targets)

    def encode(self, columns: Sequence[Column], source: str = "the table") -> np.ndarray:
        narrow = all(one.kind == CATEGORY or one.values.dtype == np.float32 for one in columns)
        shape = len(columns[0].values), len(self.input_names)
        check_size(f"{source}, once encoded,", *shape)
        x = np.empty(shape, np.float32 if narrow else np.float64)
        pairs = zip(self.features, columns, strict=True)
        inputs = (values for feature, one in pairs for values in feature.encode(one.values))
        for place, values in enumerate(inputs):
            x[:, place] = values
        return x

    def doubts(self, columns: Sequence[Column]) -> list[str]:
        pairs = zip(self.features, columns, strict=True)
        return [doubt for feature, one in pairs for doubt in feature.doubts(one.values)]

    def to_json(self) -> dict[str, Any]:
        columns = [{"kind": feature.kind, **asdict(feature)} for feature in self.features]
        head = {"format": FORMAT, "format_version": FORMAT_VERSION}
        return {**head, "columns": columns, "layouts": self.layouts}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Encoder":
        features = (
            _FEATURES[fields["kind"]](**{k: v for k, v in fields.items() if k != "kind"})
            for fields in document["columns"]
        )
        return cls(tuple(features), document["layouts"])


def read_columns(
    reader: Reader,
    wanted: Sequence[tuple[str, str, Style | None]],
    layouts: Sequence[Sequence[str]],
    others: Sequence[str] = (),
) -> list[Column]:
    """Each (name, kind, style in training), by name; without names, by position."""
    table = reader.table.with_names(layouts).with_index()
    reader.table, columns, absent = table, [], []
    names = [name for name, _, _ in wanted]
    # Where training had both t and T, neither stands in for the other.
    spellings = Counter(map(name_key, {*others}.union(*layouts)))
    for index, (name, kind, known) in enumerate(wanted):
        places = table.find(name, exactly=spellings[name_key(name)] > 1)
        if len(places) > 1 and len(places) == names.count(name):  # as it was in training
            places = [places[names[:index].count(name)]]
        if len(places) > 1:
            reader.problems.append(f"{name!r} names {len(places)} columns; rename all but one")
        elif places:
            columns.append(reader.read(places[0], kind, known))
        else:
            absent.append(name)
    if absent:
        reader.problems.append(
            f"there is no column {listing(absent, 20)}; the columns are {listing(table.names, 20)}"
        )
    return columns


def learn_encoder(columns: Sequence[Column], train: np.ndarray) -> tuple[Encoder, list[str]]:
    """The encoder, and notes on what it does."""
    categories = sum(one.kind == CATEGORY for one in columns)
    room = min(MAX_COLUMNS, MAX_VALUES // len(columns[0].values)) - len(columns) + categories
    most = min(_MOST_LEVELS, max(room // max(categories, 1), 1))
    features = tuple(
        _learn_category(one.name, one.values[train], most)
        if one.kind == CATEGORY
        else _learn_number(one.rows(train))
        for one in columns
    )
    levelled = [one for one in features if isinstance(one, Category)]
    gappy = [c.name for c in columns if c.kind != CATEGORY and c.gaps.any()]
    kinds = {
        "Categories, with an input for each value": [one.name for one in levelled],
        "Their rarest values get no input": [one.name for one in levelled if one.rare],
        "Dates": [one.name for one in features if isinstance(one, Date)],
        "Gaps are filled with the training median": gappy,
    }
    notes = [f"{what}: {listing(names, 8)}." for what, names in kinds.items() if names]
    notes += [
        f"Kept as different values of {one.name!r}, though they look alike: {listing(alike)}."
        for one in levelled
        if (alike := look_alike(one.levels))
    ]
    return Encoder(features), notes


def look_alike(labels: Sequence[Any]) -> list[Any]:
    groups: dict[str, list[Any]] = {}
    for label in labels:
        groups.setdefault(name_key(str(label)).rstrip("."), []).append(label)
    return [label for group in groups.values() if len(group) > 1 for label in group]


def _learn_category(name: str, values: np.ndarray, most: int) -> Category:
    codes, distinct = pd.factorize(values, sort=True)
    counts = np.bincount(codes)
    common = np.argsort(-counts, kind="stable")[: min(most, max((counts > 1).sum(), 1))]
    kept = np.isin(np.arange(len(counts)), common)
    return Category(name=name, levels=distinct[kept].tolist(), rare=distinct[~kept].tolist())


def _learn_number(column: Column) -> Number:
    seen = np.sort(column.values[~column.gaps])
    low, fill, high = seen[[0, len(seen) // 2, -1]].tolist() if len(seen) else (0, 0, 0)
    fields: dict[str, Any] = {"name": column.name, "low": low, "high": high, "fill": fill}
    fields["flags_gaps"] = len(seen) < len(column.values)
    if column.kind == NUMBER:
        return Number(**fields, **vars(column.style))
    # A cycle can be learned only if the dates go round it, in steps of under half a turn.
    step = np.median(np.diff(np.unique(seen))) if high > low else math.inf
    cycles = [cycle for cycle, days in DAYS.items() if 2 * step < days <= 1.1 * (high - low)]
    if high > low and "day" not in cycles and len(np.unique(np.round(seen % 1, 2))) > 4:
        cycles.append("day")  # times of day, however far apart their dates
    return Date(**fields, **vars(column.style), cycles=cycles)
