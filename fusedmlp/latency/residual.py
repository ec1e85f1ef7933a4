"""The sizes of residual networks. Imports no torch.

Such a network is a Linear stem, equal blocks and a Linear head. A block computes
x + Linear(activation(Linear(LayerNorm(x)))), so n blocks make 2n + 1 hidden layers.
"""

import bisect
import math
from collections.abc import Sequence
from functools import partial

from fusedmlp.errors import InputError
from fusedmlp.shapes.family import Family, family_of, uniform
from fusedmlp.shapes.shape import MAX_DEPTH, Shape, whole_number

DEFAULT_BLOCKS = (1, 2, 4, 8, 16, 32)


def residual_shape(inputs: int, width: int, blocks: int, outputs: int) -> Shape:
    blocks = whole_number(blocks, "a number of blocks", most=(MAX_DEPTH - 1) // 2)
    return uniform(inputs, width, 2 * blocks + 1, outputs)


def blocks_of(shape: Shape) -> int:
    if shape.depth < 3 or shape.depth % 2 == 0 or len(set(shape.sizes[1:-1])) > 1:
        raise InputError(
            f"{shape} is no residual network, in which n blocks make 2n + 1 hidden layers of one "
            "width; 32-128x17-4 has 8 blocks"
        )
    return shape.depth // 2


def norm_parameters(shape: Shape) -> int:
    return blocks_of(shape) * 2 * shape.sizes[1]


def residual_family(
    budget: int, inputs: int, outputs: int, counts: Sequence[int], *, min_width: int, multiple: int
) -> Family:
    """For each count of blocks, the widest network within the budget, norms included."""

    def parameters(blocks: int, width: int) -> int:
        return width * (inputs + 1 + outputs) + outputs + blocks * 2 * width * (width + 2)

    def build(width: int, blocks: int) -> Shape:
        return residual_shape(inputs, width, blocks, outputs)

    possible = range(1, math.isqrt(budget) + 1)
    widths = {n: bisect.bisect(possible, budget, key=partial(parameters, n)) for n in counts}
    return family_of(budget, widths, build, min_width, multiple, norm_parameters)
