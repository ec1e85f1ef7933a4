"""Compare the kernels' counts with the recorded ones: `python -m bench.baseline [--record]`.

No test can time a kernel without a GPU, so the tests fail when a count is a tenth worse than its
record. After a change that is meant, record again with each version of Triton in baseline.json.
"""

import argparse
import importlib.metadata
import json
import re
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from bench.machine_code import NEUS, TABLE, Case, count
from fusedmlp.files import write_atomically
from fusedmlp.kernels.precompile import compilers

FILE = Path(__file__).with_name("baseline.json")
CASES = {
    90: [case for case in TABLE if case != NEUS],  # a test holds its sum to the target
    89: [
        *(Case(shape) for shape in ("32-64x16-4", "63-256x8-4")),
        Case("32-64x16-4", "float32"),
        *(Case("32-64x16-4", dtype, mode="training") for dtype in ("float16", "float32")),
    ],
}
_SLACK = 1.1
_LESS_IS_BETTER = (
    "whole_instructions_per_row_layer",
    "dram_bytes_per_row",
    "instructions_per_row_layer",
    "tensor_clocks_per_row_layer",
    "barriers_per_row_layer",
    "weight_bytes_per_row",
    "loop_spills",
    "serialised",
)
_WEIGHTS = ("resident", "ahead", "when needed", None)  # from the best

Counts = dict[str, dict[str, Any]]  # by kernel


def triton_version() -> str:
    return ".".join(importlib.metadata.version("triton").split(".")[:2])


def recorded() -> dict[str, Counts]:
    """By version of Triton."""
    return json.loads(FILE.read_bytes()) if FILE.exists() else {}


def measure(pool: Executor) -> Counts:
    found: Counts = {}
    for architecture, cases in CASES.items():
        for kernel in count(cases, architecture, pool):
            if kernel["fault"]:
                raise RuntimeError(f"{kernel['shape']} on sm_{architecture}: {kernel['fault']}")
            if kernel["loop_instructions"]:
                kind = re.sub(r"^fusedmlp_|_m\d+$", "", kernel["name"])  # whatever its tiling
                name = " ".join((f"sm_{architecture}", *(kernel[f] for f in Case._fields), kind))
                while name in found:
                    name += "'"
                fields = (*_LESS_IS_BETTER, "resident_warps", "weights")
                found[name] = {field: kernel[field] for field in fields}
                if kernel["instructions_per_row_layer"] is None:
                    found[name]["loop_instructions"] = kernel["loop_instructions"]
    return found


def regressions(before: Counts, now: Counts) -> Iterator[str]:
    for name in sorted(before.keys() ^ now.keys()):
        yield f"{name}: {'it is no longer built' if name in before else 'it has no record'}"
    for name in (name for name in before if name in now):
        for field, old in before[name].items():
            if _is_worse(field, old, new := now[name][field]):
                yield f"{name}: {field} was {old} and is {new}"


def _is_worse(field: str, old: Any, new: Any) -> bool:
    if field == "weights":
        return _WEIGHTS.index(new) > _WEIGHTS.index(old)
    if old is None or new is None:
        return old is not None
    return bool(new * _SLACK < old if field == "resident_warps" else new > old * _SLACK)


def _write(versions: dict[str, Counts]) -> None:
    """A line for each kernel keeps the changes readable."""
    sections = []
    for version, counts in sorted(versions.items()):
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(c)}" for name, c in counts.items())
        sections.append(f' "{version}": {{\n{lines}\n }}')
    write_atomically(FILE, ("{\n" + ",\n".join(sections) + "\n}\n").encode())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.baseline", description=__doc__)
    parser.add_argument("--record", action="store_true", help="for the installed Triton")
    parser.add_argument("--workers", type=int, help="processes that compile; one to a core")
    given, version = parser.parse_args(), triton_version()
    with compilers(given.workers) as pool:
        now = measure(pool)
    worse = list(regressions(recorded().get(version, {}), now))
    print("\n".join(worse) or f"No count is worse than its record for Triton {version}.")
    if given.record:
        _write({**recorded(), version: now})
        print(f"Recorded {len(now)} kernels for Triton {version}.")
    return int(bool(worse) and not given.record)


if __name__ == "__main__":
    sys.exit(main())
