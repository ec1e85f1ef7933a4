"""CSV and TSV: find the encoding, separator, header and decimal mark, then let pandas read."""

import codecs
import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fusedmlp.errors import InputError
from fusedmlp.selection import cells
from fusedmlp.selection.table import MAX_VALUES, Table, check_size, name_key

_SAMPLE_BYTES = 2**20
_SAMPLE_RECORDS = 1000
_SAMPLE_CELLS = 50_000
# Among equals the first wins: a semicolon file may have as many decimal commas in each row.
_SEPARATORS = "\t;,|"
# Before 3.1, pandas' default parser can be off in the last digits.
_EXACT_FLOATS = (
    {"float_precision": "round_trip"}
    if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    else {}
)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


@dataclass(frozen=True)
class _Record:
    cells: tuple[str, ...]
    start: int  # lines before it
    end: int  # its last line, counted from 1

    @property
    def filled(self) -> int:
        return sum(bool(cell) for cell in self.cells)


def read_delimited(path: Path, wanted: Sequence[str]) -> Table:
    """`wanted` holds column names that the user gave, which help to find the header."""
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
    encoding = _encoding(head)
    try:
        return _read(path, head, encoding, wanted)
    except UnicodeError:
        if encoding != "utf-8":
            raise InputError(f"{path} is not valid {encoding.upper()} text") from None
    try:
        return _read(
            path, head, "cp1252", wanted, ("The file is not UTF-8: read as Windows-1252.",)
        )
    except UnicodeError:
        raise InputError(f"cannot tell the encoding of {path}; save it as UTF-8") from None


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return encoding
    return "utf-8"


def _read(
    path: Path, head: bytes, encoding: str, wanted: Sequence[str], notes: tuple[str, ...] = ()
) -> Table:
    text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
    if not text.strip():
        raise InputError(f"{path} is empty")
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not CSV or TSV text")
    separator, records = _split(path, text, whole=len(head) < _SAMPLE_BYTES)
    header, body = _header(records, wanted)
    if not body:
        raise InputError(f"{path} has no rows of data")
    width = _usual_width(body)
    check_size(str(path), 1, width)
    skipped = header.end if header else body[0].start
    if header is None:
        names = tuple(str(place + 1) for place in range(width))
        notes += (f"The file has no header: its columns are named 1 to {width}.",)
    else:
        names = _names(header, body, width)
    if any(record.start < (header or body[0]).start for record in records):
        notes += (f"Skipped the text above line {(header or body[0]).start + 1}.",)
    decimal = _decimal(path, separator, body)
    # Codes such as 007 must not become the number 7 if they turn out to be class labels.
    coded = {
        place: str
        for record in body[:100]
        for place, cell in enumerate(record.cells[:width])
        if re.fullmatch(r"0\d+", cell)
    }
    # One column to spare: pandas would drop a surplus cell in the first row, or shift the row.
    spare = len(names)
    with path.open(encoding=encoding) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # judged cell by cell later
        for _ in range(skipped):
            file.readline()
        try:
            frame = pd.read_csv(
                _Preceded(separator * spare + "\n", file),
                sep=separator,
                decimal=decimal,
                header=0,
                names=range(spare + 1),
                dtype=coded,
                keep_default_na=False,  # NA and None may be class labels
                na_values=[""],
                skip_blank_lines=False,  # keeps the line numbers in messages true
                skipinitialspace=True,
                nrows=MAX_VALUES // spare + 1,
                **_EXACT_FLOATS,
            )
        except pd.errors.ParserError as error:
            raise InputError(f"cannot read {path}: {_explain(error, skipped, spare)}") from None
    if not isinstance(frame.index, pd.RangeIndex):
        raise InputError(f"cannot read {path}: {_too_long(skipped + 1, spare)}")
    surplus = ~cells.blank(frame.pop(spare))
    if surplus.any():
        raise InputError(
            f"cannot read {path}: {_too_long(skipped + 1 + int(surplus.argmax()), spare)}"
        )
    check_size(str(path), len(frame), spare)
    return Table(str(path), names, frame, decimal, skipped + 1, notes)


class _Preceded(io.TextIOBase):
    """A text file with one more line before it."""

    def __init__(self, line: str, file: io.TextIOBase) -> None:
        self._line, self._file = line, file

    def read(self, size: int | None = -1) -> str:
        line, self._line = self._line, ""
        return line + self._file.read(size)


def _split(path: Path, text: str, *, whole: bool) -> tuple[str, list[_Record]]:
    """The separator that gives the most rows of one width, and the non-blank rows it gives."""
    best: tuple[float, str, list[_Record]] = (0, "", [])
    for separator in _SEPARATORS:
        records = _records(text, separator, whole=whole)
        if records and (width := _usual_width(records)) > 1:
            share = sum(len(record.cells) == width for record in records) / len(records)
            tail = records[-1].cells[:100]
            # Cut at its decimal commas, "1,5;2,5" gives the cell "5;2", which is no number.
            score = share + sum(map(cells.is_number, tail)) / len(tail) / 10
            if score > best[0] + 0.1:
                best = (score, separator, records)
    if not best[2]:
        raise InputError(
            f"{path} is not a table: it needs at least two columns, with commas, semicolons "
            "or tabs between them"
        )
    return best[1], best[2]


def _records(text: str, separator: str, *, whole: bool) -> list[_Record]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    records, start = [], 0
    try:
        for row in itertools.islice(reader, _SAMPLE_RECORDS):
            records.append(_Record(tuple(cell.strip() for cell in row), start, reader.line_num))
            start = reader.line_num
    except csv.Error:  # an endless field: the wrong separator, or a quote that pandas will name
        pass
    return [record for record in (records if whole else records[:-1]) if record.filled]


def _usual_width(records: Sequence[_Record]) -> int:
    counts = Counter(len(record.cells) for record in records)
    return max(counts, key=lambda width: (counts[width], width))


def _header(
    records: Sequence[_Record], wanted: Sequence[str]
) -> tuple[_Record | None, Sequence[_Record]]:
    """The row of names, if there is one, and the rows below it."""
    later = records[len(records) // 2 :][:20]
    filled = max(record.filled for record in later)
    # Titles and export details fill fewer cells than the data; an index column has no name.
    full = [place for place, record in enumerate(records) if record.filled >= max(2, filled - 1)]
    if not full or len(records) == 1:
        return records[0], records[1:]
    numeric = Counter(
        place
        for record in later
        for place, cell in enumerate(record.cells)
        if cells.is_number(cell)
    )
    numeric_places = {place for place, count in numeric.items() if count > len(later) / 2}
    leading = list(
        itertools.takewhile(lambda place: _holds_names(records[place], numeric_places), full[:20])
    )
    keys = {name_key(name) for name in wanted}
    named = [place for place in leading if keys & set(map(name_key, records[place].cells))]
    if not leading and numeric_places:
        first = records[full[0]]
        # Years or wavelengths as names: only the user's naming one tells them from data.
        if set(wanted) & set(first.cells) - {str(place + 1) for place in range(len(first.cells))}:
            return first, records[full[0] + 1 :]
        start = next(
            place for place in range(full[0] + 1) if place == full[0] or _is_gappy(records[place])
        )
        return None, records[start:]
    place = max(named or leading or full[:1], key=lambda place: records[place].filled)
    return records[place], records[place + 1 :]


def _is_gappy(record: _Record) -> bool:
    """A row of data with empty cells, which is no title however few it fills."""
    return len(record.cells) > 1 and all(cells.is_number(cell) for cell in record.cells if cell)


def _holds_names(record: _Record, numeric_places: set[int]) -> bool:
    # pandas names columns 0, 1, 2 unless told otherwise.
    whole = [cell for cell in record.cells if cells.is_number(cell)]
    if len(whole) > 1 and whole == [str(place) for place in range(len(whole))]:
        return True
    above = [cell for place, cell in enumerate(record.cells) if place in numeric_places and cell]
    texts = [c for c in above if not cells.is_number(c) and c.lower() not in cells.MISSING]
    return bool(texts)


def _names(header: _Record, body: Sequence[_Record], width: int) -> tuple[str, ...]:
    names = header.cells
    if len(names) == width - 1 and any(record.cells[-1] for record in body):
        return ("", *names)  # R leaves its row names out of the header
    return names


def _decimal(path: Path, separator: str, body: Sequence[_Record]) -> str:
    sample = itertools.islice((cell for record in body for cell in record.cells), _SAMPLE_CELLS)
    points, commas, doubtful = cells.decimal_evidence(sample)
    if points or commas or doubtful is None:
        return "," if commas > points else "."
    if separator in ",;":
        return "," if separator == ";" else "."
    raise InputError(
        f"cannot tell whether the comma of {doubtful!r} in {path} is a decimal mark; "
        "save the file with decimal points and no thousands separators"
    )


def _explain(error: Exception, skipped: int, width: int) -> str:
    if found := re.search(r"Expected \d+ fields in line (\d+)", str(error)):
        return _too_long(skipped + int(found[1]) - 1, width)
    if found := re.search(r"EOF inside string starting at row (\d+)", str(error)):
        return f"a quote on line {skipped + int(found[1])} is never closed"
    return " ".join(str(error).split())


def _too_long(line: int, width: int) -> str:
    return f"line {line} has more cells than the header's {width}"
