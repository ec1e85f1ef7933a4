"""The tables and the plot of `fusedmlp select --study`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from fusedmlp.latency.records import Environment
from fusedmlp.reports.bench_plot import label_log_axis, png
from fusedmlp.reports.counting import say, show_table
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import duration

STUDY_PLOT = "error-against-depth.png"
_HEADERS = (
    *("shape", ">params", ">steps", ">GFLOP", ">rate", ">time"),
    *(">grid RMSE", ">over seeds", ">max error", " "),
)


def print_study(document: Mapping[str, Any]) -> None:
    say(
        *str(Environment(**document["environment"])).splitlines(),
        "Errors, and the wall time of one run, are medians over the seeds.",
        "",
    )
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
        return [*head, *"-------", row["failure"] or row["untried"] or "overflows on the grid"]
    spread = max(best["rmse_by_seed"]) - min(best["rmse_by_seed"])
    close = "within the best's seed spread" if row["rmse"] <= best["rmse"] + spread else ""
    return [
        *head,
        f"{row['steps']:,}",
        f"{row['training_flop'] / 1e9:.3g}",
        f"{row['learning_rate']:.2g}",
        duration(1e6 * row["seconds"]),
        f"{row['rmse']:.2e}",
        f"{min(row['rmse_by_seed']):.1e} to {max(row['rmse_by_seed']):.1e}",
        f"{row['max_error']:.2e}",
        row["untried"] or ("best" if row is best else close),
    ]


def draw_study(document: Mapping[str, Any]) -> bytes:
    """A PNG with a panel for each target."""
    targets = document["targets"]
    across = min(len(targets), 3)
    down = math.ceil(len(targets) / across)
    figure = Figure(figsize=(max(4 * across, 6.5), 3.2 * down + 0.8), layout="constrained")
    for place, target in enumerate(targets, start=1):
        axes = figure.add_subplot(down, across, place)
        rows = sorted((r for r in target["shapes"] if r["rmse"]), key=lambda r: len(r["sizes"]))
        depths = [len(row["sizes"]) - 2 for row in rows]
        axes.plot(depths, [row["rmse"] for row in rows], "o-")
        lowest, highest = ([end(row["rmse_by_seed"]) for row in rows] for end in (min, max))
        axes.vlines(depths, lowest, highest)
        axes.set_title(target["function"].partition(":")[0])
        axes.set(xlabel="hidden layers", ylabel="grid RMSE")
        axes.grid(alpha=0.25)
        if rows:
            axes.set(xscale="log", yscale="log")
            axes.set_xticks(depths, list(map(str, depths)))
            axes.set_xticks([], minor=True)
            label_log_axis(axes.yaxis, "{:.3g}".format)
    figure.suptitle("Equal parameters and FLOP: median and range over the seeds", weight="bold")
    return png(figure)
