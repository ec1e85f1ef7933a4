"""The plot of `fusedmlp bench`, drawn from records alone."""

import io
import math
from collections.abc import Callable, Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis, YAxis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from fusedmlp.latency.cases import case_of
from fusedmlp.latency.records import Environment, Result, Run
from fusedmlp.latency.verdict import alternatives, grouped, median, swept_size, timed
from fusedmlp.reports.bench_table import case_label, group_title, implementation_label, rows_label
from fusedmlp.reports.console import visible
from fusedmlp.wording import duration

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
_LEAST_RANGE = 2  # of an axis, from end to end, so that a gap of 1% looks like one
_PANEL_INCHES = (4.2, 3.6)
LINE_INCHES = 0.26
DOTS_PER_INCH = 130
_LARGEST_INCHES = 120  # past this the picture takes gigabytes to draw


def draw(run: Run) -> bytes | None:
    """A PNG with a band for each sweep, or None if nothing was timed."""
    groups = grouped(timed(run.results), group_title)
    own = alternatives(timed(run.results))
    if not groups:
        return None
    curves = {  # a panel for each row count
        title: grouped(results, lambda result: result.rows)
        for title, results in groups.items()
        if not _is_listed(results)
    }
    columns = min(max(map(len, curves.values()), default=1), _MOST_COLUMNS)
    heights = [
        _PANEL_INCHES[1] * math.ceil(len(curves[title]) / columns)
        if title in curves
        else 1.3 + LINE_INCHES * len(grouped(results, case_of))
        for title, results in groups.items()
    ]
    size = (_PANEL_INCHES[0] * max(columns, 2), min(sum(heights) + 0.8, _LARGEST_INCHES))
    figure = Figure(figsize=size, layout="constrained")
    bands = figure.subfigures(len(groups), 1, squeeze=False, height_ratios=heights)[:, 0]
    for band, (title, results) in zip(bands, groups.items(), strict=True):
        band.suptitle(visible(title), weight="bold", parse_math=False)
        if title not in curves:
            axes = band.subplots()
            list_panel(axes, {result: median(result) for result in results}, case_label)
            axes.set_xlabel("median wall time per call")
            label_log_axis(axes.xaxis, duration)
            continue
        across = min(columns, count := len(curves[title]))
        for place, (rows, at_rows) in enumerate(curves[title].items(), start=1):
            axes = band.add_subplot(math.ceil(count / across), across, place)
            axes.set_title(rows_label(rows), fontsize="medium")
            _curve_panel(axes, at_rows, [one for one in own if set(own[one]) & set(at_rows)])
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
    return png(figure)


def _is_listed(results: Sequence[Result]) -> bool:
    """Networks that no one size tells apart get a line each instead of a curve."""
    networks = {(result.sizes, result.source) for result in results}
    return len(networks) == 1 or len({swept_size(result) for result in results}) < len(networks)


def _curve_panel(axes: Axes, results: Sequence[Result], own: Sequence[Result]) -> None:
    for name, series in grouped(own, implementation_label).items():
        points = [swept_size(r) for r in series], [median(r) for r in series]
        colour, _ = _STYLES.get(name, _OTHER_STYLE)
        axes.scatter(*points, 180, "none", marker="*", ec=colour, zorder=3, label=f"yours, {name}")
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
    axes.set_xscale("log" if all(map(swept_size, [*results, *own])) else "symlog")
    axes.set_xticks(ticks, [f"{tick}\n{widths[tick]}" if both else str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    depth = "blocks" if results[0].block == "residual" else "depth"
    names = {"depth": depth, "width": "width"}
    axes.set_xlabel(names.get(sweep, f"{depth} (above) and width (below)"))
    axes.set_yscale("log")
    axes.set_ylabel("median wall time per call")
    label_log_axis(axes.yaxis, duration)
    axes.grid(alpha=0.25)


def list_panel(axes: Axes, values: dict[Result, float], label: Callable[[Result], str]) -> None:
    """A labelled line for each case, with a marker for each implementation."""
    cases = grouped(values, case_of)
    places = {case: place for place, case in enumerate(cases)}
    labels = [visible(label(first)) for first, *_ in cases.values()]
    axes.set_yticks(range(len(cases)), labels, fontsize="small", parse_math=False)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xscale("log")
    axes.grid(alpha=0.25)
    implementations = grouped(values, implementation_label)
    for index, (name, series) in enumerate(implementations.items()):
        colour, marker = _STYLES.get(name, _OTHER_STYLE)
        nudge = 0.5 * ((index + 0.5) / len(implementations) - 0.5)  # or a tie would hide a marker
        heights = [places[case_of(result)] + nudge for result in series]
        axes.scatter([values[r] for r in series], heights, color=colour, marker=marker, label=name)


def label_log_axis(axis: XAxis | YAxis, show: Callable[[float], str]) -> None:
    """Call it last: it widens a narrow range, on which ticks would also round to one label."""
    low, high = axis.get_view_interval()
    margin = math.sqrt(max(_LEAST_RANGE * low / high, 1))
    axis.axes.set(**{f"{axis.axis_name}lim": (low / margin, high * margin)})
    label_ticks(axis, show)


def label_ticks(axis: Axis, show: Callable[[float], str]) -> None:
    """No finer than their labels, so that no two read the same."""
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high > 4 * low:
        ticks = LogLocator(subs=(1,) if high > 500 * low else (1, 2, 5)).tick_values(low, high)
    else:
        for most in (7, 5, 3, 2):
            ticks = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
            if len(set(map(show, ticks))) == len(ticks):
                break
    # Nothing here is negative, though a margin may reach below zero.
    labelled = {show(tick): tick for tick in ticks if max(low, 0) <= tick <= high}
    axis.set_ticks(list(labelled.values()), list(labelled))
    axis.set_minor_locator(NullLocator())


def png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=DOTS_PER_INCH)
    return picture.getvalue()
