"""From the lines of a text file or a sheet to a Table: its title, header, rows and totals."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fusedmlp.data.cells import MISSING, cell_text, labels
from fusedmlp.data.columns import Reader
from fusedmlp.data.table import Form, Table, check_size, name_key
from fusedmlp.errors import InputError
from fusedmlp.wording import plural

SAMPLE_RECORDS = 200
_CHUNK_CELLS = 2**17
_FIGURES = re.compile(r"[^\w]*\d[\d\W]*([eT][\d\W]+Z?)?|-?inf|true|false", re.IGNORECASE)
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_TOTAL = r"^((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average):?$"
_MOST_COLUMNS_SUMMED = 20


class Record(NamedTuple):
    """A line that is not blank. Lines count from 1."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def is_figures(text: str) -> bool:
    """A number or a date, and so no name."""
    return _FIGURES.fullmatch(text.strip()) is not None


def usual_width(records: Sequence[Record]) -> int:
    counts = Counter(len(record.cells) for record in records)
    return max(counts, key=lambda width: (counts[width], width))


def numeric_places(records: Sequence[Record]) -> set[int]:
    later = records[len(records) // 2 :][:20]
    counts = Counter(p for one in later for p, cell in enumerate(one.cells) if is_figures(cell))
    return {place for place, count in counts.items() if count > len(later) / 2}


def build_table(
    source: str, records: Iterable[Record], form: Form, separator: str | None = None
) -> Table:
    """Every cell stays text, so that a column can be judged on all its rows."""
    records = iter(records)
    sample = list(itertools.islice(records, SAMPLE_RECORDS))
    check_size(source, 1, usual_width(sample) if sample else 1)
    header, body = _header(sample, form) if sample else (None, [])
    if not body:
        raise InputError(f"{source} has no rows of data")
    names, notes = _names(header, body), []
    if header is None:
        notes.append(f"The file has no header: its columns are named 1 to {len(names)}.")
    elif len(names) > len(header.cells):
        notes.append("The header is one name short: took the first cells for the rows' names.")
    if sample[0] is not (top := header or body[0]):
        notes.append(f"Skipped the text above line {top.line}.")

    width, chunks, flat = len(names), [], []
    lines, skipped, short, long = [], [], [], []
    for record in itertools.chain(body, records):
        cells = record.cells
        if len(cells) > width and any(map(str.strip, cells[width:])):
            cells = list(filter(None, cells)) if separator == "\t" else cells  # tabs that align
            if len(cells) != width:
                long.append(record.line)
                continue
        wordy = width > 2 and not any(cells[1:]) and re.search(r"^(#|```)|\w\W* \w", cells[0])
        remark = wordy and not (is_figures(cells[0]) or cells[0].strip() in form.levels)
        if remark or (header and cells == header.cells):
            skipped.append(record.line)
            continue
        if len(cells) < width and separator is not None:
            short.append(record.line)
        flat += cells if len(cells) == width else (cells + [""] * width)[:width]
        lines.append(record.line)
        if len(flat) >= max(_CHUNK_CELLS, 100 * width):
            check_size(source, len(lines), width)
            chunks.append(_columns(flat, width))
            flat = []
            if len(short) > max(1000, 0.9 * len(lines)):
                raise InputError(
                    f"most lines of {source} have fewer cells than the header's {width}"
                )
    check_size(source, len(lines), width)
    chunks.append(_columns(flat, width))

    problems = []
    if skipped:
        notes.append(f"Skipped a remark or a repeated header on {_lines(skipped)}.")
    if long:
        problems.append(f"there are more cells than the header's {width} on {_lines(long)}")
        if not lines:
            raise InputError(f"{source}: {problems[0]}")
    if short and separator == " ":  # any cell could be the absent one
        problems.append(f"there are fewer cells than the header's {width} on {_lines(short)}")
    elif short:
        notes.append(f"Took the last cells as missing on {_lines(short)}, for lack of separators.")
    columns = map(pa.chunked_array, zip(*chunks, strict=True))
    frame = pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowExtensionArray, columns))), copy=False)
    expected = itertools.count(top.line + (header is not None))
    hole = next((line for line, own in zip(expected, lines, strict=False) if line != own), None)
    table = Table(source, names, frame, hole=hole, notes=tuple(notes), problems=tuple(problems))
    return replace(table, named=header is not None, separator=separator, lines=np.array(lines))


def _columns(flat: list[str], width: int) -> list[pa.Array]:
    return [pa.array(flat[place::width], pa.string()) for place in range(width)]


def _lines(lines: Sequence[int]) -> str:
    return f"line {lines[0]}" + f" and {plural(len(lines) - 1, 'more line')}" * (len(lines) > 1)


def _header(records: list[Record], form: Form) -> tuple[Record | None, list[Record]]:
    """The row of names, if there is one, and the rows below it."""
    later = records[len(records) // 2 :][:20]
    filled = min(max(record.filled for record in later), usual_width(later))
    # Titles and export details fill fewer cells than the data; an index column has no name.
    full = [place for place, one in enumerate(records) if one.filled >= max(2, filled - 1)] or [0]
    numeric, first = numeric_places(records), records[full[0]]
    leading = list(itertools.takewhile(lambda p: _holds_names(records[p], numeric), full[:20]))
    keys = set(map(name_key, form.wanted))
    named = [place for place in leading if keys & set(map(name_key, records[place].cells))]
    # Years or wavelengths as names: only the user's naming one tells them from data.
    by_number = {str(place + 1) for place in range(len(first.cells) + len(keys) - 1)}
    shown = keys & set(map(name_key, first.cells))
    called = shown - by_number or (form.named and shown == keys)
    if not leading and not called and (numeric or keys & by_number):
        start = next(p for p in range(full[0] + 1) if p == full[0] or _is_gappy(records[p]))
        return None, records[start:]
    place = max(named[::-1] or leading or full[:1], key=lambda place: records[place].filled)
    return records[place], records[place + 1 :]


def _is_gappy(record: Record) -> bool:
    """A row of data with empty cells, which is no title however few it fills."""
    return len(record.cells) > 1 and all(is_figures(cell) for cell in record.cells if cell)


def _holds_names(record: Record, numeric: set[int]) -> bool:
    cells = [cell.strip() for cell in record.cells]
    whole = list(filter(is_figures, cells))
    if len(whole) > 1 and whole == [str(place) for place in range(len(whole))]:
        return True  # pandas names columns 0, 1, 2 unless told otherwise
    above = (cell for place, cell in enumerate(cells) if place in numeric)
    return any(not is_figures(cell) and cell.lower() not in MISSING for cell in above)


def _names(header: Record | None, body: Sequence[Record]) -> tuple[str, ...]:
    width = usual_width(body)
    if header is None:
        return tuple(str(place + 1) for place in range(width))
    names = tuple(cell.strip() for cell in header.cells)
    if len(names) == width + 1 and names[0] == "#":
        return names[1:]  # np.savetxt
    if len(names) == width - 1 and any(one.cells[-1] for one in body) and _has_row_names(body):
        return ("", *names)  # R leaves its row names out of the header
    return names


def _has_row_names(body: Sequence[Record]) -> bool:
    """Else the cell too many may be anywhere, such as a decimal comma without quotes."""
    firsts = [record.cells[0].strip() for record in body]
    measured = all(map(is_figures, firsts)) and any(map(_FRACTION.fullmatch, firsts))
    return len(set(firsts)) == len(firsts) and not measured


def without_totals(table: Table, form: Form) -> Table:
    while table.lines is not None and len(table.lines) > 2 and _ends_in_totals(table, form):
        note = f"Left out line {table.lines[-1]}: a row of totals."
        table = replace(
            table, frame=table.frame[:-1], lines=table.lines[:-1], notes=(*table.notes, note)
        )
    return table


def _ends_in_totals(table: Table, form: Form) -> bool:
    """By its label, unless that is one of a column's values; or else by its sums."""
    reader = Reader(table, form)
    last = [cell_text(one.iloc[-1]).strip() for _, one in table.frame.items()]
    for place, cell in enumerate(last):
        if re.match(_TOTAL, cell, re.IGNORECASE) and not any(last[:place]):
            once = (labels(reader.texts(place)) == cell).sum() == 1
            return bool(once) and cell not in form.levels
    # A percentage does not add up, whether or not its name or its cells say what it is.
    places = [
        p for p, c in enumerate(last) if re.search(r"\d", c) and "%" not in c + table.names[p]
    ]
    summed, beyond_chance = [], 0
    for place in places[:_MOST_COLUMNS_SUMMED]:
        values = reader.numbers(place).values
        above, total = values[:-1][np.isfinite(values[:-1])], values[-1]
        if (terms := np.count_nonzero(above)) > 2 and np.isfinite(total):
            shares = total in (1, 100) and above.min() >= 0  # each of which is rounded
            summed.append(
                total != 0 and abs(total - above.sum()) <= abs(total) * (0.02 if shares else 1e-4)
            )
            beyond_chance += bool(summed[-1] and terms > 4 and abs(total) > np.abs(above).max())
    return beyond_chance > 1 or 2 * sum(summed) > len(summed)
