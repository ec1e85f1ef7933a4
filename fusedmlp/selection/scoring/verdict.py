"""What the test rows say of the shipped model: its interval, its rivals, and its blind spots."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusedmlp.data.table import listing
from fusedmlp.selection.scoring.baselines import CONSTANT
from fusedmlp.selection.scoring.quality import Problem, Quality, show_error
from fusedmlp.selection.scoring.sampling import FEWEST_UNITS, Sample, unit_of_each
from fusedmlp.wording import plural


@dataclass(frozen=True)
class Verdict:
    """`test` and `baselines` are as report.json has them. `useless` is a sentence, if it is so."""

    test: dict[str, Any]
    baselines: dict[str, dict[str, Any]]
    useless: str | None
    notes: list[str] = field(default_factory=list)


def judge(problem: Problem, quality: Quality, rivals: Mapping[str, np.ndarray]) -> Verdict:
    """`rivals` holds each baseline's answers on the test rows."""
    rows, metric = problem.split.test, problem.metric
    baselines = {name: _scores(problem, answers) for name, answers in rivals.items()}
    test = {"accuracy": quality.accuracy, "rmse": quality.rmse, "max_error": quality.max_error}
    if quality.answers is None or not math.isfinite(quality.error):
        why = "The model is useless: it overflows on test rows far outside the training range."
        return Verdict(dict.fromkeys([*test, "error", "interval"]), baselines, why)
    test |= _scores(problem, quality.answers)

    own = problem.row_losses(rows, quality.answers)
    # Row by row, since a hard row is hard for both: two intervals can overlap and one still win.
    leads = {
        name: Sample(problem, rows, problem.row_losses(rows, answers) - own).bootstrap()
        for name, answers in rivals.items()
        if baselines[name]["error"] is not None
    }

    def against(name: str) -> str:
        theirs = show_error(baselines[name]["error"], metric)
        return f"test {metric} {show_error(quality.error, metric)} against {theirs}"

    useless = None
    if CONSTANT in leads and leads[CONSTANT][0] <= 0:
        guess = "the most common class" if problem.data.classes else "the mean"
        useless = (
            f"The model is useless, as far as {plural(len(rows), 'test row')} can tell: it does "
            f"not clearly beat always answering {guess} ({against(CONSTANT)})."
        )
    notes = [
        f"The {name.replace('_', '-')} baseline clearly beats the model ({against(name)})."
        for name, (_, high) in leads.items()
        if high < 0 and name != CONSTANT
    ]
    if problem.split.units is not None and unit_of_each(problem, rows).max() + 1 < FEWEST_UNITS:
        notes.append("The test rows are from under five groups, so the interval is too narrow.")
    if problem.data.classes:
        test |= _by_class(problem, quality.answers, notes)
    return Verdict(test, baselines, useless, notes)


def _scores(problem: Problem, answers: np.ndarray) -> dict[str, Any]:
    """JSON has no infinity, so the error of a model that overflowed is null."""
    sample = Sample(problem, problem.split.test, problem.row_losses(problem.split.test, answers))
    if not math.isfinite(sample.mean):
        return {"error": None, "interval": None}
    error, (low, high) = problem.error(sample.mean), sample.interval()
    scores = {"error": error, "interval": [low, high]}
    if problem.data.classes:
        scores |= {"accuracy": 1 - error, "accuracy_interval": [1 - high, 1 - low]}
    return scores


def _by_class(problem: Problem, guesses: np.ndarray, notes: list[str]) -> dict[str, Any]:
    from sklearn.metrics import multilabel_confusion_matrix

    data, records = problem.data, []
    for place, (name, labels) in enumerate(zip(data.target_names, data.classes, strict=True)):
        truth = data.y[problem.split.test, place]
        tables = multilabel_confusion_matrix(truth, guesses[:, place], labels=range(len(labels)))
        never = []
        for label, ((_, wrongly), (missed, found)) in sorted(
            zip(labels, tables.tolist(), strict=True)
        ):
            rows = missed + found
            counts = {"rows": rows, "predicted": wrongly + found}
            recall = found / rows if rows else None
            records.append({"target": name, "class": label, **counts, "recall": recall})
            never += [label] * bool(rows and not counts["predicted"])
        if never:
            notes.append(
                f"Never predicted for {name!r}, though test rows have it: {listing(never)}."
            )
    recalls = [one["recall"] for one in records if one["rows"]]
    return {"balanced_accuracy": sum(recalls) / len(recalls), "by_class": records}
