"""The tables, bars and sentences of the counting commands."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.table import Table

from fusedmlp.cli.output import console
from fusedmlp.shapes.shape import Shape

_BAR_CELLS = 20
_EIGHTHS = ("", *"▏▎▍▌▋▊▉")
_ASCII = str.maketrans({"×": "x", "→": ">", "·": "*", "²": "^2"} | dict.fromkeys("█▏▎▍▌▋▊▉", "#"))
_UNLIMITED = 10**6


def say(*lines: str) -> None:
    """Print lines, wrapped for a terminal and whole for a pipe."""
    out = console()
    for line in lines:
        out.print(_printable(line, out.encoding), soft_wrap=not out.is_terminal)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table and a blank line. A header that begins with ">" aligns its column right."""
    out = console()
    out.width = _UNLIMITED  # in a narrow terminal Rich would cut digits off the numbers
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        title = _printable(header.removeprefix(">"), out.encoding)
        table.add_column(title, justify="right" if header.startswith(">") else "left")
    for row in rows:
        table.add_row(*(_printable(cell, out.encoding) for cell in row))
    with out.capture() as captured:
        out.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), "", sep="\n")


def bar(part: int, whole: int) -> str:
    eighths = max(round(8 * _BAR_CELLS * part / whole), 1) if part else 0
    return "█" * (eighths // 8) + _EIGHTHS[eighths % 8]


def byte_size(size: int) -> str:
    units = ("B", "kB", "MB", "GB", "TB", "PB")
    power = next((p for p in range(len(units)) if size < 999.5 * 1000**p), len(units) - 1)
    return f"{size / 1000**power:.3g} {units[power]}"


def aspect(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def shape_record(shape: Shape) -> dict[str, Any]:
    return {"sizes": list(shape.sizes), "parameters": shape.parameters}


def _printable(text: str, encoding: str) -> str:
    """A redirected stream on Windows has no block characters."""
    if encoding.startswith("utf"):
        return text
    return text.translate(_ASCII).encode(encoding, "replace").decode(encoding)
