"""From a table to a Dataset: which columns are what, which rows are used, and how they split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fusedmlp.data.columns import CATEGORY, DATE, NUMBER, Column, Reader
from fusedmlp.data.dataset import Dataset, Label
from fusedmlp.data.encoding import Encoder, learn_encoder, read_columns
from fusedmlp.data.options import Names, TableOptions
from fusedmlp.data.reading.sources import open_table
from fusedmlp.data.splitting import split_rows
from fusedmlp.data.table import Form, Table, listing, name_key
from fusedmlp.data.targets import TASKS, find_classes, guess_task, read_target, without_gap_words
from fusedmlp.errors import InputError
from fusedmlp.wording import plural

MIN_ROWS = 20
_TARGET_NAMES = ("y", "target", "label", "class")


def load_data(
    data: Any,
    *,
    seed: int = 0,
    encoder: Encoder | None = None,
    unlabelled: bool = False,
    **given: Any,
) -> Dataset:
    """`given` are the `TableOptions`. Two more options are for a model that is already trained.

    Its `encoder` is used in place of a new one. With `unlabelled` there need be no target, and `y`
    then has no columns; `as_numbers` then keeps a named index too, which the model may take.
    """
    options = TableOptions(**given)
    task, asked = options.task, _as_names(options.target)
    if task not in (None, *TASKS):
        raise InputError(f"--task must be {' or '.join(TASKS)}, not {task!r}")
    if options.group is not None and options.time is not None:
        raise InputError("give --group or --time, not both")
    if options.as_numbers and _as_names(options.categories):
        raise InputError("give --as-numbers or --categories, not both")
    form = Form(encoding=options.encoding, decimal=options.decimal, dates=options.dates)
    form = replace(form, wanted=(*asked, *",".join(asked or _TARGET_NAMES).split(",")))
    if encoder:
        form = replace(form, wanted=form.wanted + encoder.names, levels=encoder.levels)
    table = open_table(_as_pair(data), form)

    ignored = table.positions(_as_names(options.ignore), "--ignore")
    predicted = _target_places(table, asked, ignored, unlabelled)
    group = None if options.group is None else table.position(str(options.group), "--group")
    time = None if options.time is None else table.position(str(options.time), "--time")
    categories = table.positions(_as_names(options.categories), "--categories")
    if any(isinstance(table.frame[place].dtype, pd.CategoricalDtype) for place in predicted):
        task = task or "classification"
    # New groups would all be unseen values, and the other columns of y would give the answer away.
    others = {*predicted, *ignored, group}
    places = [p for p in range(len(table.names) - table.own_targets) if p not in others]

    reader = Reader(table, form, bool(options.drop_bad_rows))
    if options.as_numbers:
        inputs = _as_numbers(reader, places, unlabelled)
    elif encoder:
        inputs = encoder.read(reader)
    else:
        judged = (reader.read(p, CATEGORY) if p in categories else reader.judge(p) for p in places)
        inputs = list(filter(None, judged))
    if not len(table.frame):
        reader.problems.append("there are no rows")
    elif not inputs and not reader.problems:
        reader.problems.append(" ".join(["no column is left to use as an input.", *reader.notes]))
    targets = [read_target(reader, place, task) for place in predicted]
    keys = [] if time is None else [_read_time(reader, time)]
    keys += [] if group is None else [reader.read(group, CATEGORY)]
    inputs, targets, keys = _usable_rows(reader, MIN_ROWS, inputs, targets, keys)
    rows, notes = len(inputs[0].values), [*table.notes, *reader.notes]
    if targets and task is None:
        # A trained model's outputs decide its task, so the guess is then not worth a note.
        task = guess_task(targets, [] if unlabelled else notes)
    if options.test is not None:
        inputs, targets = _with_test_rows(options.test, reader, inputs, targets, notes)

    y = np.empty((len(inputs[0].values), 0))
    classes: tuple[tuple[Label, ...], ...] = ()
    if targets and task == "classification":
        y, classes = find_classes(targets, notes)
    elif targets:
        y = np.stack([one.values for one in targets], axis=1)
    labels = y[:, 0] if classes else None
    split, split_notes = split_rows(inputs, labels, seed, len(y) - rows, *keys)
    if encoder is None:
        encoder, encoding_notes = learn_encoder(inputs, split.train)
        names = list(map(table.name, range(len(table.names))))
        asked = [name for place, name in enumerate(names) if place not in predicted]
        encoder = replace(encoder, layouts=[asked, names])
    else:
        encoding_notes = encoder.doubts(inputs)
    x, target_names = encoder.encode(inputs, table.source), tuple(one.name for one in targets)
    said = tuple(dict.fromkeys([*notes, *encoding_notes, *split_notes]))
    return Dataset(table.source, x, y, encoder, target_names, split, classes, said)


def _as_pair(data: Any) -> Any:
    if isinstance(data, Mapping) and data.keys() >= {"x", "y"}:
        columns = len(data) > 2 and all(np.ndim(one) == 1 for one in data.values())
        return data if columns else (data["x"], data["y"])
    if isinstance(data, list) and len(data) == 2 and not isinstance(data[0], Mapping):
        return tuple(data)
    return data


def _as_names(given: Names) -> list[str]:
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [str(given)]
    return [str(name) for name in given]


def _target_places(
    table: Table, asked: Sequence[str], ignored: Sequence[int], unlabelled: bool
) -> list[int]:
    if places := table.positions(asked, "--target"):
        if both := set(places) & set(ignored):
            raise InputError(f"the column {table.names[min(both)]!r} is both a target and ignored")
        return places
    width, own = len(table.names), table.own_targets
    named = [place for place in range(width) if name_key(table.names[place]) in _TARGET_NAMES]
    places = [p for p in (range(width - own, width) if own else named) if p not in ignored]
    if not (places or unlabelled) or (len(places) > 1 and not own):
        raise InputError(
            f"say which column of {table.source} to predict with --target; "
            f"its columns are {listing(table.names, 100)}"
        )
    return places


def _as_numbers(reader: Reader, places: Sequence[int], keep_index: bool) -> list[Column]:
    table, columns = reader.table, []
    for place in places:
        name, gaps = table.name(place), reader.missing(place)
        if not table.names[place]:  # an index, or a separator at the end of each line
            reader.notes += [f"Left out {name}: it has no name."] * (not gaps.all())
            continue
        column, remedy = reader.numbers(place), f"--ignore {name!r} to leave the column out"
        if not (keep_index or column.gaps.all()) and reader.leaves_out_index(place, column):
            continue
        columns.append(reader.checked(place, column, remedy))
        if gaps.any() and not reader.drop_bad_rows:
            reader.problems.append(
                f"column {name!r}, {table.where(int(gaps.argmax()))} has a missing value; "
                "pass --drop-bad-rows to leave such rows out"
            )
    return columns


def _read_time(reader: Reader, place: int) -> Column:
    dated = reader.table.frame[place].dtype.kind == "M" or reader.numbers(place).gaps.mean() > 0.5
    return reader.read(place, DATE if dated else NUMBER)


def _usable_rows(
    reader: Reader, fewest: int, inputs: Sequence[Column], *needed: Sequence[Column]
) -> list[list[Column]]:
    """The same lists of columns, without the rows that lack a needed value or may be dropped."""
    reader.raise_problems()
    reasons = {}
    if reader.drop_bad_rows:
        gappy = [one for one in inputs if one.kind != CATEGORY and one.gaps.any()]
        bad = np.logical_or.reduce([reader.bad, *(one.gaps for one in gappy)])
        gappy += [one for columns in needed for one in columns if (one.gaps & reader.bad).any()]
        gappy.sort(key=lambda one: -one.gaps.sum())
        reasons[f"for bad cells in {listing([one.name for one in gappy])}"] = bad
    reasons |= {f"that have no {one.name!r}": one.gaps for columns in needed for one in columns}
    kept, notes = np.ones(len(reader.bad), dtype=bool), []
    for why, dropped in reasons.items():
        if (dropped := dropped & kept).any():
            first = reader.table.where(int(dropped.argmax()))
            notes.append(f"Dropped {dropped.sum():,} of {len(kept):,} rows {why}, first {first}.")
            kept &= ~dropped
    if (rows := int(kept.sum())) < fewest:
        short = f"{reader.table.source} has {plural(rows, 'usable row')}, and needs {fewest}"
        raise InputError(". ".join([short, " ".join(notes)]) if notes else short)
    reader.notes += notes
    whole = kept.all()
    return [[one if whole else one.rows(kept) for one in columns] for columns in (inputs, *needed)]


def _with_test_rows(
    test: Any, main: Reader, inputs: list[Column], targets: list[Column], notes: list[str]
) -> tuple[list[Column], list[Column]]:
    """The user's test rows, read as the others were, go below them."""
    columns = [*inputs, *targets]
    form = replace(main.form, wanted=tuple(one.name for one in columns), named=main.table.named)
    levels = (pd.unique(one.values) for one in columns if one.kind == CATEGORY)
    form = replace(form, levels=form.levels.union(*levels))
    reader = Reader(open_table(_as_pair(test), form), form, main.drop_bad_rows)
    wanted = [(one.name, one.kind, one.style) for one in columns]
    found = read_columns(reader, wanted, [main.table.names])
    found[len(inputs) :] = [without_gap_words(one, main) for one in found[len(inputs) :]]
    own_inputs, own_targets = _usable_rows(reader, 1, found[: len(inputs)], found[len(inputs) :])
    notes += [f"Test rows: {note}" for note in (*reader.table.notes, *reader.notes)]
    both = [
        replace(one, values=np.concatenate([one.values, more.values]))
        for one, more in zip(columns, [*own_inputs, *own_targets], strict=True)
    ]
    return both[: len(inputs)], both[len(inputs) :]
