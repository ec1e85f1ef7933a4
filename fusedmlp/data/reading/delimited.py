"""Text with a separator between its cells, as records."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TextIO

from fusedmlp.data.cells import MISSING
from fusedmlp.data.reading import layout
from fusedmlp.data.reading.layout import Record, is_figures
from fusedmlp.data.table import Form, Table, name_key
from fusedmlp.errors import InputError

_SAMPLE_LETTERS = 2**20
# Among equals the first wins: a semicolon file may have as many decimal commas in each row.
_SEPARATORS = "\t;,| "
_NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?")


def read_delimited(source: str, file: TextIO, form: Form) -> Table:
    lines = list(itertools.islice(filter(str.strip, file), layout.SAMPLE_RECORDS))
    file.seek(0)
    if not lines:
        raise InputError(f"{source} is empty")
    if any("\0" in line for line in lines):
        raise InputError(f"{source} holds NUL bytes, so it is not a table in text")
    keys = set(map(name_key, form.wanted))
    samples = {separator: _sample(lines, separator) for separator in _SEPARATORS}
    separator = max(samples, key=lambda one: _fitness(samples[one], keys))
    if keys == {name_key(lines[0].strip().strip('"'))}:  # the one column that is wanted
        separator = _SEPARATORS[0]
    elif len(keys) > 1 and not _fitness(samples[separator], keys):
        raise InputError(
            f"{source} is not a table: it needs at least two columns, with commas, semicolons, "
            "tabs or spaces between them"
        )
    spanning: list[Record] = []
    # Spaces before a cell are its own, unless the file pads its quotes or its empty cells.
    mark = re.escape(separator)
    padded = separator == " " or any(map(re.compile(f'{mark} +("|{mark}|$)').search, file))
    file.seek(0)
    padded = padded or any(line.startswith(" ") and line.lstrip()[0] == '"' for line in lines)
    table = layout.build_table(source, _records(file, separator, spanning, padded), form, separator)
    numeric = layout.numeric_places(samples[separator] or [Record(1, [])])
    for record in spanning:
        if _swallows_rows(record, separator, len(table.names), numeric):
            raise InputError(
                f"cannot read {source}: a quote on line {record.line} is not closed there, and "
                "swallows the rows below it; remove it, or write it twice within quotes"
            )
    notes = [f"A quoted cell spans lines, first at line {one.line}." for one in spanning[:1]]
    return replace(table, notes=(*table.notes, *notes))


def _records(
    lines: Iterable[str], separator: str, spanning: list[Record], padded: bool = True
) -> Iterator[Record]:
    """Those that take more than one line are also added to `spanning`."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader, end = csv.reader(lines, delimiter=separator, skipinitialspace=padded), 0
    try:
        for cells in reader:
            record, end = Record(end + 1, cells), reader.line_num
            if end > record.line:
                spanning.append(record)
            if any(map(str.strip, cells)):
                yield record
    except csv.Error:
        raise ValueError(f"line {end + 1} has an open quote, or too long a cell") from None


def _sample(lines: Sequence[str], separator: str) -> list[Record]:
    records: list[Record] = []
    ends = itertools.accumulate(map(len, lines), initial=0)
    brief = (line for line, end in zip(lines, ends, strict=False) if end < _SAMPLE_LETTERS)
    with suppress(ValueError):  # an endless cell: the wrong separator, or a quote to be named later
        records += _records(brief, separator, [])
    return records


def _fitness(records: Sequence[Record], keys: set[str]) -> tuple[float, ...]:
    """Best is the separator that shows the wanted names, then gives even rows, then numbers."""
    if not records or (width := layout.usual_width(records)) < 2:
        return ()
    even = [record.cells for record in records if len(record.cells) == width]
    tops = (record.cells for record in records[:20] if abs(len(record.cells) - width) < 2)
    named = any(keys & set(map(name_key, top)) for top in tops if not is_figures(top[-1]))
    numbers = sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in even[-1])
    return named, min(len(even) / len(records), 0.8), numbers


def _swallows_rows(record: Record, separator: str, width: int, numeric: set[int]) -> bool:
    """As a ditto mark does. The lines of an address or a comment do not look like rows."""
    lines = [line.split(separator) for line in separator.join(record.cells).splitlines()]
    figures = (
        {p for p, c in enumerate(one) if is_figures(c) or c.strip() in MISSING} for one in lines
    )
    rows = sum(
        len(one) == width and numeric <= own for one, own in zip(lines, figures, strict=True)
    )
    return rows > max(len(lines) / 2, 1 if numeric and width > 2 else 3)
