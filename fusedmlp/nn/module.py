"""FusedMLP."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import nn

from fusedmlp.execution.activations import module_class
from fusedmlp.nn import sequential
from fusedmlp.nn.init import initialise
from fusedmlp.shapes.shape import Shape


class FusedMLP(nn.Sequential):
    """An nn.Sequential of real nn.Linear layers that runs as one kernel.

    `sizes` is `[inputs, hidden..., outputs]`. An activation is a name or a module, and each layer
    gets its own copy of a module. `init` is "default", "he", "looks_linear" or "siren".
    """

    __module__ = "fusedmlp"  # pickles hold the public name
    forward = sequential.forward

    def __init__(
        self,
        sizes: Iterable[int] | Shape,
        *,
        activation: str | nn.Module | None = "relu",
        output_activation: str | nn.Module | None = None,
        bias: bool = True,
        init: str = "default",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(sizes, OrderedDict):  # how Sequential makes a slice
            super().__init__(sizes)
            return
        shape = (
            Shape(sizes.sizes, bias and sizes.bias)
            if isinstance(sizes, Shape)
            else Shape(sizes, bias)
        )
        hidden, last = _template(activation), _template(output_activation)
        modules: list[nn.Module] = []
        linears = []
        for after, (inputs, outputs) in zip(
            [hidden] * shape.depth + [last], itertools.pairwise(shape.sizes), strict=True
        ):
            linears.append(nn.Linear(inputs, outputs, shape.bias, device=device, dtype=dtype))
            modules.append(linears[-1])
            if after is not None:
                modules.append(copy.deepcopy(after).to(device=device, dtype=dtype))
        super().__init__(*modules)
        initialise(linears, init, hidden)


def _template(activation: str | nn.Module | None) -> nn.Module | None:
    if activation is None or isinstance(activation, nn.Module):
        return activation
    return module_class(activation)()
