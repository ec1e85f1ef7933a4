"""The optimizer that every candidate gets: Adam, its schedule, and muP's rates."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fusedmlp.shapes.shape import Shape

MUP_BASE_WIDTH = 32
_WARM_UP = 0.05
_ALIGNMENT = 16  # elements; kernels read aligned weights fastest
_USUAL_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}


class FlatAdam:
    """Adam over one buffer for each learning rate, of which the parameters become views.

    A deep, narrow network has a hundred tiny tensors, and visiting each took a third of a step.
    With muP, weights that read a hidden layer learn at a rate inverse to its width.
    """

    def __init__(self, model: nn.Sequential, rate: float, *, mup: bool) -> None:
        groups: dict[float, list[Tensor]] = {}
        for place, layer in enumerate(one for one in model if isinstance(one, nn.Linear)):
            factor = MUP_BASE_WIDTH / layer.in_features if mup and place else 1
            groups.setdefault(rate * factor, []).append(layer.weight)
            groups.setdefault(rate, []).append(layer.bias)
        self._buffers = {own_rate: _Buffer(group) for own_rate, group in groups.items()}
        self._parameters = [parameter for group in groups.values() for parameter in group]

    def step(self, losses: Iterable[Tensor], rate_share: float = 1) -> None:
        """On the sum of the losses, of which only one is in memory at a time."""
        gradients: Sequence[Tensor] = ()
        for loss in losses:
            own = torch.autograd.grad(loss, self._parameters)
            gradients = [a + b for a, b in zip(gradients, own, strict=True)] if gradients else own
        for rate, buffer in self._buffers.items():
            buffer.update(gradients[: buffer.count], rate * rate_share)
            gradients = gradients[buffer.count :]


class _Buffer:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.count = len(parameters)
        self._gaps = [p.new_zeros(-p.numel() % _ALIGNMENT) for p in parameters]
        self._values = self._join([parameter.detach() for parameter in parameters])
        self._mean, self._square = torch.zeros_like(self._values), torch.zeros_like(self._values)
        self._steps = self._values.new_zeros(())
        start = 0
        for parameter, gap in zip(parameters, self._gaps, strict=True):
            parameter.data = self._values[start : start + parameter.numel()].view_as(parameter)
            start += parameter.numel() + len(gap)

    def update(self, gradients: Sequence[Tensor], rate: float) -> None:
        # The function, since the class imports torch's compiler: seconds of a short time budget.
        adam(
            [self._values],
            [self._join(gradients)],
            [self._mean],
            [self._square],
            [],
            [self._steps],
            lr=rate,
            fused=True,
            **_USUAL_ADAM,
        )

    def _join(self, tensors: Sequence[Tensor]) -> Tensor:
        pairs = zip(tensors, self._gaps, strict=True)
        return torch.cat([part for tensor, gap in pairs for part in (tensor.flatten(), gap)])


def schedule(step: int, steps: int) -> float:
    """A linear warm-up, then a cosine towards zero. Steps count from 1."""
    warm = math.ceil(_WARM_UP * steps)
    if step <= warm:
        return step / warm
    return (1 + math.cos(math.pi * (step - warm) / (steps - warm + 1))) / 2


def usual_learning_rate(shape: Shape) -> float:
    """Where the search starts: near the best rates on exp(x₁+x₂) from 65 to 20,000 parameters."""
    return min(0.03, max(0.1, 4 / max(shape.sizes[1:-1])) / shape.depth)
