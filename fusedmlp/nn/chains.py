"""Finding the chains among a Sequential's modules. torch.compile traces all of this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from fusedmlp import compat
from fusedmlp.dispatch.planning import unsized
from fusedmlp.execution.activations import MODULES, WITH_CONSTANTS, describe
from fusedmlp.kernels.chain import IDENTITY, Activation, Chain

# On a class: its forward runs its children as chains. On an instance, False switches that off.
FUSED = "_fusedmlp_fused"
DROPOUTS = (nn.Dropout, nn.AlphaDropout)  # the others check the input's dimensions even when idle
_PARAMETERS: dict[type, tuple[str, ...]] = {nn.Linear: ("weight", "bias")}
# The function that each class's forward calls.
_FUNCTIONS: dict[type, tuple[Any, str]] = {
    **{kind: (F, name) for name, kind in MODULES.items() if hasattr(F, name)},
    nn.Tanh: (torch, "tanh"),
    nn.Sigmoid: (torch, "sigmoid"),
    nn.Linear: (F, "linear"),
    nn.Dropout: (F, "dropout"),
    nn.AlphaDropout: (F, "alpha_dropout"),
}


@dataclass
class Run:
    """Linear layers in a row, each with at most one activation after it."""

    modules: list[nn.Module]  # with the activations, and what was stepped over
    linears: list[nn.Module]
    activations: list[Activation]

    def chain(self) -> Chain:
        layers = zip(self.linears, self.activations, strict=True)
        return Chain(tuple([unsized(linear.bias is not None, after) for linear, after in layers]))

    def sources(self) -> list[tuple[nn.Module, str]]:
        """Where the chain's parameters are, in its order, with those that are None among them."""
        return [(module, name) for module in self.modules for name in parameter_names(module)]


def role(module: Any) -> str | Activation | None:
    """ "linear", "idle", "nested", an activation, or None for a module that must be called."""
    kind = type(module)
    found: str | Activation | None
    if kind is nn.Linear:
        found = "linear" if _owns_its_parameters(module) else None
    elif kind is nn.Identity:
        found = "idle"
    elif kind in DROPOUTS:
        found = "idle" if not module.training or module.p == 0 else None
    elif kind is nn.Sequential:
        found = "nested"
    elif isinstance(module, nn.Sequential):
        plain_call = kind.__call__ is nn.Module.__call__
        found = "nested" if plain_call and is_fused(module) else None
    else:
        found = describe(module)
    if found is None or compat.customised([module]):
        return None
    return found if isinstance(module, nn.Sequential) or not _patched(kind) else None


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    """Of a module in a run, in the chain's order. Some of them may be None."""
    return _PARAMETERS.get(type(module), ())


def _owns_its_parameters(module: nn.Module) -> bool:
    return all(compat.is_parameter(module, name) for name in parameter_names(module))


def code_of(kind: type) -> list[tuple[Any, str]]:
    """Where the code is that calling such a module runs. Some libraries patch it."""
    function = [_FUNCTIONS[kind]] if kind in _FUNCTIONS else []
    return [(kind, "forward"), (kind, "__call__"), *function]


@compat.constant_when_traced
def _patched(kind: Any) -> str:
    """The name of what has been replaced, or nothing."""
    for owner, name in code_of(kind):
        code = getattr(owner, name)
        if name == "__call__":  # tracers replace nn.Module's own, and are noticed elsewhere
            genuine = code is nn.Module.__call__
        else:
            home = (getattr(code, "__module__", None) or "").partition(".")[0]
            named = getattr(code, "__name__", None) == name
            genuine = home in ("torch", "fusedmlp") and named and not hasattr(code, "__wrapped__")
        if not genuine:
            return f"{owner.__name__}.{name}"
    return ""


def settings_of(module: nn.Module) -> list[tuple[Any, str]]:
    """The attributes that `role` went by. Anyone may set them."""
    if isinstance(module, DROPOUTS):
        return [(module, "p")] + [(module, "training")] * (module.p != 0)
    if not isinstance(module, WITH_CONSTANTS):
        return []
    return [(module, name) for name in vars(module) if name[0] != "_" and name != "training"]


def is_fused(module: nn.Module) -> bool:
    """A subclass that brings its own forward may call the fused one, but is not fused itself."""
    return getattr(type(module).forward, FUSED, False) and module.__dict__.get(FUSED, True)


def flatten(modules: Sequence[Any]) -> list[Any]:
    flat = []
    for module in modules:
        flat += flatten(compat.children(module)) if role(module) == "nested" else [module]
    return flat


def find_steps(modules: Sequence[Any]) -> list[Any]:
    """Runs, and between them the modules that have to be called."""
    steps: list[Any] = []
    run = None
    for module in flatten(modules):
        found = role(module)
        if found == "linear":
            if run is None:
                run = Run([], [], [])
                steps.append(run)
            run.linears.append(module)
            run.activations.append(IDENTITY)
        elif (
            run is not None
            and isinstance(found, Activation)
            and run.activations[-1].name == "identity"
        ):
            run.activations[-1] = found
        elif run is None or found != "idle":
            run = None
            steps.append(module)
        if run is not None:
            run.modules.append(module)
    return steps


def why_called(linear: nn.Module) -> str:
    """Why a Linear is in no run."""
    if isinstance(linear, nn.modules.lazy.LazyModuleMixin):
        return "it is a lazy layer that has not run yet"
    if nn.utils.parametrize.is_parametrized(linear):
        return "it has a parametrization"
    if type(linear) is not nn.Linear:
        return f"it is a {type(linear).__name__}, a subclass of Linear"
    if compat.customised([linear]):
        return "it has hooks or a forward of its own"
    if patched := _patched(nn.Linear):
        return f"{patched} has been patched"
    return "its weight or bias is not a parameter"
