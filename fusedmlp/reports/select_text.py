"""The text of `fusedmlp select`, written from its report alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fusedmlp.data.splitting import RANDOM
from fusedmlp.data.table import listing
from fusedmlp.latency.records import Environment
from fusedmlp.reports.counting import say, show_table
from fusedmlp.selection.scoring.quality import AUC, ERROR_RATE, SHARES, show_error, show_spread
from fusedmlp.selection.study.smoothness import UNKNOWN
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import byte_size, duration, plural

Record = Mapping[str, Any]

_PLOT_COLUMNS, _PLOT_LINES = 56, 10


def print_report(report: Record) -> None:
    """With a model, the first line says so if it is useless, and the last ones give its score."""
    say(*filter(None, [report.get("useless")]), data_line(report), conditions(report))
    if (probe := report["probe"]) and probe["verdict"] != UNKNOWN:
        say(f"Smoothness: {probe['verdict']} ({probe['reason']}).")
    say("")
    _print_table(report)
    say(*_scatter(report), *report["notes"])
    if report["choice"]:
        say("", f"Pick: {report['reason']}", *_predict_line(report))
    if scores := held_out_scores(report):
        say(_test_line(report), "")
        _print_scores(scores, report["metric"])


def conditions(report: Record) -> str:
    settings, environment = report["settings"], Environment(**report["latency_environment"])
    paths = sorted({one["path"] for one in report["candidates"] if one["path"]})
    line = (
        f"{'CPU latency' if environment.device == 'cpu' else 'Latency'} of "
        f"{plural(settings['rows'], 'row')} in {settings['dtype']} on "
        f"{environment.describe_hardware()}"
    )
    if len(paths) == 1:
        line += f" (path: {paths[0]})"
    return line + (f", from {settings['profile']}" if settings["profile"] else "")


def data_line(report: Record) -> str:
    data = report["data"]
    inputs = plural(data["inputs"], "input")
    if not data["rows"]:
        return f"No data: {inputs}, {plural(data['outputs'], 'output')}"
    kind = f"{data['outputs']:,} classes" if report["classes"] else "regression"
    split = ", ".join(f"{rows:,} {name}" for name, rows in data["split"].items())
    split += "" if data["split_method"] == RANDOM else f"; {data['split_method']}"
    if len(data["columns"]) != data["inputs"]:
        inputs += f" from {plural(len(data['columns']), 'column')}"
    return (
        f"{data['source']}: {plural(data['rows'], 'row')} ({split}), {inputs}, "
        f"target {listing(data['target_names'])} ({kind})"
    )


def _print_table(report: Record) -> None:
    metric, candidates = report["metric"], report["candidates"]
    several_paths = len({one["path"] for one in candidates if one["path"]}) > 1
    columns = {
        " ": lambda one: _mark(one).strip("·"),
        "shape": lambda one: str(Shape(one["sizes"])),
        ">params": lambda one: f"{one['parameters']:,}",
        ">median": lambda one: _or_dash(duration, one["median_us"]),
        ">p99": lambda one: _or_dash(duration, one["p99_us"]),
    }
    if several_paths:
        columns["path"] = lambda one: one["path"] or "-"
    if report["settings"]["max_memory_bytes"] or not metric:
        columns[">memory"] = lambda one: _or_dash(byte_size, one["memory_bytes"])
    if metric:
        columns |= {
            f">{metric}": lambda one: _or_dash(lambda v: show_error(v, metric), one["error"]),
            ">spread": lambda one: _or_dash(lambda v: show_spread(v, metric), one["spread"]),
            ">trained": lambda one: _or_dash(duration, 1e6 * one["training_seconds"] or None),
        }
    if any(one["steps"] for one in candidates):
        columns[">steps"] = lambda one: _or_dash("{:,}".format, one["steps"])
    columns["outcome"] = _outcome
    by_speed = sorted(candidates, key=lambda one: one["median_us"] or math.inf)
    show_table(list(columns), [[cell(one) for cell in columns.values()] for one in by_speed])
    if any(one["errors"] for one in candidates):
        marks = "> the pick, * the Pareto front."
        say(f"{marks} The {metric} is the validation median over seeds.", "")


def _mark(one: Record) -> str:
    return ">" if one["status"] == "chosen" else "*" if one["pareto"] else "·"


def _or_dash(show: Any, value: float | None) -> str:
    return "-" if value is None else str(show(value))


def _outcome(one: Record) -> str:
    status = one["status"]
    if status == "chosen":
        return status
    return f"{status}: {one['reason']}" if status == "untried" else str(one["reason"])


def _predict_line(report: Record) -> list[str]:
    choice, rows = report["choice"], report["settings"]["rows"]
    if not (one_row := choice.get("predict_row_us")):
        return []
    line = f"End to end: `predict` takes {duration(one_row)} for one raw row"
    if rows > 1 and choice["predict_us"]:
        line += f" and {duration(choice['predict_us'])} for a DataFrame of {rows:,}"
    return [f"{line}; the model alone, {duration(choice['median_us'])} for {plural(rows, 'row')}."]


def _test_line(report: Record) -> str:
    test, data = report["choice"]["test"], report["data"]
    if test["accuracy"] is not None:
        balanced = f"{test['balanced_accuracy']:.1%} averaged over the classes"
        scores = f"accuracy {test['accuracy']:.1%} ({balanced})"
    else:
        names = [f"{name!r} " for name in data["target_names"]] if data["outputs"] > 1 else [""]
        scores = "; ".join(
            f"{name}RMSE {show_error(rmse, '')}, maximum error {show_error(worst, '')}"
            for name, rmse, worst in zip(names, test["rmse"], test["max_error"], strict=True)
        )
    rows = plural(data["split"]["test"], "row")
    return f"Test: {scores}, in {report['model']['dtype']}, on {rows} that the choice never saw."


def held_out_scores(report: Record) -> dict[str, Record]:
    """Of the pick and the baselines, by name. Empty unless the pick was scored."""
    if not (choice := report["choice"]) or not choice["test"] or choice["test"]["error"] is None:
        return {}
    scores = {str(Shape(choice["sizes"])): choice["test"], **report["baselines"]}
    return {name.replace("_", " "): one for name, one in scores.items() if one["error"] is not None}


def _print_scores(scores: Mapping[str, Record], metric: str) -> None:
    """An error rate is shown as accuracy, as in the line above it."""
    flipped = metric == ERROR_RATE
    ranked = metric != AUC and all(one.get("auc") is not None for one in scores.values())
    rows = []
    for name, one in scores.items():
        values = [one["error"], *sorted(one["interval"], reverse=metric in SHARES)]
        value, *ends = (show_error(1 - each if flipped else each, metric) for each in values)
        rows.append([name, value, " to ".join(ends), f"{one['auc']:.3f}" if ranked else ""])
    title = f">test {'accuracy' if flipped else metric}"
    show_table(["model", title, "95% interval", ">AUC" if ranked else ""], rows)


def _scatter(report: Record) -> list[str]:
    points = [one for one in report["candidates"] if one["comparable"]]
    points.sort(key=lambda one: "·*>".index(_mark(one)))  # in a shared cell the last one shows
    if len(points) < 3 or len({one["error"] for one in points}) == 1:
        return []
    errors, times = [one["error"] for one in points], [one["median_us"] for one in points]
    canvas = [[" "] * _PLOT_COLUMNS for _ in range(_PLOT_LINES)]
    places = zip(points, _places(errors, _PLOT_LINES), _places(times, _PLOT_COLUMNS), strict=True)
    for one, height, column in places:
        canvas[height][column] = _mark(one).replace("·", "o")
    labels = [""] * _PLOT_LINES
    labels[0], labels[-1] = (show_error(end(errors), report["metric"]) for end in (min, max))
    margin = max(map(len, [*labels, report["metric"]]))
    lines = [
        f"{label:>{margin}} |{''.join(row)}".rstrip()
        for label, row in zip(labels, canvas, strict=True)
    ][:: 1 if report["metric"] == AUC else -1]  # the highest value on top
    fastest, slowest = duration(min(times)), duration(max(times))
    caption = "latency, log scale".center(_PLOT_COLUMNS - len(fastest) - len(slowest))
    axis = [f"{'':{margin}} +{'-' * _PLOT_COLUMNS}", f"{'':{margin}}  {fastest}{caption}{slowest}"]
    return [report["metric"].rjust(margin), *lines, *axis, ""]


def _places(values: Sequence[float], cells: int) -> list[int]:
    if min(values) > 0:
        values = [math.log(value) for value in values]
    low, span = min(values), max(values) - min(values)
    return [round((value - low) / span * (cells - 1)) if span else 0 for value in values]
