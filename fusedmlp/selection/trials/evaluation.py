"""Scoring shapes with the user's own function, in place of training."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedmlp.data.reading.objects import as_array
from fusedmlp.errors import InputError
from fusedmlp.selection.deadline import Deadline, Progress, now
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.search import Standing
from fusedmlp.selection.trials.training import DIVERGED, Outcome, Trial
from fusedmlp.shapes.shape import Shape

Evaluate = Callable[[Shape], Any]


def evaluate_shapes(
    evaluate: Evaluate,
    shapes: Sequence[Shape],
    journal: Journal,
    deadline: Deadline,
    progress: Progress,
) -> dict[Shape, Standing]:
    standings: dict[Shape, Standing] = {}
    raised: list[Exception] = []
    for done, shape in enumerate(shapes):
        progress("Evaluating", done, len(shapes))
        outcomes = _saved(shape, journal)
        if not outcomes and deadline.passed:
            standings[shape] = Standing(untried="not evaluated")
            continue
        if not outcomes:
            started = now()
            try:
                result = evaluate(shape)
            except Exception as error:  # one shape may be too much for it; not saved, so retried
                raised.append(error)
                standings[shape] = Standing(failure=f"evaluate raised {error!r:.200}")
                continue
            outcomes = _outcomes(result, now() - started)
            # The first is written last, so that it marks the whole as finished.
            for place, outcome in reversed(list(enumerate(outcomes))):
                journal.save_trial(_trial(shape, place), outcome)
        seconds = sum(outcome.seconds for outcome in outcomes)
        if any(outcome.failure for outcome in outcomes):
            standings[shape] = Standing(seconds=seconds, failure=f"{DIVERGED}: no finite score")
        else:
            standings[shape] = Standing(tuple(outcomes), seconds=seconds)
    progress("Evaluating", len(shapes), len(shapes))
    if raised and len(raised) == len(shapes):  # a fault in the function: its author needs to see it
        raise raised[0]
    return standings


def _trial(shape: Shape, place: int) -> Trial:
    return Trial(shape, learning_rate=0, steps=0, seed=place)


def _saved(shape: Shape, journal: Journal) -> list[Outcome]:
    outcomes: list[Outcome] = []
    while outcome := journal.load_trial(_trial(shape, len(outcomes))):
        outcomes.append(outcome)
    return outcomes


def _outcomes(result: Any, seconds: float) -> list[Outcome]:
    scores = as_array(result, "the result of evaluate")
    if scores.dtype.kind not in "iuf" or scores.ndim > 1 or scores.size == 0:
        raise InputError(
            f"evaluate must return a score, or a list with one for each seed, not {result!r:.40}"
        )
    each = seconds / scores.size
    return [
        Outcome(-score, -score, each)
        if math.isfinite(score)
        else Outcome(math.inf, math.inf, each, failure=DIVERGED)
        for score in np.ravel(scores).astype(float).tolist()
    ]
