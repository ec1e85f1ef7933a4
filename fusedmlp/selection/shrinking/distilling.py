"""A trial of `shrink`: a refitted network learns to give the original's outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

import fusedmlp
from fusedmlp.data.dataset import blocks
from fusedmlp.errors import InputError
from fusedmlp.selection.quality import Problem, plain_network
from fusedmlp.selection.scaling import Weights
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.shrinking.original import Original
from fusedmlp.selection.shrinking.plans import Plan
from fusedmlp.selection.shrinking.refit import refit
from fusedmlp.selection.training import Trainer, Trial
from fusedmlp.shapes.shape import Shape

REFIT_ROWS = 6144
_MOST_VALUES = 2**26  # of the inputs and outputs that are kept to learn from


@dataclass(frozen=True)
class Lesson:
    """Scaled inputs, the original's scaled outputs for them, and each shape's first weights."""

    x: Tensor
    y: Tensor
    starts: Mapping[Shape, Weights]


def prepare_lesson(
    original: Original,
    problem: Problem,
    plans: Sequence[Plan],
    recipe: Recipe,
    device: torch.device,
) -> Lesson:
    """From the training rows alone, and never from their labels."""
    data, generator = problem.data, np.random.default_rng(recipe.seed)
    most = min(recipe.steps * recipe.batch_size, _MOST_VALUES // (data.inputs + data.outputs))
    rows = generator.permutation(problem.split.train)[: max(most, REFIT_ROWS)]
    x = problem.scaling.inputs(data.x[rows]).astype(np.float32)
    # The original answers for any input, so points between two rows make up for too few of them.
    first, second = x[generator.integers(len(x), size=(2, max(REFIT_ROWS - len(x), 0)))]
    between = first + generator.random((len(first), 1), dtype=np.float32) * (second - first)
    inputs = torch.from_numpy(np.concatenate([x, between]))

    scaled = original.inside(problem.scaling)
    teacher = scaled.network(torch.float32, device)
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        parts = blocks(len(inputs), max(original.shape.sizes))
        outputs = torch.cat([teacher(inputs[part].to(device)).cpu() for part in parts])
        if not outputs.isfinite().all():
            raise InputError(f"{original.source} overflows on the rows of {data.source}")
        starts = refit(teacher.cpu(), inputs[:REFIT_ROWS], plans)
    return Lesson(inputs, outputs, dict(zip((plan.shape for plan in plans), starts, strict=True)))


@dataclass(frozen=True)
class Distiller(Trainer):
    lesson: Lesson

    def usual_rate(self, shape: Shape) -> float:
        """Low, so as not to undo the refit; the search climbs. At width 1,024 it went up to 27×."""
        return min(3e-3, 0.3 / max(shape.sizes[1:-1]))

    def network(self, trial: Trial) -> nn.Sequential:
        start, activations = self.lesson.starts[trial.shape], self.problem.activations
        plain = plain_network(trial.shape, start, torch.float32, self.device, activations)
        return fusedmlp.fuse(plain)

    def loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        return nn.functional.mse_loss

    def batches(self, trial: Trial) -> Iterator[tuple[Tensor, Tensor]]:
        x, y, size = self.lesson.x, self.lesson.y, self.recipe.batch_size
        generator = np.random.default_rng(trial.seed)
        for block in blocks(trial.steps, size * (x.shape[1] + y.shape[1])):
            steps = len(range(trial.steps)[block])
            rows = torch.from_numpy(generator.integers(len(x), size=(steps, size)))
            yield from zip(x[rows].to(self.device), y[rows].to(self.device), strict=True)
