"""Files, data frames and arrays, each turned into a Table. Nothing is ever unpickled."""

import math
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from fusedmlp.errors import InputError
from fusedmlp.selection.delimited import read_delimited
from fusedmlp.selection.table import Table, check_size, listing

_FORMATS = "CSV, TSV, Parquet, or .npz with the arrays x and y"
_OTHER_FORMATS = {
    b"\x80": "a pickle, which can run code and is never opened",
    b"\x93NUMPY": "a single NumPy array",
    b"\x1f\x8b": "compressed with gzip",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "an HDF5 file",
}


def open_table(data: Any, wanted: Sequence[str]) -> tuple[Table, tuple[str, ...]]:
    """The table, and the names of its targets where the source itself says which they are."""
    if isinstance(data, str | os.PathLike):
        return _read_file(Path(os.path.expanduser(data)), wanted)
    if isinstance(data, pd.DataFrame):
        return _from_frame(data, "the data frame"), ()
    if isinstance(data, Mapping) and "x" in data and "y" in data:
        data = data["x"], data["y"]
    if isinstance(data, tuple | list) and len(data) == 2:
        return _from_arrays(data[0], data[1], "the arrays")
    raise InputError(
        f"data must be a path, a DataFrame or a pair of arrays (x, y), not {type(data).__name__}"
    )


def _read_file(path: Path, wanted: Sequence[str]) -> tuple[Table, tuple[str, ...]]:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file; give one file of {_FORMATS}")
        with path.open("rb") as file:
            magic = file.read(8)
        # The content decides, as files get renamed.
        if magic.startswith(b"PAR1") and magic[4:5] == b"\x15":
            return _read_parquet(path), ()
        if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _read_npz(path)
        for start, what in _OTHER_FORMATS.items():
            if magic.startswith(start):
                raise InputError(f"{path} is {what}; save the data as {_FORMATS}")
        if path.suffix.lower() in (".parquet", ".pq"):
            return _read_parquet(path), ()
        if path.suffix.lower() == ".npz":
            return _read_npz(path)
        return read_delimited(path, wanted), ()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _read_parquet(path: Path) -> Table:
    try:
        # An open file, so that no library takes the path for an address.
        with path.open("rb") as file:
            metadata = pyarrow.parquet.read_metadata(file)
            check_size(str(path), metadata.num_rows, metadata.num_columns)
            return _from_frame(pd.read_parquet(file), str(path))
    except InputError:
        raise
    except (pyarrow.ArrowException, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _read_npz(path: Path) -> tuple[Table, tuple[str, ...]]:
    try:
        with path.open("rb") as file:
            with zipfile.ZipFile(file) as archive:
                members = {_member(archive, path, name): name for name in "xy"}
                # From the headers, since a small compressed file can hold a huge array.
                shapes = [_stored_shape(archive, member, path) for member in members]
            rows = max(shape[0] for shape in shapes)
            check_size(str(path), rows, sum(math.prod(shape[1:]) for shape in shapes))
            file.seek(0)
            with np.load(file, allow_pickle=False) as arrays:
                x, y = (arrays[member.removesuffix(".npy")] for member in members)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is not a readable .npz file: {error}") from None
    return _from_arrays(x, y, str(path))


def _member(archive: zipfile.ZipFile, path: Path, name: str) -> str:
    members = archive.namelist()
    for member in (f"{name}.npy", f"{name.upper()}.npy"):
        if member in members:
            return member
    if "xl/workbook.xml" in members:
        raise InputError(f"{path} is an Excel workbook; save the data as {_FORMATS}")
    held = listing([member.removesuffix(".npy") for member in members]) or "nothing"
    raise InputError(f"{path} has no array {name!r}: it holds {held}; use np.savez(path, x=x, y=y)")


def _stored_shape(archive: zipfile.ZipFile, member: str, path: Path) -> tuple[int, ...]:
    formats = np.lib.format
    with archive.open(member) as file:
        first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
        shape, _, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{member[0]!r} in {path} holds pickled objects, which can run code and are never "
            "loaded; save it with .astype(float), or .astype(str) for labels"
        )
    return shape or (1,)


def _from_frame(frame: pd.DataFrame, source: str) -> Table:
    check_size(source, *frame.shape)
    names = tuple(str(name).strip() for name in frame.columns)
    indexes = [name for name in frame.index.names if name is not None]
    notes = (f"Left out the index {listing(indexes)}.",) if indexes else ()
    frame = frame.copy(deep=False)
    frame.index, frame.columns = pd.RangeIndex(len(frame)), pd.RangeIndex(len(names))
    return Table(source, names, frame, notes=notes)


def _from_arrays(x: Any, y: Any, source: str) -> tuple[Table, tuple[str, ...]]:
    inputs, targets = _columns(x, "x", source), _columns(y, "y", source)
    if len(inputs.frame) != len(targets.frame):
        raise InputError(
            f"x has {len(inputs.frame):,} rows and y has {len(targets.frame):,} in {source}; "
            "each needs one row per sample"
        )
    both = _from_frame(pd.concat([inputs.frame, targets.frame], axis=1), source)
    names = inputs.names + targets.names
    return replace(both, names=names, notes=inputs.notes + targets.notes), targets.names


def _columns(values: Any, name: str, source: str) -> Table:
    if isinstance(values, pd.Series):
        values = values.to_frame(name if values.name is None else values.name)
    if isinstance(values, pd.DataFrame):
        table = _from_frame(values, source)
        if not isinstance(values.columns, pd.RangeIndex):
            return table
        return replace(table, names=tuple(f"{name}{column}" for column in table.names))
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
    return Table(source, names, pd.DataFrame(array.reshape(-1, width), copy=False), notes=notes)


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
