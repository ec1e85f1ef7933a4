"""The forward kernel: one program takes a tile of rows through a whole chain.

A hidden layer is a tuple of column tiles. What passes from layer to layer is the fp32
accumulator and not the activation: carried through a loop, an activation would make a round
trip through shared memory on every turn.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedmlp.kernels.activations import activate, keep
from fusedmlp.kernels.chain import Activation
from fusedmlp.kernels.layout import Stage
from fusedmlp.kernels.tiles import (
    clip,
    dot,
    load_rows,
    load_weight,
    parameters_of,
    row_tile,
    start_from_bias,
    store_rows,
)


@dataclass(frozen=True)
class Output:
    size: int
    activation: Activation
    saved: int  # as in Step
    pitch: int


@dataclass(frozen=True)
class Forward:
    stages: tuple[Stage, ...]
    output: Output


@triton.jit
def first_layer(
    x_ptr: tl.tensor,
    inside: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    first: tl.tensor,
    STEP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Accumulators for the units from `first` on, from an input that is read in chunks."""
    CHUNK: tl.constexpr = STEP.input_tiles[0][1]
    z: tl.tuple = ()
    for j in tl.static_range(len(STEP.output_tiles)):
        z += (
            start_from_bias(
                b_ptr, first + STEP.output_tiles[j][0], STEP.output_tiles[j][1], STEP, FORM
            ),
        )
    for source in range(0, STEP.inputs, CHUNK):
        x = load_rows(x_ptr, inside, source, CHUNK, STEP.inputs, STEP.inputs).to(FORM.dtype)
        summed: tl.tuple = ()
        for j in tl.static_range(len(z)):
            unit = first + STEP.output_tiles[j][0]
            weight = load_weight(w_ptr, unit, source, z[j].shape[1], CHUNK, STEP, FORM, True)
            summed += (dot(x, weight, z[j], FORM),)
        z = summed
    return z


@triton.jit
def activate_tiles(
    z: tl.tuple,
    saved_ptr: tl.tensor,
    column: tl.tensor,
    at: tl.tuple,
    STEP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """A step's input from the accumulators before it, stored on the way if training needs it."""
    ACTIVATION: tl.constexpr = STEP.before
    rows, start, inside = at
    h: tl.tuple = ()
    for i in tl.static_range(len(z)):
        kept = keep(clip(z[i], STEP.input_tiles[i][0], STEP.inputs), ACTIVATION, FORM)
        if STEP.saved >= 0:
            tile_ptr = saved_ptr + tl.multiple_of(
                rows * (STEP.saved + column) + start * STEP.pitch, 16
            )
            store_rows(tile_ptr, kept, inside, STEP.input_tiles[i][0], STEP.pitch, STEP.pitch)
        h += (activate(kept, ACTIVATION, FORM),)
    return h


@triton.jit
def add_product(
    z: tl.tensor,
    h: tl.tensor,
    w_ptr: tl.tensor,
    first_out: tl.tensor,
    FIRST_IN: tl.constexpr,
    STEP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    OUT: tl.constexpr = z.shape[1]
    IN: tl.constexpr = h.shape[1]
    if FORM.terms >= IN:
        z = dot(h, load_weight(w_ptr, first_out, FIRST_IN, OUT, IN, STEP, FORM, True), z, FORM)
    else:
        # An fp32 product holds all its operands in registers, so a long one is taken in parts.
        LEFT: tl.constexpr = STEP.inputs - FIRST_IN
        for term in range(0, IN if IN < LEFT else LEFT, FORM.terms):
            part = tl.broadcast_to(
                term + tl.arange(0, FORM.terms)[None, :], (FORM.rows, FORM.terms)
            )
            weight = load_weight(
                w_ptr, first_out, FIRST_IN + term, OUT, FORM.terms, STEP, FORM, True
            )
            z = dot(tl.gather(h, part, 1), weight, z, FORM)
    return z


@triton.jit
def linear(
    h: tl.tuple,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    z = start_from_bias(b_ptr, first, WIDTH, STEP, FORM)
    for i in tl.static_range(len(h)):
        z = add_product(z, h[i], w_ptr, first, STEP.input_tiles[i][0], STEP, FORM)
    return z


@triton.jit
def hidden_layer(
    z: tl.tuple,
    pointers: tl.tuple,
    turn: tl.tensor,
    at: tl.tuple,
    STAGE: tl.constexpr,
    INDEX: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    STEP: tl.constexpr = STAGE.steps[INDEX]
    w_ptr, b_ptr = parameters_of(pointers[0], pointers[1], turn, STAGE, INDEX, FORM)
    h = activate_tiles(z, pointers[2], turn * STAGE.saved_stride, at, STEP, FORM)
    z = ()
    for j in tl.static_range(len(STEP.output_tiles)):
        z += (
            linear(h, w_ptr, b_ptr, STEP.output_tiles[j][0], STEP.output_tiles[j][1], STEP, FORM),
        )
    return z


@triton.jit
def hidden_stage(
    z: tl.tuple,
    pointers: tl.tuple,
    at: tl.tuple,
    PLAN: tl.constexpr,
    S: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    STAGE: tl.constexpr = PLAN.stages[S]
    if STAGE.turns == 1:
        z = hidden_layer(z, pointers, 0, at, STAGE, 0, FORM)
    else:
        # A row count has no sign bit. The term keeps ptxas from unrolling the loop again.
        for turn in range(STAGE.turns + (at[0] >> 63).to(tl.int32)):
            for i in tl.static_range(len(STAGE.steps)):
                z = hidden_layer(z, pointers, turn, at, STAGE, i, FORM)
    return z


@triton.jit
def store_output(
    z: tl.tensor,
    y_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    first: tl.tensor,
    at: tl.tuple,
    OUTPUT: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    ACTIVATION: tl.constexpr = OUTPUT.activation
    rows, start, inside = at
    kept = keep(z, ACTIVATION, FORM)
    if OUTPUT.saved >= 0:
        tile_ptr = saved_ptr + rows * OUTPUT.saved + start * OUTPUT.pitch
        store_rows(tile_ptr, kept, inside, first, OUTPUT.pitch, OUTPUT.pitch)
    y = activate(kept, ACTIVATION, FORM)
    store_rows(y_ptr + start * OUTPUT.size, y, inside, first, OUTPUT.size, OUTPUT.size)


@triton.jit(do_not_specialize=["rows"])
def forward_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    table_ptr: tl.tensor,
    parameters: tl.tuple,
    rows: tl.int64,
    PLAN: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    FIRST: tl.constexpr = PLAN.stages[0].steps[0]
    LAST: tl.constexpr = PLAN.stages[len(PLAN.stages) - 1].steps[0]
    OUTPUT: tl.constexpr = PLAN.output
    CHUNK: tl.constexpr = LAST.output_tiles[0][1]
    start, inside = row_tile(tl.program_id(0), rows, FORM)
    at = (rows, start, inside)
    x_ptr += start * FIRST.inputs
    w_ptr, b_ptr = parameters[LAST.place], parameters[LAST.place + LAST.bias]

    if len(PLAN.stages) > 1:
        z = first_layer(x_ptr, inside, parameters[0], parameters[FIRST.bias], 0, FIRST, FORM)
        for s in tl.static_range(1, len(PLAN.stages) - 1):
            z = hidden_stage(z, (parameters, table_ptr, saved_ptr), at, PLAN, s, FORM)
        h = activate_tiles(z, saved_ptr, 0, at, LAST, FORM)
    for first in range(0, OUTPUT.size, CHUNK):
        if len(PLAN.stages) > 1:
            y = linear(h, w_ptr, b_ptr, first, CHUNK, LAST, FORM)
        else:
            y = first_layer(x_ptr, inside, w_ptr, b_ptr, first, LAST, FORM)[0]
        store_output(y, y_ptr, saved_ptr, first, at, OUTPUT, FORM)
