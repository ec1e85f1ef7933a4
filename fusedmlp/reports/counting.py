"""The tables, bars and sentences of the counting commands.

They are plain text: Rich is slow to import for so quick a command, and in a narrow terminal it
cuts digits off numbers.
"""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from fusedmlp.reports.console import visible
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import percent

_BAR_CELLS = 20
_EIGHTHS = ("", *"▏▎▍▌▋▊▉")
_ASCII = str.maketrans({"×": "x", "→": ">", "·": "*", "²": "^2"} | dict.fromkeys("█▏▎▍▌▋▊▉", "#"))


def say(*lines: str) -> None:
    """Print lines, wrapped for a terminal and whole for a pipe."""
    for line in map(_printable, lines):
        if sys.stdout.isatty():
            indent = "  " if line.startswith(("- ", "* ")) else ""
            columns = shutil.get_terminal_size().columns
            line = textwrap.fill(line, columns, subsequent_indent=indent, break_on_hyphens=False)
        print(line)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table and a blank line. A header that begins with ">" aligns its column right."""
    titles = [header.removeprefix(">") for header in headers]
    lines = [[_printable(cell) for cell in row] for row in (titles, *rows)]
    formats = [
        f"{'>' if header.startswith('>') else '<'}{max(map(len, column))}"
        for header, column in zip(headers, zip(*lines, strict=True), strict=True)
    ]
    for line in lines:
        print("  ".join(map(format, line, formats)).rstrip())
    print()


def show_shares(headers: Sequence[str], rows: Sequence[tuple[Sequence[str], int]]) -> None:
    """A table in which each row's cells are followed by its parameters and their share."""
    total = sum(n for _, n in rows)
    show_table(
        [*headers, ">parameters", ">share", ""],
        [[*cells, f"{n:,}", percent(n, total), bar(n, total)] for cells, n in rows],
    )


def bar(part: int, whole: int) -> str:
    eighths = max(round(8 * _BAR_CELLS * part / whole), 1) if part else 0
    return "█" * (eighths // 8) + _EIGHTHS[eighths % 8]


def aspect(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"


def shape_record(shape: Shape) -> dict[str, Any]:
    return {"sizes": list(shape.sizes), "parameters": shape.parameters}


def _printable(text: str) -> str:
    """A name may hold terminal codes, and a redirected stream on Windows has no blocks."""
    text = visible(text)
    encoding = sys.stdout.encoding or "utf-8"
    if encoding.lower().startswith("utf"):
        return text
    return text.translate(_ASCII).encode(encoding, "replace").decode(encoding)
