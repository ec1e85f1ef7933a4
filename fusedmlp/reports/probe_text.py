"""What `fusedmlp probe` prints."""

import math
from dataclasses import asdict
from typing import Any

from fusedmlp.data.dataset import Dataset
from fusedmlp.reports.counting import bar, say, show_table
from fusedmlp.selection.study.smoothness import Probe, Smoothness
from fusedmlp.wording import plural

_DECADES = 12  # that a full bar spans


def probe_record(dataset: Dataset, result: Probe) -> dict[str, Any]:
    described = {"source": dataset.source, "rows": len(dataset.x), "inputs": dataset.inputs}
    head = {"format": "fusedmlp-probe", "format_version": 1, "data": described}
    return {**head, **asdict(result), "notes": dataset.notes}


def print_probe(dataset: Dataset, result: Probe) -> None:
    sizes = f"{plural(len(dataset.x), 'row')}, {plural(dataset.inputs, 'input')}"
    fitted = f"; fitted on {result.samples:,}" if result.samples else ""
    say(f"{dataset.source}: {sizes}{fitted}", *dataset.notes, "")
    for one in result.targets:
        if one.residuals:
            _show(one, named=len(result.targets) > 1)
    say(f"Verdict: {result.verdict} ({result.reason}).")
    if result.samples:
        say("This orders the search of `fusedmlp select`. Only training shows if depth pays.")


def _show(one: Smoothness, *, named: bool) -> None:
    if named:
        say(f"{one.target!r}: {one.verdict}")
    rows = []
    for degree, residual in enumerate(one.residuals):
        ratio = f"{one.tail_ratios[degree]:.1e}" if degree < len(one.tail_ratios) else "-"
        height = max(_DECADES + math.log10(max(min(residual, 1), 1e-300)), 0)
        rows.append(
            [str(degree), ratio, f"{residual:.1e}", bar(round(height * 100), _DECADES * 100)]
        )
    show_table([">degree m", ">tail ratio r_m", ">residual e_m", "e_m, log scale"], rows)
    top = len(one.residuals) - 1
    say(f"Residual decay q = e_{top} / e_{top // 2} = {one.decay:.2g}", *[""] * named)
