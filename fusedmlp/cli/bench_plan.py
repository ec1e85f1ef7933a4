"""From the options of `fusedmlp bench` to the cases that it times."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusedmlp.cli.counting import shape_or_checkpoint
from fusedmlp.errors import InputError
from fusedmlp.latency.cases import Case
from fusedmlp.latency.records import BLOCKS, MODES
from fusedmlp.latency.sweeps import (
    DEFAULT_ACTIVATIONS,
    DEFAULT_ROWS,
    Sweeps,
    grid_cases,
    real_cases,
)
from fusedmlp.shapes.parsing import parse_count, parse_counts

_SWEEPS = ("parameters", "depth", "width", "real", "grid")
# For each field of Sweeps, what errors call it and the sweeps that read it.
_SIZES = {
    "params": ("parameter budget", ["parameters"]),
    "inputs": ("input count", ["parameters", "depth", "width"]),
    "outputs": ("output count", ["parameters", "depth", "width"]),
    "depths": ("depths", ["parameters", "depth"]),
    "min_width": ("minimum width", ["parameters"]),
    "round_to": ("width multiple", ["parameters"]),
    "fixed_width": ("fixed width", ["depth"]),
    "fixed_depth": ("fixed depth", ["width"]),
    "widths": ("widths", ["width"]),
}


def plan_cases(typed: Mapping[str, Any]) -> tuple[Callable[[str, str], list[Case]], list[str]]:
    """From the options that were given: the cases by device type and dtype, and notes to show."""
    own = [shape_or_checkpoint(text) for text in typed.get("shapes", ())]
    names = [name for text in typed.get("sweep", ()) for name in text.split(",")]
    chosen = {_choice(name, _SWEEPS, "sweep") for name in names or ([] if own else ["parameters"])}
    mode = _choice(typed.get("mode", "inference"), MODES, "mode")
    block = _choice(typed.get("block", "plain"), BLOCKS, "block")
    if block == "residual" and (fixed := min(chosen & {"real", "grid"}, default=None)):
        raise InputError(
            f"--block residual does not go with --sweep {fixed}, whose networks are fixed"
        )
    like = [Sweeps.around(shape, block) for shape in own]  # which also checks their blocks
    sweeps = replace(like[0] if own else Sweeps(block=block), **_sizes(typed, chosen))
    swept, notes = sweeps.shapes(chosen)
    shapes = dict.fromkeys([*(("shapes", shape) for shape in own), *swept])
    if "activation" in typed and not shapes:
        raise InputError("--activation would have no effect: real networks have their own")
    activation = _activation(typed.get("activation"), DEFAULT_ACTIVATIONS.get(mode, "relu"))
    rows = _counts(typed["rows"], "row counts") if "rows" in typed else None

    def cases(device_type: str, dtype: str) -> list[Case]:
        found = [
            Case(shape, count, dtype, mode, activation, sweep=sweep, block=block)
            for sweep, shape in shapes
            for count in rows or DEFAULT_ROWS[device_type]
        ]
        found += grid_cases(dtype, mode, rows) if "grid" in chosen else []
        return found + (real_cases(dtype, mode, rows) if "real" in chosen else [])

    return cases, notes


def _sizes(typed: Mapping[str, Any], chosen: set[str]) -> dict[str, Any]:
    """An option that no chosen sweep reads is a mistake, not a default."""
    sizes = {}
    for name, (what, readers) in _SIZES.items():
        if name not in typed:
            continue
        if chosen.isdisjoint(readers):
            raise InputError(
                f"--{name.replace('_', '-')} would have no effect: "
                f"it belongs to --sweep {' or '.join(readers)}; add that, or leave it out"
            )
        sizes[name] = (_counts if name in ("depths", "widths") else parse_count)(typed[name], what)
    return sizes


def _activation(text: str | None, default: str) -> str:
    if text is None:
        return default
    from fusedmlp.execution.activations import MODULES  # only now, since it imports torch

    spellings = {name.replace("_", ""): name for name in MODULES}
    return _choice(spellings.get(text.strip().lower(), text), tuple(MODULES), "activation")


def _choice(text: str, names: Sequence[str], what: str) -> str:
    name = text.strip().lower()
    if name not in names:
        raise InputError(f"unknown {what} {text!r:.40}: use {', '.join(names[:-1])} or {names[-1]}")
    return name


def _counts(text: str, what: str) -> list[int]:
    return sorted(set(parse_counts(text, what)))
