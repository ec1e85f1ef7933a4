"""From a table to a Dataset: which columns are what, which rows are used, and how they split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fusedmlp.data.columns import CATEGORY, DATE, NUMBER, Column, Reader, joined
from fusedmlp.data.dataset import Dataset, Label
from fusedmlp.data.encoding import Encoder, learn_encoder, read_columns
from fusedmlp.data.options import Names, TableOptions
from fusedmlp.data.reading.sources import open_table
from fusedmlp.data.splitting import split_rows
from fusedmlp.data.table import Form, Table, check_size, listing, name_key
from fusedmlp.data.targets import TASKS, find_classes, guess_task, read_target, without_gap_words
from fusedmlp.errors import InputError
from fusedmlp.wording import plural

MIN_ROWS = 20
_TARGET_NAMES = ("y", "target", "label", "class")


@dataclass(frozen=True)
class _Roles:
    """Places of columns. `inputs` are the candidates; some may turn out to be of no use."""

    inputs: list[int]
    targets: list[int]
    categories: list[int]
    key: int | None  # of --group or --time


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
    task, test, group, time = options.task, options.test, options.group, options.time
    if task not in (None, *TASKS):
        raise InputError(f"--task must be {' or '.join(TASKS)}, not {task!r}")
    if group is not None and time is not None:
        raise InputError("give --group or --time, not both")
    if (as_numbers := options.as_numbers) and _as_names(options.categories):
        raise InputError("give --as-numbers or --categories, not both")
    asked = _as_names(options.target)
    wanted = (
        *asked,
        *",".join(asked or _TARGET_NAMES).split(","),
        *(encoder.names if encoder else ()),
    )
    form = Form(
        wanted=wanted, encoding=options.encoding, decimal=options.decimal, dates=options.dates
    )
    form = replace(form, levels=encoder.levels) if encoder else form
    table = open_table(_as_pair(data), form)
    key = ("--time", time) if group is None else ("--group", group)
    ignore, categories = _as_names(options.ignore), _as_names(options.categories)
    roles = _roles(table, asked, ignore, categories, key, unlabelled)
    if any(isinstance(table.frame[place].dtype, pd.CategoricalDtype) for place in roles.targets):
        task = task or "classification"

    reader = Reader(table, form, bool(options.drop_bad_rows))
    inputs = (
        _as_numbers(reader, roles, unlabelled) if as_numbers else _inputs(reader, roles, encoder)
    )
    if not len(table.frame):
        reader.problems.append("there are no rows")
    elif not inputs and not reader.problems:
        reader.problems.append(" ".join(["no column is left to use as an input.", *reader.notes]))
    targets = [read_target(reader, place, task) for place in roles.targets]
    keys = [] if roles.key is None else [_read_key(reader, roles.key, key[0])]
    inputs, targets, keys = _usable_rows(reader, MIN_ROWS, inputs, targets, keys)
    rows, notes = len(inputs[0].values), [*table.notes, *reader.notes]
    if targets and task is None:
        # A trained model's outputs decide its task, so the guess is then not worth a note.
        task = guess_task(targets, [] if unlabelled else notes)
    if test is not None:
        inputs, targets = _with_test_rows(test, reader, inputs, targets, notes)

    y = np.empty((len(inputs[0].values), 0))
    classes: tuple[tuple[Label, ...], ...] = ()
    if targets and task == "classification":
        y, classes = find_classes(targets, notes)
    elif targets:
        y = np.stack([one.values for one in targets], axis=1)
    split, split_notes = split_rows(
        inputs,
        y[:, 0] if classes else None,
        seed,
        group=None if group is None else keys[0],
        time=None if time is None else keys[0],
        test_rows=len(y) - rows,
    )
    if encoder is None:
        encoder, encoding_notes = learn_encoder(inputs, split.train)
        names = list(map(table.name, range(len(table.names))))
        asked = [name for place, name in enumerate(names) if place not in roles.targets]
        encoder = replace(encoder, layouts=[asked, names])
    else:
        encoding_notes = encoder.doubts(inputs)
    check_size(f"{table.source}, once encoded,", len(y), len(encoder.input_names))
    return Dataset(
        table.source,
        encoder.encode(inputs),
        y,
        encoder,
        tuple(one.name for one in targets),
        split,
        classes,
        tuple(dict.fromkeys([*notes, *encoding_notes, *split_notes])),
    )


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


def _roles(
    table: Table,
    asked: Sequence[str],
    ignore: Sequence[str],
    categories: Sequence[str],
    key: tuple[str, Any],
    unlabelled: bool,
) -> _Roles:
    ignored = table.positions(ignore, "--ignore")
    targets = table.positions(asked, "--target") or _default_targets(table, ignored, unlabelled)
    if both := set(targets) & set(ignored):
        raise InputError(f"the column {table.names[min(both)]!r} is both a target and ignored")
    keyed = None if key[1] is None else table.position(str(key[1]), key[0])
    # New groups would all be unseen values, and the other columns of y would give the answer away.
    others = {*targets, *ignored, keyed if key[0] == "--group" else None}
    inputs = [p for p in range(len(table.names) - table.own_targets) if p not in others]
    return _Roles(inputs, targets, table.positions(categories, "--categories"), keyed)


def _default_targets(table: Table, ignored: Sequence[int], unlabelled: bool) -> list[int]:
    width, own = len(table.names), table.own_targets
    named = [place for place in range(width) if name_key(table.names[place]) in _TARGET_NAMES]
    places = [
        place for place in (range(width - own, width) if own else named) if place not in ignored
    ]
    if not (places or unlabelled) or (len(places) > 1 and not own):
        raise InputError(
            f"say which column of {table.source} to predict with --target; "
            f"its columns are {listing(table.names, 100)}"
        )
    return places


def _inputs(reader: Reader, roles: _Roles, encoder: Encoder | None) -> list[Column]:
    if encoder is not None:
        return encoder.read(reader)
    judged = (
        reader.read(place, CATEGORY) if place in roles.categories else reader.judge(place)
        for place in roles.inputs
    )
    return [column for column in judged if column is not None]


def _as_numbers(reader: Reader, roles: _Roles, keep_index: bool) -> list[Column]:
    table, columns = reader.table, []
    for place in roles.inputs:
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


def _read_key(reader: Reader, place: int, flag: str) -> Column:
    if flag == "--group":
        return reader.read(place, CATEGORY)
    dated = reader.table.frame[place].dtype.kind == "M" or reader.numbers(place).gaps.mean() > 0.5
    return reader.read(place, DATE if dated else NUMBER)


def _usable_rows(
    reader: Reader, fewest: int, inputs: Sequence[Column], *needed: Sequence[Column]
) -> list[list[Column]]:
    """The same lists of columns, without the rows that lack a needed value or may be dropped."""
    reader.problems = list(dict.fromkeys(reader.problems))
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
    both = list(map(joined, zip(columns, [*own_inputs, *own_targets], strict=True)))
    return both[: len(inputs)], both[len(inputs) :]
