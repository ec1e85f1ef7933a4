"""Checked data, and its split into training, validation and test rows."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

Label = str | int | float | bool

MIN_ROWS = 20
LARGEST_VALUE = 1e150  # its square is still finite
_HELD_OUT_SHARE = 0.15
# Every trial is scored on the validation rows, and past this many the score hardly moves.
_MOST_HELD_OUT = 20_000
_BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Split:
    """Row numbers."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """`x` is [rows, inputs] and `y` is [rows, targets], all finite.

    For classification `classes` holds each target's labels and `y` their places. Labels stand in
    order of first appearance, so that what the classes are called cannot change a training run.
    """

    source: str
    x: np.ndarray
    y: np.ndarray
    input_names: tuple[str, ...]
    target_names: tuple[str, ...]
    classes: tuple[tuple[Label, ...], ...] = ()
    notes: tuple[str, ...] = ()
    given_split: Split | None = None

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def heads(self) -> tuple[int, ...]:
        """The number of classes of each target; empty for regression."""
        return tuple(len(labels) for labels in self.classes)

    @property
    def inputs(self) -> int:
        return self.x.shape[1]

    @property
    def outputs(self) -> int:
        return sum(self.heads) or self.y.shape[1]

    def digest(self) -> str:
        described = (self.x.shape, self.input_names, self.target_names, self.classes)
        digest = hashlib.sha256(ascii(described).encode())
        for array in (self.x, self.y):
            for rows in blocks(len(array), array.shape[1]):
                digest.update(array[rows].astype("<f8").tobytes())
        return digest.hexdigest()

    def split(self, seed: int) -> Split:
        """70, 15 and 15 percent at random, with the first target's classes in proportion."""
        if self.given_split is not None:
            return self.given_split
        rows = len(self.x)
        order = np.random.default_rng(seed).permutation(rows)
        if self.classes:
            order = order[np.argsort(_place_in_class(self.y[order, 0]), kind="stable")]
        held = min(round(rows * _HELD_OUT_SHARE), _MOST_HELD_OUT)
        train, validation, test = np.split(order, [rows - 2 * held, rows - held])
        return Split(np.sort(train), np.sort(validation), np.sort(test))


def _place_in_class(labels: np.ndarray) -> np.ndarray:
    """Between 0 and 1, evenly spaced in each class. A class of one row stays in training."""
    counts = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels))
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return (rank + 0.5) / counts[labels]


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows small enough that a temporary copy of one does not matter."""
    step = max(1, _BLOCK_VALUES // width)
    return (slice(start, start + step) for start in range(0, rows, step))
