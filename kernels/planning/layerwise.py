"""Which calls take one launch for each layer, and what their forward pass saves.

Between two launches, a layer's result is an *operand*: ready for the next product, in blocks of
128 columns. In fp32 it is split (jit/matmul.py), with a scale for each row of each block, so the
program that made a block can split it, and no product has to.

    values  [rows, blocks, planes, 128]        scales  [rows, blocks], in fp32

Padding is zero. As in buffers.py, an offset into the saved buffer is a *column*: that many times
`rows` elements of the call's dtype.
"""

import itertools
from dataclasses import dataclass, fields
from typing import Any

import torch

from fusedmlp.kernels.chain import (
    ADD,
    MASK,
    Activation,
    Add,
    Affine,
    Call,
    Gain,
    Layer,
    Mask,
    Norm,
    Offset,
    Plus,
    Skip,
    Times,
    TimesAgain,
)
from fusedmlp.kernels.planning.specs import ABSENT, padded, row_stride

BLOCK = 128
WIDEST_HIDDEN, WIDEST_END = 2048, 4096

# All that these kernels know. A call in which any other field is set is not for them.
_STEPS = {Activation, Norm, Skip, Add, Affine, Times, TimesAgain, Mask, Plus, Gain, Offset}
_FIELDS = {
    *("layers", "inputs", "outputs", "bias", "steps", "members", "transposed"),
    *("chain", "dtype", "input_dtype", "parameter_dtype", "tf32", "input_gradient", "wanted"),
    *("fp32_output", "order", "segment_layers", "full_range"),
}


def _is_known(record: Any) -> bool:
    return all(
        getattr(record, each.name) == each.default
        for each in fields(record)
        if each.name not in _FIELDS
    )


def knows(call: Call) -> bool:
    """Whatever its sizes."""
    layers = call.chain.layers
    if call.order and (call.chain.members or any(map(has_own_launch, layers))):
        return False
    steps = {type(step) for layer in layers for step in layer.steps}
    return steps <= _STEPS and all(map(_is_known, (call, call.chain, *layers)))


def has_own_launch(layer: Layer) -> bool:
    """For its steps. A product's launch takes only an activation, and dropout after that."""
    return layer.steps not in ((), (layer.activation,), (layer.activation, MASK))


def supports(call: Call) -> bool:
    inputs, *hidden, outputs = call.chain.sizes
    widest_output = WIDEST_HIDDEN if call.chain.layers[-1].whole_rows else WIDEST_END
    fits = max(hidden, default=0) <= WIDEST_HIDDEN and inputs <= WIDEST_END
    return fits and outputs <= widest_output and knows(call)


def is_offered(call: Call) -> bool:
    """For wide calls nothing else is. Narrower ones gain where one kernel must stage or chunk."""
    if call.order > 1 or not supports(call):
        return False
    if call.wide:
        return True
    gains = call.order == 1 or (call.dtype == torch.float32 and not call.streamed)
    held = call.chain.sizes[1 : None if call.chain.layers[-1].whole_rows else -1]
    return gains and max(held, default=0) > 64


def blocks(width: int, block: int = BLOCK) -> int:
    return -(-width // block)


def block_after(call: Call, index: int) -> int:
    """The columns of a tile of that layer's result. Few outputs get a narrow one."""
    layers = call.chain.layers
    return min(padded(layers[-1].outputs), BLOCK) if 0 < index == len(layers) - 1 else BLOCK


def span_after(call: Call, index: int) -> int:
    block = block_after(call, index)
    return blocks(call.chain.layers[index].outputs, block) * block


def operand_columns(call: Call, width: int) -> int:
    """With room for two planes and their scales, however fp32 is multiplied."""
    scales = 4 * blocks(blocks(width), 4) if call.dtype == torch.float32 else 0
    return blocks(width) * BLOCK + scales


def curvature_columns(call: Call) -> list[int]:
    """For each layer: what a loss on first derivatives keeps of its activation."""
    return [
        span_after(call, index) if layer.activation.definition.curved else 0
        for index, layer in enumerate(call.chain.layers)
    ]


@dataclass(frozen=True)
class Saved:
    """The columns of what follows one Linear."""

    pre_activation: int  # in whole tiles, or before other steps as [rows, width]
    sum: int  # the value after "add", as [rows, width]
    operand: int  # for the next Linear


def _pre_activation_is_read(layer: Layer, last: bool) -> bool:
    if has_own_launch(layer):
        before_add = itertools.takewhile(lambda step: step != ADD, layer.steps)
        return ADD not in layer.steps or any(step.reads_input for step in before_add)
    name = layer.activation.name
    return name != "identity" and (last or name != "relu")  # the operand shows where ReLU is shut


def saved_layout(call: Call) -> tuple[list[Saved], int]:
    """With the count of columns. Neither depends on which gradients are asked for."""
    layers, found, columns = call.chain.layers, [], 0
    for index, layer in enumerate(layers):
        last, stride = index == len(layers) - 1, row_stride(layer.outputs)
        span = stride if has_own_launch(layer) else span_after(call, index)
        starts = []
        for size in (
            span if _pre_activation_is_read(layer, last) else 0,
            stride if ADD in layer.steps else 0,
            0 if last else operand_columns(call, layer.outputs),
        ):
            starts.append(columns if size else ABSENT)
            columns += size
        found.append(Saved(*starts))
    return found, columns
