"""One launch of decoded PTX on the host's memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tests.emulator import native
from tests.emulator.allocations import Span
from tests.emulator.decoding import Code
from tests.emulator.errors import Fault, Finding, Unsupported
from tests.emulator.isa import COUNTER_FIELDS, SETTINGS_FIELDS, Kind
from tests.emulator.targets import Options, Target

_FINDING = np.dtype([("kind", "i8"), ("pc", "i8"), ("times", "i8"), ("detail", "S168")])
_MOST_FINDINGS = 4096
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Record:
    kernel: str
    grid: tuple[int, int, int]
    counters: dict[str, int]  # by isa.COUNTER_FIELDS
    tolerated: tuple[Finding, ...]


def launch(
    code: Code,
    grid: tuple[int, int, int],
    arguments: Sequence[int],
    spans: Sequence[Span],
    shared_bytes: int,
    target: Target,
    options: Options,
) -> Record:
    """`arguments` are the bits of each parameter, and `spans` the memory that it may touch."""
    entry = code.entry
    if len(arguments) != len(entry.parameters):
        raise TypeError(f"{entry.name} takes {len(entry.parameters)} values, not {len(arguments)}")
    if any(not 0 <= size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
        raise ValueError(f"CUDA refuses the grid {grid}")
    if shared_bytes > target.shared_bytes:
        raise ValueError(f"{shared_bytes} bytes of shared memory, of {target.shared_bytes}")
    settings = dict(
        zip(("grid_x", "grid_y", "grid_z"), grid, strict=True),
        threads=entry.threads,
        registers=len(code.initial),
        shared_bytes=shared_bytes,
        most_instructions=options.most_instructions,
        block_half=target.block_half * options.hardware_sums,
        block_tf32=target.block_tf32 * options.hardware_sums,
        extra_bits=target.extra_bits,
        approximation_ulps=options.approximation_ulps,
    )
    inputs = [
        np.array([settings[name] for name in SETTINGS_FIELDS], np.int64),
        code.instructions,
        code.operands,
        code.initial,
        np.array([value % 2**64 for value in arguments], np.uint64),
        np.array(sorted(spans), np.uint64),
    ]
    counters: np.ndarray = np.zeros(len(COUNTER_FIELDS), np.int64)
    room: np.ndarray = np.zeros(_MOST_FINDINGS, _FINDING)
    outputs = counters.ctypes.data, room.ctypes.data, len(room)
    count = native.core().launch(*(each.ctypes.data for each in inputs), len(spans), *outputs)
    findings = [
        Finding(Kind(kind), detail.decode(), times, str(entry.statements[pc]))
        for kind, pc, times, detail in room[:count].tolist()
    ]
    for finding in findings:
        if finding.kind == Kind.UNSUPPORTED:
            raise Unsupported(str(finding))
    tolerated = {kind for kind in options.tolerated if kind > Kind.UNSUPPORTED}
    if faults := [finding for finding in findings if finding.kind not in tolerated]:
        raise Fault(entry.name, faults)
    named = dict(zip(COUNTER_FIELDS, counters.tolist(), strict=True))
    return Record(entry.name, grid, named, tuple(findings))
