"""The PyTorch paths. `pairs` holds two entries per layer: its weight, then its bias or None."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Activation, Chain
from fusedmlp.nn.activations import apply

# Activations of one block, per thread. docs/performance.md has the measurement.
_BLOCK_BYTES = 2**18
_LEAST_BLOCK_ROWS = 256
_LEAST_BLOCKS = 4
LEAST_BLOCKED_ROWS = _LEAST_BLOCKS * _LEAST_BLOCK_ROWS


def run_plain(x: Tensor, pairs: Sequence[Any], activations: Sequence[Activation]) -> Tensor:
    for index, activation in enumerate(activations):
        x = apply(activation, F.linear(x, pairs[2 * index], pairs[2 * index + 1]))
    return x


def run_chain(chain: Chain, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """A kernel's twin: the same arguments, and the autocast state that the chain stands for."""
    given = iter(parameters)
    pairs = [
        entry for layer in chain.layers for entry in (next(given), next(given) if layer.bias else None)
    ]
    casts = chain.parameter_dtype != chain.dtype or x.dtype != chain.dtype
    dtype = chain.dtype if casts else None
    with torch.autocast(x.device.type, dtype, enabled=casts, cache_enabled=False):
        y = run_plain(x, pairs, [layer.activation for layer in chain.layers])
    return y.to(chain.dtype)


def block_rows(x: Tensor, pairs: Sequence[Any]) -> int:
    """How many rows to take through the chain at a time on a CPU, or 0 for all at once."""
    tensors = [x, *(entry for entry in pairs if entry is not None)]
    if (
        len(pairs) < 4
        or not x.is_cpu
        or compat.any_autocast()
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or not all(map(compat.is_plain, tensors))
        or any(weight.dim() != 2 or not weight.numel() for weight in pairs[::2])
        or any(bias is not None and bias.dim() != 1 for bias in pairs[1::2])
        or x.shape[-1] != pairs[0].shape[1]
    ):
        return 0
    widest = max(len(weight) for weight in pairs[:-2:2])
    rows = max(_LEAST_BLOCK_ROWS, _BLOCK_BYTES // (widest * x.itemsize)) * torch.get_num_threads()
    return rows if x.numel() >= _LEAST_BLOCKS * rows * x.shape[-1] else 0


def run_blocked(
    x: Tensor, pairs: Sequence[Any], activations: Sequence[Activation], rows: int
) -> Tensor:
    """Activations stay in cache, and the allocator hands back pages that are already mapped."""
    y = x.new_empty((*x.shape[:-1], len(pairs[-2])))
    blocks = x.reshape(-1, x.shape[-1]).split(rows), y.view(-1, y.shape[-1]).split(rows)
    for h, result in zip(*blocks, strict=True):
        for weight, bias, activation in zip(pairs[::2], pairs[1::2], activations, strict=True):
            h = F.linear(h, weight, bias)
            h = h.relu_() if activation.name == "relu" else apply(activation, h)
        result.copy_(h)
    return y
