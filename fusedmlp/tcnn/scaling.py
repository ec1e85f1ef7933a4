"""The loss scale, which keeps the small gradients of a mean from vanishing in fp16.

Tensors enter a call's half-precision work and leave it. Between those two borders, gradients are
larger by a factor. A pass with `create_graph` makes borders of its own, so that the pass through
its results is scaled in turn.
"""

from typing import Any

import torch
from torch import Tensor

from fusedmlp import compat


class LossScale:
    """For one call."""

    def __init__(self, scale: float) -> None:
        self.scale = float(scale)
        self._chosen: dict[int, Tensor] = {}  # by backward pass

    def enter(self, tensor: Tensor) -> Tensor:
        return _Border.apply(self, False, tensor) if self._applies(tensor) else tensor

    def leave(self, tensor: Tensor) -> Tensor:
        return _Border.apply(self, True, tensor) if self._applies(tensor) else tensor

    def _applies(self, tensor: Tensor) -> bool:
        return self.scale != 1 and tensor.requires_grad and torch.is_grad_enabled()

    def scaled(self, gradient: Tensor) -> Tensor:
        return self.enter(gradient) * self._factor(gradient)

    def unscaled(self, gradient: Tensor) -> Tensor:
        return gradient if self.scale == 1 else self.leave(gradient / self._factor(gradient))

    def _factor(self, gradient: Tensor) -> Tensor | float:
        """With `create_graph`, it lifts the gradient that arrives first no higher than 1.

        What this pass multiplies by, the next one's directions are divided by. An eikonal loss
        starts from ones here, and its directions are what is small.
        """
        if not torch.is_grad_enabled() or not compat.is_plain(gradient) or not gradient.numel():
            return self.scale
        if (current := compat.backward_pass()) not in self._chosen:
            largest = gradient.detach().abs().max().float().nan_to_num(1)
            self._chosen[current] = largest.log2().neg().floor().exp2().clamp(1, self.scale)
        return self._chosen[current]


class _Border(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scale: LossScale, leaving: bool, tensor: Tensor) -> Tensor:
        ctx.scale, ctx.cross = scale, LossScale.scaled if leaving else LossScale.unscaled
        ctx.set_materialize_grads(False)
        return tensor.detach()  # unlike a view, it may be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        return None, None, compat.hidden_from_dynamo(ctx.cross)(ctx.scale, gradient)
