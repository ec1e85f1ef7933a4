"""The backward kernel: one launch walks a chain's segments from the last to the first.

A program keeps a segment's parameter gradients in registers over all its row tiles and writes
them once, as its own row of partial sums. Nothing is atomic, so results repeat bit for bit. It
meets the same rows in every segment, so it waits for no other program.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedmlp.kernels.activations import activate, differentiate, keep
from fusedmlp.kernels.layout import Segment
from fusedmlp.kernels.sums import add_to_sums, store_sums, zero_sums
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
class Backward:
    segments: tuple[Segment, ...]
    scratch_columns: int
    partial_pitch: int


@triton.jit
def open_layer(
    w_ptr: tl.tensor, SEGMENT: tl.constexpr, INDEX: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """A layer's weight, and zeros for its two gradients."""
    STEP: tl.constexpr = SEGMENT.steps[INDEX]
    OUT: tl.constexpr = STEP.output_tiles[0][1]
    IN: tl.constexpr = STEP.input_tiles[0][1]
    weight = load_weight(w_ptr, 0, 0, OUT, IN, STEP, FORM)
    return weight, zero_sums(OUT, IN, FORM)


@triton.jit
def recompute(
    h: tl.tensor,
    weight: tl.tensor,
    b_ptr: tl.tensor,
    inside: tl.tensor,
    SEGMENT: tl.constexpr,
    INDEX: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """What layer INDEX + 1 was given in the forward pass: kept, and activated."""
    STEP: tl.constexpr = SEGMENT.steps[INDEX]
    ACTIVATION: tl.constexpr = SEGMENT.steps[INDEX + 1].before
    z = dot(h, tl.trans(weight), start_from_bias(b_ptr, 0, weight.shape[0], STEP, FORM), FORM)
    # Rows past the end have no gradient, but an overflow in one would still put NaN in the sums.
    kept = tl.where(inside, keep(clip(z, 0, STEP.outputs), ACTIVATION, FORM), 0.0)
    return kept, activate(kept, ACTIVATION, FORM)


@triton.jit
def step_back(
    gradient: tl.tensor,
    kept: tl.tensor,
    h: tl.tensor,
    weight: tl.tensor,
    sums: tl.tuple,
    SEGMENT: tl.constexpr,
    INDEX: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    STEP: tl.constexpr = SEGMENT.steps[INDEX]
    ACTIVATION: tl.constexpr = STEP.before
    sums = add_to_sums(sums, gradient, h, STEP, FORM)
    if INDEX > 0 or SEGMENT.passes:
        gradient = clip(dot(gradient, weight, None, FORM), 0, STEP.inputs)
        gradient = differentiate(gradient, kept, ACTIVATION, FORM)
    return gradient, sums


@triton.jit
def close_layer(
    partial_ptr: tl.tensor,
    sums: tl.tuple,
    SEGMENT: tl.constexpr,
    INDEX: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    STEP: tl.constexpr = SEGMENT.steps[INDEX]
    store_sums(partial_ptr, sums, 0, 0, STEP.output_tiles[0][1], STEP.input_tiles[0][1], STEP, FORM)


@triton.jit
def segment_on_chip(
    ends: tl.tuple,
    layers: tl.tuple,
    partial_ptr: tl.tensor,
    rows: tl.tensor,
    SEGMENT: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    LAYERS: tl.constexpr = len(SEGMENT.steps)
    HEAD: tl.constexpr = SEGMENT.steps[0]
    TAIL: tl.constexpr = SEGMENT.steps[LAYERS - 1]
    BEFORE: tl.constexpr = HEAD.before
    kept_ptr, read_ptr, write_ptr = ends
    weights: tl.tuple = ()
    sums: tl.tuple = ()
    for i in tl.static_range(LAYERS):
        opened = open_layer(layers[i][0], SEGMENT, i, FORM)
        weights, sums = weights + (opened[0],), sums + (opened[1],)

    tiles = ((rows + (FORM.rows - 1)) // FORM.rows).to(tl.int32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        start, inside = row_tile(tile, rows, FORM)
        tile_ptr = kept_ptr + start * HEAD.pitch
        loaded = load_rows(tile_ptr, inside, 0, HEAD.input_tiles[0][1], HEAD.pitch, HEAD.pitch)
        kept: tl.tuple = (loaded,)
        h: tl.tuple = (activate(loaded, BEFORE, FORM),)
        for i in tl.static_range(LAYERS - 1):
            again = recompute(h[i], weights[i], layers[i][1], inside, SEGMENT, i, FORM)
            kept, h = kept + (again[0],), h + (again[1],)

        tile_ptr = read_ptr + start * SEGMENT.read_pitch
        WIDTH: tl.constexpr = TAIL.output_tiles[0][1]
        gradient = load_rows(tile_ptr, inside, 0, WIDTH, SEGMENT.read_columns, SEGMENT.read_pitch)
        added: tl.tuple = ()
        for i in tl.static_range(LAYERS - 1, -1, -1):
            back = step_back(gradient, kept[i], h[i], weights[i], sums[i], SEGMENT, i, FORM)
            gradient, added = back[0], (back[1],) + added
        sums = added
        if SEGMENT.passes:
            tile_ptr = write_ptr + start * SEGMENT.write_pitch
            store_rows(tile_ptr, gradient, inside, 0, HEAD.pitch, SEGMENT.write_pitch)

    for i in tl.static_range(LAYERS):
        close_layer(partial_ptr, sums[i], SEGMENT, i, FORM)


@triton.jit
def segment_in_chunks(
    ends: tl.tuple, w_ptr: tl.tensor, rows: tl.tensor, SEGMENT: tl.constexpr, FORM: tl.constexpr
) -> None:
    """Only the gradient of the input, for a layer that is too large to hold."""
    STEP: tl.constexpr = SEGMENT.steps[0]
    ACTIVATION: tl.constexpr = STEP.before
    OUT: tl.constexpr = STEP.output_tiles[0][1]
    IN: tl.constexpr = STEP.input_tiles[0][1]
    kept_ptr, read_ptr, write_ptr = ends
    tiles = ((rows + (FORM.rows - 1)) // FORM.rows).to(tl.int32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        start, inside = row_tile(tile, rows, FORM)
        for source in range(0, STEP.inputs, IN):
            total = tl.full((FORM.rows, IN), 0.0, tl.float32)
            for unit in range(0, STEP.outputs, OUT):
                tile_ptr = read_ptr + start * SEGMENT.read_pitch
                part = load_rows(
                    tile_ptr, inside, unit, OUT, SEGMENT.read_columns, SEGMENT.read_pitch
                )
                total = dot(
                    part, load_weight(w_ptr, unit, source, OUT, IN, STEP, FORM), total, FORM
                )
            kept = load_rows(
                kept_ptr + start * STEP.pitch, inside, source, IN, STEP.pitch, STEP.pitch
            )
            gradient = differentiate(clip(total, source, STEP.inputs), kept, ACTIVATION, FORM)
            result_ptr = write_ptr + start * SEGMENT.write_pitch
            store_rows(result_ptr, gradient, inside, source, STEP.pitch, SEGMENT.write_pitch)


@triton.jit
def segment_turn(
    pointers: tl.tuple,
    turn: tl.tensor,
    rows: tl.tensor,
    PLAN: tl.constexpr,
    S: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    SEGMENT: tl.constexpr = PLAN.segments[S]
    x_ptr, dy_ptr, dx_ptr, saved_ptr, scratch_ptr, partial_ptr, table_ptr, parameters = pointers
    moved = turn * SEGMENT.scratch_stride
    if SEGMENT.first:
        kept_ptr, write_ptr = x_ptr, dx_ptr
    else:
        column = SEGMENT.steps[0].saved + turn * SEGMENT.saved_stride
        kept_ptr = saved_ptr + tl.multiple_of(rows * column, 16)
        column = (SEGMENT.writes + moved) % PLAN.scratch_columns
        write_ptr = scratch_ptr + tl.multiple_of(rows * column, 16)
    if SEGMENT.last:
        read_ptr = dy_ptr
    else:
        column = (SEGMENT.reads + moved) % PLAN.scratch_columns
        read_ptr = scratch_ptr + tl.multiple_of(rows * column, 16)
        tl.debug_barrier()  # other threads of this program wrote what is read next

    ends = (kept_ptr, read_ptr, write_ptr)
    layers: tl.tuple = ()
    for i in tl.static_range(len(SEGMENT.steps)):
        layers += (parameters_of(parameters, table_ptr, turn, SEGMENT, i, FORM),)
    if SEGMENT.on_chip:
        segment_on_chip(
            ends, layers, partial_ptr + turn * SEGMENT.gradient_stride, rows, SEGMENT, FORM
        )
    elif SEGMENT.passes:
        segment_in_chunks(ends, layers[0][0], rows, SEGMENT, FORM)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    table_ptr: tl.tensor,
    parameters: tl.tuple,
    rows: tl.int64,
    PLAN: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    partial_ptr += tl.program_id(0).to(tl.int64) * PLAN.partial_pitch
    pointers = (x_ptr, dy_ptr, dx_ptr, saved_ptr, scratch_ptr, partial_ptr, table_ptr, parameters)
    for s in tl.static_range(len(PLAN.segments) - 1, -1, -1):
        if PLAN.segments[s].turns == 1:
            segment_turn(pointers, 0, rows, PLAN, s, FORM)
        else:
            # Addresses hoisted out of this loop would stay in registers through the inner one.
            for done in tl.range(PLAN.segments[s].turns, disable_licm=True):
                segment_turn(pointers, PLAN.segments[s].turns - 1 - done, rows, PLAN, s, FORM)


@triton.jit(do_not_specialize=["rows"])
def output_gradient_kernel(
    dy_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    rows: tl.int64,
    OUTPUT: tl.constexpr,
    CHUNK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """The way back through the output activation."""
    ACTIVATION: tl.constexpr = OUTPUT.activation
    start, inside = row_tile(tl.program_id(0), rows, FORM)
    for first in range(0, OUTPUT.size, CHUNK):
        dy = load_rows(dy_ptr + start * OUTPUT.size, inside, first, CHUNK, OUTPUT.size, OUTPUT.size)
        kept = load_rows(
            kept_ptr + start * OUTPUT.pitch, inside, first, CHUNK, OUTPUT.size, OUTPUT.pitch
        )
        dz = differentiate(dy.to(tl.float32), kept, ACTIVATION, FORM)
        store_rows(dz_ptr + start * OUTPUT.size, dz, inside, first, OUTPUT.size, OUTPUT.size)
