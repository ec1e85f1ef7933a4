"""`fuse` and `unfuse` change a Sequential's class, so that every reference to it stays valid."""

import copy
import copyreg
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

from torch import nn

from fusedmlp import compat
from fusedmlp.nn import sequential
from fusedmlp.nn.chains import FUSED, flatten, is_fused
from fusedmlp.nn.module import FusedMLP

Model = TypeVar("Model", bound=nn.Module)
_ORIGINAL = "_fusedmlp_original"


def fuse(model: Model, *, trust: Iterable[type] = ()) -> Model:
    """Make every chain in the model's Sequentials run as one kernel. In place; returns `model`.

    `trust` names subclasses of Sequential whose own `forward` is a plain loop over the children.
    """
    if not fuse_quietly(model, trust):
        unknown = {type(m).__name__ for m in model.modules() if _holds_linear(m)}
        advice = (
            f"If the forward of {', '.join(sorted(unknown))} is a plain loop, pass it as trust=. "
            if unknown
            else ""
        )
        warnings.warn(
            f"fuse found no chain of Linear layers in a plain nn.Sequential. {advice}"
            "Layers that your own code calls can go through fusedmlp.functional.mlp.",
            stacklevel=2,
        )
    return model


def fuse_quietly(model: nn.Module, trust: Iterable[type] = ()) -> bool:
    """Whether anything is fused afterwards."""
    require_module(model)
    trusted = (trust,) if isinstance(trust, type) else tuple(trust)
    for each in trusted:
        if not (isinstance(each, type) and issubclass(each, nn.Sequential)):
            raise TypeError(f"trust takes subclasses of nn.Sequential, not {each!r}")
    loops = {nn.Sequential.forward, *(each.forward for each in trusted)}  # type: ignore[attr-defined]
    found = False
    for module in reversed(list(model.modules())):  # inner ones first
        module.__dict__.pop(FUSED, None)
        # Quantisation finds its own Sequentials, such as LinearReLU, by their exact class.
        if not _holds_linear(module) or type(module).__module__.startswith("torch.ao."):
            continue
        kind: Any = type(module)
        if (
            kind.forward in loops
            and kind.__iter__ is nn.Sequential.__iter__
            and not is_fused(module)
        ):
            module.__class__ = _fused_class(kind)
        # A subclass of FusedMLP gets the kernels through super().forward.
        found |= is_fused(module) or isinstance(module, FusedMLP)
    return found


def unfuse(model: Model) -> Model:
    """Undo `fuse`, and make each FusedMLP a plain nn.Sequential. In place; returns `model`."""
    require_module(model)
    for module in model.modules():
        kind = type(module)
        module.__dict__.pop(sequential.SCHEDULE, None)
        if kind is FusedMLP or _ORIGINAL in vars(kind):
            module.__class__ = vars(kind).get(_ORIGINAL, nn.Sequential)
        elif isinstance(module, FusedMLP) or hasattr(kind, _ORIGINAL):
            module.__dict__[FUSED] = False  # the class is someone else's, such as FSDP's
    return model


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")


def _holds_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and any(
        isinstance(child, nn.Linear) for child in flatten(compat.children(module))
    )


@cache
def _fused_class(original: Any) -> type:
    def reduce(self: Any, protocol: Any) -> Any:
        """Pickles as the original class, so that it loads without this package."""
        if original.__reduce_ex__ is not object.__reduce_ex__:
            return original.__reduce_ex__(self, protocol)
        if original.__init__ is nn.Sequential.__init__:
            return original, (), _state(self)
        # Without the constructor, `weights_only` loads nothing but `copyreg.__newobj__`, and
        # pickle takes that only with the object's present class. Pickle looks at the class, and
        # then at once asks for the list items, of which there are none.
        state, no_items = _state(self), _briefly_as(self, original)
        next(no_items)
        return copyreg.__newobj__, (original,), state, no_items  # type: ignore[attr-defined]

    def new(kind: type, *arguments: Any, **options: Any) -> Any:
        """FSDP's `__new__` counts the classes above the one that it is given."""
        made = original.__new__(original, *arguments, **options)
        if type(made) is original:
            made.__class__ = kind
        return made

    members = {
        _ORIGINAL: original,
        "__module__": __name__,
        "__reduce_ex__": reduce,
        "forward": sequential.forward_like(original.forward),
    }
    for name, method in (("__copy__", _copy), ("__deepcopy__", _deepcopy)):
        if not hasattr(original, name):
            members[name] = method
    if original.__new__ is not object.__new__:
        members["__new__"] = new
    return type(original)(original.__name__, (original,), members)


def _briefly_as(module: Any, kind: type) -> Iterator[None]:
    """From the first item until the second is asked for, or the iterator is dropped."""
    fused, module.__class__ = type(module), kind
    try:
        yield None
    finally:
        module.__class__ = fused


def _state(module: Any) -> Any:
    state = module.__getstate__()
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name != sequential.SCHEDULE}
    return state


def _copy(module: Any) -> Any:
    twin = object.__new__(type(module))
    twin.__setstate__(_state(module))
    return twin


def _deepcopy(module: Any, memo: dict[int, Any]) -> Any:
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(_state(module), memo))
    return twin
