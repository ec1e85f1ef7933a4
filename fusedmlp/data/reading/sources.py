"""Any data that the user gives, as a Table. A file's content says most about what it is."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import IO, Any

import charset_normalizer
import pandas as pd
import pyarrow

from fusedmlp.data.reading import formats, objects
from fusedmlp.data.reading.delimited import read_delimited
from fusedmlp.data.reading.layout import without_totals
from fusedmlp.data.table import MAX_TEXT_BYTES, Form, Table, check_bytes, listing
from fusedmlp.errors import InputError
from fusedmlp.files import user_path

# A small file may unpack to 100 MB, and a large one to 200 times its size.
_ALWAYS_UNPACKED, _MOST_COMPRESSION = 10**8, 200
_FORMATS = "CSV, JSON records, .xlsx, Parquet, or .npz with the arrays x and y"
_PACKED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_REFUSED = {
    rb"\x80": "a pickle, which can run code and is never opened",
    rb"\x93NUMPY": "a single NumPy array",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook that is old or has a password",
    rb"\x89HDF": "an HDF5 file",
}
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "utf_16_le", "utf_16_be"]  # by preference
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, pyarrow.ArrowException)
_MALFORMED = (ValueError, TypeError, LookupError, RuntimeError, SyntaxError)


def open_table(data: Any, form: Form) -> Table:
    """A path, a DataFrame, records, an array, or (x, y)."""
    if isinstance(data, str | os.PathLike):
        return without_totals(_read_file(data, form), form)
    if isinstance(data, pd.DataFrame):
        return objects.from_frame(data, "the data frame")
    if isinstance(data, Mapping) or objects.are_records(data):
        return objects.from_records(data, "the records")
    if isinstance(data, tuple) and len(data) == 2:
        return objects.from_pair(data[0], data[1], "the arrays")
    if not hasattr(data, "__len__"):
        raise InputError(
            f"data must be a path, a DataFrame or a pair of arrays (x, y), not {data!r:.40}"
        )
    return objects.from_array(data, "x", "the array")


def _read_file(name: str | os.PathLike[str], form: Form) -> Table:
    path = user_path(name)
    source, kind = str(path), "text"
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file; give one file of {_FORMATS}")
        size = path.stat().st_size
        most = min(max(_ALWAYS_UNPACKED, _MOST_COMPRESSION * size), MAX_TEXT_BYTES)
        with path.open("rb") as file:
            magic = file.peek(8)[:8]
            for start, what in _REFUSED.items():
                if re.match(start, magic):
                    raise InputError(f"{path} is {what}; save the data as {_FORMATS}")
            if magic.startswith(b"PAR1\x15") or path.suffix.lower() in (".parquet", ".pq"):
                kind = "Parquet"
                return formats.read_parquet(source, file)
            if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                kind = ".npz, .xlsx or .zip"
                return _read_archive(source, file, most, form)
            for start, unpack in _PACKED.items():
                if re.match(start, magic):
                    kind = "compressed"
                    return _read_text(source, unpack(file), most, form)
            check_bytes(source, size)
            return _read_text(source, file, size, form)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (*_DAMAGE, *_MALFORMED) as error:
        raise InputError(f"{path} is not a readable {kind} file: {error}") from None


def _read_archive(source: str, file: IO[bytes], most: int, form: Form) -> Table:
    with zipfile.ZipFile(file) as archive:
        # Without folders, and what macOS adds.
        names = [one for one in archive.namelist() if not re.search(r"/$|(^|/)\.|^__MACOSX", one)]
        if all(name.endswith(".npy") for name in names):
            return formats.read_npz(source, archive)
        check_bytes(source, sum(archive.getinfo(name).file_size for name in names), most)
        if "xl/workbook.xml" in names:
            return formats.read_workbook(source, file, form)
        if len(names) > 1:
            raise InputError(f"{source} holds {listing(names)}; unpack it and give one file")
        return _read_text(source, archive.open(names[0]), most, form)


def _read_text(source: str, file: IO[bytes], most: int, form: Form) -> Table:
    content = file.read(most + 1)
    check_bytes(source, len(content), most)
    encoding = form.encoding or _encoding(content)
    with_mark = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    text = io.TextIOWrapper(io.BytesIO(content), with_mark)
    try:
        start = text.read(1000)
        text.seek(0)
        named = re.search(r"\.(nd)?jsonl?$", source, re.IGNORECASE) and start.strip()
        if named or re.match(r'\s*(\[\s*[][{]|\{\s*["}])', start):
            table = formats.read_json(source, text.read())
        else:
            table = read_delimited(source, text, form)
    except UnicodeError:
        name = encoding.replace("_", "-").upper()
        raise InputError(
            f"{source} is not {name} text; pass --encoding, or save as UTF-8"
        ) from None
    guessed = encoding == "cp1252" and form.encoding is None
    note = "The file is not UTF-8: read as Windows-1252. If it is not, pass --encoding."
    return replace(table, notes=(*[note] * guessed, *table.notes))


def _encoding(content: bytes) -> str:
    # The library's `best()` expects prose. Even held to these encodings, and whatever its
    # thresholds, it misreads some short tables in UTF-8 or Windows-1252.
    found = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    with_lines = [m.encoding for m in found if re.match(r"[^\0\r\n]*[\r\n](?!\0)", str(m))]
    return min(with_lines, key=_ENCODINGS.index, default="utf_8")
