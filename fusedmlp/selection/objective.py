"""What a search is for: how its shapes get their scores. The pipeline does all the rest."""

import hashlib
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from fusedmlp.data.reading.objects import as_array
from fusedmlp.errors import InputError
from fusedmlp.selection.deadline import Deadline, now
from fusedmlp.selection.request import Request
from fusedmlp.selection.scoring.baselines import baseline_answers
from fusedmlp.selection.scoring.quality import SCORE, Problem, show_error
from fusedmlp.selection.scoring.verdict import judge
from fusedmlp.selection.shipping import Shipment, ship
from fusedmlp.selection.study.smoothness import Probe, probe_smoothness
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.search import Search, Standing
from fusedmlp.selection.trials.training import DIVERGED, Outcome, Trainer, Trial
from fusedmlp.shapes.shape import Shape

Evaluate = Callable[[Shape], Any]
Standings = dict[Shape, Standing]

_BASELINE_SHARE = 0.15  # of what is left of a time budget that also has to pay for training


@dataclass
class Objective:
    """By itself it scores nothing, and the largest shape that fits is the pick."""

    request: Request
    problem: Problem | None

    def __post_init__(self) -> None:
        self.notes: list[str] = []  # for the report: all that was left out or guessed
        if self.problem is not None:
            asked, self.request = self.request.recipe, self.request.fitted_to(self.problem.data)
            self.notes += self.problem.data.notes
            if (size := self.request.recipe.batch_size) < asked.batch_size:
                rows = f"{len(self.problem.split.train):,} training rows"
                self.notes.append(f"Used batches of {size:,} rows, since there are only {rows}.")
        self.request.space.check_own_shapes()

    @property
    def metric(self) -> str | None:
        return None

    def identity(self) -> dict[str, Any]:
        """What must not change between a run and its resumption, beside the options."""
        return {
            "data": self.problem and self.problem.data.digest(),
            "metric": self.problem and self.problem.asked,
            "evaluate": None,
            "inputs": self.request.space.ends[0],
            "outputs": self.request.space.ends[1],
        }

    def probe(self) -> Probe | None:
        problem = self.problem
        return None if problem is None else probe_smoothness(problem.data, problem.split.train)

    def score(self, shapes: Sequence[Shape], journal: Journal, deadline: Deadline) -> Standings:
        return {}

    def deliver(self, report: dict[str, Any], standings: Standings) -> Shipment | None:
        """The files of the report's choice, if there are any. Their fields join the report."""
        return None


@dataclass
class Evaluation(Objective):
    """The user's own function scores each shape."""

    evaluate: Evaluate
    metric = SCORE

    def identity(self) -> dict[str, Any]:
        """A function is known by its name and text. What it reads from elsewhere cannot be seen."""
        function = getattr(self.evaluate, "func", self.evaluate)  # functools.partial
        text = getattr(function, "__qualname__", type(function).__qualname__)
        with suppress(OSError, TypeError):
            text += inspect.getsource(function)
        return {**super().identity(), "evaluate": hashlib.sha256(text.encode()).hexdigest()}

    def score(self, shapes: Sequence[Shape], journal: Journal, deadline: Deadline) -> Standings:
        standings: Standings = {}
        raised: list[Exception] = []
        for done, shape in enumerate(shapes):
            self.request.progress("Evaluating", done, len(shapes))
            trial = partial(Trial, shape, 0, 0)  # of each seed, with no learning rate and no steps
            outcomes: list[Outcome] = []
            while saved := journal.load_trial(trial(len(outcomes))):
                outcomes.append(saved)
            if not outcomes and deadline.passed:
                standings[shape] = Standing(untried="not evaluated")
                continue
            if not outcomes:
                started = now()
                try:
                    result = self.evaluate(shape)
                except Exception as error:  # one shape may be too much; not saved, so retried
                    raised.append(error)
                    standings[shape] = Standing(failure=f"evaluate raised {error!r:.200}")
                    continue
                outcomes = _outcomes(result, now() - started)
                # The first is written last, so that it marks the whole as finished.
                for seed, outcome in reversed(list(enumerate(outcomes))):
                    journal.save_trial(trial(seed), outcome)
            seconds = sum(outcome.seconds for outcome in outcomes)
            if any(outcome.failure for outcome in outcomes):
                standings[shape] = Standing(seconds=seconds, failure=f"{DIVERGED}: no finite score")
            else:
                standings[shape] = Standing(tuple(outcomes), seconds=seconds)
        self.request.progress("Evaluating", len(shapes), len(shapes))
        if raised and len(raised) == len(shapes):  # a fault in the function, for its author to see
            raise raised[0]
        return standings


def _outcomes(result: Any, seconds: float) -> list[Outcome]:
    scores = as_array(result, "the result of evaluate")
    if scores.dtype.kind not in "iuf" or scores.ndim > 1 or scores.size == 0:
        raise InputError(
            f"evaluate must return a score, or a list with one for each seed, not {result!r:.40}"
        )
    each = seconds / scores.size
    return [
        Outcome(-score, -score, each) if math.isfinite(score) else Outcome.failed(DIVERGED, each)
        for score in np.ravel(scores).astype(float).tolist()
    ]


@dataclass
class Training(Objective):
    """Each shape is trained on the problem, and the pick is shipped."""

    problem: Problem

    @property
    def metric(self) -> str:
        return self.problem.metric

    @cached_property
    def trainer(self) -> Trainer:
        deployment = self.request.deployment
        return Trainer(self.problem, self.request.recipe, deployment.device, deployment.dtype)

    def baselines(self, deadline: Deadline) -> dict[str, np.ndarray]:
        """What other kinds of model output for the test rows."""
        self.request.progress("Baselines", 0, 1)
        answers = baseline_answers(self.problem, self.request.recipe.seed, deadline, self.notes)
        self.request.progress("Baselines", 1, 1)
        return answers

    def score(self, shapes: Sequence[Shape], journal: Journal, deadline: Deadline) -> Standings:
        self._rivals = self.baselines(deadline.share(_BASELINE_SHARE))
        return Search(shapes, self.trainer, journal, self.request).run(deadline)

    def deliver(self, report: dict[str, Any], standings: Standings) -> Shipment | None:
        if (choice := report["choice"]) is None:
            return None
        problem, limit, shape = self.problem, self.request.error_limit, Shape(choice["sizes"])
        weights = min(standings[shape].outcomes, key=lambda outcome: outcome.rank).weights
        assert weights is not None
        if choice["steps"] * self.request.recipe.batch_size < 3 * len(problem.split.train):
            self.notes.append("Training saw each row under 3 times; more --steps may do better.")
        shipment = ship(self.trainer, shape, weights, limit, self.notes)
        if limit < (error := problem.grade(problem.split.test, shipment.outputs)[0]) < math.inf:
            shown = show_error(error, problem.metric)
            self.notes.append(
                f"The quality limit holds on validation rows, but not on test rows: {shown}."
            )
        verdict = judge(problem, shipment.outputs, self._rivals, self.notes)
        choice["test"] = verdict.pop("test")
        report.update(verdict, beats_constant=verdict["useless"] is None, model=shipment.record)
        return shipment
