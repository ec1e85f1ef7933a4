"""A trial of `shrink`: a refitted or a fresh network learns to give the original's outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.data.dataset import blocks
from fusedmlp.deployment.activations import activation_module
from fusedmlp.deployment.model import plain_network
from fusedmlp.deployment.scaling import Weights
from fusedmlp.errors import InputError
from fusedmlp.kernels.activations import Sine
from fusedmlp.nn.fusing import fuse_quietly
from fusedmlp.nn.module import FusedMLP
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.shrinking.original import Original
from fusedmlp.selection.shrinking.plans import Plan
from fusedmlp.selection.shrinking.refit import refit
from fusedmlp.selection.trials.training import Outcome, Trainer, Trial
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


def prepare_lesson(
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
        activations = self.problem.activations
        start = self.lesson.starts.get(trial.shape) or _fresh(trial, activations.hidden)
        plain = plain_network(trial.shape, start, torch.float32, self.device, activations)
        fuse_quietly(plain)  # a layer too wide for the kernels is nothing for the user to mend
        return plain

    def loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        heads = self.problem.data.heads
        return class_loss(self.lesson.y[:REFIT_ROWS], heads) if heads else nn.functional.mse_loss

    def batches(self, trial: Trial) -> Iterator[tuple[Tensor, Tensor]]:
        x, y, size = self.lesson.x, self.lesson.y, self.recipe.batch_size
        generator = np.random.default_rng(trial.seed)
        for block in blocks(trial.steps, size * (x.shape[1] + y.shape[1])):
            steps = len(range(trial.steps)[block])
            rows = torch.from_numpy(generator.integers(len(x), size=(steps, size)))
            yield from zip(x[rows].to(self.device), y[rows].to(self.device), strict=True)


def _fresh(trial: Trial, hidden: str) -> Weights:
    activation = activation_module(hidden)
    init = {nn.ReLU: "looks_linear", Sine: "siren"}.get(type(activation), "he")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(trial.seed)
        return FusedMLP(trial.shape, activation=activation, init=init, device="cpu").state_dict()
