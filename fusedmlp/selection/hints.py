"""Two ways in which a table flatters its test score: a leak, and rows in order of time."""

import itertools
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fusedmlp.data.columns import DATE, NUMBER
from fusedmlp.data.dataset import Dataset
from fusedmlp.data.options import TableOptions
from fusedmlp.data.table import listing

_TIME_WORDS = re.compile(r"(?<![a-z])(date|datetime|time|timestamp|year|month|week|day)(?![a-z])")
_FEWEST_STEPS = 5
_IN_ORDER = 0.9  # of the steps from row to row; each shop's series may start again
_SAMPLED_ROWS = 5_000
_MOST_TARGETS = 10
# What a leak leaves of the misses of a useless column: about 1% of the labels, or an R² of 0.997.
_LEAK = 0.05
_FEWEST_MISSES = 8  # with fewer, a useless column might have none by chance


def hints(data: Dataset, options: TableOptions) -> list[str]:
    notes, ordered = [], list(_in_time_order(data))
    if ordered and options.time is None and options.group is None and options.test is None:
        notes.append(
            f"The rows are in order of {ordered[0]!r}, but were split at random. To predict later "
            f"rows, pass --time {ordered[0]!r}: this test score is likely too good for them."
        )
    rows = _sample(data)
    # A series follows its own dates closely, and any target its only input.
    columns = {name: x for name, x in _columns(data, rows) if name not in ordered}
    for target, y in zip(data.target_names[:_MOST_TARGETS], data.y[rows].T, strict=False):
        if len(data.encoder.features) > 1 and (leaks := _leaks(columns, y, bool(data.classes))):
            notes.append(
                f"{listing(leaks)} alone {'gives' if len(leaks) == 1 else 'each give'} "
                f"{target!r} away. Unless that is known when you predict, --ignore it."
            )
    return notes


def _columns(data: Dataset, rows: np.ndarray | slice) -> Iterator[tuple[str, np.ndarray]]:
    """Each raw column's name and its inputs."""
    features = data.encoder.features
    ends = itertools.accumulate((len(one.input_names) for one in features), initial=0)
    for feature, (start, stop) in zip(features, itertools.pairwise(ends), strict=True):
        yield feature.name, data.x[rows, start:stop]


def _in_time_order(data: Dataset) -> Iterator[str]:
    for feature, (name, x) in zip(data.encoder.features, _columns(data, slice(None)), strict=True):
        if feature.kind == DATE or (feature.kind == NUMBER and _TIME_WORDS.search(name.lower())):
            steps = np.diff(x[:, 0])
            up, down = np.sum(steps > 0), np.sum(steps < 0)
            # Months and days of the week also go up, and start again: those must never turn.
            least = _IN_ORDER if feature.kind == DATE else 1
            if max(up, down) >= max(least * (up + down), _FEWEST_STEPS):
                yield name


def _sample(data: Dataset) -> np.ndarray:
    """In random order. A row's copy, or another of its group, would give its target away."""
    generator = np.random.default_rng(0)
    rows = generator.permutation(np.r_[data.split.train, data.split.validation])
    if data.split.units is not None:
        rows = rows[~pd.DataFrame(np.c_[data.split.units[rows], data.y[rows]]).duplicated()]
    if data.classes:  # a rare class keeps all its rows
        labels = pd.Series(data.y[rows, 0])
        first = np.argsort(labels.groupby(labels).cumcount().to_numpy(), kind="stable")
        rows = generator.permutation(rows[first[:_SAMPLED_ROWS]])
    return rows[:_SAMPLED_ROWS]


def _leaks(columns: dict[str, np.ndarray], y: np.ndarray, classes: bool) -> list[str]:
    """Sorted by such a column, nearly every row has a neighbour with the same target."""
    values = y if classes else pd.Series(y).rank().to_numpy()

    def misses(ordered: np.ndarray) -> np.ndarray:
        steps = np.abs(np.diff(ordered))
        nearest = np.minimum(steps[1:], steps[:-1])
        return nearest > 0 if classes else np.maximum(nearest - 1, 0)

    by_chance = misses(values)
    if np.count_nonzero(by_chance) < _FEWEST_MISSES:
        return []
    left = {name: misses(values[np.lexsort(x.T[::-1])]).sum() for name, x in columns.items()}
    # With two standard errors, since on a small table a good predictor can be lucky.
    return [name for name, n in left.items() if n + 2 * n**0.5 <= _LEAK * by_chance.sum()]
