"""The plot of `fusedmlp bench`, drawn from records alone."""

import io
import math
import re
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from fusedmlp.latency.cases import case_of
from fusedmlp.latency.records import Environment, Result, Run
from fusedmlp.latency.verdict import grouped, median, speed_ups, swept_size, timed
from fusedmlp.reports.bench_table import (
    duration,
    group_title,
    implementation_label,
    network_label,
    rows_label,
)
from fusedmlp.reports.console import visible

# Okabe and Ito's colours, with a marker each, so that no reader depends on hue.
_STYLES = {
    "fused": ("#0072B2", "o"),
    "fused-graph": ("#56B4E9", "P"),
    "frozen": ("#009E73", "D"),
    "eager": ("#D55E00", "s"),
    "eager-graph": ("#E69F00", "X"),
    "compile": ("#CC79A7", "^"),
    "compile-autotune": ("#7A3E8C", "v"),
    "tiny-cuda-nn": ("#000000", "*"),
}
_OTHER_STYLE = ("#777777", ".")
_MOST_COLUMNS = 4
_MOST_TICKS = 9
_PANEL_INCHES = (4.2, 3.6)
LINE_INCHES = 0.26
_DOTS_PER_INCH = 130
_LARGEST_INCHES = 120  # past this the picture takes gigabytes to draw


def draw(run: Run) -> bytes | None:
    """A PNG with a band for each sweep, or None if nothing was timed."""
    groups = grouped(timed(run.results), group_title)
    if not groups:
        return None
    panels = [grouped(results, lambda result: result.rows) for results in groups.values()]
    listed = [_is_listed(results) for results in groups.values()]
    columns = max(1 if flag else len(found) for found, flag in zip(panels, listed, strict=True))
    columns = min(columns, _MOST_COLUMNS)
    heights = [
        1.3 + LINE_INCHES * len(grouped(results, case_of))
        if flag
        else _PANEL_INCHES[1] * math.ceil(len(found) / columns)
        for results, found, flag in zip(groups.values(), panels, listed, strict=True)
    ]
    size = (_PANEL_INCHES[0] * max(columns, 2), min(sum(heights) + 0.8, _LARGEST_INCHES))
    figure = Figure(figsize=size, layout="constrained")
    bands = figure.subfigures(len(groups), 1, squeeze=False, height_ratios=heights)[:, 0]
    for band, (title, results), found, flag in zip(
        bands, groups.items(), panels, listed, strict=True
    ):
        band.suptitle(visible(title), weight="bold", parse_math=False)
        if flag:
            _list_panel(band.subplots(), results)
            continue
        across = min(columns, len(found))
        for place, (rows, at_rows) in enumerate(found.items(), start=1):
            axes = band.add_subplot(math.ceil(len(found) / across), across, place)
            axes.set_title(rows_label(rows), fontsize="medium")
            _curve_panel(axes, at_rows)
    return finish(figure, run.environment)


def finish(figure: Figure, environment: Environment) -> bytes:
    """Add the legend and the conditions, and return the PNG."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(
        list(entries.values()),
        [visible(label).replace("$", r"\$") for label in entries],
        loc="outside lower left",
        ncols=4,
        frameon=False,
    )
    kind = "CPU figures: " if environment.device == "cpu" else ""
    lines = kind + environment.describe_hardware(), environment.describe_software()
    figure.suptitle("\n".join(map(visible, lines)), fontsize="small", parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=_DOTS_PER_INCH)
    return picture.getvalue()


def _is_listed(results: Sequence[Result]) -> bool:
    """Networks that no one size tells apart get a line each instead of a curve."""
    networks = {(result.sizes, result.source) for result in results}
    return len(networks) == 1 or len({swept_size(result) for result in results}) < len(networks)


def _curve_panel(axes: Axes, results: Sequence[Result]) -> None:
    for name, series in grouped(results, implementation_label).items():
        series = sorted(series, key=swept_size)
        sizes = [swept_size(result) for result in series]
        colour, marker = _STYLES.get(name, _OTHER_STYLE)
        axes.plot(sizes, [median(r) for r in series], color=colour, marker=marker, label=name)
        low, high = [r.p25_us or 0 for r in series], [r.p75_us or 0 for r in series]
        axes.fill_between(sizes, low, high, color=colour, alpha=0.2, linewidth=0)
    sweep = results[0].sweep
    widths = {swept_size(result): max(result.sizes[1:-1], default=0) for result in results}
    ticks = sorted(widths)[:: math.ceil(len(widths) / _MOST_TICKS)]
    both = sweep not in ("depth", "width")
    axes.set_xscale("log" if min(widths) else "symlog")
    axes.set_xticks(ticks, [f"{tick}\n{widths[tick]}" if both else str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    depth = "blocks" if results[0].block == "residual" else "depth"
    names = {"depth": depth, "width": "width"}
    axes.set_xlabel(names.get(sweep, f"{depth} (above) and width (below)"))
    axes.set_yscale("log")
    axes.set_ylabel("median wall time per call")
    _label_durations(axes, "y")


def _list_panel(axes: Axes, results: Sequence[Result]) -> None:
    places = _list_cases(axes, results)
    _scatter(axes, {result: median(result) for result in results}, places)
    axes.set_xlabel("median wall time per call")
    _label_durations(axes, "x")


def speed_up_panel(axes: Axes, results: Sequence[Result]) -> None:
    """Every implementation against eager, with the losses to the left of the line."""
    ratios = speed_ups(results)
    places = _list_cases(axes, list(ratios), conditions=True)
    _scatter(axes, {r: ratio for r, ratio in ratios.items() if r.implementation != "eager"}, places)
    axes.axvline(1, color=_STYLES["eager"][0], label="eager")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("speed against eager, by median wall time")
    axes.grid(alpha=0.25)


def _scatter(axes: Axes, values: dict[Result, float], places: dict[Result, int]) -> None:
    implementations = grouped(values, implementation_label)
    for index, (name, series) in enumerate(implementations.items()):
        colour, marker = _STYLES.get(name, _OTHER_STYLE)
        nudge = 0.5 * ((index + 0.5) / len(implementations) - 0.5)  # or a tie would hide a marker
        heights = [places[result] + nudge for result in series]
        axes.scatter([values[r] for r in series], heights, color=colour, marker=marker, label=name)


def _list_cases(
    axes: Axes, results: Sequence[Result], *, conditions: bool = False
) -> dict[Result, int]:
    """Give each case a labelled line, and return the line of each result."""
    cases = list(grouped(results, case_of).values())
    labels = [
        f"{network_label(first)}, {rows_label(first.rows)}"
        + f", {first.dtype}, {first.mode}" * conditions
        for first, *_ in cases
    ]
    axes.set_yticks(
        range(len(cases)), list(map(visible, labels)), fontsize="small", parse_math=False
    )
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xscale("log")
    return {result: place for place, same_case in enumerate(cases) for result in same_case}


def _label_durations(axes: Axes, direction: str) -> None:
    axis = axes.xaxis if direction == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    axis.set_major_locator(LogLocator(subs=(1,) if decades > 2.5 else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: re.sub(r"\.0+ ", " ", duration(value))))
    axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
