"""The one definition of error, and running saved weights as a plain nn.Sequential."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.data.dataset import Dataset, blocks
from fusedmlp.data.splitting import Split
from fusedmlp.deployment.activations import Activations
from fusedmlp.deployment.scaling import Scaling, fit_scaling

ERROR_RATE = "error rate"
SCORE = "score"


@dataclass(frozen=True)
class Problem:
    """Everything that a trial needs to know about the data and the kind of network."""

    data: Dataset
    scaling: Scaling
    activations: Activations = field(default_factory=Activations)

    @classmethod
    def of(cls, data: Dataset) -> "Problem":
        return cls(data, fit_scaling(data, data.split.train))

    @property
    def split(self) -> Split:
        return self.data.split

    @property
    def metric(self) -> str:
        if self.data.classes:
            return ERROR_RATE
        # Targets in different units weigh alike only when each is divided by its deviation.
        return "RMSE" if self.data.outputs == 1 else "relative RMSE"

    def row_losses(self, rows: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Each row's share of wrong labels, or its mean square miss in standard deviations."""
        if self.data.classes:
            return np.asarray((answers != self.data.y[rows]).mean(axis=1))
        with np.errstate(over="ignore"):
            misses = (answers - self.data.y[rows]) / self.scaling.output_scale
            return np.asarray((misses**2).mean(axis=1))

    def error(self, mean_loss: float) -> float:
        """In the metric."""
        if self.data.classes:
            return float(mean_loss)
        unit = self.scaling.output_scale[0] if self.data.outputs == 1 else 1
        return float(math.sqrt(mean_loss) * unit)


@dataclass(frozen=True)
class Quality:
    """`error` is in the problem's metric, and infinite if any output was not finite.

    `answers` is then None; otherwise it is [rows, targets], of values or of places of classes.
    """

    error: float
    loss: float  # breaks ties between equal error rates
    accuracy: float | None = None
    rmse: tuple[float, ...] | None = None  # for each target, in its own units
    max_error: tuple[float, ...] | None = None
    answers: np.ndarray | None = field(default=None, compare=False, repr=False)

    @property
    def rank(self) -> tuple[float, float]:
        return self.error, self.loss


def show_error(error: float, metric: str) -> str:
    """Inside the selector lower is better, so a user's score is held negated."""
    if metric == ERROR_RATE:
        return f"{error:.1%}"
    if metric == SCORE:
        return f"{-error:.4g}"
    return f"{error:,.0f}" if 999.5 <= error < 1e9 else f"{error:.3g}"


def show_spread(spread: float, metric: str) -> str:
    if metric == ERROR_RATE:
        return f"{spread:.1%}"
    return f"{spread:,.0f}" if 99.5 <= spread < 1e9 else f"{spread:.2g}"


def assess(
    problem: Problem,
    rows: np.ndarray,
    model: nn.Sequential,
    scaling: Scaling | None,
) -> Quality:
    """Score `model` on encoded rows, with `scaling` around it unless that is folded in."""
    data, weight = problem.data, next(model.parameters())
    widest = max(max(parameter.shape) for parameter in model.parameters())
    predicted = np.empty((len(rows), data.outputs))
    for block in blocks(len(rows), widest):
        x = data.x[rows[block]]
        x = torch.from_numpy(x if scaling is None else scaling.inputs(x)).to(weight)
        with torch.no_grad():
            predicted[block] = model(x).cpu().double().numpy()
    if not np.isfinite(predicted).all():
        return Quality(math.inf, math.inf)
    if scaling is not None:
        predicted = scaling.outputs(predicted)
    if data.classes:
        heads = np.split(predicted, np.cumsum(data.heads)[:-1], axis=1)
        guesses = np.stack([head.argmax(axis=1) for head in heads], axis=1)
        error = problem.error(problem.row_losses(rows, guesses).mean())
        loss = loss_function(data.heads)(
            torch.from_numpy(predicted), torch.from_numpy(data.y[rows])
        )
        return Quality(error, float(loss), 1 - error, answers=guesses)
    deviation = problem.scaling.output_scale
    misses = np.abs(predicted - data.y[rows])
    mean_loss = float(problem.row_losses(rows, predicted).mean())
    rmse = np.sqrt(np.mean((misses / deviation) ** 2, axis=0)) * deviation
    each = tuple(rmse.tolist()), tuple(misses.max(axis=0).tolist())
    return Quality(problem.error(mean_loss), mean_loss, None, *each, predicted)


def loss_function(heads: tuple[int, ...]) -> Callable[[Tensor, Tensor], Tensor]:
    def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        if len(heads) == 1:
            return nn.functional.cross_entropy(logits, labels[:, 0])
        pairs = zip(logits.split(list(heads), dim=1), labels.unbind(dim=1), strict=True)
        return torch.stack([nn.functional.cross_entropy(*pair) for pair in pairs]).mean()

    return cross_entropy if heads else nn.functional.mse_loss
