"""PyTorch's side of each activation: the module that names it and the function that computes it."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedmlp.errors import InputError
from fusedmlp.kernels.chain import Activation


class Sine(nn.Module):
    """sin(frequency · x), the activation of SIREN networks."""

    __module__ = "fusedmlp"  # pickles hold the public name

    def __init__(self, frequency: float = 1.0) -> None:
        super().__init__()
        if not isinstance(frequency, Real) or not math.isfinite(frequency):
            raise InputError(f"Sine's frequency must be a finite number, not {frequency!r:.40}")
        self.frequency: float = float(frequency)

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(self.frequency * x)

    def extra_repr(self) -> str:
        return f"frequency={self.frequency}"


MODULES: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "mish": nn.Mish,
    "sine": Sine,
}
WITH_CONSTANTS = (nn.LeakyReLU, nn.ELU, nn.Softplus, nn.GELU, Sine)
_NAMES = {module: name for name, module in MODULES.items()}

_FUNCTIONS: dict[str, Callable[[Tensor, Activation], Tensor]] = {
    "identity": lambda z, _: z,
    "relu": lambda z, _: torch.relu(z),
    "leaky_relu": lambda z, given: F.leaky_relu(z, given.a),
    "elu": lambda z, given: F.elu(z, given.a),
    "tanh": lambda z, _: torch.tanh(z),
    "sigmoid": lambda z, _: torch.sigmoid(z),
    "softplus": lambda z, given: F.softplus(z, given.a, given.b),
    "silu": lambda z, _: F.silu(z),
    "gelu": lambda z, _: F.gelu(z),
    "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh"),
    "mish": lambda z, _: F.mish(z),
    "sine": lambda z, given: torch.sin(given.a * z),
}


def apply(activation: Activation, z: Tensor) -> Tensor:
    return _FUNCTIONS[activation.name](z, activation)


def describe(module: Any) -> Activation | None:
    """The kernels' equal of a module, if they have one. A subclass may compute anything."""
    name = _NAMES.get(type(module))
    if name is None:
        return None
    if name == "gelu":
        name = {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
        return None if name is None else Activation(name)
    constants: tuple[Any, ...] = ()
    if name == "leaky_relu":
        constants = (module.negative_slope,)
    elif name == "elu":
        constants = (module.alpha,)
    elif name == "softplus":
        constants = (module.beta, module.threshold)
    elif name == "sine":
        constants = (module.frequency,)
    if not all(isinstance(constant, (int, float)) for constant in constants):
        return None
    return Activation(name, *[float(constant) for constant in constants])


def module_class(name: str) -> type[nn.Module]:
    """Takes "leaky_relu" and "LeakyReLU" alike."""
    for known, module in {**MODULES, "identity": nn.Identity}.items():
        if isinstance(name, str) and name.lower() in (known, known.replace("_", "")):
            return module
    raise InputError(
        f"unknown activation {name!r}: use one of {', '.join(MODULES)}, "
        "or a module such as nn.Softplus(beta=100)"
    )
