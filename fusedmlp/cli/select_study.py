"""The tables of `fusedmlp select --study`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusedmlp.cli.counting_display import say, show_table
from fusedmlp.latency.records import Environment
from fusedmlp.shapes.shape import Shape

_HEADERS = (
    *("shape", ">params", ">steps", ">GFLOP", ">rate"),
    *(">grid RMSE", ">over seeds", ">max error", " "),
)


def print_study(document: Mapping[str, Any]) -> None:
    say(str(Environment(**document["environment"])), "Errors are medians over the seeds.", "")
    for target in document["targets"]:
        say(f"{target['function']} ({target['verdict']}; {target['grid_points']:,} grid points)")
        scored = [row for row in target["shapes"] if row["rmse"] is not None]
        best = min(scored, key=lambda row: row["rmse"], default=None)
        show_table(_HEADERS, [_cells(row, best) for row in target["shapes"]])
    if not document["complete"]:
        say("The time budget ran short: the last column says what was left untried.")


def _cells(row: Mapping[str, Any], best: Mapping[str, Any] | None) -> Sequence[str]:
    head = [str(Shape(row["sizes"])), f"{row['parameters']:,}"]
    if best is None or row["rmse"] is None:
        return [*head, *"------", row["failure"] or row["untried"] or "overflows on the grid"]
    spread = max(best["rmse_by_seed"]) - min(best["rmse_by_seed"])
    close = "within the best's seed spread" if row["rmse"] <= best["rmse"] + spread else ""
    return [
        *head,
        f"{row['steps']:,}",
        f"{row['training_flop'] / 1e9:.3g}",
        f"{row['learning_rate']:.2g}",
        f"{row['rmse']:.2e}",
        f"{min(row['rmse_by_seed']):.1e} to {max(row['rmse_by_seed']):.1e}",
        f"{row['max_error']:.2e}",
        row["untried"] or ("best" if row is best else close),
    ]
