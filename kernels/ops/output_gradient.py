"""The way back through whatever follows the last Linear: an activation, a norm, a skip's sum."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import WIDEST_HIDDEN, Call
from fusedmlp.kernels.jit.epilogue import epilogue_backward, restore, step_values
from fusedmlp.kernels.jit.memory import (
    Parameters,
    load_rows,
    row_tile,
    store_rows,
    tile_count,
    tile_id,
    tile_step,
)
from fusedmlp.kernels.jit.norms import store_norm_sums, zero_norm_sums
from fusedmlp.kernels.ops.launchers import BackwardLauncher, Buffers, profiler_name
from fusedmlp.kernels.planning.buffers import training_layout
from fusedmlp.kernels.planning.specs import chunk
from fusedmlp.kernels.planning.tilings import Configuration


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("output_gradient"))
def output_gradient_kernel(
    dy_ptr: tl.tensor,  # [rows, outputs]
    dz_ptr: tl.tensor,  # [rows, outputs]: the gradient of the last Linear's result
    saved_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    partial_ptr: tl.tensor,  # [programs, OUTPUT.gradient_size]
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    OUTPUT: tl.constexpr,
    META: tl.constexpr,
) -> None:
    values = step_values(Parameters(arguments, table_ptr), 0, OUTPUT, META)
    sums = zero_norm_sums(OUTPUT)
    for index in range(tile_id(), tile_count(rows, META), tile_step()):
        tile = row_tile(index, rows, META)
        for n in range(0, OUTPUT.width, OUTPUT.block):
            dy = load_rows(dy_ptr, tile, n, OUTPUT.block, OUTPUT.width, OUTPUT.width).to(tl.float32)
            inputs = restore(saved_ptr, tile, n, values, OUTPUT, META).inputs
            dz, sums = epilogue_backward(dy, inputs, sums, scratch_ptr, tile, values, OUTPUT, META)
            store_rows(dz_ptr, dz, tile, n, OUTPUT.width, OUTPUT.width)
    store_norm_sums(partial_ptr + tile_id() * OUTPUT.gradient_size, sums, OUTPUT)


class OutputGradient(BackwardLauncher):
    def __init__(self, call: Call, configuration: Configuration) -> None:
        super().__init__(call, configuration)
        output = training_layout(call).boundaries[-1]
        tiles = chunk(output.width, WIDEST_HIDDEN if output.whole_rows else 64)
        self.size = output.gradient_size
        pointers = (call.output_dtype, *[call.dtype] * 3, torch.float32)
        self.prepare(output_gradient_kernel, pointers, replace(output, tiles=tiles))

    def __call__(self, at: Buffers, gradients: Tensor) -> None:
        """From `at.given` to `at.dy`."""
        if self.size:
            partials = self.partials(at, gradients, self.size)
            programs, partial = len(partials), partials.data_ptr()
        else:
            programs, partial = self.tiles(at.rows), 0
        self.run(at, (programs, 1, self.members), at.given, at.dy, at.saved, at.scratch, partial)
        if self.size:
            torch.sum(partials, 0, out=gradients)
