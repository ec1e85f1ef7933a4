"""The text of `fusedmlp shrink`, written from its report alone."""

import math

from fusedmlp.reports.counting import say, show_table
from fusedmlp.reports.select_text import Record, conditions, data_line
from fusedmlp.selection.scoring.quality import show_error
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import percent
from fusedmlp.wording import duration, plural


def print_report(report: Record) -> None:
    warnings = dict.fromkeys(filter(None, [report["shrink"]["warning"], report["useless"]]))
    say(*warnings, data_line(report), conditions(report), "")
    _print_table(report)
    say(*report["notes"])
    if choice := report["choice"]:
        say("", f"Pick: {report['reason']}", _gain(report))
        if choice["test"]["error"] is not None:
            say(_test_line(report))


def _print_table(report: Record) -> None:
    metric, original = report["metric"], report["shrink"]["original"]

    def row(one: Record) -> list[str]:
        errors = (one.get("refit_error"), one["error"])
        chosen, scored = one.get("status") == "chosen", one["error"] is not None
        return [
            ">" if chosen else "",
            one.get("cut", "original"),
            str(Shape(one["sizes"])) if one["sizes"] else one["source"],
            f"{one['parameters']:,}",
            percent(one["parameters"], original["parameters"]),
            "-" if one["median_us"] is None else duration(one["median_us"]),
            *("-" if error is None else show_error(error, metric) for error in errors),
            "" if scored else one.get("reason", ""),
        ]

    ranked = sorted(report["candidates"], key=lambda one: _or_infinity(one["error"]))
    show_table(
        ["", "cut", "shape", ">params", ">size", ">latency", ">after refit", f">{metric}", ""],
        map(row, [original, *ranked]),
    )
    against = "the labels" if report["shrink"]["labelled"] else "the original's answers"
    legend = "> the pick. " if report["choice"] else ""
    say(f"{legend}The {metric} is against {against}, on validation rows.", "")


def _or_infinity(error: float | None) -> float:
    return math.inf if error is None else error


def _gain(report: Record) -> str:
    shrink = report["shrink"]
    share = percent(report["choice"]["parameters"], shrink["original"]["parameters"])
    speed = f", and runs {shrink['speedup']:.2g}× as fast" if shrink["speedup"] else ""
    return f"It has {share} of the original's parameters{speed}."


def _test_line(report: Record) -> str:
    shrink, metric = report["shrink"], report["metric"]
    original, facts = shrink["original"], []
    own = show_error(report["choice"]["test"]["error"], metric)
    if shrink["test_accuracy"] is not None:
        accuracies = shrink["test_accuracy"], original["test_accuracy"] or 0
        facts.append("accuracy {:.1%}, against the original's {:.1%}".format(*accuracies))
    elif shrink["labelled"]:
        theirs = show_error(_or_infinity(original["test_error"]), metric)
        facts.append(f"{metric} {own}, against the original's {theirs}")
    elif shrink["agreement"] is None:
        facts.append(f"{metric} {own} from the original's outputs")
    if shrink["agreement"] is not None:
        facts.append(f"the same class as the original in {shrink['agreement']:.1%}")
    rows = plural(report["data"]["split"]["test"], "row")
    return f"Test, on {rows} that neither the fit nor the choice saw: {'; '.join(facts)}."
