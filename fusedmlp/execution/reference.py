"""The one forward pass in PyTorch's own operations: the fallback, and the kernels' measure."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedmlp import compat
from fusedmlp.execution.activations import apply
from fusedmlp.kernels.chain import (
    OPERANDS,
    Activation,
    Add,
    Affine,
    Call,
    Gain,
    Layer,
    Mask,
    Norm,
    Offset,
    Plus,
    Skip,
    Times,
)

# Stands for RMSNorm's `eps=None`, which PyTorch settles by the dtype of each call.
DEFAULT_EPS = -1.0


class Reference:
    """Takes parameters in the order of `Chain.parameters`. torch.compile can trace all of it."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        # `Chain.by_layer` of the parameters' indices, without the caches that Dynamo stops at.
        self._layers: list[tuple[Layer, dict[str, int], bool]] = []
        self.members, count = layers[0].members, 0
        for layer in layers:
            index = {role: count + offset for offset, role in enumerate(layer.shapes)}
            only_relu = len(layer.steps) == 1 and layer.activation.name == "relu"
            self._layers.append((layer, index, only_relu))
            count += len(index)

    def __call__(
        self,
        x: Tensor,
        parameters: Sequence[Tensor],
        *,
        in_place: bool = False,
        pre_activations: list[Tensor] | None = None,
    ) -> Tensor:
        """`pre_activations` gets each activation's argument, or the result of a layer with none."""
        skip: Any = None
        rows = None
        if self.members:
            rows, (x, parameters) = x.shape[:-1], self._by_member(x, parameters)
        for layer, index, only_relu in self._layers:
            bias = parameters[index["bias"]] if layer.bias else None
            if rows is None:
                x = F.linear(x, parameters[index["weight"]], bias)
            else:
                weight = parameters[index["weight"]]
                weight = weight if layer.transposed else weight.mT
                x = torch.bmm(x, weight) if bias is None else torch.baddbmm(bias, x, weight)
            if only_relu and pre_activations is None:  # the loop would show in a small call's time
                x = x.relu_() if in_place else x.relu()
                continue
            pre_activation = None
            for step in layer.steps:
                if isinstance(step, Activation):
                    pre_activation, x = x, apply(step, x)
                elif isinstance(step, Norm):
                    x = _normalised(step, x, {role: parameters[index[role]] for role in index})
                elif isinstance(step, Affine):
                    x = _affine(step, x, {role: parameters[index[role]] for role in index})
                elif isinstance(step, (Times, Mask, Gain)):
                    x = x * (step.by if isinstance(step, Gain) else parameters[index[step.kind]])
                elif isinstance(step, (Plus, Offset)):
                    x = x + (step.by if isinstance(step, Offset) else parameters[index[step.kind]])
                elif isinstance(step, Skip):
                    skip = x
                elif isinstance(step, Add):
                    x = x + skip
                else:
                    raise TypeError(f"unknown step {step!r}")
            if pre_activations is not None:
                pre_activations.append(x if pre_activation is None else pre_activation)
            del pre_activation  # or it would live through the next product
        return x if rows is None or rows == x.shape[:-1] else x.view(*rows, x.size(-1))

    def _by_member(self, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """All with three axes, of which the first is the member's."""
        members, rows, found = parameters[0].size(0), x.shape[:-1], list(parameters)
        laid_out = len(rows) == 2 and rows[0] == members

        def shared_out(each: Tensor) -> Tensor:
            whole = each.expand(*rows, each.size(-1) if each.dim() else 1)
            return whole.flatten(0, -2).unflatten(0, (members, -1))

        for _, index, _ in self._layers:
            for role, at in index.items():
                if role in OPERANDS:
                    found[at] = found[at] if laid_out else shared_out(found[at])
                elif role != "weight":
                    found[at] = found[at].unsqueeze(-2)
        return x if laid_out else shared_out(x), found

    def weights(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """As [outputs, inputs]. Of an ensemble, the first member's."""
        found = [parameters[index["weight"]] for _, index, _ in self._layers]
        if not self.members:
            return found
        pairs = zip(self._layers, found, strict=True)
        return [(each.mT if layer.transposed else each)[0] for (layer, _, _), each in pairs]

    def like_kernels(self, call: Call, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """In the autocast state that `call` stands for, whatever the present one is."""
        casts = call.parameter_dtype != call.dtype or x.dtype != call.dtype
        if not (casts or compat.any_autocast()):  # a race must not charge PyTorch for the context
            return self(x, parameters)
        dtype = call.dtype if casts else None
        with torch.autocast(x.device.type, dtype, casts, cache_enabled=False):
            return self(x, parameters).to(call.output_dtype)


def _affine(step: Affine, x: Tensor, own: dict[str, Tensor]) -> Tensor:
    if step.eps is None:
        x = x * own["scale"] if step.scale else x
        return x + own["shift"] if step.shift else x
    rows, statistics = x.reshape(-1, x.size(-1)), (own["mean"].detach(), own["variance"].detach())
    y = F.batch_norm(rows, *statistics, own.get("scale"), own.get("shift"), False, 0.0, step.eps)
    return y.view(x.shape)


def _normalised(norm: Norm, x: Tensor, own: dict[str, Tensor]) -> Tensor:
    if own["weight"].dim() > 2 and (norm.scale or norm.shift):  # each member has its own
        y = _normalised(Norm(norm.name, norm.eps, False), x, {"weight": own["weight"]})
        return _affine(Affine(norm.scale, norm.shift), y, own).to(y.dtype)
    if norm.name == "layer":
        return F.layer_norm(x, [x.size(-1)], own.get("scale"), own.get("shift"), norm.eps)
    eps = None if norm.eps == DEFAULT_EPS else norm.eps
    y = F.rms_norm(x, [x.size(-1)], own.get("scale"), eps)
    return y + own["shift"] if norm.shift else y
