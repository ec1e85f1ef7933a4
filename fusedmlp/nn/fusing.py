"""`fuse` and `unfuse` change a Sequential's class, so that every reference to it stays valid."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

from torch import nn

from fusedmlp import compat
from fusedmlp.dispatch.cutting import fused_layers
from fusedmlp.nn import forwards, sequential
from fusedmlp.nn.chains import Run, find_steps, flatten, is_fused, role
from fusedmlp.nn.module import FusedMLP
from fusedmlp.subclasses import COMPILED, FUSED, ORIGINAL, SCHEDULE, subclass

Model = TypeVar("Model", bound=nn.Module)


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
    if hasattr(model, COMPILED) or (fused and 2 * len(fused) >= len(linears)):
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
            sizes = [(each.weight.shape[1], each.weight.shape[0]) for each in linears]
            yield from (
                linears[i] for i in fused_layers(step.layers, sizes, linears[0].weight.dtype)
            )


def unfuse(model: Model) -> Model:
    """Undo `fuse` and `compile(inplace=True)`, and make each FusedMLP a plain nn.Sequential.

    In place; returns `model`.
    """
    require_module(model)
    for module in model.modules():
        module.__dict__.pop(SCHEDULE, None)
        while type(module) is FusedMLP or ORIGINAL in vars(type(module)):
            module.__class__ = vars(type(module)).get(ORIGINAL, nn.Sequential)
        if isinstance(module, FusedMLP) or hasattr(type(module), ORIGINAL):
            module.__dict__[FUSED] = False  # the class is someone else's, such as FSDP's
    return model


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")


def _holds_linear(module: nn.Module) -> bool:
    """Or convolutions that may make a chain, if only in eval mode."""
    children = flatten(compat.children(module)) if isinstance(module, nn.Sequential) else []
    linear = any(isinstance(child, nn.Linear) for child in children)
    return linear or sum(role(child) == "linear" for child in children) > 1


class _FusedBelow(nn.Sequential):
    """Stands between a subclass and nn.Sequential, where the subclass's `super()` finds it."""

    forward = sequential.forward


@cache
def _fused_class(original: Any, *, own_forward: bool) -> type:
    if own_forward:
        return subclass(original, {}, _FusedBelow)
    return subclass(original, {"forward": sequential.forward_like(original.forward)})
