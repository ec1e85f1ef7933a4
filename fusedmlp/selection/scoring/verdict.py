"""What the test rows say of the shipped model: its interval, its rivals, and its blind spots."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fusedmlp.data.table import listing
from fusedmlp.selection.scoring.baselines import CONSTANT
from fusedmlp.selection.scoring.quality import AUC, ERROR_RATE, MAE, Problem, answers_of, show_error
from fusedmlp.selection.scoring.sampling import Sample
from fusedmlp.wording import plural

_LEAST_WORTH = 30  # to compare two AUCs: about ten rows of the rarer class


def judge(
    problem: Problem, outputs: np.ndarray, rivals: Mapping[str, np.ndarray], notes: list[str]
) -> dict[str, Any]:
    """Fields of the report, from the model's and each baseline's outputs for the test rows.

    `useless` and `beaten` are sentences, where they are so.
    """
    rows, metric = problem.split.test, problem.metric
    baselines = {name: _scores(problem, theirs) for name, theirs in rivals.items()}
    test: dict[str, Any] = dict.fromkeys(["accuracy", "rmse", "max_error", "error", "interval"])
    if not math.isfinite(problem.grade(rows, outputs)[0]):
        why = "The model is useless: it overflows on test rows far outside the training range."
        return {"test": test, "baselines": baselines, "useless": why}
    test |= _scores(problem, outputs)

    own = problem.losses(rows, outputs)
    sample = Sample(problem, rows, own)
    comparable = problem.kind != AUC or sample.worth >= _LEAST_WORTH
    # Row by row, since a hard row is hard for both: two intervals can overlap and one still win.
    leads = {
        name: Sample(problem, rows, problem.losses(rows, theirs) - own).bootstrap()
        for name, theirs in rivals.items()
        if comparable and baselines[name]["error"] is not None
    }

    def against(name: str) -> str:
        theirs = show_error(baselines[name]["error"], metric)
        return f"test {metric} {show_error(test['error'], metric)} against {theirs}"

    beaten = [
        f"The {name.replace('_', '-')} baseline clearly beats the model ({against(name)})."
        for name, (_, high) in leads.items()
        if high < 0 and name != CONSTANT
    ]
    notes += beaten
    useless = None
    if problem.kind == AUC or (CONSTANT in leads and leads[CONSTANT][0] <= 0):
        guess = "the median" if problem.kind == MAE else "the mean"
        guess = "the most common class" if problem.data.classes else guess
        lag = f"does not clearly beat always answering {guess} ({against(CONSTANT)})"
        if not (test.get("auc") and test["auc_interval"][0] > 0.5):
            useless = f"The model is useless, as far as {plural(len(rows), 'test row')} can tell"
            useless += f": it {lag}."
        elif problem.kind != AUC:
            notes.append(
                f"The model ranks the rows better than chance (AUC {test['auc']:.3f}), though it "
                f"{lag}. Use its probabilities with a threshold of your own, and --metric auc."
            )
    if problem.split.units is not None and sample.few_units:
        notes.append("The test rows are from under five groups, so the interval is too narrow.")
    if problem.data.classes:
        test |= _by_class(problem, answers_of(outputs, problem.data.classes), notes)
    else:
        misses, unit = np.abs(outputs - problem.data.y[rows]), problem.scaling.output_scale
        rmse = np.sqrt(np.mean((misses / unit) ** 2, axis=0)) * unit
        test |= {"rmse": rmse.tolist(), "max_error": misses.max(axis=0).tolist()}
    sentences = {"useless": useless, "beaten": " ".join(beaten) or None}
    return {"test": test, "baselines": baselines, **sentences}


def _scores(problem: Problem, outputs: np.ndarray) -> dict[str, Any]:
    """JSON has no infinity, so the error of a model that overflowed is null."""
    rows = problem.split.test

    def measure(problem: Problem) -> tuple[Any, Any]:
        sample = Sample(problem, rows, problem.losses(rows, outputs))
        finite = math.isfinite(sample.mean)
        return (problem.error(sample.mean), sample.interval()) if finite else (None, None)

    scores = dict(zip(("error", "interval"), measure(problem), strict=True))
    for name, kind in (("accuracy", ERROR_RATE), ("auc", AUC)) if problem.data.classes else ():
        scores |= {name: None, f"{name}_interval": None}
        if kind != AUC or problem.can_rank(rows):
            error, (low, high) = measure(replace(problem, asked=kind))
            scores |= {name: 1 - error, f"{name}_interval": [1 - high, 1 - low]}
    return scores


def _by_class(problem: Problem, guesses: np.ndarray, notes: list[str]) -> dict[str, Any]:
    data, records = problem.data, []
    for place, (name, labels) in enumerate(zip(data.target_names, data.classes, strict=True)):
        truth, guess = data.y[problem.split.test, place], guesses[:, place]
        counted = (truth, guess, truth[truth == guess])
        counts = [np.bincount(one, minlength=len(labels)).tolist() for one in counted]
        never = []
        for label, rows, predicted, found in sorted(zip(labels, *counts, strict=True)):
            record = {"target": name, "class": label, "rows": rows, "predicted": predicted}
            records.append({**record, "recall": found / rows if rows else None})
            if rows and not predicted:
                never.append(label)
        if never:
            notes.append(
                f"Never predicted for {name!r}, though test rows have it: {listing(never)}."
            )
    recalls = [one["recall"] for one in records if one["rows"]]
    return {"balanced_accuracy": sum(recalls) / len(recalls), "by_class": records}
