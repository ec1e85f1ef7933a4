"""Parquet, .npz, Excel and JSON files, each turned into a Table. Nothing is ever unpickled."""

import json
import math
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from fusedmlp.data.cells import cell_text
from fusedmlp.data.reading import layout, objects
from fusedmlp.data.table import Table, check_size, listing
from fusedmlp.errors import InputError


def read_parquet(source: str, file: IO[bytes]) -> Table:
    """From an open file, so that no library takes the path for an address."""
    metadata = pyarrow.parquet.read_metadata(file)
    check_size(source, metadata.num_rows, metadata.num_columns)
    return objects.from_frame(pd.read_parquet(file), source)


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
    return shape or (1,)


def read_workbook(source: str, file: IO[bytes], wanted: Sequence[str]) -> Table:
    """The first sheet that has a wanted column, or else the first with a table."""
    try:
        import openpyxl
    except ImportError:
        raise InputError(
            f"{source} is an Excel workbook, which needs: pip install 'fusedmlp[excel]'"
        ) from None
    tables, refusals = {}, []
    with (
        warnings.catch_warnings(action="ignore"),  # of styles, which do not matter here
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        for sheet in book.worksheets:
            try:
                table = layout.build_table(source, _sheet_records(sheet), wanted)
            except InputError as error:
                refusals.append(error)
                continue
            tables[sheet.title] = table
            if any(map(table.find, wanted)):
                tables = {sheet.title: table}
                break
        if not tables:
            raise refusals[0] if refusals else InputError(f"{source} has no sheet")
        title, table = next(iter(tables.items()))
        notes = [f"Read only the sheet {title!r}."] * (len(book.worksheets) > 1)
    return replace(table, notes=(*notes, *table.notes))


def _sheet_records(sheet: Any) -> Iterator[layout.Record]:
    sheet.reset_dimensions()  # what a file says of its size is often wrong, and can be vast
    width = 0
    for line, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = list(map(cell_text, row))
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            width = max(width, len(cells))  # a sheet does not store empty cells
            yield layout.Record(line, cells + [""] * (width - len(cells)))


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
