"""The PyTorch paths. `pairs` holds two entries per layer: its weight, then its bias or None."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedmlp.execution.activations import apply
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Activation, Call

# Of one layer's activations, per thread. With 1 MiB of L2, 128 and 256 KiB were no faster on deep
# chains and slower on shallow ones.
_BLOCK_BYTES = 2**19
_LEAST_BLOCK_ROWS = 256
LEAST_BLOCKED_ROWS = 2 * _LEAST_BLOCK_ROWS


def run_plain(
    x: Tensor, pairs: Sequence[Any], activations: Sequence[Activation], *, in_place: bool = False
) -> Tensor:
    for index, activation in enumerate(activations):
        x = F.linear(x, pairs[2 * index], pairs[2 * index + 1])
        if activation.name == "relu":
            x = x.relu_() if in_place else x.relu()
        elif activation.name != "identity":
            x = apply(activation, x)
    return x


def run_chain(call: Call, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """A kernel's twin: the same arguments, and the autocast state that the chain stands for."""
    given = iter(parameters)
    pairs = [
        entry
        for layer in call.chain.layers
        for entry in (next(given), next(given) if layer.bias else None)
    ]
    casts = call.parameter_dtype != call.dtype or x.dtype != call.dtype
    activations = [layer.activation for layer in call.chain.layers]
    if not (casts or compat.any_autocast()):  # a race must not charge PyTorch for the context
        return run_plain(x, pairs, activations)
    with torch.autocast(x.device.type, call.dtype if casts else None, casts, cache_enabled=False):
        return run_plain(x, pairs, activations).to(call.dtype)


def block_rows(x: Tensor, pairs: Sequence[Any]) -> int:
    """How many rows to take through the chain at a time on a CPU, or 0 for all at once."""
    tensors = [x, *(entry for entry in pairs if entry is not None)]
    if (
        len(pairs) < 4
        or not x.is_cpu
        or compat.any_autocast()
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    ):
        return 0
    shapes = [weight.shape for weight in pairs[::2] if isinstance(weight, Tensor)]
    if 2 * len(shapes) != len(pairs) or any(len(shape) != 2 or 0 in shape for shape in shapes):
        return 0
    # Each block reads the weights again, so large weights need many rows to pay for that.
    rows = max(
        _BLOCK_BYTES // (max(shape[0] for shape in shapes[:-1]) * x.itemsize),
        2 * max(map(min, shapes)),
        _LEAST_BLOCK_ROWS,
    )
    rows *= torch.get_num_threads()
    worthwhile = (
        x.numel() >= 2 * rows * shapes[0][1]
        and all(map(compat.is_plain, tensors))
        and all(bias is None or bias.dim() == 1 for bias in pairs[1::2])
        and x.shape[-1] == shapes[0][1]
    )
    return rows if worthwhile else 0


def run_blocked(
    x: Tensor, pairs: Sequence[Any], activations: Sequence[Activation], rows: int
) -> Tensor:
    """Activations stay in cache, and the allocator hands back pages that are already mapped."""
    y = x.new_empty((*x.shape[:-1], len(pairs[-2])))
    blocks = x.reshape(-1, x.shape[-1]).split(rows), y.view(-1, y.shape[-1]).split(rows)
    for block, result in zip(*blocks, strict=True):
        result.copy_(run_plain(block, pairs, activations, in_place=True))
    return y
