"""The plot of `fusedmlp select`, drawn from its report alone."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox

from fusedmlp.reports.bench_plot import DOTS_PER_INCH, label_log_axis, label_ticks, png
from fusedmlp.reports.console import visible
from fusedmlp.reports.select_text import Record, conditions, held_out_scores
from fusedmlp.selection.scoring.quality import AUC, SHARES, show_error
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import duration

_BLUE, _ORANGE, _GREY = "#0072B2", "#D55E00", "#777777"
_MARKER_PIXELS = 6
_LABEL_OFFSETS = ((7, 3), (7, -10), (-7, 3), (-7, -10), (7, -3), (-7, -3))


def draw(report: Record) -> bytes:
    """A PNG of error against latency; of size against latency where quality was not measured."""
    metric = report["metric"]
    height = "error" if metric else "parameters"
    points = [one for one in report["candidates"] if one["median_us"] and one[height] is not None]
    figure = Figure(figsize=(9, 5.6), dpi=DOTS_PER_INCH, layout="constrained")
    if scores := held_out_scores(report):
        figure.set_figwidth(11.5)
        axes, beside = figure.subplots(1, 2, width_ratios=[2.6, 1])
        shrink = report.get("shrink")
        if shrink and shrink["labelled"] and (error := shrink["original"]["test_error"]):
            beside.axhline(error, ls="-.", color="black", label="the original, on test rows")
        _draw_scores(beside, scores, metric)
    else:
        axes = figure.subplots()

    def series(chosen: Sequence[Record], label: str, style: str, **look: Any) -> None:
        if chosen:
            times, values = [one["median_us"] for one in chosen], [one[height] for one in chosen]
            axes.plot(times, values, style, label=label, **look)

    points.sort(key=lambda one: one["median_us"])
    full = [one for one in points if one["comparable"] or not metric]
    short = [one for one in points if one not in full]
    for one in full:
        if one["spread"] is not None:
            axes.vlines(one["median_us"], min(one["errors"]), max(one["errors"]), color=_BLUE)
    series(short, "short run only", "o", color=_GREY, markerfacecolor="none")
    series(full, "median and range over seeds" if metric else "candidate", "o", color=_BLUE)
    front = [one for one in points if one["pareto"]]
    series(front, "Pareto front", "--", color=_BLUE, drawstyle="steps-post", linewidth=1)
    pick = [one for one in points if one["status"] == "chosen"]
    series(pick, "the pick", "*", color=_ORANGE, markersize=17)
    if limit := report["settings"]["max_latency_us"]:
        axes.axvline(limit, color=_ORANGE, linestyle=":", label="latency limit")
    least = min(min(one["errors"] or [1]) for one in points)
    if shrink := report.get("shrink"):
        # Without labels, errors are distances from the original, so it has only a latency.
        time, error = shrink["original"]["median_us"], shrink["original"]["error"]
        look: dict[str, Any] = {"color": "black", "label": "the original"}
        if shrink["labelled"] and error is not None:
            least = min(least, error)
            axes.plot(time, error, "D", **look) if time else axes.axhline(error, ls="-.", **look)
        elif time:
            axes.axvline(time, ls="-.", **look)

    axes.set_xscale("log")
    axes.margins(0.1)
    label_log_axis(axes.xaxis, duration)
    if metric:
        _scale_errors(axes, metric, least)
    else:
        axes.set_yscale("log")
        label_log_axis(axes.yaxis, "{:,.0f}".format)
    axes.set_xlabel("median latency of a call")
    axes.set_ylabel(f"validation {metric}" if metric else "parameters (quality was not measured)")
    axes.grid(alpha=0.25)
    axes.set_title(conditions(report), fontsize="small", parse_math=False)
    figure.suptitle(_title(report), weight="bold", parse_math=False)
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script the font lacks
        ConstrainedLayoutEngine().execute(figure)  # once, since it is most of the plot's time
        figure.set_layout_engine(None)
        _name_points(axes, [*pick, *(one for one in [*full, *short] if one not in pick)], height)
        return png(figure)


def _draw_scores(axes: Axes, scores: Mapping[str, Record], metric: str) -> None:
    """In a panel of their own: they are of other rows, and a constant is far from the rest."""
    for place, one in enumerate(scores.values()):
        colour, marker, size = (_GREY, "s", 6) if place else (_ORANGE, "*", 14)
        axes.vlines(place, *one["interval"], color=colour)
        axes.plot(place, one["error"], marker, color=colour, markersize=size)
        value, spot = show_error(one["error"], metric), (place, one["error"])
        text = axes.annotate(value, spot, (8, -3), textcoords="offset points", fontsize=7.5)
        text.set_bbox({"color": "white", "pad": 1})  # the original's line may run through it
    names = ["the pick", *(name.replace(" ", "\n") for name in list(scores)[1:])]
    axes.set_xticks(range(len(names)), names, fontsize="small")
    axes.set(xlim=(-0.4, len(names) - 0.2), ylabel=f"test {metric}")
    axes.set_title("against the baselines, with 95% intervals", fontsize="small")
    axes.grid(alpha=0.25, axis="y")
    _scale_errors(axes, metric, min(one["interval"][0] for one in scores.values()))


def _scale_errors(axes: Axes, metric: str, least: float) -> None:
    show = partial(show_error, metric=metric)
    if metric not in SHARES and least > 0:  # a log scale cannot show zero
        axes.set_yscale("log")
        label_log_axis(axes.yaxis, show)
        return
    low, high = axes.get_ylim()
    # From end to end at least half of the values' size, so that a gap of 1% looks like one.
    margin = max(abs(low + high) / 4 - (high - low), 0) / 2
    axes.set_ylim(low - margin, high + margin)
    label_ticks(axes.yaxis, show)
    if metric == AUC:
        axes.invert_yaxis()


def _title(report: Record) -> str:
    data = report["data"]
    if not data["rows"]:
        return f"{data['inputs']} inputs, {data['outputs']} outputs"
    title = f"{data['source']}  →  {', '.join(data['target_names'])}"
    title = visible(title)
    return title if len(title) <= 80 else f"{title[:40]} ... {title[-35:]}"


def _name_points(axes: Axes, points: Sequence[Record], height: str) -> None:
    """Each name takes the first place around its point that is free, or else is left out."""
    centres = axes.transData.transform([(one["median_us"], one[height]) for one in points])
    taken = [Bbox([centre - _MARKER_PIXELS, centre + _MARKER_PIXELS]) for centre in centres]
    for one in points:
        if one["spread"] is not None and one["comparable"]:
            ends = [(one["median_us"], end(one["errors"])) for end in (min, max)]
            taken.append(Bbox(axes.transData.transform(ends)).padded(1))
    if not _place_name(axes, points[0], height, taken):
        _place_name(axes, points[0], height, [])  # the pick is named in any case
    for one in points[1:]:
        _place_name(axes, one, height, taken)


def _place_name(axes: Axes, one: Record, height: str, taken: list[Bbox]) -> bool:
    for across, up in _LABEL_OFFSETS:
        text = axes.annotate(
            str(Shape(one["sizes"])),
            (one["median_us"], one[height]),
            (across, up),
            textcoords="offset points",
            ha="left" if across > 0 else "right",
            fontsize=7.5,
            weight="bold" if one["status"] == "chosen" else "normal",
            in_layout=False,
        )
        box = text.get_window_extent()
        inside = axes.bbox.x0 < box.x0 and box.x1 < axes.bbox.x1
        if inside and not box.count_overlaps(taken):
            taken.append(box)
            return True
        text.remove()
    return False
