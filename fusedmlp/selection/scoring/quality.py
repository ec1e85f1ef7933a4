"""The one definition of error."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax  # type: ignore[import-untyped, unused-ignore]
from torch import Tensor, nn

from fusedmlp.data.dataset import Dataset, Label, blocks
from fusedmlp.data.splitting import Split
from fusedmlp.data.table import name_key
from fusedmlp.deployment.activations import Activations
from fusedmlp.deployment.scaling import Scaling, fit_scaling
from fusedmlp.errors import InputError

Classes = tuple[tuple[Label, ...], ...]  # for each target; none for regression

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

    def outputs(self, model: nn.Module, rows: np.ndarray, scaling: Scaling | None) -> np.ndarray:
        """With `scaling` around the model, unless that is folded in."""
        weight = next(model.parameters())
        widest = max(max(parameter.shape) for parameter in model.parameters())
        outputs = np.empty((len(rows), self.data.outputs))
        for block in blocks(len(rows), widest):
            x = self.data.x[rows[block]]
            x = torch.from_numpy(x if scaling is None else scaling.inputs(x)).to(weight)
            with torch.no_grad():
                outputs[block] = model(x).cpu().double().numpy()
        return outputs if scaling is None else scaling.outputs(outputs)

    def grade(self, rows: np.ndarray, outputs: np.ndarray) -> tuple[float, float]:
        """The error, and a loss that breaks ties. Both are infinite if any output is not finite."""
        if not np.isfinite(outputs).all():
            return math.inf, math.inf
        error = self.error(loss := float(self.losses(rows, outputs).mean()))
        if self.data.classes:
            loss = float(self.training_loss()(*map(torch.from_numpy, (outputs, self.data.y[rows]))))
        return error, loss

    def validate(self, model: nn.Module, scaling: Scaling) -> tuple[float, float]:
        rows = self.split.validation
        return self.grade(rows, self.outputs(model, rows, scaling))

    def losses(self, rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """A value for each row, of whose mean `error` makes the metric."""
        classes, each = self.data.classes, []
        if self.kind not in (AUC, LOG_LOSS):
            return self.row_losses(rows, answers_of(outputs, classes))
        for head, labels in zip(_heads(outputs, classes), self.data.y[rows].T, strict=True):
            logs = log_softmax(head, axis=1)
            if self.kind == AUC:
                each.append(_misranked(logs, labels))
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
        in_own_units = self.data.outputs == 1 and not self.data.classes
        unit = self.scaling.output_scale[0] if in_own_units else 1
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


def answers_of(outputs: np.ndarray, classes: Classes) -> np.ndarray:
    """[rows, targets], of values or of places of classes."""
    if not classes:
        return outputs
    return np.stack([head.argmax(axis=1) for head in _heads(outputs, classes)], axis=1)


def _heads(outputs: np.ndarray, classes: Classes) -> list[np.ndarray]:
    return np.split(outputs, np.cumsum([len(head) for head in classes])[:-1], axis=1)


def _misranked(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A value for each row, whose mean is 1 − AUC and whose mean's variance is DeLong's.

    `scores` is [rows, classes]. Each class that occurs is ranked against the rest, and all weigh
    alike. At least two must occur.
    """
    total, classes = np.zeros(len(labels)), np.unique(labels)
    for label in classes:
        inside = labels == label
        own, others = scores[inside, label], scores[~inside, label]
        wrong = _share_above(own, others)
        total += (mean := wrong.mean())
        total[inside] += (wrong - mean) / inside.mean()
        total[~inside] += (_share_above(-others, -own) - mean) / (1 - inside.mean())
    return total / len(classes)


def _share_above(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of the others, for each value. A tie counts half."""
    ordered = np.sort(others)
    below = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return 1 - below / (2 * len(others))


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
