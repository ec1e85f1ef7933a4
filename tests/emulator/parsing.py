"""From the text of a PTX module with one entry to its statements."""

import os
import re
from dataclasses import dataclass, field

from tests.emulator.errors import Unsupported


@dataclass(frozen=True)
class Statement:
    guard: str  # "", "%p1" or "!%p1"
    opcode: str
    operands: tuple[str, ...]
    line: int  # in the PTX
    source: str  # file and line that it was compiled from

    def __str__(self) -> str:
        text = re.sub(r"(\{[^,}]+,)[^}]{40,}", r"\1…", ", ".join(self.operands))
        return f"`{self.opcode} {text}`, PTX line {self.line}, {self.source}"


@dataclass
class Entry:
    name: str
    parameters: dict[str, str]  # name: type
    threads: int
    shared_symbols: list[str]
    registers: set[str] = field(default_factory=set)
    labels: dict[str, int] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)


def parse(ptx: str) -> Entry:
    files = {n: os.path.basename(p) for n, p in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)}
    ptx = re.sub(r"//.*", "", ptx)
    heads = list(re.finditer(r"\.entry\s+(\w+)\s*\(([^)]*)\)([^{]*)\{", ptx))
    if len(heads) != 1:
        raise Unsupported(f"a module with {len(heads)} entries")
    head = heads[0]
    threads = re.search(r"\.reqntid\s+(\d+)(\s*,\s*1)*\s*$", head[3], re.MULTILINE)
    if not threads or "cluster" in head[3] or "[" in head[2]:
        raise Unsupported(f"the entry {' '.join(head[0].split())}")
    entry = Entry(
        head[1],
        {name: kind for kind, name in re.findall(r"\.param\s+\.(\w+)[^,]*\s(\w+)", head[2])},
        int(threads[1]),
        re.findall(r"\.extern\s+\.shared[^;]*?(\w+)\[\]", ptx),
    )
    _read_body(entry, ptx[head.end() :], ptx.count("\n", 0, head.end()) + 1, files)
    return entry


_PIECE = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s+(?P<file>\d+)\s+(?P<row>\d+)[^\n]*"
    r"|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]*);)"
)


def _read_body(entry: Entry, body: str, line: int, files: dict[str, str]) -> None:
    depth, at, source = 1, 0, "no source line"
    while depth:
        if not (piece := _PIECE.match(body, at)):
            raise Unsupported(f"the text after PTX line {line}")
        line, at = line + piece[0].count("\n"), piece.end()
        if piece["brace"]:
            depth += 1 if piece["brace"] == "{" else -1
        elif piece["file"]:
            source = f"{files.get(piece['file'])}:{piece['row']}"
        elif label := piece["label"]:
            if label in entry.labels:
                raise Unsupported(f"the label {label} in two scopes")
            entry.labels[label] = len(entry.statements)
        elif (text := piece["statement"].strip()).startswith(".reg"):
            for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", text.split(None, 2)[2]):
                names = [f"{name}{i}" for i in range(int(count))] if count else [name]
                entry.registers.update(names)
        elif text and not text.startswith(".pragma"):
            guard, opcode, rest = re.findall(r"(?s)^(?:@(\S+)\s+)?([\w.:]*)(.*)", text)[0]
            operands = re.findall(r"\{[^}]*\}|[^,]+", re.sub(r"\s", "", rest))
            entry.statements.append(Statement(guard, opcode, tuple(operands), line, source))
