"""The forward kernel: a program takes a tile of rows through a whole chain.

A hidden layer is a tuple of column tiles, each [BLOCK_M, size]. What passes from layer to layer
is the fp32 accumulator and not the activation: carried through a loop, an activation would make
a round trip through shared memory in every iteration.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.jit.epilogue import forward_between, site_of
from fusedmlp.kernels.jit.linear import left_operand, linear, linear_of_input
from fusedmlp.kernels.jit.memory import (
    Parameters,
    Rows,
    load_weight,
    opaque_zero,
    row_tile,
    start_from_bias,
    static,
    store_rows,
    tile_count,
    weight_and_bias,
)
from fusedmlp.kernels.ops.launchers import ForwardLauncher, profiler_name
from fusedmlp.kernels.ops.pack import Pack
from fusedmlp.kernels.planning import buffers
from fusedmlp.kernels.planning.specs import Arguments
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
    site = site_of(context.parameters, it, BOUNDARY, META)
    passed = forward_between(acc, skip, context.saved_ptr, context.rows, 0, site, BOUNDARY, META)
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
            left, right = halves(h[0])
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
    site, rows = site_of(context.parameters, 0, OUTPUT, META), context.rows
    y = forward_between(acc, skip, context.saved_ptr, rows, first, site, OUTPUT, META).result
    for i in tl.static_range(len(y)):
        store_rows(y_ptr, y[i], rows, first + OUTPUT.tiles[i].start, OUTPUT.width, OUTPUT.width)


@triton.jit
def forward_tile(
    x_ptr: tl.tensor, y_ptr: tl.tensor, context: Context, PLAN: tl.constexpr, META: tl.constexpr
) -> None:
    FIRST: tl.constexpr = PLAN.first
    LAST: tl.constexpr = PLAN.last
    OUTPUT: tl.constexpr = PLAN.output
    skip: tl.tuple = ()
    if len(PLAN.loops) > 1:
        w_ptr, b_ptr = weight_and_bias(context.parameters, 0, FIRST, META)
        acc = linear_of_input(x_ptr, context.rows, w_ptr, b_ptr, 0, FIRST, META)
        for i in tl.static_range(1, len(PLAN.loops) - 1):
            acc, skip = hidden_loop(acc, skip, context, static(PLAN.loops[i]), META)
        h, skip = input_of(acc, skip, context, 0, LAST, META)
        left = left_operand(h, context.stage_ptr, LAST, META)
    w_ptr, b_ptr = weight_and_bias(context.parameters, 0, LAST, META)
    END: tl.constexpr = 1 if OUTPUT.whole_rows else OUTPUT.width
    for n in tl.range(0, END, OUTPUT.block, num_stages=META.stages):
        if len(PLAN.loops) > 1:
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
    PLAN: tl.constexpr,
    META: tl.constexpr,
) -> None:
    parameters, program = Parameters(arguments, table_ptr, workspace_ptr), tl.program_id(0)
    if META.stage:  # few programs, so that their stages stay in the cache
        stage_ptr = workspace_ptr + PLAN.packed + program * META.planes * META.block_m * META.stage
        for index in tl.range(
            program, tile_count(rows, META), tl.num_programs(0), disable_licm=True
        ):
            context = Context(parameters, saved_ptr, stage_ptr, row_tile(index, rows, META))
            forward_tile(x_ptr, y_ptr, context, PLAN, META)
    else:
        context = Context(parameters, saved_ptr, workspace_ptr, row_tile(program, rows, META))
        forward_tile(x_ptr, y_ptr, context, PLAN, META)


def forward_launcher(call: Call, configuration: Configuration) -> ForwardLauncher:
    arguments = Arguments()
    plan = arguments.forward(buffers.forward_plan(call, configuration))
    pack = Pack(call, configuration, plan, arguments) if plan.packed else None
    return ForwardLauncher(forward_kernel, call, configuration, plan, arguments, pack)
