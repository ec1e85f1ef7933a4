"""The objective of `shrink`, which reports the original beside the models made from it."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from fusedmlp.deployment.model import plain_network
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.objective import Training
from fusedmlp.selection.request import Request
from fusedmlp.selection.scoring.baselines import constant_answers
from fusedmlp.selection.scoring.quality import Quality, assess, grade
from fusedmlp.selection.shipping import Shipment
from fusedmlp.selection.shrinking.distilling import Distiller, Lesson
from fusedmlp.selection.shrinking.original import Original
from fusedmlp.selection.shrinking.plans import Budget, Plan
from fusedmlp.selection.shrinking.task import Task, threshold
from fusedmlp.selection.shrinking.timed import Timer
from fusedmlp.shapes.shape import Shape


@dataclass(frozen=True, kw_only=True)
class Distilling(Training):
    original: Original
    task: Task
    budget: Budget
    plans: Sequence[Plan]
    lesson: Lesson
    timer: Timer
    device: torch.device

    def identity(self) -> dict[str, Any]:
        identity, data = super().identity(), self.problem.data
        if (chain := self.original.chain) is None:  # then it is known only by its answers
            return {**identity, "original": hashlib.sha256(self.lesson.y.numpy().data).hexdigest()}
        if not (self.task.labelled or data.classes):
            # Saved runs know such targets by the chain's float64 outputs, not a module's own.
            identity["data"] = replace(data, y=chain.outputs(data.x)).digest()
        return {**identity, "original": chain.digest()}

    def probe(self) -> None:
        return None

    def trainer(self, request: Request) -> Distiller:
        dtype = request.deployment.dtype
        return Distiller(self.problem, request.recipe, self.device, dtype, self.lesson)

    def baselines(
        self, request: Request, deadline: Deadline, notes: list[str]
    ) -> dict[str, np.ndarray]:
        return constant_answers(self.problem)

    def amend(self, report: dict[str, Any], shipment: Shipment | None) -> None:
        original, task, problem = self.original, self.task, self.task.problem
        names = {plan.shape: plan.name for plan in self.plans}
        for one in filter(None, [*report["candidates"], report["choice"]]):
            shape = Shape(one["sizes"])
            one |= {"cut": names[shape], "refit_error": None}
            if start := self.lesson.starts.get(shape):
                small = plain_network(shape, start, torch.float32, self.device, problem.activations)
                refitted = assess(problem, problem.split.validation, small, problem.scaling)
                one["refit_error"] = _finite(refitted.error)

        validation, test = (
            grade(problem, rows, original.teacher(problem.data.x[rows]))
            for rows in (problem.split.validation, problem.split.test)
        )
        latency, own = self.timer.beside(shipment.shape if shipment else original.smallest)
        speedup = None
        if shipment and (speedup := _finite(latency / own)):
            # The machine may be busier now than when the candidates were timed, so use the ratio.
            latency = round(speedup * report["choice"]["median_us"], 3)
        report["shrink"] = {
            "original": {
                "source": original.source,
                "sizes": original.chain and original.chain.shape.sizes,
                "parameters": original.parameters,
                "median_us": _finite(latency),
                "error": _finite(validation.error),
                "test_error": _finite(test.error),
                "test_accuracy": self._accuracy(test),
            },
            "warm_start": original.chain is not None,
            "budget": asdict(self.budget),
            "labelled": task.labelled,
            "warning": task.warning,
            "speedup": speedup,
            "test_accuracy": shipment and self._accuracy(shipment.test),
            "agreement": shipment and self._agreement(test, shipment.test),
        }
        if task.useless:
            report |= {"useless": task.warning, "beats_constant": False}

    def _classes(self, quality: Quality) -> np.ndarray | None:
        if quality.answers is None or self.task.positive is None:
            return quality.answers if self.task.problem.data.classes else None
        return quality.answers[:, 0] > threshold(self.original.activations)

    def _accuracy(self, quality: Quality) -> float | None:
        """On the test rows' own labels."""
        positive, classes = self.task.positive, self._classes(quality)
        if positive is None or classes is None:
            return quality.accuracy if self.task.labelled else None
        return float(np.mean(classes == positive[self.task.problem.split.test]))

    def _agreement(self, first: Quality, second: Quality) -> float | None:
        a, b = self._classes(first), self._classes(second)
        return None if a is None or b is None else float(np.mean(a == b))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
