"""Checked data as arrays, with its split and the way from raw rows to inputs."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusedmlp.data.encoding import Encoder
from fusedmlp.data.splitting import RANDOM, Split

Label = str | int | float | bool

_BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Dataset:
    """`x` is [rows, inputs] and `y` is [rows, targets], all finite.

    For classification `classes` holds each target's labels and `y` their places. Labels stand in
    order of first appearance, so that what the classes are called cannot change a training run.
    """

    source: str
    x: np.ndarray
    y: np.ndarray
    encoder: Encoder
    target_names: tuple[str, ...]
    split: Split
    classes: tuple[tuple[Label, ...], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.encoder.input_names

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
        if self.split.method != RANDOM:  # a random one follows from the seed
            digest.update(np.r_[self.split.train, -1, self.split.validation].astype("<i8"))
        return digest.hexdigest()


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows small enough that a temporary copy of one does not matter."""
    step = max(1, _BLOCK_VALUES // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))
