"""A network's activations as text, so that a report can hold them and a command can name them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fusedmlp.errors import InputError
from fusedmlp.execution.activations import module_class
from fusedmlp.kernels.activations import ACTIVATIONS
from fusedmlp.shapes.shape import Shape

IDENTITY = "identity"
_WITH_A_NUMBER = {row.module: name for name, row in ACTIVATIONS.items() if row.constants}


@dataclass(frozen=True)
class Activations:
    """Each is a name, or a name and its module's first argument: "leaky_relu:0.2", "gelu:tanh"."""

    hidden: str = "relu"
    output: str = IDENTITY

    def network(self, shape: Shape, device: torch.device | str) -> nn.Sequential:
        """A plain Sequential whose Linear layers stand at the even places."""
        modules: list[nn.Module] = []
        for layer in shape.layers:
            linear = nn.Linear(layer.inputs, layer.outputs, device=device)
            modules += [linear, activation_module(self.hidden)]
        modules[-1:] = [] if self.output == IDENTITY else [activation_module(self.output)]
        return nn.Sequential(*modules)


def activation_module(text: str) -> nn.Module:
    name, colon, argument = text.partition(":")
    kind: Any = module_class(name)
    if not colon:
        return kind()
    if kind is nn.GELU and argument == "tanh":
        return kind(argument)
    try:
        number = float(argument)
    except ValueError:
        number = math.nan
    if kind not in _WITH_A_NUMBER or not math.isfinite(number):
        raise InputError(
            f"cannot read the activation {text!r:.40}; a constant is written as in leaky_relu:0.2 "
            f"or gelu:tanh, and a number may follow {', '.join(_WITH_A_NUMBER.values())}"
        )
    return kind(number)
