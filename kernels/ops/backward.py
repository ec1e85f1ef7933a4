"""The backward kernel: one launch walks a chain's segments from the last to the first.

A program keeps a segment's parameter gradients in registers over all its row tiles and writes
them once, as its own row of partial sums. Nothing is atomic, so results repeat bit for bit. It
meets the same rows in every segment, so it waits for no other program.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import WIDEST_HIDDEN, Call
from fusedmlp.kernels.jit.epilogue import (
    Passed,
    StepValues,
    epilogue,
    epilogue_backward,
    preactivation,
    restore,
    step_values,
)
from fusedmlp.kernels.jit.linear import first_sum, left_operand, linear, with_bias
from fusedmlp.kernels.jit.matmul import as_accumulator, dot, input_dot, pinned, settled
from fusedmlp.kernels.jit.memory import (
    Parameters,
    Rows,
    at_column,
    clip,
    from_registers,
    load_rows,
    load_weight,
    masked,
    opaque_zero,
    row_tile,
    static,
    store_rows,
    tile_count,
    tile_id,
    tile_step,
    weight_and_bias,
)
from fusedmlp.kernels.jit.norms import store_norm_sums, zero_norm_sums
from fusedmlp.kernels.jit.weight_gradients import add_to_sums, store_sums, zero_sums
from fusedmlp.kernels.launch import Work
from fusedmlp.kernels.ops.launchers import BackwardLauncher, Buffers, profiler_name
from fusedmlp.kernels.ops.pack import Pack
from fusedmlp.kernels.planning.buffers import Segment, training_layout
from fusedmlp.kernels.planning.specs import ABSENT, ForwardSpec, Linear, Loop, row_stride
from fusedmlp.kernels.planning.tilings import Configuration, Tiling, stays_in_registers


@dataclass(frozen=True)
class BackwardSpec:
    loops: tuple[Loop, ...]  # of Segments, in forward order
    scratch_columns: int
    partial_stride: int
    # For each loop that `loop_in_registers` takes, its Linear as backward multiplies by it.
    reversed: tuple[Linear | None, ...]


class Pointers(NamedTuple):
    """The kernel's, or those of one segment: its input, and the gradients at its two ends."""

    x: tl.tensor
    dy: tl.tensor
    dx: tl.tensor
    saved: tl.tensor
    scratch: tl.tensor
    partial: tl.tensor


@triton.jit
def open_layer(
    parameters: Parameters, it: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """Its weight [BLOCK_N, BLOCK_K], its bias's pointer, and what the steps before it read."""
    w_ptr, b_ptr = weight_and_bias(parameters, it, LINEAR, META)
    weight = load_weight(w_ptr, 0, 0, LINEAR.block_n, LINEAR.block_k, LINEAR, META)
    if from_registers(META) and META.block_m == 64:  # or two programs overflow 100 KB
        weight = pinned(weight)
    return weight, b_ptr, step_values(parameters, it, static(LINEAR.prologue), META)


@triton.jit
def recompute(
    h: tl.tensor,
    weight: tl.tensor,
    b_ptr: tl.tensor,
    rows: Rows,
    values: StepValues,
    SEGMENT: tl.constexpr,
    INDEX: tl.constexpr,
    META: tl.constexpr,
) -> Passed:
    """The forward pass from the input of Linear INDEX - 1 to that of Linear INDEX."""
    LINEAR: tl.constexpr = SEGMENT.linears[INDEX - 1]
    BOUNDARY: tl.constexpr = SEGMENT.linears[INDEX].prologue
    acc = first_sum(b_ptr, 0, LINEAR.block_n, LINEAR, META)
    if LINEAR.prologue.first:
        acc = input_dot(h, tl.trans(weight), acc, META)
    else:
        acc = dot(h, tl.trans(weight), acc, META, LINEAR.inputs)
    pre = preactivation(with_bias(acc, b_ptr, 0, LINEAR, META), 0, BOUNDARY, META)
    # Rows past the end have no gradient, but an overflow in one would still put NaN in the sums.
    # A third layer follows a ReLU, so in those rows it then gives just its bias.
    if INDEX == 1:
        pre = masked(pre, rows.mask)
    return epilogue((pre,), (), values, BOUNDARY, META)


@triton.jit
def segment_on_chip(
    ptrs: Pointers,
    parameters: Parameters,
    it: tl.tensor,
    total: tl.tensor,
    SEGMENT: tl.constexpr,
    META: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = len(SEGMENT.linears)
    HEAD: tl.constexpr = SEGMENT.head
    weights: tl.tuple = ()
    biases: tl.tuple = ()
    values: tl.tuple = ()
    sums: tl.tuple = ()
    for i in tl.static_range(COUNT):
        weight, b_ptr, own = open_layer(parameters, it, static(SEGMENT.linears[i]), META)
        weights, biases, values = weights + (weight,), biases + (b_ptr,), values + (own,)
        sums += (zero_sums(static(SEGMENT.linears[i]), META),)
    norm_sums, tiles = zero_norm_sums(HEAD), tile_count(total, META)

    STAGES: tl.constexpr = META.num_stages if META.scaled else None
    # Addresses that are worked out before the loop spill, unless the activation needs no registers.
    ROOMY: tl.constexpr = COUNT == 3 or (from_registers(META) and COUNT == 2 and META.block_m == 64)
    IN_LOOP: tl.constexpr = not (ROOMY or META.scaled)
    first, step = tile_id(), tile_step()
    for tile in tl.range(first, tiles, step, num_stages=STAGES, disable_licm=IN_LOOP):
        rows = row_tile(tile, total, META)
        # Triton 3.6 forgets the fields of a NamedTuple that is appended to a tuple.
        passed = restore(ptrs.x, rows, 0, StepValues(*values[0]), HEAD, META)
        h: tl.tuple = (passed.result[0].to(META.dtype),)
        inputs: tl.tuple = (passed.inputs,)
        for i in tl.static_range(1, COUNT):
            passed = recompute(
                h[i - 1],
                weights[i - 1],
                biases[i - 1],
                rows,
                StepValues(*values[i]),
                SEGMENT,
                i,
                META,
            )
            h, inputs = h + (passed.result[0].to(META.dtype),), inputs + (passed.inputs,)

        N: tl.constexpr = SEGMENT.linears[COUNT - 1].block_n
        dz = load_rows(ptrs.dy, rows, 0, N, SEGMENT.read_columns, SEGMENT.read_stride)
        dz = as_accumulator(dz, META)
        added: tl.tuple = ()
        for i in tl.static_range(COUNT - 1, -1, -1):
            added = (add_to_sums(sums[i], dz, h[i], static(SEGMENT.linears[i]), META),) + added
            if i > 0 or SEGMENT.passes:
                dh = dot(dz, weights[i], None, META, SEGMENT.linears[i].outputs)
                dz, norm_sums = epilogue_backward(
                    dh, inputs[i], norm_sums, ptrs.scratch, rows, StepValues(*values[i]),
                    static(SEGMENT.linears[i].prologue), META,
                )  # fmt: skip
                dz = clip(dz, 0, SEGMENT.linears[i].inputs)
        sums = added
        if SEGMENT.passes:
            store_rows(ptrs.dx, dz, rows, 0, HEAD.stride, SEGMENT.write_stride)

    for i in tl.static_range(COUNT):
        store_sums(ptrs.partial, sums[i], 0, 0, static(SEGMENT.linears[i]), META)
    store_norm_sums(ptrs.partial, norm_sums, HEAD)


@triton.jit
def segment_in_chunks(
    ptrs: Pointers,
    parameters: Parameters,
    it: tl.tensor,
    total: tl.tensor,
    SEGMENT: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """All but the gradients of the weight and the bias, for a layer that is too large to hold."""
    LINEAR: tl.constexpr = SEGMENT.linears[0]
    HEAD: tl.constexpr = SEGMENT.head
    N: tl.constexpr = LINEAR.block_n
    K: tl.constexpr = LINEAR.block_k
    w_ptr = weight_and_bias(parameters, it, LINEAR, META)[0]
    values, norm_sums = step_values(parameters, it, HEAD, META), zero_norm_sums(HEAD)
    for tile in range(tile_id(), tile_count(total, META), tile_step()):
        rows = row_tile(tile, total, META)
        for k in range(0, LINEAR.inputs, K):
            dh = tl.full((META.block_m, K), 0.0, tl.float32)
            for n in tl.range(0, LINEAR.outputs, N, num_stages=META.num_stages):
                part = load_rows(ptrs.dy, rows, n, N, SEGMENT.read_columns, SEGMENT.read_stride)
                part, w = as_accumulator(part, META), load_weight(w_ptr, n, k, N, K, LINEAR, META)
                dh = settled(dot(part, w, dh, META))
            inputs = restore(ptrs.x, rows, k, values, HEAD, META).inputs
            dz, norm_sums = epilogue_backward(
                dh, inputs, norm_sums, ptrs.scratch, rows, values, HEAD, META
            )
            store_rows(
                ptrs.dx, clip(dz, k, LINEAR.inputs), rows, k, HEAD.stride, SEGMENT.write_stride
            )
    store_norm_sums(ptrs.partial, norm_sums, HEAD)


@triton.jit
def run_segment(
    ptrs: Pointers,
    parameters: Parameters,
    it: tl.tensor,
    total: tl.tensor,
    SEGMENT: tl.constexpr,
    SCRATCH_COLUMNS: tl.constexpr,
    META: tl.constexpr,
) -> None:
    moved = it * SEGMENT.head.advance.scratch
    if SEGMENT.first:
        x_ptr, dx_ptr = ptrs.x, ptrs.dx
    else:
        x_ptr = ptrs.saved
        dx_ptr = at_column(ptrs.scratch, total, (SEGMENT.writes + moved) % SCRATCH_COLUMNS)
    if SEGMENT.last:
        dy_ptr = ptrs.dy
    else:
        dy_ptr = at_column(ptrs.scratch, total, (SEGMENT.reads + moved) % SCRATCH_COLUMNS)
        tl.debug_barrier()  # other threads of this program wrote what is read next
    partial_ptr = ptrs.partial + it * SEGMENT.head.advance.gradient
    own = Pointers(x_ptr, dy_ptr, dx_ptr, ptrs.saved, ptrs.scratch, partial_ptr)
    if SEGMENT.on_chip:
        segment_on_chip(own, parameters, it, total, SEGMENT, META)
    elif SEGMENT.passes:
        segment_in_chunks(own, parameters, it, total, SEGMENT, META)


@triton.jit
def run_loop(
    ptrs: Pointers,
    parameters: Parameters,
    total: tl.tensor,
    LOOP: tl.constexpr,
    SCRATCH_COLUMNS: tl.constexpr,
    META: tl.constexpr,
) -> None:
    if LOOP.iterations == 1:
        run_segment(ptrs, parameters, 0, total, static(LOOP.body[0]), SCRATCH_COLUMNS, META)
    else:
        # Addresses hoisted out of this loop would stay in registers through the inner one.
        for done in tl.range(LOOP.iterations, disable_licm=True):
            it = LOOP.iterations - 1 - done
            for i in tl.static_range(len(LOOP.body) - 1, -1, -1):
                run_segment(
                    ptrs, parameters, it, total, static(LOOP.body[i]), SCRATCH_COLUMNS, META
                )


@triton.jit
def loop_in_registers(
    ptrs: Pointers,
    parameters: Parameters,
    total: tl.tensor,
    LOOP: tl.constexpr,
    BACK: tl.constexpr,
    SCRATCH_COLUMNS: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """`run_loop` with the rows outside, so that no gradient goes through memory between layers.

    Each tile adds to the partial sums instead. No other thread adds there, so the bits repeat.
    """
    SEGMENT: tl.constexpr = LOOP.body[0]
    LINEAR: tl.constexpr = SEGMENT.linears[0]
    HEAD: tl.constexpr = SEGMENT.head
    SIZE: tl.constexpr = LOOP.iterations * HEAD.advance.gradient
    TOP: tl.constexpr = SEGMENT.reads + (LOOP.iterations - 1) * HEAD.advance.scratch
    for first in range(0, SIZE, 1024):
        offsets = first + tl.arange(0, 1024)
        tl.store(ptrs.partial + LINEAR.dweight + offsets, 0.0, mask=offsets < SIZE)
    dy_ptr = at_column(ptrs.scratch, total, TOP % SCRATCH_COLUMNS)
    dx_ptr = at_column(ptrs.scratch, total, SEGMENT.writes % SCRATCH_COLUMNS)
    tl.debug_barrier()
    for tile in tl.range(tile_id(), tile_count(total, META), tile_step(), disable_licm=True):
        rows = row_tile(tile, total, META)
        dz = load_rows(dy_ptr, rows, 0, LINEAR.block_n, SEGMENT.read_columns, SEGMENT.read_stride)
        dz = as_accumulator(dz, META)
        for done in tl.range(LOOP.iterations + opaque_zero(), num_stages=META.num_stages):
            it = LOOP.iterations - 1 - done
            values = step_values(parameters, it, HEAD, META)
            passed = restore(ptrs.saved, rows, 0, values, HEAD, META)
            sums = add_to_sums(zero_sums(LINEAR, META), dz, passed.result[0], LINEAR, META)
            store_sums(ptrs.partial + it * HEAD.advance.gradient, sums, 0, 0, LINEAR, META, True)
            w_ptr, scales_ptr = weight_and_bias(parameters, it, BACK, META)
            left = left_operand((dz,), w_ptr, BACK, META)
            dh = linear(left, w_ptr, w_ptr, scales_ptr, 0, BACK, META)[0]
            dz = epilogue_backward(
                dh, passed.inputs, zero_norm_sums(HEAD), ptrs.scratch, rows, values, HEAD, META
            )[0]
            dz = clip(dz, 0, LINEAR.inputs)
        tl.debug_barrier()  # it may take the place of what was read
        store_rows(dx_ptr, dz, rows, 0, HEAD.stride, SEGMENT.write_stride)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("backward"))
def backward_kernel(
    x_ptr: tl.tensor,  # [rows, inputs]
    dy_ptr: tl.tensor,  # [rows, outputs]: the gradient of the last Linear's result
    dx_ptr: tl.tensor,  # [rows, inputs]
    saved_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    partial_ptr: tl.tensor,  # [programs, SPEC.partial_stride]
    packed_ptr: tl.tensor,
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    partial_ptr += tile_id().to(tl.int64) * SPEC.partial_stride
    ptrs = Pointers(x_ptr, dy_ptr, dx_ptr, saved_ptr, scratch_ptr, partial_ptr)
    parameters = Parameters(arguments, table_ptr, packed_ptr)
    for i in tl.static_range(len(SPEC.loops) - 1, -1, -1):
        if SPEC.reversed[i] is None:
            run_loop(ptrs, parameters, rows, static(SPEC.loops[i]), SPEC.scratch_columns, META)
        else:
            loop_in_registers(
                ptrs, parameters, rows, static(SPEC.loops[i]), static(SPEC.reversed[i]),
                SPEC.scratch_columns, META,
            )  # fmt: skip


class Backward(BackwardLauncher):
    def __init__(self, call: Call, configuration: Configuration) -> None:
        super().__init__(call, configuration)
        training = training_layout(call)
        loops = tuple(
            replace(loop, body=tuple(_tiled(each, self.tiling) for each in loop.body))
            for loop in training.loops
        )
        self.size, self._stride = training.held, row_stride(training.held)
        asked, packs, self._packed = self.tiling.rows_outside and self.meta.scaled, {}, 0
        for at, loop in enumerate(loops):
            if asked and stays_in_registers(call, loop):
                back = _reversed(loop.body[0].linears[0], self._packed)
                packs[at] = Loop((back,), loop.iterations)
                self._packed += back.advance.packed * loop.iterations
        if packs:  # all their entries are in the table, so this launch takes no arguments
            self.pack = Pack(call, configuration, ForwardSpec((*packs.values(),), back.prologue))
        backs = tuple(packs[at].body[0] if at in packs else None for at in range(len(loops)))
        spec = BackwardSpec(loops, max(1, training.scratch_columns), self._stride, backs)
        looped = [each for loop in loops if loop.iterations > 1 for each in loop.body]
        layers = sum(1 / each.blocks for each in looped[0].linears) if looped else 0
        work = Work(self.tiling.rows, layers, lambda *_: 0)
        pointers = (*[call.dtype] * 5, torch.float32, self.operand_dtype)
        self.prepare(backward_kernel, pointers, spec, work)

    def __call__(self, at: Buffers, gradients: Tensor) -> None:
        # A single program's sums are the gradients, which saves a small batch one launch.
        shares = self.shares(at, self._stride)
        partials = gradients if shares == 1 else gradients.new_empty(shares, self._stride)
        packed = 0
        if self.pack:
            held = gradients.new_empty(self._packed, dtype=self.operand_dtype)
            packed = held.data_ptr()
            self.pack.launch(*self.pack.grid, at.stream, packed, at.table, (), at.rows)
        buffers = at.x, at.dy, at.dx, at.saved, at.scratch, partials.data_ptr(), packed
        self.run(at, (shares, 1, self.members), *buffers)
        if self.size and shares > 1:
            torch.sum(partials[:, : self.size], 0, out=gradients)


def _reversed(square: Linear, packed: int) -> Linear:
    """The product with its weight's transpose, which is packed from this offset on."""
    advance = replace(square.advance, packed=square.packed_size(planes=2))
    back = replace(square, bias=ABSENT, transposed=not square.transposed, packed=packed)
    return back.before(advance=advance)


def _tiled(segment: Segment, tiling: Tiling) -> Segment:
    # Backward, a product sums over the outputs. A norm needs whole rows.
    block_k = WIDEST_HIDDEN if segment.on_chip or segment.head.whole_rows else tiling.columns
    block_n = WIDEST_HIDDEN if segment.on_chip else min(tiling.block_k, 64)
    linears = (each.chunked(block_k, block_n) for each in segment.linears)
    return replace(segment, linears=tuple(linears))
