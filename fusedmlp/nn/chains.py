"""Finding the chains among a Sequential's modules. torch.compile traces all of this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedmlp import compat
from fusedmlp.dispatch.planning import LEAST_EPS, autocast_dtype, widened
from fusedmlp.execution.activations import MODULES, describe
from fusedmlp.execution.dropout import mask_of, ones_for
from fusedmlp.execution.reference import DEFAULT_EPS
from fusedmlp.kernels.activations import ACTIVATIONS
from fusedmlp.kernels.chain import (
    MASK,
    Affine,
    Chain,
    Layer,
    Mask,
    Norm,
    Step,
    may_follow,
)
from fusedmlp.kernels.planning.layerwise import WIDEST_HIDDEN
from fusedmlp.subclasses import FUSED

DROPOUTS = (nn.Dropout, nn.AlphaDropout)  # the others check the input's dimensions even when idle
NORMS = (nn.LayerNorm, nn.RMSNorm)
# Each kind of layer, and the BatchNorm that works on its outputs.
_NORM_AFTER: dict[type, Any] = {
    nn.Linear: nn.BatchNorm1d,
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WITH_SETTINGS = (*NORMS, nn.GELU, *(row.module for row in ACTIVATIONS.values() if row.constants))
_PARAMETERS: dict[type, tuple[str, ...]] = {
    nn.Linear: ("weight", "bias"),
    nn.LayerNorm: ("weight", "bias"),
    nn.RMSNorm: ("weight",),
    **dict.fromkeys((*_BATCH_NORMS, *CONVOLUTIONS), ("weight", "bias")),
}
# The function that each class's forward calls.
_FUNCTIONS: dict[type, tuple[Any, str]] = {
    **{kind: (F, name) for name, kind in MODULES.items() if hasattr(F, name)},
    nn.Tanh: (torch, "tanh"),
    nn.Sigmoid: (torch, "sigmoid"),
    nn.Linear: (F, "linear"),
    nn.LayerNorm: (F, "layer_norm"),
    nn.RMSNorm: (F, "rms_norm"),
    **dict.fromkeys(_BATCH_NORMS, (F, "batch_norm")),
    **{kind: (F, kind.__name__.lower()) for kind in CONVOLUTIONS},
    nn.Dropout: (F, "dropout"),
    nn.AlphaDropout: (F, "alpha_dropout"),
}


@dataclass
class Run:
    """Linear layers, or convolutions of size 1, each with at most one step of each kind."""

    modules: list[nn.Module]  # all of them, with what was stepped over
    linears: list[nn.Module]
    layers: list[Layer]
    masked: dict[int, Layer]  # by the place of each active dropout: its layer, up to there

    def chain(self) -> Chain:
        return Chain(tuple(self.layers))

    def take(self, module: Any) -> bool:
        """Add the next module, if the run can go on with it."""
        found = role(module)
        if found == "linear":
            if self.linears and not _joins(self.linears[-1], module):
                return False
            self.linears.append(module)
            self.layers.append(Layer(0, 0, module.bias is not None))
        elif not self.layers:
            return False
        elif found != "idle":
            last = self.layers[-1]
            if not (isinstance(found, Step) and may_follow(last.steps, found)):
                return False
            if found.whole_rows and not _fits(module, self.linears[-1]):
                return False
            self.layers[-1] = Layer(0, 0, last.bias, (*last.steps, found))
            if isinstance(found, Mask):
                self.masked[len(self.modules)] = self.layers[-1]
        self.modules.append(module)
        return True

    def closed(self) -> list[Any]:
        """Itself, and after it the modules that are better called, such as a last dropout."""
        if self.channels_first and len(self.layers) == 1:
            return self.modules
        if not self.layers[-1].ends_in_operand:
            return [self]
        end = list(self.masked)[-1]
        return find_steps(self.modules[:end]) + self.modules[end:]

    @property
    def channels_first(self) -> bool:
        return type(self.linears[0]) is not nn.Linear

    @property
    def dims(self) -> int:
        """Of the input, if a module works on axis 1. Otherwise 0."""
        if self.channels_first:
            return 3 + CONVOLUTIONS.index(type(self.linears[0]))
        return 2 if any(type(module) in _BATCH_NORMS for module in self.modules) else 0

    def through(self, chain: Callable[[Tensor, list[Tensor]], Tensor], x: Tensor) -> Tensor:
        """`chain` takes rows and the chain's tensors. The result has the layout of `x`."""
        if not self.channels_first:
            return chain(x, self._tensors_for(x))
        rows = x.movedim(1, -1)
        y = chain(rows, self._tensors_for(rows)).movedim(-1, 1)
        channels_last = x.dim() > 3 and rows.is_contiguous() and not x.is_contiguous()
        return y if channels_last else y.contiguous()

    def _tensors_for(self, x: Tensor) -> list[Tensor]:
        """The chain's parameters, with BatchNorm's statistics and newly drawn masks among them."""
        found: list[Any] = []
        ones: dict[tuple[int, torch.dtype], Tensor] = {}
        width = 0
        module: Any
        for place, module in enumerate(self.modules):
            own = _parameters_of(module)
            found += [own[0].flatten(1), *own[1:]] if type(module) in CONVOLUTIONS else own
            if type(module) is nn.Linear:
                width = own[0].shape[0]
            elif type(module) in _BATCH_NORMS:
                found += [module.running_mean, module.running_var]
            elif place in self.masked:
                drawn, dtype = _mask_dtypes(self.masked[place], x)
                if (width, drawn) not in ones:
                    ones[width, drawn] = ones_for(x, width, drawn)
                found.append(mask_of(ones[width, drawn], module.p, module.inplace, dtype))
        return found

    def parameters(self) -> list[Tensor]:
        """In the chain's order."""
        return [each for module in self.modules for each in _parameters_of(module)]


def _joins(before: Any, layer: Any) -> bool:
    alike = type(layer) is type(before)
    return alike and (type(layer) is nn.Linear or before.weight.shape[0] <= WIDEST_HIDDEN)


def _mask_dtypes(layer: Layer, x: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """Of the value that eager's dropout gets, and of the products."""
    half = autocast_dtype(x.device.type)
    if half is None or x.dtype == torch.float64:
        return x.dtype, x.dtype
    wide = not torch.compiler.is_compiling() and widened([layer], x.device.type)
    return torch.float32 if wide else half, half


def _fits(module: Any, linear: Any) -> bool:
    """A step that the kernels would refuse is left out, so that the layers around it still fuse."""
    outputs = covered = tuple(linear.weight.shape[:1])
    own = _parameters_of(module)
    if type(module) is _NORM_AFTER[type(linear)]:
        own, covered = [*own, module.running_mean], tuple(module.running_mean.shape)
    elif type(module) in _BATCH_NORMS or type(linear) is not nn.Linear:
        return False
    elif type(module) in NORMS:
        covered = tuple(module.normalized_shape)
    return (
        covered == outputs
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
    elif kind in CONVOLUTIONS:
        found = "linear" if _is_pointwise(module) and _owns_its_parameters(module) else None
    elif kind in _BATCH_NORMS:
        found = (
            _batch_norm(module) if not module.training and _owns_its_parameters(module) else None
        )
    elif kind is nn.Identity:
        found = "idle"
    elif kind in DROPOUTS:
        active = MASK if kind is nn.Dropout else None
        found = "idle" if not module.training or module.p == 0 else active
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


def _is_pointwise(module: Any) -> bool:
    unpadded = isinstance(module.padding, str) or not any(module.padding)
    return unpadded and max(*module.kernel_size, *module.stride, module.groups) == 1


def _batch_norm(module: Any) -> Affine | None:
    """Without running statistics, it takes the batch's in eval mode too."""
    if module.running_mean is None or module.running_var is None:
        return None
    if not (isinstance(module.eps, (int, float)) and module.eps >= LEAST_EPS):
        return None
    return Affine(module.weight is not None, module.bias is not None, float(module.eps))


def _owns_its_parameters(module: nn.Module) -> bool:
    """Under vmap, tensordict puts plain attributes in their place."""
    return all(
        compat.is_parameter(module, name) or (compat.transformed() and name in module.__dict__)
        for name in _PARAMETERS[type(module)]
    )


def _parameters_of(module: nn.Module) -> list[Any]:
    found = [getattr(module, name) for name in _PARAMETERS.get(type(module), ())]
    return [each for each in found if each is not None]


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
    if isinstance(module, CONVOLUTIONS):
        return [(module, name) for name in ("stride", "padding", "groups")]
    if isinstance(module, _BATCH_NORMS):
        return [(module, name) for name in ("training", "eps", "running_mean", "running_var")]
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
    run = Run([], [], [], {})
    for module in flatten(modules):
        if run.layers and run.take(module):
            continue
        steps += run.closed() if run.layers else []
        run = Run([], [], [], {})
        steps += [] if run.take(module) else [module]
    return steps + run.closed() if run.layers else steps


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
