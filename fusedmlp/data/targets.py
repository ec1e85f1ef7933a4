"""The columns to predict: whether they hold quantities or labels, and their classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fusedmlp.data import cells
from fusedmlp.data.columns import CATEGORY, FEW_VALUES, Column, Reader
from fusedmlp.data.dataset import Label
from fusedmlp.data.encoding import look_alike
from fusedmlp.data.table import listing
from fusedmlp.errors import InputError

TASKS = ("regression", "classification")
_ROWS_PER_GUESSED_CLASS = 5
_MOST_CLASSES = 10_000


def read_target(reader: Reader, place: int, task: str | None) -> Column:
    """Numbers, unless reading them so would lose or merge labels."""
    numbers = reader.numbers(place)
    if task != "regression" and _holds_words(reader, place, numbers.values, task):
        return without_gap_words(reader.read(place, CATEGORY), reader)
    remedy = "--task classification to take its values as labels"
    column = reader.checked(place, numbers, remedy)
    return replace(column, values=column.values.astype(np.float64))


def without_gap_words(target: Column, reader: Reader) -> Column:
    """NA can be a label, but hardly in a file that writes the gaps among its numbers so."""
    if target.kind != CATEGORY:
        return target
    gaps = pd.Series(target.values, dtype=object).isin(reader.gap_words)
    return replace(target, values=np.where(gaps, "", target.values))


def _holds_words(reader: Reader, place: int, values: np.ndarray, task: str | None) -> bool:
    kind, fits = reader.table.frame[place].dtype.kind, ~np.isnan(values)
    if kind == "f":
        return False
    texts = reader.texts(place)
    filled = ~cells.missing(texts)
    if words := (filled & ~fits).sum():
        # A stray word among numbers is a bad cell, not a sign that each number is a class.
        return task is not None or words >= fits.sum()
    if cells.matching(texts, r"^(true|false)$").any():
        return True
    if task is None and len(texts.unique()) > FEW_VALUES:
        return False
    if cells.matching(texts, r"^(0\d+|-?\d{16,})$").any():  # codes such as 007, and hashes
        return True
    fractions = texts.filter(fits & (values != np.round(values)))
    return task is not None and bool(cells.matching(fractions, r"0$").any())  # version 3.10


def guess_task(targets: Sequence[Column], notes: list[str]) -> str:
    def looks_like_classes(values: np.ndarray) -> bool:
        most = min(FEW_VALUES, len(values) // _ROWS_PER_GUESSED_CLASS)
        return bool((values == np.round(values)).all()) and 1 < len(np.unique(values)) <= most

    worded = [one.name for one in targets if one.kind == CATEGORY]
    measured = [t.name for t in targets if t.kind != CATEGORY and not looks_like_classes(t.values)]
    if worded and measured:
        raise InputError(
            f"the target {worded[0]!r} holds labels and {measured[0]!r} holds quantities; "
            "select a model for each kind, or pass --task classification"
        )
    if measured:
        task, remark = "regression", "; if the numbers are labels: --task classification"
    elif worded:
        task, remark = "classification", ", as the target is text"
    else:
        task, remark = "classification", "; if the numbers are amounts: --task regression"
    notes.append(f"Guessed the task, {task}{remark}.")
    return task


def find_classes(
    targets: Sequence[Column], notes: list[str]
) -> tuple[np.ndarray, tuple[tuple[Label, ...], ...]]:
    """Each row's place among each target's labels, and those labels in order of appearance."""
    columns, classes = [], []
    for one in targets:
        codes, distinct = pd.factorize(one.values)
        labels: list[Label] = [
            v if isinstance(v, str) or v != round(v) else int(v) for v in distinct.tolist()
        ]
        if len(labels) < 2:
            raise InputError(f"the target {one.name!r} has only one class, {labels[0]!r}")
        if len(labels) > min(_MOST_CLASSES, len(codes) // 2):
            raise InputError(
                f"the target {one.name!r} has {len(labels):,} different values in {len(codes):,} "
                f"rows ({listing(labels, 3)}): too many for classes, and regression needs numbers"
            )
        notes += _doubts(one.name, labels, np.bincount(codes))
        columns.append(codes)
        classes.append(tuple(labels))
    return np.stack(columns, axis=1), tuple(classes)


def _doubts(name: str, labels: Sequence[Label], counts: np.ndarray) -> list[str]:
    """Labels that may be slips. They are kept, since only the user can know."""
    doubts = {
        "look alike": look_alike(labels),
        "may mean a missing value": [v for v in labels if str(v).lower() in cells.MISSING],
        "have one or two rows": [v for v, count in zip(labels, counts, strict=True) if count < 3],
    }
    return [
        f"Kept as classes of {name!r}, though they {why}: {listing(found)}."
        for why, found in doubts.items()
        if found
    ]
