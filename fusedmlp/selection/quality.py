"""The one definition of error, and running saved weights as a plain nn.Sequential."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.selection.dataset import Dataset, Split, blocks
from fusedmlp.selection.scaling import Scaling, Weights, fit_scaling
from fusedmlp.shapes.shape import Shape

ERROR_RATE = "error rate"
SCORE = "score"


@dataclass(frozen=True)
class Problem:
    """Everything that a trial needs to know about the data."""

    data: Dataset
    split: Split
    scaling: Scaling

    @classmethod
    def of(cls, data: Dataset, seed: int) -> "Problem":
        split = data.split(seed)
        return cls(data, split, fit_scaling(data, split.train))

    @property
    def metric(self) -> str:
        if self.data.classes:
            return ERROR_RATE
        # Targets in different units weigh alike only when each is divided by its deviation.
        return "RMSE" if self.data.outputs == 1 else "relative RMSE"


@dataclass(frozen=True)
class Quality:
    """`error` is in the problem's metric, and infinite if any output was not finite."""

    error: float
    loss: float  # breaks ties between equal error rates
    accuracy: float | None = None
    rmse: tuple[float, ...] | None = None  # for each target, in its own units
    max_error: tuple[float, ...] | None = None

    @property
    def rank(self) -> tuple[float, float]:
        return self.error, self.loss


def show_error(error: float, metric: str) -> str:
    """Inside the selector lower is better, so a user's score is held negated."""
    if metric == ERROR_RATE:
        return f"{error:.1%}"
    return f"{-error:.4g}" if metric == SCORE else f"{error:.3g}"


def show_spread(spread: float, metric: str) -> str:
    return f"{spread:.1%}" if metric == ERROR_RATE else f"{spread:.2g}"


def assess(
    problem: Problem,
    rows: np.ndarray,
    model: nn.Sequential,
    scaling: Scaling | None,
) -> Quality:
    """Score `model` on raw rows, with `scaling` around it unless that is folded in."""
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
        return _classified(torch.from_numpy(predicted), torch.from_numpy(data.y[rows]), data.heads)
    deviation = problem.scaling.output_scale
    misses = np.abs(predicted - data.y[rows])
    relative = np.sqrt(np.mean((misses / deviation) ** 2, axis=0))
    loss, rmse = float(np.mean(relative**2)), (relative * deviation).tolist()
    error = rmse[0] if data.outputs == 1 else math.sqrt(loss)
    return Quality(error, loss, None, tuple(rmse), tuple(misses.max(axis=0).tolist()))


def _classified(logits: Tensor, labels: Tensor, heads: tuple[int, ...]) -> Quality:
    guesses = torch.stack([head.argmax(dim=1) for head in logits.split(list(heads), dim=1)], dim=1)
    error = int((guesses != labels).sum()) / labels.numel()
    return Quality(error, float(loss_function(heads)(logits, labels)), 1 - error)


def loss_function(heads: tuple[int, ...]) -> Callable[[Tensor, Tensor], Tensor]:
    def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        if len(heads) == 1:
            return nn.functional.cross_entropy(logits, labels[:, 0])
        pairs = zip(logits.split(list(heads), dim=1), labels.unbind(dim=1), strict=True)
        return torch.stack([nn.functional.cross_entropy(*pair) for pair in pairs]).mean()

    return cross_entropy if heads else nn.functional.mse_loss


def plain_network(
    shape: Shape, weights: Weights, dtype: torch.dtype, device: torch.device
) -> nn.Sequential:
    """What a user without this package would build."""
    layers: list[nn.Module] = []
    for layer in shape.layers:
        layers += [nn.Linear(layer.inputs, layer.outputs, device="meta"), nn.ReLU()]
    model = nn.Sequential(*layers[:-1])
    own = {name: tensor.to(device, dtype, copy=True) for name, tensor in weights.items()}
    model.load_state_dict(own, assign=True)
    return model.eval()
