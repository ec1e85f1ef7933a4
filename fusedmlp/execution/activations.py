"""Reading the table of activations: from a name or a module to an Activation, and applying it."""

from typing import Any

from torch import Tensor, nn

from fusedmlp.errors import InputError
from fusedmlp.kernels.activations import ACTIVATIONS, GELUS
from fusedmlp.kernels.chain import Activation

# By the names that users give.
MODULES = {
    name: row.module for name, row in ACTIVATIONS.items() if name not in ("identity", "gelu_tanh")
}
_NAMES = {module: name for name, module in MODULES.items()}


def apply(activation: Activation, z: Tensor) -> Tensor:
    return ACTIVATIONS[activation.name].function(z, activation.a, activation.b)


def describe(module: Any) -> Activation | None:
    """The kernels' equal of a module, if they have one. A subclass may compute anything."""
    name = _NAMES.get(type(module))
    if name == "gelu":
        name = GELUS.get(module.approximate)
    if name is None:
        return None
    constants = [getattr(module, each) for each in ACTIVATIONS[name].constants]
    if not all(isinstance(constant, (int, float)) for constant in constants):
        return None
    return Activation(name, *[float(constant) for constant in constants])


# Each with the constants that its module has when it is given none.
DEFAULTS = {name: describe(module()) or Activation(name) for name, module in MODULES.items()}


def module_class(name: str) -> type[nn.Module]:
    """Takes "leaky_relu" and "LeakyReLU" alike."""
    for known, module in {**MODULES, "identity": nn.Identity}.items():
        if isinstance(name, str) and name.lower() in (known, known.replace("_", "")):
            return module
    raise InputError(
        f"unknown activation {name!r}: use one of {', '.join(MODULES)}, "
        "or a module such as nn.Softplus(beta=100)"
    )
