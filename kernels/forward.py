"""The forward kernel: one program takes a tile of rows through a whole chain.

A hidden layer is a tuple of column tiles, each [BLOCK_M, size]. What passes from layer to layer
is the fp32 accumulator and not the activation: carried through a loop, an activation would make
a round trip through shared memory in every iteration.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fusedmlp.kernels import layout
from fusedmlp.kernels.between import forward_between, site_of
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.configurations import Configuration
from fusedmlp.kernels.launchers import ForwardLauncher, profiler_name
from fusedmlp.kernels.plans import Arguments, Boundary, Linear, Loop
from fusedmlp.kernels.products import dot, settled
from fusedmlp.kernels.tiles import (
    Parameters,
    Rows,
    load_rows,
    load_weight,
    row_tile,
    start_from_bias,
    static,
    store_rows,
    weight_and_bias,
)


@dataclass(frozen=True)
class ForwardPlan:
    loops: tuple[Loop, ...]  # of Linears. The first and the last are one Linear each
    output: Boundary

    @property
    def first(self) -> Linear:
        return self.loops[0].body[0]

    @property
    def last(self) -> Linear:
        return self.loops[-1].body[-1]


class Context(NamedTuple):
    """What every layer of one tile of rows works with."""

    parameters: Parameters
    saved_ptr: tl.tensor
    rows: Rows


@triton.jit
def linear_from_memory(
    x_ptr: tl.tensor,
    rows: Rows,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    first_n: tl.tensor,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """Accumulators for the outputs from `first_n` on, from an input that is read in chunks."""
    K: tl.constexpr = LINEAR.block_k
    acc: tl.tuple = ()
    for j in tl.static_range(len(LINEAR.n_tiles)):
        start = first_n + LINEAR.n_tiles[j].start
        acc += (start_from_bias(b_ptr, start, LINEAR.n_tiles[j].size, LINEAR, META),)
    for k in range(0, LINEAR.inputs, K):
        x = load_rows(x_ptr, rows, k, K, LINEAR.inputs, LINEAR.inputs).to(META.dtype)
        summed: tl.tuple = ()
        for j in tl.static_range(len(acc)):
            n = first_n + LINEAR.n_tiles[j].start
            weight = load_weight(w_ptr, n, k, acc[j].shape[1], K, LINEAR, META, True)
            summed += (settled(dot(x, weight, acc[j], META)),)
        acc = summed
    return acc


@triton.jit
def add_product(
    acc: tl.tensor,
    h: tl.tensor,
    w_ptr: tl.tensor,
    first_n: tl.tensor,
    FIRST_K: tl.constexpr,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    N: tl.constexpr = acc.shape[1]
    K: tl.constexpr = h.shape[1]
    if META.block_k >= K:
        acc = dot(h, load_weight(w_ptr, first_n, FIRST_K, N, K, LINEAR, META, True), acc, META)
    else:
        # An fp32 product holds all its operands in registers, so a long one is taken in parts.
        LEFT: tl.constexpr = LINEAR.inputs - FIRST_K
        for k in range(0, K if K < LEFT else LEFT, META.block_k):
            part = tl.broadcast_to(
                k + tl.arange(0, META.block_k)[None, :], (META.block_m, META.block_k)
            )
            weight = load_weight(w_ptr, first_n, FIRST_K + k, N, META.block_k, LINEAR, META, True)
            acc = dot(tl.gather(h, part, 1), weight, acc, META)
    return acc


@triton.jit
def linear(
    h: tl.tuple,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    first_n: tl.tensor,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """Accumulators for the outputs from `first_n` on, from an input in registers."""
    result: tl.tuple = ()
    for j in tl.static_range(len(LINEAR.n_tiles)):
        n = first_n + LINEAR.n_tiles[j].start
        acc = start_from_bias(b_ptr, n, LINEAR.n_tiles[j].size, LINEAR, META)
        for i in tl.static_range(len(h)):
            operand = h[i].to(META.dtype)
            acc = add_product(acc, operand, w_ptr, n, LINEAR.prologue.tiles[i].start, LINEAR, META)
        result += (acc,)
    return result


@triton.jit
def operand_of(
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
        h, skip = operand_of(acc, skip, context, it, static(LOOP.body[i]), META)
        acc = linear(h, w_ptr, b_ptr, 0, static(LOOP.body[i]), META)
    return acc, skip


@triton.jit
def hidden_loop(
    acc: tl.tuple, skip: tl.tuple, context: Context, LOOP: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    if LOOP.iterations == 1:
        acc, skip = hidden_layers(acc, skip, context, 0, LOOP, META)
    else:
        # A row count has no sign bit. The term keeps ptxas from unrolling the loop again.
        for it in range(LOOP.iterations + (context.rows.total >> 63).to(tl.int32)):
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


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("forward"))
def forward_kernel(
    x_ptr: tl.tensor,  # [rows, inputs]
    y_ptr: tl.tensor,  # [rows, outputs]
    saved_ptr: tl.tensor,  # in training
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    PLAN: tl.constexpr,
    META: tl.constexpr,
) -> None:
    FIRST: tl.constexpr = PLAN.first
    LAST: tl.constexpr = PLAN.last
    OUTPUT: tl.constexpr = PLAN.output
    tile = row_tile(tl.program_id(0), rows, META)
    context = Context(Parameters(arguments, table_ptr), saved_ptr, tile)
    skip: tl.tuple = ()
    if len(PLAN.loops) > 1:
        w_ptr, b_ptr = weight_and_bias(context.parameters, 0, FIRST, META)
        acc = linear_from_memory(x_ptr, tile, w_ptr, b_ptr, 0, FIRST, META)
        for i in tl.static_range(1, len(PLAN.loops) - 1):
            acc, skip = hidden_loop(acc, skip, context, static(PLAN.loops[i]), META)
        h, skip = operand_of(acc, skip, context, 0, LAST, META)
    w_ptr, b_ptr = weight_and_bias(context.parameters, 0, LAST, META)
    for n in range(0, OUTPUT.width if OUTPUT.plain else 1, OUTPUT.block):
        if len(PLAN.loops) > 1:
            y = linear(h, w_ptr, b_ptr, n, LAST, META)
        else:
            y = linear_from_memory(x_ptr, tile, w_ptr, b_ptr, n, LAST, META)
        store_output(y_ptr, y, skip, context, n, OUTPUT, META)


def forward_launcher(call: Call, configuration: Configuration) -> ForwardLauncher:
    tiling, arguments = configuration.forward, Arguments()
    loops, output = layout.forward_loops(call, tiling.columns, tiling.block_k, tiling.unroll)
    loops = tuple(Loop(tuple(map(arguments.linear, x.body)), x.iterations) for x in loops)
    plan = ForwardPlan(loops, arguments.boundary(output))
    layers = max((len(loop.body) for loop in loops if loop.iterations > 1), default=0)
    return ForwardLauncher(forward_kernel, call, configuration, plan, arguments, layers)
