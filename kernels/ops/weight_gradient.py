"""Gradients of the weights and biases that are too large for the backward kernel to hold.

torch.mm could take these products, but it would round its result to half precision, need the
activation applied beforehand and a second pass for the bias, and launch once per layer.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.jit.epilogue import restore, step_values
from fusedmlp.kernels.jit.matmul import as_accumulator
from fusedmlp.kernels.jit.memory import (
    Parameters,
    load_rows,
    row_tile,
    tile_count,
    tile_id,
    tile_step,
)
from fusedmlp.kernels.jit.weight_gradients import add_to_sums, store_sums, zero_sums
from fusedmlp.kernels.launch import Work
from fusedmlp.kernels.ops.launchers import BackwardLauncher, Buffers, profiler_name
from fusedmlp.kernels.planning.buffers import Segment, training_layout
from fusedmlp.kernels.planning.specs import Boundary
from fusedmlp.kernels.planning.tilings import Configuration


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("weight_gradient"))
def weight_gradient_kernel(
    saved_ptr: tl.tensor,  # for the first layer, x
    dz_ptr: tl.tensor,  # [rows, outputs] of the loop's first iteration
    partial_ptr: tl.tensor,  # [shares, iterations, the weight and the bias]
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    SEGMENT: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """The grid is (blocks of the weight × iterations of its loop, shares of the rows, members)."""
    LINEAR: tl.constexpr = SEGMENT.linears[0]
    HEAD: tl.constexpr = SEGMENT.head
    N: tl.constexpr = LINEAR.block_n
    K: tl.constexpr = LINEAR.block_k
    ACROSS: tl.constexpr = (LINEAR.inputs + K - 1) // K
    it, block = tl.program_id(0) // LINEAR.blocks, tl.program_id(0) % LINEAR.blocks
    n, k, share = block // ACROSS * N, block % ACROSS * K, tile_id(1)
    dz_ptr += rows * it * HEAD.advance.scratch
    values = step_values(Parameters(arguments, table_ptr), it, HEAD, META)

    sums = zero_sums(LINEAR, META)
    for index in tl.range(share, tile_count(rows, META), tile_step(1), num_stages=META.num_stages):
        tile = row_tile(index, rows, META)
        dz = load_rows(dz_ptr, tile, n, N, SEGMENT.read_columns, SEGMENT.read_stride)
        h = restore(saved_ptr, tile, k, values, HEAD, META).result[0].to(META.dtype)
        sums = add_to_sums(sums, as_accumulator(dz, META), h, LINEAR, META)

    before = share.to(tl.int64) * (tl.num_programs(0) // LINEAR.blocks)
    partial_ptr += (before + it) * LINEAR.gradient_size
    store_sums(partial_ptr, sums, n, k, LINEAR, META)


class WeightGradient(BackwardLauncher):
    """For one segment in all the iterations of its loop."""

    def __init__(
        self, call: Call, configuration: Configuration, segment: Segment, iterations: int
    ) -> None:
        super().__init__(call, configuration, most_rows=64)
        linear, head = segment.linears[0], segment.head
        if head.whole_rows:  # forward saved this Linear's operand, if the weight needs it
            column = max(head.saved_result, 0)
            operand = Boundary(head.width, head.stride, advance=head.advance, saved=column)
            linear = replace(linear, prologue=operand)
        linear = linear.chunked(self.tiling.columns, self.tiling.columns)
        self._segment, self._iterations = replace(segment, linears=(linear,)), iterations
        self.size = linear.gradient_size * iterations
        self._blocks = linear.blocks
        columns = max(1, training_layout(call).scratch_columns)
        self._dz_bytes = segment.reads % columns * call.dtype.itemsize  # for each row
        pointers = (call.dtype, call.dtype, torch.float32)
        work = Work(self.tiling.rows, (iterations > 1) / linear.blocks, lambda *_: 0)
        self.prepare(weight_gradient_kernel, pointers, self._segment, work)

    def __call__(self, at: Buffers, gradients: Tensor) -> None:
        partials = self.partials(at, gradients, self.size, self._blocks * self._iterations)
        x = at.x if self._segment.first else at.saved
        dz = at.dy if self._segment.last else at.scratch + self._dz_bytes * at.rows
        grid = self._blocks * self._iterations, len(partials), self.members
        self.run(at, grid, x, dz, partials.data_ptr())
        torch.sum(partials, 0, out=gradients)
