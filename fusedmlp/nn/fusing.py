"""`fuse` and `unfuse` change a Sequential's class, so that every reference to it stays valid."""

import copy
import copyreg
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from torch import nn

from fusedmlp import compat
from fusedmlp.dispatch.cutting import cut
from fusedmlp.errors import Refusal
from fusedmlp.kernels.chain import Call, Chain
from fusedmlp.nn import forwards, sequential
from fusedmlp.nn.chains import FUSED, Run, find_steps, flatten, is_fused
from fusedmlp.nn.module import FusedMLP

Model = TypeVar("Model", bound=nn.Module)
_ORIGINAL = "_fusedmlp_original"


def fuse(model: Model, *, trust: Iterable[type] = ()) -> Model:
    """Make every chain in the model's Sequentials run as one kernel. In place; returns `model`.

    `trust` names subclasses of Sequential whose own `forward` is a plain loop over the children.
    """
    doubted = fuse_quietly(model, trust)
    sentences = [
        f"The forward of {name} may be more than a plain loop, so fuse left it as it is."
        for name in doubted
    ]
    sentences += _shortfall(model, doubted)
    if sentences:
        advice = (
            "fusedmlp.compile(model) reaches layers in any forward, and so does "
            'fusedmlp.functional.mlp by hand. fusedmlp.explain(model, x, gpu="sm_90") says what '
            "stops each layer."
        )
        warnings.warn(" ".join([*sentences, advice]), stacklevel=2)
    return model


def fuse_quietly(model: nn.Module, trust: Iterable[type] = ()) -> list[str]:
    """Returns the names of the trusted classes that could not be proved to be plain loops."""
    require_module(model)
    trusted = (trust,) if isinstance(trust, type) else tuple(trust)
    for each in trusted:
        if not (isinstance(each, type) and issubclass(each, nn.Sequential)):
            raise TypeError(f"trust takes subclasses of nn.Sequential, not {each!r}")
    loops = {each.forward for each in trusted}  # type: ignore[attr-defined]
    doubted = set()
    for module in reversed(list(model.modules())):  # inner ones first
        module.__dict__.pop(FUSED, None)
        kind: Any = type(module)
        # Quantisation finds its own Sequentials, such as LinearReLU, by their exact class.
        if not _holds_linear(module) or kind.__module__.startswith("torch.ao."):
            continue
        if _reaches_kernels(module):
            continue
        plain = kind.__iter__ is nn.Sequential.__iter__
        if plain and forwards.calls_sequentials_forward(kind):
            module.__class__ = _fused_class(kind, own_forward=True)
        elif plain and (
            kind.forward is nn.Sequential.forward
            or (kind.forward in loops and forwards.is_plain_loop(module))
        ):
            module.__class__ = _fused_class(kind, own_forward=False)
        elif kind.forward in loops - {nn.Sequential.forward}:
            doubted.add(kind.__name__)
    return sorted(doubted)


def _reaches_kernels(module: nn.Module) -> bool:
    """A subclass with a forward of its own gets them through `super().forward`."""
    return is_fused(module) or isinstance(module, FusedMLP | _FusedBelow)


def _shortfall(model: nn.Module, doubted: list[str]) -> list[str]:
    """What to say if most Linear layers would stay with PyTorch on a GPU."""
    sequentials = list(filter(_holds_linear, model.modules()))
    linears = {each for each in model.modules() if isinstance(each, nn.Linear)}
    fused = {each for outer in filter(_reaches_kernels, sequentials) for each in _fused_in(outer)}
    if fused and 2 * len(fused) >= len(linears):
        return []
    count = f"{len(linears - fused)} of {len(linears)} Linear layers stay unfused"
    sentences = [f"{count}." if fused else f"fuse found no chain to fuse: {count}."]
    if not linears:
        sentences = ["fuse found no chain to fuse: the model has no nn.Linear."]
    others = (each for each in sequentials if not _reaches_kernels(each))
    others = (each for each in others if type(each).forward is not nn.Sequential.forward)
    loops = {type(each).__name__ for each in others if forwards.is_plain_loop(each)}
    return sentences + [
        f"The forward of {name} is a plain loop, pass it as trust=."
        for name in sorted(loops.difference(doubted))
    ]


def _fused_in(sequential: nn.Module) -> Iterator[nn.Module]:
    for step in find_steps(compat.children(sequential)):
        if isinstance(step, nn.LazyLinear):  # it joins a chain once it has run
            yield step
        elif isinstance(step, Run):
            linears: list[Any] = step.linears
            layers = tuple(
                replace(layer, inputs=linear.in_features, outputs=linear.out_features)
                for layer, linear in zip(step.layers, linears, strict=True)
            )
            chain, dtype = Chain(layers), linears[0].weight.dtype
            call = Call(chain, dtype, dtype, dtype, False, False, (False,) * len(chain.parameters))
            for piece in cut(call, autocast=False, for_speed=True):
                if not isinstance(piece.call, Refusal):
                    yield from step.linears[piece.start : piece.stop]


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


class _FusedBelow(nn.Sequential):
    """Stands between a subclass and nn.Sequential, where the subclass's `super()` finds it."""

    forward = sequential.forward


@cache
def _fused_class(original: Any, *, own_forward: bool) -> type:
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

    members = {_ORIGINAL: original, "__module__": __name__, "__reduce_ex__": reduce}
    if not own_forward:
        members["forward"] = sequential.forward_like(original.forward)
    for name, method in (("__copy__", _copy), ("__deepcopy__", _deepcopy)):
        if not hasattr(original, name):
            members[name] = method
    if original.__new__ is not object.__new__:
        members["__new__"] = new
    bases = (original, _FusedBelow) if own_forward else (original,)
    return type(original)(original.__name__, bases, members)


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
