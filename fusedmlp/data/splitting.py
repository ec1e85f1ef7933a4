"""Which rows train, validate and test. What belongs together stays on one side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fusedmlp.data.columns import CATEGORY, Column
from fusedmlp.errors import InputError

RANDOM = "random"
_HELD_OUT_SHARE = 0.15
# Every trial is scored on the validation rows, and past this many the score hardly moves.
_MOST_HELD_OUT = 20_000
_FEWEST_DISTINCT = 20
_SMALL_GRID = 100


@dataclass(frozen=True)
class Split:
    """Row numbers. Rows with the same number in `units` are not independent of each other."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    method: str = RANDOM
    units: np.ndarray | None = None

    def sizes(self) -> dict[str, int]:
        return {part: len(getattr(self, part)) for part in ("train", "validation", "test")}


def split_rows(
    inputs: Sequence[Column],
    labels: np.ndarray | None,
    seed: int,
    test_rows: int,
    key: Column | None = None,
) -> tuple[Split, list[str]]:
    """The split, and notes on it. The last `test_rows` rows, if any, are the user's test rows.

    A `key` of categories holds the groups, and any other the time.
    """
    rows = len(inputs[0].values) - test_rows
    copies, notes = _copies(inputs)
    units, distinct = copies, np.arange(rows + test_rows) if copies is None else copies
    held, parts = min(round(rows * _HELD_OUT_SHARE), _MOST_HELD_OUT), 1 if test_rows else 2
    if key and key.kind == CATEGORY:
        own = pd.factorize(key.values)[0]
        _require(own, parts, f"--group {key.name!r} has too few different values")
        sides, method = _by_group(own, held, parts, seed), f"by {key.name!r}"
        units = np.r_[own, rows + distinct[rows:]]
    elif key:
        own = np.unique(key.values, return_inverse=True)[1]
        _require(own, parts, f"--time {key.name!r} has too few different values")
        sides = _cut(own, np.arange(own.max() + 1), held, parts)
        method = f"in order of {key.name!r}"
    else:
        own = pd.factorize(distinct[:rows])[0]
        _require(own, parts, "there are too few different rows")
        sides = _cut(own, _shuffled(own, labels, seed), held, parts)
        method = RANDOM if copies is None else "random, with copies together"
    if test_rows:
        sides, method = np.r_[sides, np.full(test_rows, 2)], f"{method}; test rows as given"
    if copies is not None:
        latest = pd.Series(sides).groupby(copies).transform("max").to_numpy()
        if leaked := int((sides < latest).sum()):
            notes.append(f"Left out {leaked:,} rows that are copies of held-out rows.")
            sides = np.where(sides < latest, -1, sides)
    train, validation, test = (np.flatnonzero(sides == side) for side in range(3))
    if not (len(train) and len(validation) and len(test)):
        raise InputError("no rows are left to train or validate on: all are copies of test rows")
    return Split(train, validation, test, method, units), notes


def _copies(inputs: Sequence[Column]) -> tuple[np.ndarray | None, list[str]]:
    """A number for each row, equal where all inputs are. None if rows can go their own ways."""
    rows = len(inputs[0].values)
    units, combinations = np.zeros(rows, dtype=np.int64), 1
    for column in inputs:
        codes, distinct = pd.factorize(column.values, use_na_sentinel=False)
        units, seen = pd.factorize(units * len(distinct) + codes)
        combinations = min(combinations * len(distinct), 2**62)
        if len(seen) == rows:
            return None, []
    count = len(seen)
    # A survey of sex and age group repeats itself by nature, and new rows will repeat it too.
    if count < _FEWEST_DISTINCT or (count < _SMALL_GRID and combinations <= 2 * count):
        return None, [
            f"The inputs repeat, with only {count:,} combinations, so each may be on all sides of "
            "the split: the test score says nothing of other combinations."
        ]
    return units, [
        f"{rows - count:,} of {rows:,} rows repeat the inputs of another; copies stay on one side "
        "of the split."
    ]


def _require(units: np.ndarray, parts: int, problem: str) -> None:
    if (count := units.max() + 1) <= parts:
        raise InputError(f"{problem}: {count}, where a split needs {parts + 1}")


def _by_group(groups: np.ndarray, held: int, parts: int, seed: int) -> np.ndarray:
    from sklearn.model_selection import GroupShuffleSplit

    count, sides = groups.max() + 1, np.zeros(len(groups), dtype=int)
    each = max(round(count * held / len(groups)), 1)
    splitter = GroupShuffleSplit(1, test_size=each, random_state=seed % 2**32)
    for side in range(parts, 0, -1):
        left = np.flatnonzero(sides == 0)
        sides[left[next(splitter.split(left, groups=groups[left]))[1]]] = side
    return sides


def _shuffled(units: np.ndarray, labels: np.ndarray | None, seed: int) -> np.ndarray:
    """An order of the units in which each stretch has the classes in proportion.

    scikit-learn's stratified splits refuse a class of one row, which here stays in training.
    """
    order = np.random.default_rng(seed).permutation(units.max() + 1)
    if labels is None:
        return order
    labels = labels[np.unique(units, return_index=True)[1]][order]
    rank = pd.Series(labels).groupby(labels).cumcount().to_numpy()
    return order[np.argsort((rank + 0.5) / np.bincount(labels)[labels], kind="stable")]


def _cut(units: np.ndarray, order: np.ndarray, held: int, parts: int) -> np.ndarray:
    """Each row's side. From the end of `order`, whole units go to a side until it is full."""
    sizes, sides, end = np.bincount(units)[order], np.zeros(len(order), dtype=int), len(order)
    for side in range(parts, 0, -1):
        taken = np.abs(np.cumsum(sizes[side:end][::-1]) - held).argmin() + 1
        sides[order[end - taken : end]] = side
        end -= taken
    return sides[units]
