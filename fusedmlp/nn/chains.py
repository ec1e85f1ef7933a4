"""Finding the chains among a Sequential's modules. torch.compile traces all of this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from fusedmlp import compat
from fusedmlp.dispatch.planning import LEAST_EPS
from fusedmlp.execution.activations import MODULES, describe
from fusedmlp.execution.reference import DEFAULT_EPS
from fusedmlp.kernels.activations import ACTIVATIONS
from fusedmlp.kernels.chain import WIDEST_HIDDEN, Chain, Layer, Norm, Step, may_follow
from fusedmlp.subclasses import FUSED

DROPOUTS = (nn.Dropout, nn.AlphaDropout)  # the others check the input's dimensions even when idle
NORMS = (nn.LayerNorm, nn.RMSNorm)
_WITH_SETTINGS = (*NORMS, nn.GELU, *(row.module for row in ACTIVATIONS.values() if row.constants))
_PARAMETERS: dict[type, tuple[str, ...]] = {
    nn.Linear: ("weight", "bias"),
    nn.LayerNorm: ("weight", "bias"),
    nn.RMSNorm: ("weight",),
}
# The function that each class's forward calls.
_FUNCTIONS: dict[type, tuple[Any, str]] = {
    **{kind: (F, name) for name, kind in MODULES.items() if hasattr(F, name)},
    nn.Tanh: (torch, "tanh"),
    nn.Sigmoid: (torch, "sigmoid"),
    nn.Linear: (F, "linear"),
    nn.LayerNorm: (F, "layer_norm"),
    nn.RMSNorm: (F, "rms_norm"),
    nn.Dropout: (F, "dropout"),
    nn.AlphaDropout: (F, "alpha_dropout"),
}


@dataclass
class Run:
    """Linear layers in a row, each with at most one activation and one norm after it."""

    modules: list[nn.Module]  # all of them, with what was stepped over
    linears: list[nn.Module]
    layers: list[Layer]

    def chain(self) -> Chain:
        return Chain(tuple(self.layers))

    def take(self, module: Any) -> bool:
        """Add the next module, if the run can go on with it."""
        found = role(module)
        if found == "linear":
            self.linears.append(module)
            self.layers.append(Layer(0, 0, module.bias is not None))
        elif not self.layers:
            return False
        elif found != "idle":
            last = self.layers[-1]
            if not (isinstance(found, Step) and may_follow(last.steps, found)):
                return False
            if isinstance(found, Norm) and not _fits(module, self.linears[-1]):
                return False
            self.layers[-1] = Layer(0, 0, last.bias, (*last.steps, found))
        self.modules.append(module)
        return True

    def sources(self) -> list[tuple[nn.Module, str]]:
        """Where the chain's parameters are, in its order, with those that are None among them."""
        return [(module, name) for module in self.modules for name in parameter_names(module)]


def _fits(norm: Any, linear: Any) -> bool:
    """A norm that the kernels would refuse is left out, so that the layers around it still fuse."""
    outputs = tuple(linear.weight.shape[:1])
    own = compat.parameters_at([(norm, name) for name in parameter_names(norm)])
    return (
        tuple(norm.normalized_shape) == outputs
        and outputs[0] <= WIDEST_HIDDEN
        and all(each.dtype == linear.weight.dtype for each in own)
    )


def role(module: Any) -> str | Step | None:
    """ "linear", "idle", "nested", a step, or None if it must be called."""
    kind = type(module)
    found: str | Step | None
    if kind is nn.Linear:
        found = "linear" if _owns_its_parameters(module) else None
    elif kind in NORMS:
        found = _norm(module) if _owns_its_parameters(module) else None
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


def _norm(module: Any) -> Norm | None:
    scale, eps = module.weight is not None, module.eps
    if eps is None and type(module) is nn.RMSNorm:
        return Norm("rms", DEFAULT_EPS, scale)
    if not (isinstance(eps, (int, float)) and eps >= LEAST_EPS):
        return None
    if type(module) is nn.RMSNorm:
        return Norm("rms", float(eps), scale)
    return Norm("layer", float(eps), scale, module.bias is not None)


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
    if not isinstance(module, _WITH_SETTINGS):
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
    run = Run([], [], [])
    for module in flatten(modules):
        if not run.take(module):
            steps += [run, module] if run.layers else [module]
            run = Run([], [], [])
    return [*steps, run] if run.layers else steps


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
