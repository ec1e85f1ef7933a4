"""The one forward pass in PyTorch's own operations: the fallback, and the kernels' measure."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedmlp import compat
from fusedmlp.execution.activations import apply
from fusedmlp.kernels.chain import Call, Layer


class Reference:
    """Takes parameters in the order of `Chain.parameters`. torch.compile can trace all of it."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        # `Chain.by_layer` of the parameters' indices, without the caches that Dynamo stops at.
        self._layers: list[tuple[Layer, dict[str, int]]] = []
        count = 0
        for layer in layers:
            index = {role: count + offset for offset, role in enumerate(layer.shapes)}
            self._layers.append((layer, index))
            count += len(index)

    def __call__(
        self,
        x: Tensor,
        parameters: Sequence[Tensor],
        *,
        in_place: bool = False,
        pre_activations: list[Tensor] | None = None,
    ) -> Tensor:
        """Each activation's argument is appended to `pre_activations`, if that is given."""
        for layer, index in self._layers:
            bias = parameters[index["bias"]] if layer.bias else None
            x = F.linear(x, parameters[index["weight"]], bias)
            if pre_activations is not None:
                pre_activations.append(x)
            name = layer.activation.name
            if name == "relu":
                x = x.relu_() if in_place else x.relu()
            elif name != "identity":
                x = apply(layer.activation, x)
        return x

    def weights(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [parameters[index["weight"]] for _, index in self._layers]

    def like_kernels(self, call: Call, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """In the autocast state that `call` stands for, whatever the present one is."""
        casts = call.parameter_dtype != call.dtype or x.dtype != call.dtype
        if not (casts or compat.any_autocast()):  # a race must not charge PyTorch for the context
            return self(x, parameters)
        dtype = call.dtype if casts else None
        with torch.autocast(x.device.type, dtype, casts, cache_enabled=False):
            return self(x, parameters).to(call.dtype)
