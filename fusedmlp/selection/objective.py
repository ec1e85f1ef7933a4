"""What a search is for: how its shapes get their scores. The pipeline does all the rest."""

import hashlib
import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedmlp.deployment.activations import Activations
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.request import Request
from fusedmlp.selection.scoring.baselines import baseline_answers
from fusedmlp.selection.scoring.quality import SCORE, Problem
from fusedmlp.selection.shipping import Shipment
from fusedmlp.selection.study.smoothness import Probe, probe_smoothness
from fusedmlp.selection.trials.evaluation import Evaluate, evaluate_shapes
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.runners import open_runner
from fusedmlp.selection.trials.search import Search, Standing
from fusedmlp.selection.trials.training import Trainer
from fusedmlp.shapes.shape import Shape


@dataclass(frozen=True)
class Objective:
    """By itself it scores nothing, and the largest shape that fits is the pick."""

    inputs: int
    outputs: int
    problem: Problem | None

    @property
    def metric(self) -> str | None:
        return None

    @property
    def activations(self) -> Activations:
        return Activations() if self.problem is None else self.problem.activations

    def identity(self) -> dict[str, Any]:
        """What must not change between a run and its resumption, beside the options."""
        return {
            "data": self.problem and self.problem.data.digest(),
            "metric": self.problem and self.problem.asked,
            "evaluate": None,
            "inputs": self.inputs,
            "outputs": self.outputs,
        }

    def probe(self) -> Probe | None:
        problem = self.problem
        return None if problem is None else probe_smoothness(problem.data, problem.split.train)

    def score(
        self, shapes: Sequence[Shape], request: Request, journal: Journal, deadline: Deadline
    ) -> dict[Shape, Standing]:
        return {}

    def amend(self, report: dict[str, Any], shipment: Shipment | None) -> None:
        """Add to the report before it is saved."""


@dataclass(frozen=True)
class Evaluation(Objective):
    """The user's own function scores each shape."""

    evaluate: Evaluate

    @property
    def metric(self) -> str:
        return SCORE

    def identity(self) -> dict[str, Any]:
        """A function is known by its name and text. What it reads from elsewhere cannot be seen."""
        function = getattr(self.evaluate, "func", self.evaluate)  # functools.partial
        text = getattr(function, "__qualname__", type(function).__qualname__)
        with suppress(OSError, TypeError):
            text += inspect.getsource(function)
        return {**super().identity(), "evaluate": hashlib.sha256(text.encode()).hexdigest()}

    def score(
        self, shapes: Sequence[Shape], request: Request, journal: Journal, deadline: Deadline
    ) -> dict[Shape, Standing]:
        return evaluate_shapes(self.evaluate, shapes, journal, deadline, request.progress)


@dataclass(frozen=True)
class Training(Objective):
    """Each shape is trained on the problem, and the pick is shipped."""

    problem: Problem

    @property
    def metric(self) -> str:
        return self.problem.metric

    def trainer(self, request: Request) -> Trainer:
        deployment = request.deployment
        return Trainer(self.problem, request.recipe, deployment.device, deployment.dtype)

    def baselines(
        self, request: Request, deadline: Deadline, notes: list[str]
    ) -> dict[str, np.ndarray]:
        """What other kinds of model output for the test rows."""
        request.progress("Baselines", 0, 1)
        answers = baseline_answers(self.problem, request.recipe.seed, deadline, notes)
        request.progress("Baselines", 1, 1)
        return answers

    def score(
        self, shapes: Sequence[Shape], request: Request, journal: Journal, deadline: Deadline
    ) -> dict[Shape, Standing]:
        trainer = self.trainer(request)
        search = Search(
            shapes,
            trainer,
            journal,
            own=request.space.shapes,
            limit=request.error_limit,
            fastest=request.pick == "fastest",
        )
        # Ray starts only now, so that it cannot disturb the latencies.
        with open_runner(trainer, request.ray) as runner:
            return search.run(runner, deadline, request.progress)
