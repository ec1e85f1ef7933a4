"""Data frames, arrays and records in memory, each turned into a Table."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fusedmlp.data.table import Table, check_size, listing
from fusedmlp.errors import InputError

_LONGEST_PREFIX = 500


def from_frame(frame: pd.DataFrame, source: str) -> Table:
    check_size(source, *frame.shape)
    names = tuple(str(name).strip() for name in frame.columns)
    indexes = [name for name in frame.index.names if name is not None]
    notes = (f"Left out the index {listing(indexes)}.",) if indexes else ()
    named = not frame.columns.identical(pd.RangeIndex(len(names)))
    index, frame = frame.index, frame.copy(deep=False)
    frame.index, frame.columns = pd.RangeIndex(len(frame)), pd.RangeIndex(len(names))
    return Table(source, names, frame, named=named, notes=notes, index=index)


def from_records(records: Any, source: str) -> Table:
    """A list of rows by name, one such row, or columns by name. {"a": {"b": 1}} in a row is a.b."""
    if isinstance(records, Mapping):
        if not all(map(pd.api.types.is_list_like, records.values())):
            return from_records([records], source)
        # Columns that are keyed, as pandas writes them, have a row for each key of any.
        keys = {key for one in records.values() if isinstance(one, Mapping) for key in one}
        check_size(source, len(keys), len(records))
        try:
            return from_frame(pd.DataFrame({k: _column(v) for k, v in records.items()}), source)
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"the columns of {source} do not make a table: {error}") from None
    if not are_records(records):
        raise InputError(f'{source} is not a list of records, such as [{{"a": 1, "y": 2}}, ...]')
    rows = []
    names: dict[Any, None] = {}
    for record in records:
        nested_last = sorted(record.items(), key=lambda item: isinstance(item[1], dict))
        rows.append(row := dict(_flat(nested_last, source)))
        names |= dict.fromkeys(row)
        check_size(source, 1, len(names))
    check_size(source, len(rows), len(names))
    columns = {name: _column([row.get(name) for row in rows]) for name in names}
    return from_frame(pd.DataFrame(columns, range(len(rows))), source)


def _flat(items: Iterable[tuple[Any, Any]], source: str) -> Iterator[tuple[Any, Any]]:
    for name, cell in items:
        if not isinstance(cell, dict):
            yield name, cell
        elif len(str(name)) > _LONGEST_PREFIX:  # each name below would repeat it
            raise InputError(f"{source} has a nested name past {_LONGEST_PREFIX} characters")
        else:
            yield from _flat(((f"{name}.{key}", one) for key, one in cell.items()), source)


def _column(cells: Any) -> Any:
    """Left to itself, pandas would round long whole numbers to floats for the sake of a None."""
    if not isinstance(cells, dict | list):
        return cells
    given = pd.Series(cells, dtype=object)
    typed = given.infer_objects()
    column = given if typed.dtype.kind == "f" and typed.abs().max() >= 2**53 else typed
    return column if isinstance(cells, dict) else column.array


def are_records(rows: Any) -> bool:
    return isinstance(rows, Sequence) and bool(rows) and all(isinstance(r, Mapping) for r in rows)


def from_pair(x: Any, y: Any, source: str) -> Table:
    inputs, targets = from_array(x, "x", source), from_array(y, "y", source)
    if len(inputs.frame) != len(targets.frame):
        raise InputError(
            f"x has {len(inputs.frame):,} rows and y has {len(targets.frame):,} in {source}; "
            "each needs one row per sample"
        )
    return replace(
        from_frame(pd.concat([inputs.frame, targets.frame], axis=1), source),
        names=inputs.names + targets.names,
        named=True,
        own_targets=len(targets.names),
        notes=inputs.notes + targets.notes,
    )


def from_array(values: Any, name: str, source: str) -> Table:
    if isinstance(values, pd.Series):
        values = values.to_frame(name if values.name is None else values.name)
    if isinstance(values, pd.DataFrame):
        table = from_frame(values, source)
        if not isinstance(values.columns, pd.RangeIndex):
            return table
        return replace(table, names=tuple(f"{name}{column}" for column in table.names), named=False)
    array = as_array(values, name)
    if array.ndim == 0 or array.size == 0 or array.dtype.kind not in "biufUSO":
        raise InputError(
            f"{name} in {source} must hold real numbers or labels, one row per sample, "
            f"not {array.dtype} of shape {array.shape}"
        )
    width = math.prod(array.shape[1:])
    check_size(source, len(array), width)
    notes = (f"Flattened each row of {name} to {width:,} values.",) if array.ndim > 2 else ()
    names = (name,) if width == 1 else tuple(f"{name}{place}" for place in range(width))
    if array.dtype.kind == "f" and array.dtype not in (np.float32, np.float64):
        array = array.astype(np.float32 if array.itemsize < 8 else np.float64)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)  # pandas needs native order
    frame = pd.DataFrame(array.reshape(-1, width), copy=False)
    return Table(source, names, frame, named=False, notes=notes)


def as_array(values: Any, name: str) -> np.ndarray:
    """Lists, NumPy arrays, and torch tensors on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().to_dense()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
        return values.numpy()
    if np.ma.is_masked(values):  # np.asarray would hand out the values under the mask
        return values.astype(np.float64 if values.dtype.kind in "biuf" else object).filled(np.nan)
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from None
