"""Comparing an encoding's kernel with PyTorch."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from fusedmlp.execution.encodings import perform
from fusedmlp.kernels.encodings import Level, Part
from fusedmlp.trust.checking import Mismatch, PoisonedOutputs

if TYPE_CHECKING:
    from fusedmlp.kernels.encoder import Encoder

_TOLERANCE = 2e-5  # of the largest value: fp32 sums in another order


def _stand_ins(part: Part) -> Iterator[Part]:
    """A user's table may fill the GPU. These have a hashed, a dense and a wrapped level in all."""
    dense = tuple(5**axis for axis in range(part.inputs))
    odd = tuple(2654435761 * (2 * axis + 1) % 2**32 for axis in range(part.inputs))
    kinds = [(41.75, 64, True, odd), (3.5, 632, False, dense), (90.25, 27, False, dense)]
    for first in range(0, len(kinds), len(part.levels)):
        levels: list[Level] = []
        for scale, size, hashed, steps in kinds[first : first + len(part.levels)]:
            levels.append(Level(scale, sum(each.size for each in levels), size, hashed, steps))
        yield part._replace(levels=tuple(levels), first_parameter=4 + part.first_parameter % 4)


def check_encoder(encoder: "Encoder") -> Mismatch | None:
    """Call it through `isolated`. All that the kernel must not write is compared too."""
    part = encoder.task.part
    twins = map(encoder.with_part, _stand_ins(part)) if part.levels else [encoder]
    return next(filter(None, map(_compare, twins)), None)


def _compare(encoder: "Encoder") -> Mismatch | None:
    task, generator = encoder.task, torch.Generator().manual_seed(0)
    rows = encoder.tile_rows + 37

    def uniform(*shape: int) -> torch.Tensor:
        drawn = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (2 * drawn - 1).to(encoder.device.tensors)

    x, params = uniform(rows, task.inputs) * 0.6 + 0.5, uniform(8 + task.part.parameters)
    upstream = uniform(rows, task.columns).to(task.dtype)
    tensors = [x, params, upstream, uniform(*x.shape)][: 3 + task.order]
    like = {"input": x, "table": params, "features": upstream}[task.result]
    got, expected = like.flip(0), like.flip(0).float()
    with torch.no_grad():
        with PoisonedOutputs():
            encoder(tensors, got, 0.25)
        perform(task, tensors, expected, 0.25)
    bound = _TOLERANCE * expected.abs().max() + torch.finfo(got.dtype).eps * expected.abs()
    bound = bound.clamp_min(1e-30)  # a constant's gradient is zero throughout
    worst = float(((got - expected).abs() / bound).nan_to_num(math.inf).max())
    return None if worst <= 1 else Mismatch(f"its error is {worst:.3g} times what is allowed")
