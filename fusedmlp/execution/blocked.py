"""Inference on a CPU in blocks of rows, so that activations stay in cache between layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.execution import team
from fusedmlp.execution.reference import Reference

# Of one layer's activations, per thread. With 1 MiB of L2, 128 and 256 KiB were no faster on deep
# chains and slower on shallow ones.
_BLOCK_BYTES = 2**19
_LEAST_BLOCK_ROWS = 256
LEAST_ROWS = 2 * _LEAST_BLOCK_ROWS


def block_rows(reference: Reference, x: Tensor, parameters: Sequence[Tensor]) -> int:
    """How many rows a thread takes through the chain at a time, or 0 for all at once."""
    tensors, weights = [x, *parameters], reference.weights(parameters)
    if (
        len(weights) < 2
        or reference.members
        or not x.is_cpu
        or compat.any_autocast()
        or not all(isinstance(tensor, Tensor) and not tensor.is_nested for tensor in parameters)
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    ):
        return 0
    shapes = [weight.shape for weight in weights]
    if any(len(shape) != 2 or 0 in shape for shape in shapes):
        return 0
    # Each block reads the weights again, so large weights need many rows to pay for that.
    rows = max(
        _BLOCK_BYTES // (max(shape[0] for shape in shapes[:-1]) * x.itemsize),
        2 * max(map(min, shapes)),
        _LEAST_BLOCK_ROWS,
    )
    total, threads = x.numel() // shapes[0][1], torch.get_num_threads()
    worthwhile = (
        total >= 2 * rows * threads
        and team.is_available()
        and all(map(compat.is_plain, tensors))
        # A bias with more dimensions would be broadcast over all of the rows.
        and sum(parameter.dim() > 1 for parameter in parameters) == len(weights)
        and x.shape[-1] == shapes[0][1]
    )
    # The same number of equal blocks for each thread, or all would wait for one with a block more.
    blocks = threads * math.ceil(total / (rows * threads))
    return math.ceil(total / blocks) if worthwhile else 0


def run_blocked(reference: Reference, x: Tensor, parameters: Sequence[Tensor], rows: int) -> Tensor:
    """Small blocks also let the allocator hand back pages that are already mapped."""
    y = x.new_empty((*x.shape[:-1], len(reference.weights(parameters)[-1])))
    blocks = x.reshape(-1, x.shape[-1]).split(rows), y.view(-1, y.shape[-1]).split(rows)
    team.share_out(
        lambda block, result: result.copy_(reference(block, parameters, in_place=True)),
        zip(*blocks, strict=True),
    )
    return y
