"""The one definition of error, and running saved weights as a plain nn.Sequential."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax  # type: ignore[import-untyped, unused-ignore]
from torch import Tensor, nn

from fusedmlp.data.dataset import Dataset, blocks
from fusedmlp.data.splitting import Split
from fusedmlp.data.table import name_key
from fusedmlp.deployment.activations import Activations
from fusedmlp.deployment.scaling import Scaling, fit_scaling
from fusedmlp.errors import InputError
from fusedmlp.selection.scoring.ranking import misranked

ERROR_RATE, AUC, LOG_LOSS = "error rate", "AUC", "log loss"
RMSE, MAE, SCORE = "RMSE", "MAE", "score"
SHARES = (ERROR_RATE, AUC)  # as errors, between 0 and 1
# By task, what --metric takes. The first is the default.
_METRICS = {
    "classification": {"accuracy": ERROR_RATE, "auc": AUC, "log-loss": LOG_LOSS},
    "regression": {"rmse": RMSE, "mae": MAE},
}
_LEAST_LOG = math.log(np.finfo(np.float64).eps)  # as in scikit-learn's log_loss


@dataclass(frozen=True)
class Problem:
    """Everything that a trial needs to know about the data and the kind of network."""

    data: Dataset
    scaling: Scaling
    activations: Activations = field(default_factory=Activations)
    asked: str | None = None  # the metric, unless it is the task's default

    @classmethod
    def of(cls, data: Dataset, metric: Any = None) -> "Problem":
        problem = cls(data, fit_scaling(data, data.split.train))
        if metric is None:
            return problem
        known = {name.replace("-", ""): kind for name, kind in _METRICS[data.task].items()}
        kind = known.get(name_key(str(metric)).replace("-", ""))
        if kind is None:
            names = " or ".join(_METRICS[data.task])
            raise InputError(f"--metric must be {names} for {data.task}, not {metric!r:.40}")
        for part in ("validation", "test") if kind == AUC else ():
            if not problem.can_rank(getattr(data.split, part)):
                raise InputError(
                    f"--metric auc needs two classes among the {part} rows; they have one"
                )
        return problem if kind == problem.kind else replace(problem, asked=kind)

    @property
    def split(self) -> Split:
        return self.data.split

    @property
    def kind(self) -> str:
        return self.asked or (ERROR_RATE if self.data.classes else RMSE)

    @property
    def metric(self) -> str:
        # Targets in different units weigh alike only when each is divided by its deviation.
        return self.kind if self.data.classes or self.data.outputs == 1 else f"relative {self.kind}"

    def can_rank(self, rows: np.ndarray) -> bool:
        return bool(np.ptp(self.data.y[rows], axis=0).all())

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        """[rows, targets], of values or of places of classes."""
        if not self.data.classes:
            return outputs
        return np.stack([head.argmax(axis=1) for head in self._heads(outputs)], axis=1)

    def losses(self, rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """A value for each row, of whose mean `error` makes the metric."""
        if self.kind not in (AUC, LOG_LOSS):
            return self.row_losses(rows, self.answers(outputs))
        each = []
        for head, labels in zip(self._heads(outputs), self.data.y[rows].T, strict=True):
            logs = log_softmax(head, axis=1)
            if self.kind == AUC:
                each.append(misranked(logs, labels))
            else:
                each.append(-np.maximum(logs[np.arange(len(rows)), labels], _LEAST_LOG))
        return np.asarray(np.mean(each, axis=0))

    def row_losses(self, rows: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Each row's share of wrong labels, or its miss in deviations, squared for the RMSE."""
        if self.data.classes:
            return np.asarray((answers != self.data.y[rows]).mean(axis=1))
        with np.errstate(over="ignore"):
            misses = (answers - self.data.y[rows]) / self.scaling.output_scale
            return np.asarray((np.abs(misses) if self.kind == MAE else misses**2).mean(axis=1))

    def error(self, mean_loss: float) -> float:
        """In the metric. For the AUC it is 1 − AUC."""
        if self.kind == AUC:
            return float(np.clip(mean_loss, 0, 1))  # rounding may leave it just outside
        unit = (
            self.scaling.output_scale[0] if self.data.outputs == 1 and not self.data.classes else 1
        )
        return float((math.sqrt(mean_loss) if self.kind == RMSE else mean_loss) * unit)

    def training_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        heads = self.data.heads

        def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
            if len(heads) == 1:
                return nn.functional.cross_entropy(logits, labels[:, 0])
            pairs = zip(logits.split(list(heads), dim=1), labels.unbind(dim=1), strict=True)
            return torch.stack([nn.functional.cross_entropy(*pair) for pair in pairs]).mean()

        if heads:
            return cross_entropy
        return nn.functional.l1_loss if self.kind == MAE else nn.functional.mse_loss

    def _heads(self, outputs: np.ndarray) -> list[np.ndarray]:
        return np.split(outputs, np.cumsum(self.data.heads)[:-1], axis=1)


@dataclass(frozen=True)
class Quality:
    """`error` is in the problem's metric, and infinite if any output was not finite.

    `outputs` and the `answers` that follow from them are then None.
    """

    error: float
    loss: float  # breaks ties between equal error rates
    accuracy: float | None = None
    rmse: tuple[float, ...] | None = None  # for each target, in its own units
    max_error: tuple[float, ...] | None = None
    answers: np.ndarray | None = field(default=None, compare=False, repr=False)
    outputs: np.ndarray | None = field(default=None, compare=False, repr=False)

    @property
    def rank(self) -> tuple[float, float]:
        return self.error, self.loss


def show_error(error: float, metric: str) -> str:
    """Lower is better, so a user's score is held negated, and an AUC as 1 − AUC."""
    if metric == ERROR_RATE:
        return f"{error:.1%}"
    if metric == AUC:
        return f"{1 - error:.3f}"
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
    return grade(problem, rows, predicted if scaling is None else scaling.outputs(predicted))


def grade(problem: Problem, rows: np.ndarray, predicted: np.ndarray) -> Quality:
    """Score any model's outputs for these rows."""
    data = problem.data
    if not np.isfinite(predicted).all():
        return Quality(math.inf, math.inf)
    mean_loss, answers = float(problem.losses(rows, predicted).mean()), problem.answers(predicted)
    quality = Quality(problem.error(mean_loss), mean_loss, answers=answers, outputs=predicted)
    if data.classes:
        loss = problem.training_loss()(torch.from_numpy(predicted), torch.from_numpy(data.y[rows]))
        accuracy = 1 - float(problem.row_losses(rows, answers).mean())
        return replace(quality, loss=float(loss), accuracy=accuracy)
    deviation = problem.scaling.output_scale
    misses = np.abs(predicted - data.y[rows])
    rmse = np.sqrt(np.mean((misses / deviation) ** 2, axis=0)) * deviation
    return replace(quality, rmse=tuple(rmse.tolist()), max_error=tuple(misses.max(axis=0).tolist()))
