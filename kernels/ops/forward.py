"""The forward kernels: a program takes a tile of rows through a whole chain.

A hidden layer is a tuple of column tiles, each [BLOCK_M, size]. What passes from layer to layer
is the fp32 accumulator and not the activation: carried through a loop, an activation would make
a round trip through shared memory in every iteration.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.jit.epilogue import saving_epilogue, step_values
from fusedmlp.kernels.jit.linear import left_operand, linear, linear_of_input
from fusedmlp.kernels.jit.memory import (
    Parameters,
    Rows,
    load_rows,
    load_weight,
    of_member,
    opaque_zero,
    row_tile,
    start_from_bias,
    static,
    store_rows,
    tile_count,
    tile_id,
    tile_step,
    weight_and_bias,
)
from fusedmlp.kernels.launch import Work
from fusedmlp.kernels.ops.launchers import Binding, Launcher, profiler_name
from fusedmlp.kernels.ops.pack import Pack
from fusedmlp.kernels.planning.specs import ForwardSpec
from fusedmlp.kernels.planning.tilings import Configuration


class Context(NamedTuple):
    """What every layer of one tile of rows works with."""

    parameters: Parameters
    saved_ptr: tl.tensor
    stage_ptr: tl.tensor
    rows: Rows


@triton.jit
def input_of(
    acc: tl.tuple,
    skip: tl.tuple,
    context: Context,
    it: tl.tensor,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """A Linear's input, from the accumulators before it; and the skip that is live afterwards."""
    BOUNDARY: tl.constexpr = LINEAR.prologue
    values = step_values(context.parameters, it, BOUNDARY, META)
    passed = saving_epilogue(acc, skip, context.saved_ptr, context.rows, 0, values, BOUNDARY, META)
    return passed.result, passed.skip


@triton.jit
def hidden_layers(
    acc: tl.tuple,
    skip: tl.tuple,
    context: Context,
    it: tl.tensor,
    LOOP: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """One iteration of a loop."""
    for i in tl.static_range(len(LOOP.body)):
        w_ptr, b_ptr = weight_and_bias(context.parameters, it, static(LOOP.body[i]), META)
        h, skip = input_of(acc, skip, context, it, static(LOOP.body[i]), META)
        left = left_operand(h, context.stage_ptr, static(LOOP.body[i]), META)
        acc = linear(left, context.stage_ptr, w_ptr, b_ptr, 0, static(LOOP.body[i]), META)
    return acc, skip


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """Of an accumulator's columns, which moves no register."""
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def loop_by_quarters(
    acc: tl.tensor, context: Context, LOOP: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """For layers of 256, of which shared memory cannot hold two: a quarter of K per iteration."""
    LINEAR: tl.constexpr = LOOP.body[0]
    a = tl.full((META.block_m, 64), 0.0, tl.float32).to(META.dtype)
    b, c, d = a, a, a
    for quarter in range(4 * LOOP.iterations):
        w_ptr, b_ptr = weight_and_bias(context.parameters, quarter // 4, LINEAR, META)
        weight = load_weight(w_ptr, 0, quarter % 4 * 64, 256, 64, LINEAR, META, True)
        if quarter % 4 == 0:
            h, _ = input_of((acc,), (), context, quarter // 4, LINEAR, META)
            left, right = halves(h[0].to(META.dtype))
            a, b = halves(left)
            c, d = halves(right)
            acc = start_from_bias(b_ptr, 0, 256, LINEAR, META)
        acc = tl.dot(a, weight, acc)
        a, b, c = b, c, d
    return acc


@triton.jit
def hidden_loop(
    acc: tl.tuple, skip: tl.tuple, context: Context, LOOP: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    if LOOP.iterations == 1:
        acc, skip = hidden_layers(acc, skip, context, 0, LOOP, META)
    elif LOOP.by_quarters:
        acc = (loop_by_quarters(acc[0], context, LOOP, META),)
    else:
        for it in range(LOOP.iterations + opaque_zero()):
            acc, skip = hidden_layers(acc, skip, context, it, LOOP, META)
    return acc, skip


@triton.jit
def store_output(
    y_ptr: tl.tensor,
    acc: tl.tuple,
    skip: tl.tuple,
    context: Context,
    first: tl.tensor,
    OUTPUT: tl.constexpr,
    META: tl.constexpr,
) -> None:
    values, rows = step_values(context.parameters, 0, OUTPUT, META), context.rows
    y = saving_epilogue(acc, skip, context.saved_ptr, rows, first, values, OUTPUT, META).result
    for i in tl.static_range(len(y)):
        store_rows(y_ptr, y[i], rows, first + OUTPUT.tiles[i].start, OUTPUT.width, OUTPUT.width)


@triton.jit
def forward_tile(
    x_ptr: tl.tensor, y_ptr: tl.tensor, context: Context, SPEC: tl.constexpr, META: tl.constexpr
) -> None:
    FIRST: tl.constexpr = SPEC.first
    LAST: tl.constexpr = SPEC.last
    OUTPUT: tl.constexpr = SPEC.output
    skip: tl.tuple = ()
    if len(SPEC.loops) > 1:
        w_ptr, b_ptr = weight_and_bias(context.parameters, 0, FIRST, META)
        acc = linear_of_input(x_ptr, context.rows, w_ptr, b_ptr, 0, FIRST, META)
        for i in tl.static_range(1, len(SPEC.loops) - 1):
            acc, skip = hidden_loop(acc, skip, context, static(SPEC.loops[i]), META)
        h, skip = input_of(acc, skip, context, 0, LAST, META)
        left = left_operand(h, context.stage_ptr, LAST, META)
    w_ptr, b_ptr = weight_and_bias(context.parameters, 0, LAST, META)
    END: tl.constexpr = 1 if OUTPUT.whole_rows else OUTPUT.width
    for n in tl.range(0, END, OUTPUT.block, num_stages=META.num_stages):
        if len(SPEC.loops) > 1:
            y = linear(left, context.stage_ptr, w_ptr, b_ptr, n, LAST, META)
        else:
            y = linear_of_input(x_ptr, context.rows, w_ptr, b_ptr, n, LAST, META)
        store_output(y_ptr, y, skip, context, n, OUTPUT, META)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("forward"))
def forward_kernel(
    x_ptr: tl.tensor,  # [rows, inputs]
    y_ptr: tl.tensor,  # [rows, outputs]
    saved_ptr: tl.tensor,  # in training
    workspace_ptr: tl.tensor,  # the packed weights, then a stage for each program
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    parameters, program = Parameters(arguments, table_ptr, workspace_ptr), tile_id()
    if META.stage_width:  # few programs, so that their stages stay in the cache
        stage = of_member(program, tile_step(), META.members)
        stage_ptr = (
            workspace_ptr + SPEC.packed + stage * META.planes * META.block_m * META.stage_width
        )
        for index in tl.range(program, tile_count(rows, META), tile_step(), disable_licm=True):
            context = Context(parameters, saved_ptr, stage_ptr, row_tile(index, rows, META))
            forward_tile(x_ptr, y_ptr, context, SPEC, META)
    else:
        context = Context(parameters, saved_ptr, workspace_ptr, row_tile(program, rows, META))
        forward_tile(x_ptr, y_ptr, context, SPEC, META)


# In the resident kernel a program keeps every weight in shared memory, over all its row tiles.
# Weights are read in place and once for each program, so casts and odd widths cost nothing per
# tile, and a layer needs no barrier. The layers are unrolled: this is for chains that are small.


@triton.jit
def whole_weight(parameters: Parameters, LINEAR: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    w_ptr = weight_and_bias(parameters, 0, LINEAR, META)[0]
    return load_weight(w_ptr, 0, 0, LINEAR.block_n, LINEAR.block_k, LINEAR, META, True)


@triton.jit
def resident_linear(
    h: tl.tensor, weight: tl.tensor, context: Context, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    b_ptr = weight_and_bias(context.parameters, 0, LINEAR, META)[1]
    # A row has no sign bit. The term keeps the bias's loads, and their registers, in the loop.
    b_ptr += (context.rows.start >> 63) * 16
    acc = start_from_bias(b_ptr, 0, LINEAR.block_n, LINEAR, META)
    return tl.dot(h.to(META.dtype), weight, acc)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("resident"))
def resident_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Takes forward_kernel's arguments. Each of the spec's loops is one Linear, in one tile."""
    FIRST: tl.constexpr = SPEC.first
    parameters = Parameters(arguments, table_ptr, workspace_ptr)
    weights: tl.tuple = ()
    for i in tl.static_range(len(SPEC.loops)):
        weights += (whole_weight(parameters, static(SPEC.loops[i].body[0]), META),)
    for index in range(tile_id(), tile_count(rows, META), tile_step()):
        context = Context(parameters, saved_ptr, workspace_ptr, row_tile(index, rows, META))
        x = load_rows(x_ptr, context.rows, 0, FIRST.block_k, FIRST.inputs, FIRST.inputs)
        acc = resident_linear(x, weights[0], context, FIRST, META)
        skip: tl.tuple = ()
        for i in tl.static_range(1, len(SPEC.loops)):
            h, skip = input_of((acc,), skip, context, 0, static(SPEC.loops[i].body[0]), META)
            acc = resident_linear(h[0], weights[i], context, static(SPEC.loops[i].body[0]), META)
        store_output(y_ptr, (acc,), skip, context, 0, static(SPEC.output), META)


class ForwardLauncher(Launcher):
    """Its kernels take (x_ptr, y_ptr, saved_ptr, workspace_ptr) first."""

    def __init__(
        self, kernel: Any, call: Call, configuration: Configuration, spec: ForwardSpec
    ) -> None:
        super().__init__(call, configuration.forward, configuration.split_fp32)
        self.pack = Pack(call, configuration, spec) if spec.packed else None
        self._packed = spec.packed
        self._stage = self.meta.planes * self.meta.block_m * self.meta.stage_width
        # Otherwise there is one program for each tile.
        self._persistent = self.tiling.staged or self.tiling.weights == "resident"
        self.simple = not (self.pack or self._persistent or call.chain.members)
        pointers = (call.input_dtype, call.output_dtype, call.dtype, self.operand_dtype)
        self.prepare(kernel, pointers, spec, self._work(spec))

    def __call__(
        self,
        x: Tensor,
        y: int,
        saved: int,
        binding: Binding,
        rows: int,
        stream: int,
        programs: int,  # how many it takes to fill the device
    ) -> None:
        programs, workspace = self._grid(rows, programs), 0
        if size := self._packed + programs * self.members * self._stage:
            held = x.new_empty(size, dtype=self.operand_dtype)
            workspace = held.data_ptr()
        rest = workspace, binding.table_address, binding.arguments, rows
        if self.pack:
            self.pack.launch(*self.pack.grid, stream, *rest)
        self.launch(programs, 1, self.members, stream, x.data_ptr(), y, saved, *rest)

    def _grid(self, rows: int, programs: int) -> int:
        tiles = -(-rows // (self.tiling.rows * self.members))
        return min(tiles, programs // self.members or 1) if self._persistent else tiles

    def _work(self, spec: ForwardSpec) -> Work:
        size = sum(math.prod(slot.shape) for slot in self.call.chain.parameters)
        size = 2 * self._packed or size * self.call.parameter_dtype.itemsize
        if self.tiling.weights == "resident":
            hidden, each = len(spec.loops) - 1, self.tiling.programs
            return Work(self.tiling.rows, hidden, lambda rows, n: self._grid(rows, n * each) * size)
        layers = 0.0
        for loop in [] if self.call.streamed else spec.loops:
            if loop.iterations > 1:
                chunks = -(-loop.body[0].inputs // self.tiling.block_k)
                layers = 1 / chunks if self._stage else 0.25 if loop.by_quarters else len(loop.body)
        return Work(self.tiling.rows, layers, lambda rows, _: -(-rows // self.tiling.rows) * size)
