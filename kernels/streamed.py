"""Kernels for one very wide hidden layer, such as 2-4999-1: computed in chunks, never stored."""

import triton
import triton.language as tl

from fusedmlp.kernels.activations import activate, differentiate, keep
from fusedmlp.kernels.forward import store_output
from fusedmlp.kernels.sums import add_to_sums, store_sums, zero_sums
from fusedmlp.kernels.tiles import (
    clip,
    dot,
    load_rows,
    load_weight,
    row_tile,
    start_from_bias,
    store_rows,
)


@triton.jit
def hidden_chunk(
    x: tl.tensor, parameters: tl.tuple, unit: tl.tensor, STAGE: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The kept hidden units from `unit` on, and the weights that lead into and out of them."""
    UP: tl.constexpr = STAGE.steps[0]
    DOWN: tl.constexpr = STAGE.steps[1]
    ACTIVATION: tl.constexpr = DOWN.before
    CHUNK: tl.constexpr = UP.output_tiles[0][1]
    up = load_weight(parameters[0], unit, 0, CHUNK, x.shape[1], UP, FORM)
    down = load_weight(parameters[DOWN.place], 0, unit, DOWN.output_tiles[0][1], CHUNK, DOWN, FORM)
    z = dot(x, tl.trans(up), start_from_bias(parameters[UP.bias], unit, CHUNK, UP, FORM), FORM)
    return keep(clip(z, unit, UP.outputs), ACTIVATION, FORM), up, down


@triton.jit
def load_end(
    ptr: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    return load_rows(ptr + start * SIZE, inside, 0, WIDTH, SIZE, SIZE).to(FORM.dtype)


@triton.jit(do_not_specialize=["rows"])
def streamed_forward_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    table_ptr: tl.tensor,
    parameters: tl.tuple,
    rows: tl.int64,
    PLAN: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Takes forward_kernel's arguments, so that they share a launcher."""
    STAGE: tl.constexpr = PLAN.stages[0]
    OUTPUT: tl.constexpr = PLAN.output
    UP: tl.constexpr = STAGE.steps[0]
    DOWN: tl.constexpr = STAGE.steps[1]
    ACTIVATION: tl.constexpr = DOWN.before
    start, inside = row_tile(tl.program_id(0), rows, FORM)
    x = load_end(x_ptr, start, inside, UP.inputs, UP.input_tiles[0][1], FORM)
    y = start_from_bias(parameters[DOWN.place + DOWN.bias], 0, DOWN.output_tiles[0][1], DOWN, FORM)
    for unit in range(0, UP.outputs, UP.output_tiles[0][1]):
        kept, _up, down = hidden_chunk(x, parameters, unit, STAGE, FORM)
        y = dot(activate(kept, ACTIVATION, FORM), tl.trans(down), y, FORM)
    store_output(y, y_ptr, saved_ptr, 0, (rows, start, inside), OUTPUT, FORM)


@triton.jit(do_not_specialize=["rows"])
def streamed_input_gradient_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    parameters: tl.tuple,
    rows: tl.int64,
    STAGE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    UP: tl.constexpr = STAGE.steps[0]
    DOWN: tl.constexpr = STAGE.steps[1]
    ACTIVATION: tl.constexpr = DOWN.before
    start, inside = row_tile(tl.program_id(0), rows, FORM)
    x = load_end(x_ptr, start, inside, UP.inputs, UP.input_tiles[0][1], FORM)
    dy = load_end(dy_ptr, start, inside, DOWN.outputs, DOWN.output_tiles[0][1], FORM)
    dx = tl.full(x.shape, 0.0, tl.float32)
    for unit in range(0, UP.outputs, UP.output_tiles[0][1]):
        kept, up, down = hidden_chunk(x, parameters, unit, STAGE, FORM)
        dh = clip(dot(dy, down, None, FORM), unit, UP.outputs)
        dx = dot(differentiate(dh, kept, ACTIVATION, FORM), up, dx, FORM)
    store_rows(dx_ptr + start * UP.inputs, dx.to(FORM.dtype), inside, 0, UP.inputs, UP.inputs)


@triton.jit(do_not_specialize=["rows"])
def streamed_parameter_gradient_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    parameters: tl.tuple,
    rows: tl.int64,
    STAGE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """The grid is (chunks of the hidden layer, shares of the rows)."""
    UP: tl.constexpr = STAGE.steps[0]
    DOWN: tl.constexpr = STAGE.steps[1]
    ACTIVATION: tl.constexpr = DOWN.before
    IN: tl.constexpr = UP.input_tiles[0][1]
    CHUNK: tl.constexpr = UP.output_tiles[0][1]
    OUT: tl.constexpr = DOWN.output_tiles[0][1]
    unit = tl.program_id(0) * CHUNK
    up_sums, down_sums = zero_sums(CHUNK, IN, FORM), zero_sums(OUT, CHUNK, FORM)

    tiles = ((rows + (FORM.rows - 1)) // FORM.rows).to(tl.int32)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        start, inside = row_tile(tile, rows, FORM)
        x = load_end(x_ptr, start, inside, UP.inputs, IN, FORM)
        dy = load_end(dy_ptr, start, inside, DOWN.outputs, OUT, FORM)
        kept, _up, down = hidden_chunk(x, parameters, unit, STAGE, FORM)
        kept = tl.where(inside, kept, 0.0)
        dz = differentiate(dot(dy, down, None, FORM), kept, ACTIVATION, FORM)
        up_sums = add_to_sums(up_sums, dz, x, UP, FORM)
        down_sums = add_to_sums(down_sums, dy, activate(kept, ACTIVATION, FORM), DOWN, FORM)

    partial_ptr += tl.program_id(1).to(tl.int64) * STAGE.gradient_stride
    store_sums(partial_ptr, up_sums, unit, 0, CHUNK, IN, UP, FORM)
    store_sums(partial_ptr, down_sums, 0, unit, OUT, CHUNK, DOWN, FORM)
