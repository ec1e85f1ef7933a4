"""Bringing an ensemble to the form that a chain takes: the member axis first in every tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fusedmlp import compat
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.compat import is_batched, lone_vmap, unbatched
from fusedmlp.kernels.chain import OPERANDS, Chain


def stacked(chain: Chain) -> Chain:
    return Chain(tuple(replace(layer, members=1) for layer in chain.layers))


def for_each_member(x: Tensor, members: int) -> Tensor:
    """From [rows, inputs] or [1, rows, inputs]. Both passes read the copy."""
    return x.expand(members, -1, -1).contiguous()


def is_mapped(x: Any, weight: Any) -> bool:
    """Whether one vmap runs over this weight, and the kernels may be for this input."""
    state = settings.now
    return (
        is_batched(weight)
        and compat.is_plain(unbatched(x))
        and (x.is_cuda or bool(state.cpu))
        and state.name != "torch"
        and not compat.any_autocast()  # vmap's rules give other dtypes than a Linear does
        and lone_vmap() is not None
    )


def maps_over(module: nn.Module, x: Any) -> bool:
    """The same for any layer of a module, where that vmap is all that watches the call."""
    if not (vmap := lone_vmap()):
        return False
    with vmap.suspended():
        if compat.observer() or compat.has_global_hooks():
            return False
    layers = (each for each in module.modules() if type(each) is nn.Linear)
    return any(is_mapped(x, each.weight) for each in layers)


def batched(x: Tensor) -> Tensor:
    """An input that the members share, as one for each. Dropout then draws as it does in eager."""
    vmap = lone_vmap()
    if vmap is None or is_batched(x):
        return x
    with vmap.suspended():
        whole = x.expand(vmap.size, *x.shape).contiguous()
    return vmap.wrap(whole)


def run_mapped(
    run: Callable[[Tensor, list[Tensor]], Tensor],
    chain: Chain,
    x: Tensor,
    parameters: Sequence[Tensor],
) -> Tensor | None:
    """`run` takes the stacked chain's tensors. None if this call does not suit it."""
    vmap = lone_vmap()
    if not (vmap and vmap.size and x.dim() and all(isinstance(p, Tensor) for p in parameters)):
        return None
    with vmap.suspended():
        if compat.observer():
            return None
        given, roles = [], ("x", *(slot.role for slot in chain.parameters))
        for role, each in zip(roles, (x, *parameters), strict=True):
            whole, own = vmap.unwrap(each)
            dims = 2 if role == "weight" else x.dim() if role in ("x", *OPERANDS) else 1
            fits = each.dim() <= dims if role in OPERANDS else each.dim() == dims
            if not (fits and compat.is_plain(whole)) or role == "mean":
                return None
            if not own:
                whole = whole.expand(vmap.size, *whole.shape)
            given.append(whole[:, *[None] * (dims - each.dim())] if each.dim() < dims else whole)
        y = run(given[0].contiguous(), given[1:])
    return vmap.wrap(y)
