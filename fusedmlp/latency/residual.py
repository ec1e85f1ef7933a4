"""The sizes of residual networks. Imports no torch.

Such a network is a Linear stem, equal blocks and a Linear head. A block computes
x + Linear(activation(Linear(LayerNorm(x)))), so n blocks make 2n + 1 hidden layers.
"""

import bisect
import math
from collections.abc import Sequence
from functools import partial

from fusedmlp.errors import InputError
from fusedmlp.shapes.family import Family, Rejected
from fusedmlp.shapes.shape import MAX_DEPTH, Shape, whole_number

DEFAULT_BLOCKS = (1, 2, 4, 8, 16, 32)


def residual_shape(inputs: int, width: int, blocks: int, outputs: int) -> Shape:
    blocks = whole_number(blocks, "a number of blocks", most=(MAX_DEPTH - 1) // 2)
    return Shape([inputs, *[width] * (2 * blocks + 1), outputs])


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

    shapes, rejected = [], []
    for blocks in counts:
        widths = range(multiple, math.isqrt(budget) + 1, multiple)
        width = multiple * bisect.bisect_right(widths, budget, key=partial(parameters, blocks))
        if width >= min_width:
            shapes.append(residual_shape(inputs, width, blocks, outputs))
        else:
            reason = f"width {width} is under the minimum of {min_width}"
            rejected.append(Rejected(blocks, width, reason))
    if not shapes:
        least = parameters(min(counts), -(-min_width // multiple) * multiple)
        raise InputError(
            f"no residual network of width {min_width} or more fits a budget of {budget:,}; "
            f"the smallest workable budget is {least:,} parameters"
        )
    return Family(budget, tuple(shapes), tuple(rejected))
