"""From a table to a Dataset: which columns are what, and what to say about a bad cell."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fusedmlp.errors import InputError
from fusedmlp.selection import cells
from fusedmlp.selection.dataset import LARGEST_VALUE, MIN_ROWS, Dataset, Label
from fusedmlp.selection.sources import open_table
from fusedmlp.selection.table import Table, listing, name_key

TASKS = ("regression", "classification")
_TARGET_NAMES = ("y", "target", "label", "class")
_INDEX_NAMES = ("index", "idx", "id", "row", "rowid", "#", "level0")
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
# Whole numbers are taken for classes when there are few, each with several rows.
_MOST_GUESSED_CLASSES = 32
_ROWS_PER_GUESSED_CLASS = 5
_MOST_CLASSES = 10_000

Names = str | int | Iterable[str | int] | None


@dataclass(frozen=True)
class _Target:
    """`values` holds numbers or, where `texts` is given, places in it. NaN marks a bad cell."""

    place: int
    values: np.ndarray
    texts: list[str] | None = None


def load_data(
    data: Any,
    *,
    target: Names = None,
    ignore: Names = None,
    task: str | None = None,
    drop_bad_rows: bool = False,
) -> Dataset:
    if task not in (None, *TASKS):
        raise InputError(f"--task must be {' or '.join(TASKS)}, not {task!r}")
    asked = _as_names(target)
    table, own_targets = open_table(data, [*asked, *",".join(asked or _TARGET_NAMES).split(",")])
    table = _without_blank_rows(table)
    ignored = _positions(table, _as_names(ignore), "--ignore")
    if asked:
        places = _positions(table, asked, "--target")
    else:
        places = _default_targets(table, len(own_targets), ignored)
    if both := set(places) & set(ignored):
        raise InputError(f"the column {table.names[min(both)]!r} is both a target and ignored")
    # The other columns of y would give the answer away.
    candidates = range(len(table.names) - len(own_targets))
    features, notes = _features(table, [p for p in candidates if p not in {*places, *ignored}])

    kinds = [table.frame[place].dtype for place in features]
    narrow = all(isinstance(k, np.dtype) and np.can_cast(k, np.float32) for k in kinds)
    x = np.empty((len(table.frame), len(features)), np.float32 if narrow else np.float64)
    good = np.ones(len(x), dtype=bool)
    for column, place in enumerate(features):
        x[:, column] = values = cells.numbers(table.frame[place], table.decimal)
        good &= _usable(table, place, values, drop_bad_rows, is_target=False)
    targets = [_read_target(table, place, task) for place in places]
    for one in targets:
        good &= _usable(table, one.place, one.values, drop_bad_rows, is_target=True)
    if not good.all():
        first = table.where(int(table.frame.index[good.argmin()]))
        notes.append(f"Dropped {(~good).sum():,} of {len(x):,} rows for bad cells, first {first}.")
        x, targets = x[good], [replace(one, values=one.values[good]) for one in targets]
    if len(x) < MIN_ROWS:
        raise InputError(f"{table.source} has {len(x)} usable rows; at least {MIN_ROWS} are needed")

    y, classes = _encode(table, targets, task or _task(table, targets, notes), notes)
    names = [name or f"column {place + 1}" for place, name in enumerate(table.names)]
    return Dataset(
        table.source,
        x,
        y,
        tuple(names[place] for place in features),
        tuple(names[place] for place in places),
        classes,
        (*table.notes, *notes),
    )


def _as_names(given: Names) -> list[str]:
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [str(given)]
    return [str(name) for name in given]


def _positions(table: Table, names: Sequence[str], flag: str) -> list[int]:
    """Commas separate names, unless a column's own name has them."""
    known = set(map(name_key, table.names))
    parts = [p for name in names for p in ([name] if name_key(name) in known else name.split(","))]
    return list(dict.fromkeys(table.position(part, flag) for part in parts))


def _default_targets(table: Table, own: int, ignored: Sequence[int]) -> list[int]:
    width = len(table.names)
    if own:
        places = [place for place in range(width - own, width) if place not in ignored]
    else:
        places = [p for p, name in enumerate(table.names) if name_key(name) in _TARGET_NAMES]
    if not places or (len(places) > 1 and not own):
        raise InputError(
            f"say which column of {table.source} to predict with --target; "
            f"its columns are {listing(table.names, 100)}"
        )
    return places


def _without_blank_rows(table: Table) -> Table:
    if table.first_line is None:  # only text files have them; elsewhere it is missing data
        return table
    frame = table.frame
    blank = frame.index
    for place in frame.columns:
        blank = blank[cells.blank(frame[place].loc[blank])]
    return replace(table, frame=frame.drop(index=blank)) if len(blank) else table


def _features(table: Table, places: Sequence[int]) -> tuple[list[int], list[str]]:
    features: list[int] = []
    notes = []
    for place in places:
        name, column = table.names[place], table.frame[place]
        unnamed = not name or re.fullmatch(r"Unnamed: \d+(\.\d+)?", name) is not None
        if unnamed and cells.blank(column).all():
            continue  # a separator at the end of each line
        if _is_index(table, column, name, leading=unnamed and not features):
            if len(column) and _TOTAL.fullmatch(str(column.iloc[-1]).strip()):
                where = table.where(int(column.index[-1]))
                raise InputError(f"{where} of {table.source} is a row of totals; remove it")
            notes.append(f"Left out column {place + 1}{f' ({name!r})' * bool(name)}: an index.")
        else:
            if place == 0 and _counts_rows(column):
                notes.append(f"Kept {name!r} as an input, though it counts the rows: see --ignore.")
            features.append(place)
    if not features:
        raise InputError(f"{table.source} has no column left to use as an input")
    return features, notes


def _counts_rows(column: pd.Series) -> bool:
    if column.dtype.kind not in "iuf" or len(column) < MIN_ROWS:
        return False
    values = cells.numbers(column, ".")
    return values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _is_index(table: Table, column: pd.Series, name: str, *, leading: bool) -> bool:
    if not leading and name_key(name) not in _INDEX_NAMES:
        return False
    values = cells.numbers(column, table.decimal)
    values = values[np.isfinite(values)]
    if (values != np.round(values)).any():
        return False
    return leading or column.map(str).is_unique


def _read_target(table: Table, place: int, task: str | None) -> _Target:
    column = table.frame[place]
    values = cells.numbers(column, table.decimal).astype(np.float64)
    if task != "regression" and _holds_long_codes(column, task):
        codes, texts = cells.labels(column)
        return _Target(place, np.where(codes < 0, np.nan, codes), texts)
    if task == "regression" or column.dtype.kind in "iuf":
        return _Target(place, values)
    codes, texts = cells.labels(column)
    words = [text for text in texts if cells.number(text, table.decimal) is None]
    spelled = any(re.fullmatch(r"0\d+|true|false", text, re.IGNORECASE) for text in texts)
    # A stray word among numbers is a bad cell, not a sign that each number is a class.
    mostly_numbers = np.isfinite(values).sum() > (codes >= 0).sum() / 2
    only_gaps = all(word.lower() in cells.MISSING for word in words)
    if mostly_numbers and (only_gaps or task is None) and (words or not spelled):
        return _Target(place, values)
    return _Target(place, np.where(codes < 0, np.nan, codes), texts)


def _holds_long_codes(column: pd.Series, task: str | None) -> bool:
    """Labels such as hashes, which a float would round, and so rename or merge."""
    if column.dtype.kind not in "iu" or not (column.abs() > 2**53).any():
        return False
    return task == "classification" or column.nunique() <= _MOST_GUESSED_CLASSES


def _usable(
    table: Table, place: int, values: np.ndarray, drop: bool, *, is_target: bool
) -> np.ndarray:
    """The rows with a usable value. Raises at the first other row unless those may be dropped."""
    good = np.abs(values, dtype=np.float64) < LARGEST_VALUE
    if good.all() or (drop and good.any()):
        return good
    row, name = int(good.argmin()), table.names[place]
    cell = table.frame[place].iloc[row]
    text = "" if pd.isna(cell) is True else str(cell).strip()
    drop_them = "pass --drop-bad-rows to leave such rows out"
    if not np.isnan(values[row]):
        size = "an infinite" if np.isinf(values[row]) else "too large a"
        problem, other = f"{size} value ({text})", ""
    elif text.lower() in cells.MISSING:
        problem, other = "a missing value" + f" ({text!r})" * bool(text), ""
    else:
        problem = f"text ({text[:40]!r}) where a number belongs"
        other = "--task classification to take its values as labels"
    if not is_target:
        other = f"--ignore {name!r} to leave the column out"
    if good.any():
        remedy = drop_them + f", or {other}" * bool(other)
    else:
        remedy = f"pass {other}" if other else "choose another --target"
    others = int((~good).sum()) - 1
    raise InputError(
        f"column {name or place + 1!r}, {table.where(int(table.frame.index[row]))} of "
        f"{table.source} has {problem}"
        + f", and {others:,} more of its rows are unusable" * bool(others)
        + f"; {remedy}"
    )


def _task(table: Table, targets: Sequence[_Target], notes: list[str]) -> str:
    def looks_like_classes(one: _Target) -> bool:
        most = min(_MOST_GUESSED_CLASSES, len(one.values) // _ROWS_PER_GUESSED_CLASS)
        whole = bool((one.values == np.round(one.values)).all())
        return whole and 1 < len(np.unique(one.values)) <= most

    worded = [table.names[one.place] for one in targets if one.texts is not None]
    measured = [
        table.names[one.place]
        for one in targets
        if one.texts is None and not looks_like_classes(one)
    ]
    if worded and measured:
        raise InputError(
            f"the target {worded[0]!r} holds labels and {measured[0]!r} holds quantities; "
            "select a model for each kind, or pass --task classification"
        )
    if measured:
        return "regression"
    if not worded:
        notes.append(
            "Took the target's whole numbers as classes; if they are not: --task regression."
        )
    return "classification"


def _encode(
    table: Table, targets: Sequence[_Target], task: str, notes: list[str]
) -> tuple[np.ndarray, tuple[tuple[Label, ...], ...]]:
    if task == "regression":
        return np.stack([one.values for one in targets], axis=1), ()
    columns, classes = [], []
    for one in targets:
        name = table.names[one.place]
        codes, distinct = pd.factorize(one.values)
        labels: list[Label] = [
            one.texts[int(v)] if one.texts else int(v) if v == round(v) else float(v)
            for v in distinct
        ]
        if len(labels) < 2:
            raise InputError(f"the target {name!r} has only one class, {labels[0]!r}")
        if len(labels) > min(_MOST_CLASSES, len(codes) // 2):
            raise InputError(
                f"the target {name!r} has {len(labels):,} different values in {len(codes):,} rows "
                f"({listing(labels, 3)}): too many for classes, and regression needs plain numbers"
            )
        notes += _doubts(name, labels, np.bincount(codes))
        columns.append(codes)
        classes.append(tuple(labels))
    return np.stack(columns, axis=1), tuple(classes)


def _doubts(name: str, labels: Sequence[Label], counts: np.ndarray) -> list[str]:
    """Labels that may be slips. They are kept, since only the user can know."""
    alike: dict[str, list[Label]] = {}
    for label in labels:
        alike.setdefault(name_key(str(label)).rstrip("."), []).append(label)
    doubts = {
        "look alike": [label for group in alike.values() if len(group) > 1 for label in group],
        "may mean a missing value": [v for v in labels if str(v).lower() in cells.MISSING],
        "have one or two rows": [v for v, count in zip(labels, counts, strict=True) if count < 3],
    }
    return [
        f"Kept as classes of {name!r}, though they {why}: {listing(found)}."
        for why, found in doubts.items()
        if found
    ]
