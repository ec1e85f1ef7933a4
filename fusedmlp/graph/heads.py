"""Several heads on one hidden layer as one last layer: stack their weights, split the result.

A head that no loss reads gets no gradient in eager, so an optimizer leaves it alone. `torch.cat`
would hand it zeros, and momentum or weight decay would then move it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedmlp import compat


@dataclass
class _Read:
    """The heads that a loss has read."""

    now: Collection[int] = ()  # in the latest backward pass
    # In one with `create_graph`. A second derivative reaches their weights without passing the
    # split, but not their biases.
    for_good: Collection[int] = ()


def run_heads(
    chain_with: Callable[[list[Tensor]], Tensor], by_role: Sequence[Sequence[Tensor]]
) -> Sequence[Tensor]:
    """`by_role` holds the heads' weights, and then their biases if they have any.

    `chain_with` runs the chain, given its last layer's parameters.
    """
    sizes = [weight.shape[0] for weight in by_role[0]]
    learns = torch.is_grad_enabled() and any(parts[0].requires_grad for parts in by_role)
    if not learns or compat.observer():
        y = chain_with([torch.cat(list(parts)) for parts in by_role])
        return _copies(y, sizes)
    if any(compat.has_hooks(each) for parts in by_role for each in parts):
        # A hook would be called with None for a head that no loss reads.
        return [chain_with(list(own)) for own in zip(*by_role, strict=True)]
    read = _Read()
    y = chain_with([_Stack.apply(read, sizes, *parts) for parts in by_role])
    return _Split.apply(read, sizes, y)


def _copies(y: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """Each head's result is contiguous and its own, as a Linear's is."""
    parts = y.split_with_sizes(sizes, -1)
    return tuple([part.clone(memory_format=torch.contiguous_format) for part in parts])


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, read: _Read, sizes: list[int], *parts: Tensor) -> Tensor:
        ctx.read, ctx.sizes, ctx.weights = read, sizes, parts[0].dim() == 2
        ctx.set_materialize_grads(False)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        parts = [None] * len(ctx.sizes) if gradient is None else gradient.split(ctx.sizes)
        read = {*ctx.read.now, *(ctx.read.for_good if ctx.weights else ())}
        return None, None, *(part if head in read else None for head, part in enumerate(parts))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, read: _Read, sizes: list[int], y: Tensor) -> tuple[Tensor, ...]:
        ctx.read, ctx.sizes = read, sizes
        ctx.set_materialize_grads(False)
        return _copies(y, sizes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {head: each for head, each in enumerate(gradients) if each is not None}
        if not given:
            return None, None, None
        ctx.read.now = set(given)
        if torch.is_grad_enabled():
            ctx.read.for_good = {*ctx.read.for_good, *given}
        like = next(iter(given.values()))
        parts = [
            like.new_zeros(*like.shape[:-1], size) if each is None else each
            for each, size in zip(gradients, ctx.sizes, strict=True)
        ]
        return None, None, torch.cat(parts, -1)
