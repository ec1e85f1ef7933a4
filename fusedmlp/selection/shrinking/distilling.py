"""The objective of `shrink`: a refitted or a fresh network learns the original's outputs."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.deployment.model import plain_network
from fusedmlp.deployment.scaling import Weights
from fusedmlp.errors import InputError
from fusedmlp.nn.fusing import fuse_quietly
from fusedmlp.selection.candidates import Space
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.objective import Standings, Training
from fusedmlp.selection.request import Request
from fusedmlp.selection.scoring.baselines import constant_answers
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.settings import Limits, Recipe
from fusedmlp.selection.shipping import Shipment
from fusedmlp.selection.shrinking.original import Original
from fusedmlp.selection.shrinking.plans import Budget, Plan, Timer, plans_for, plans_meeting
from fusedmlp.selection.shrinking.refit import refit
from fusedmlp.selection.shrinking.task import Task
from fusedmlp.selection.trials.training import Outcome, Trainer, Trial, build_network
from fusedmlp.shapes.shape import Shape

REFIT_ROWS = 6144
_MOST_VALUES = 2**26  # of the inputs and outputs that are kept to learn from
_SCORE_WEIGHT = 0.1  # of the squared error, beside the divergence; it beat either loss alone


@dataclass(frozen=True)
class Lesson:
    """Scaled inputs, the original's scaled outputs for them, and any refitted weights."""

    x: Tensor
    y: Tensor
    starts: Mapping[Shape, Weights]


def _prepare_lesson(
    original: Original, problem: Problem, plans: Sequence[Plan], recipe: Recipe
) -> Lesson:
    """From the training rows alone, and never from their labels."""
    data, generator = problem.data, np.random.default_rng(recipe.seed)
    most = min(recipe.steps * recipe.batch_size, _MOST_VALUES // (data.inputs + data.outputs))
    x = data.x[generator.permutation(problem.split.train)[: max(most, REFIT_ROWS)]]
    # The original answers for any input, so points between two rows make up for too few of them.
    first, second = x[generator.integers(len(x), size=(2, max(REFIT_ROWS - len(x), 0)))]
    between = first + generator.random((len(first), 1), dtype=np.float32) * (second - first)
    real, x = len(x), np.concatenate([x, between])
    inputs = torch.from_numpy(problem.scaling.inputs(x)).float()
    outputs = torch.from_numpy(problem.scaling.targets(original.teacher(x))).float()
    finite = outputs.isfinite().all(dim=1)
    if not finite[:real].all():
        raise InputError(f"{original.source} overflows on the rows of {data.source}")
    inputs, outputs, starts = inputs[finite], outputs[finite], {}
    if original.chain:
        with torch.autocast("cpu", enabled=False):
            scaled = original.chain.inside(problem.scaling).network(torch.float32)
            refitted = refit(scaled, inputs[:REFIT_ROWS], plans)
        starts = dict(zip((plan.shape for plan in plans), refitted, strict=True))
    return Lesson(inputs, outputs, starts)


def class_loss(scores: Tensor, heads: Sequence[int]) -> Callable[[Tensor, Tensor], Tensor]:
    """The divergence of softened probabilities, which spends the units on the likely classes.

    The temperature is the spread of the original's `scores`, so their scale does not matter. A
    little squared error keeps the scores themselves, which probabilities fix only up to a shift.
    """
    sizes = list(heads)
    spreads = [float(one.std(dim=1, correction=0).mean()) or 1.0 for one in scores.split(sizes, 1)]

    def of_head(own: Tensor, taught: Tensor, temperature: float) -> Tensor:
        own, taught = own / temperature, taught / temperature
        logs = own.log_softmax(dim=1), taught.log_softmax(dim=1)
        divergence = nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
        return divergence + _SCORE_WEIGHT * nn.functional.mse_loss(own, taught)

    def loss(own: Tensor, taught: Tensor) -> Tensor:
        parts = map(of_head, own.split(sizes, 1), taught.split(sizes, 1), spreads)
        return torch.stack(list(parts)).mean()

    return loss


@dataclass(frozen=True)
class Distiller(Trainer):
    lesson: Lesson

    def train(self, trial: Trial, deadline: Deadline) -> Outcome | None:
        """A full run never ends worse than its refit. A short one may, or rates would tie."""
        outcome, start = super().train(trial, deadline), self.lesson.starts.get(trial.shape)
        if outcome is None or outcome.failure or not start or trial.steps < self.recipe.steps:
            return outcome
        own = {name: tensor.contiguous() for name, tensor in start.items()}
        refitted = replace(self.score(trial.shape, own), seconds=outcome.seconds)
        return refitted if refitted.rank < outcome.rank else outcome

    def usual_rate(self, shape: Shape) -> float:
        """Where the search starts. At widths 432 and 640 the best were 1 to 3 over the width."""
        if shape not in self.lesson.starts:
            return super().usual_rate(shape)
        return min(3e-3, 2 / max(shape.sizes[1:-1]))

    def network(self, trial: Trial) -> nn.Sequential:
        kind = self.problem.activations
        if not (start := self.lesson.starts.get(trial.shape)):
            start = build_network(trial.shape, trial.seed, hidden=kind.hidden).state_dict()
        plain = plain_network(trial.shape, start, torch.float32, self.device, kind)
        fuse_quietly(plain)  # a layer too wide for the kernels is nothing for the user to mend
        return plain

    def loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        heads = self.problem.data.heads
        return class_loss(self.lesson.y[:REFIT_ROWS], heads) if heads else nn.functional.mse_loss

    def draw(self, generator: np.random.Generator, size: tuple[int, int]) -> Sequence[np.ndarray]:
        rows = generator.integers(len(self.lesson.x), size=size)
        return self.lesson.x.numpy()[rows], self.lesson.y.numpy()[rows]


class Distilling(Training):
    """It reports the original beside the models made from it."""

    def __init__(self, request: Request, original: Original, task: Task, budget: Budget) -> None:
        self.original, self.task, self.budget = original, task, budget
        self.timer = Timer(original, task.problem.data.x, request)
        request.progress("Refitting", 0, 1)
        if budget.latency_us is None:
            plans = plans_for(original, budget.parameters or 0)
        else:
            plans = plans_meeting(original, budget.latency_us, self.timer)
        self.lesson = _prepare_lesson(original, task.problem, plans, request.recipe)
        request.progress("Refitting", 1, 1)
        self.cuts = {plan.shape: plan.name for plan in plans}
        space = Space(params=budget.parameters, shapes=tuple(self.cuts))
        limits = Limits(median_us=budget.latency_us)
        super().__init__(replace(request, space=space, limits=limits), task.problem)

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

    @cached_property
    def trainer(self) -> Distiller:
        at = self.request.deployment
        return Distiller(self.problem, self.request.recipe, at.device, at.dtype, self.lesson)

    def baselines(self, deadline: Deadline) -> dict[str, np.ndarray]:
        return constant_answers(self.problem)

    def deliver(self, report: dict[str, Any], standings: Standings) -> Shipment | None:
        shipment, choice = super().deliver(report, standings), report["choice"]
        original, task, problem, split = self.original, self.task, self.problem, self.problem.split
        exact = replace(self.trainer, deployed_dtype="float32")
        for one in filter(None, [*report["candidates"], choice]):
            start = self.lesson.starts.get(shape := Shape(one["sizes"]))
            refitted = _finite(exact.score(shape, start).error) if start else None
            one |= {"cut": self.cuts[shape], "refit_error": refitted}

        latency, own = self.timer.beside(Shape(choice["sizes"]) if choice else original.smallest)
        if speedup := choice and _finite(latency / own):
            # The machine may be busier now than when the candidates were timed, so use the ratio.
            latency = round(speedup * choice["median_us"], 3)
        seen, unseen = (original.teacher(problem.data.x[r]) for r in (split.validation, split.test))
        truth = None if task.truth is None else task.truth[split.test]
        theirs, ours = task.classes(unseen), task.classes(shipment.outputs) if shipment else None
        report["shrink"] = {
            "original": {
                "source": original.source,
                "sizes": original.chain and original.chain.shape.sizes,
                "parameters": original.parameters,
                "median_us": _finite(latency),
                "error": _finite(problem.grade(split.validation, seen)[0]),
                "test_error": _finite(problem.grade(split.test, unseen)[0]),
                "test_accuracy": _agreement(theirs, truth),
            },
            "warm_start": original.chain is not None,
            "budget": asdict(self.budget),
            "labelled": task.labelled,
            "warning": task.warning,
            "speedup": speedup,
            "test_accuracy": _agreement(ours, truth),
            "agreement": _agreement(ours, theirs),
        }
        if task.useless:
            report |= {"useless": task.warning, "beats_constant": False}
        return shipment


def _agreement(first: np.ndarray | None, second: np.ndarray | None) -> float | None:
    return None if first is None or second is None else 1 - float(np.mean(first != second))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
