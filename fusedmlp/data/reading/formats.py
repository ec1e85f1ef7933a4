"""Parquet, .npz, Excel and JSON files, each turned into a Table. Nothing is ever unpickled."""

import itertools
import json
import math
import warnings
import zipfile
from contextlib import closing
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fusedmlp.data.cells import cell_text
from fusedmlp.data.reading import layout, objects
from fusedmlp.data.table import Form, Table, check_bytes, check_size, listing
from fusedmlp.errors import InputError


def read_parquet(source: str, file: IO[bytes]) -> Table:
    """From an open file, so that no library takes the path for an address."""
    metadata = pyarrow.parquet.read_metadata(file)
    check_size(source, metadata.num_rows, metadata.num_columns)
    # A few bytes can stand for a long list in each row, or for one long text in all of them.
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
    check_size(source, sum(chunk.num_values for chunk in chunks), 1)
    worded = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
    check_bytes(source, sum(chunk.total_uncompressed_size for chunk in worded))
    paths, size = {chunk.path_in_schema for chunk in worded}, 0
    # Arrow cannot keep text coded where it is stored as differences.
    deltas = {one.path_in_schema for one in worded if any("DELTA" in e for e in one.encodings)}
    coded = pyarrow.parquet.ParquetFile(file, read_dictionary=list(paths - deltas))
    for group in range(metadata.num_row_groups if paths else 0):
        for batch in coded.iter_batches(2**10 if deltas else 2**20, [group], list(paths)):
            check_bytes(source, size := size + sum(map(_text_bytes, batch.columns)))
    exact = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}  # a gap would make floats
    frame = pyarrow.parquet.read_table(file).to_pandas(types_mapper=exact.get, date_as_object=False)
    return objects.from_frame(frame, source)


def _text_bytes(values: Any) -> int:
    if isinstance(values, pa.DictionaryArray):
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    if isinstance(values, pa.StructArray):
        return sum(map(_text_bytes, values.flatten()))
    return _text_bytes(values.values) if hasattr(values, "values") else int(values.nbytes)


def read_npz(source: str, archive: zipfile.ZipFile) -> Table:
    """The array x, and y if there is one."""
    stored = {member.removesuffix(".npy"): member for member in archive.namelist()}
    members = [stored[n] for pair in ("xX", "yY") for n in [n for n in pair if n in stored][:1]]
    if not members or members[0][0] not in "xX":
        raise InputError(
            f"{source} has no array 'x': it holds {listing(list(stored)) or 'nothing'}; "
            "use np.savez(path, x=x, y=y)"
        )
    # From the headers, since a small compressed file can hold a huge array.
    shapes = [_stored_shape(source, archive, member) for member in members]
    check_size(source, max(s[0] for s in shapes), sum(math.prod(s[1:]) for s in shapes))
    x, *y = (np.lib.format.read_array(archive.open(m), allow_pickle=False) for m in members)
    return objects.from_pair(x, y[0], source) if y else objects.from_array(x, "x", source)


def _stored_shape(source: str, archive: zipfile.ZipFile, member: str) -> tuple[int, ...]:
    formats = np.lib.format
    with archive.open(member) as file:
        first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
        shape, _, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{member[0]!r} in {source} holds pickled objects, which can run code and are never "
            "loaded; save it with .astype(float), or .astype(str) for labels"
        )
    if dtype.kind not in "biuf":
        check_bytes(source, math.prod(shape) * dtype.itemsize)
    return shape or (1,)


def read_workbook(source: str, file: IO[bytes], form: Form) -> Table:
    """The first sheet that has a wanted column, or else the first with a table."""
    try:
        import openpyxl
    except ImportError:
        raise InputError(
            f"{source} is an Excel workbook, which needs: pip install 'fusedmlp[excel]'"
        ) from None
    chosen, refusals = None, []
    with (
        warnings.catch_warnings(action="ignore"),  # of styles, which do not matter here
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        for sheet in book.worksheets:
            try:
                table = _read_sheet(source, sheet, form)
            except InputError as error:
                refusals.append(error)
                continue
            notes = [f"Read only the sheet {sheet.title!r}."] if book.worksheets[1:] else []
            table = replace(table, notes=(*notes, *table.notes))
            if any(map(table.find, form.wanted)):
                return table
            chosen = chosen or table
    if chosen is None:
        raise refusals[0] if refusals else InputError(f"{source} has no sheet")
    return chosen


def _read_sheet(source: str, sheet: Any, form: Form) -> Table:
    """Its text shows where the table is. The cells then keep their types."""
    sheet.reset_dimensions()  # what a file says of its size is often wrong, and can be vast
    rows, width, size = {}, 0, 0
    for line, row in enumerate(map(list, sheet.iter_rows(values_only=True)), start=1):
        while row and not cell_text(row[-1]).strip():  # it does not store empty cells
            row.pop()
        if row:
            rows[line], width = row, max(width, len(row))
            size += sum(len(cell) for cell in row if isinstance(cell, str))  # each stored once
            check_size(source, len(rows), width)
            check_bytes(source, size)
    widths = itertools.accumulate(map(len, rows.values()), max)
    records = (
        layout.Record(line, [*map(cell_text, row), *[""] * (wide - len(row))])
        for (line, row), wide in zip(rows.items(), widths, strict=True)
    )
    table = layout.build_table(source, records, form)
    assert table.lines is not None
    width = len(table.names)
    cells = [(rows[line] + [None] * width)[:width] for line in table.lines]
    return replace(table, frame=pd.DataFrame(cells, None, range(width), object).infer_objects())


def read_json(source: str, text: str) -> Table:
    """A list of records, by itself or as the one list in an object; or a record on each line."""
    lines = [line for line in text.split("\n") if line.strip()]
    by_line = len(lines) > 1 and lines[0].rstrip().endswith("}") and lines[0].lstrip()[0] == "{"
    try:
        # Whole, so that an error names its line.
        document = json.loads("[" + ",\n".join(lines) + "]" if by_line else text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None
    if isinstance(document, dict):
        lists = [value for value in document.values() if objects.are_records(value)]
        document = lists[0] if len(lists) == 1 else document
    return objects.from_records(document, source)
