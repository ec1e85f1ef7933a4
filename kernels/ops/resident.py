"""A forward kernel whose programs keep every weight in shared memory, over all their row tiles.

Weights are read in place and once for each program, so casts and odd widths cost nothing per tile,
and a layer needs no barrier. The layers are unrolled: this is for chains that are small anyway.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.jit.memory import (
    Parameters,
    load_rows,
    load_weight,
    row_tile,
    start_from_bias,
    static,
    tile_count,
    weight_and_bias,
)
from fusedmlp.kernels.ops.forward import Context, input_of, store_output
from fusedmlp.kernels.ops.launchers import ForwardLauncher, profiler_name
from fusedmlp.kernels.planning import buffers
from fusedmlp.kernels.planning.specs import Arguments
from fusedmlp.kernels.planning.tilings import Configuration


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
    PLAN: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Takes forward_kernel's arguments. Each of the plan's loops is one Linear, in one tile."""
    FIRST: tl.constexpr = PLAN.first
    parameters = Parameters(arguments, table_ptr, workspace_ptr)
    weights: tl.tuple = ()
    for i in tl.static_range(len(PLAN.loops)):
        weights += (whole_weight(parameters, static(PLAN.loops[i].body[0]), META),)
    for index in range(tl.program_id(0), tile_count(rows, META), tl.num_programs(0)):
        context = Context(parameters, saved_ptr, workspace_ptr, row_tile(index, rows, META))
        x = load_rows(x_ptr, context.rows, 0, FIRST.block_k, FIRST.inputs, FIRST.inputs)
        acc = resident_linear(x, weights[0], context, FIRST, META)
        skip: tl.tuple = ()
        for i in tl.static_range(1, len(PLAN.loops)):
            h, skip = input_of((acc,), skip, context, 0, static(PLAN.loops[i].body[0]), META)
            acc = resident_linear(h[0], weights[i], context, static(PLAN.loops[i].body[0]), META)
        store_output(y_ptr, (acc,), skip, context, 0, static(PLAN.output), META)


def resident_launcher(call: Call, configuration: Configuration) -> ForwardLauncher:
    arguments = Arguments()
    plan = arguments.forward(buffers.resident_plan(call))
    return ForwardLauncher(resident_kernel, call, configuration, plan, arguments)
