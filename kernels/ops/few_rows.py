"""Inference in plain fp32 for few rows: a program takes two, so 256 rows use 128 multiprocessors.

A layer then costs what one multiprocessor needs to read its weights, and nothing is split. A row
of a program's stage (jit/linear.py) holds a layer's input, and after it the layer's result.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.chain import WIDEST_HIDDEN, Call
from fusedmlp.kernels.jit.memory import (
    Parameters,
    load_weight,
    opaque_zero,
    row_tile,
    start_from_bias,
    static,
    tile_count,
    tile_id,
    tile_step,
    weight_and_bias,
)
from fusedmlp.kernels.ops.forward import Context, ForwardLauncher, input_of, store_output
from fusedmlp.kernels.ops.launchers import profiler_name
from fusedmlp.kernels.planning.specs import ForwardSpec
from fusedmlp.kernels.planning.tilings import Configuration, takes_few_rows

_RESULT, _PITCH = tl.constexpr(WIDEST_HIDDEN), tl.constexpr(2 * WIDEST_HIDDEN)
# Of a weight at a time. Eight lanes share a unit, so a sum takes three shuffles.
_UNITS, _TERMS = tl.constexpr(32), tl.constexpr(32)


@triton.jit
def linear(
    source_ptr: tl.tensor,  # the program's rows, PITCH apart
    context: Context,
    it: tl.tensor,
    first: tl.tensor,
    PITCH: tl.constexpr,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """For the outputs from `first` on."""
    CHUNKS: tl.constexpr = (LINEAR.inputs + _TERMS - 1) // _TERMS
    STAGES: tl.constexpr = 3 if CHUNKS <= 8 else 2  # what 99 KB of shared memory holds
    w_ptr, b_ptr = weight_and_bias(context.parameters, it, LINEAR, META)
    result_ptr, units = context.stage_ptr + _RESULT, tl.arange(0, _UNITS)[:, None]
    tl.debug_barrier()  # the input has been written, and the last result has been read
    held: tl.tuple = ()
    for row in tl.static_range(static(META.block_m)):
        present = context.rows.start + row < context.rows.total
        for i in tl.static_range(CHUNKS):
            k = i * _TERMS + tl.arange(0, _TERMS)[None, :] + 0 * units
            held += (tl.load(source_ptr + row * PITCH + k, present & (k < LINEAR.inputs), 0.0),)
    END: tl.constexpr = LINEAR.n_tiles[len(LINEAR.n_tiles) - 1]
    count = tl.minimum(LINEAR.outputs - first, END.start + END.size)
    for n in tl.range(0, count, _UNITS, num_stages=STAGES):
        parts: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            parts += (load_weight(w_ptr, first + n, i * _TERMS, _UNITS, _TERMS, LINEAR, META),)
        for row in tl.static_range(static(META.block_m)):
            total = parts[0] * held[row * CHUNKS]
            for i in tl.static_range(1, CHUNKS):
                total += parts[i] * held[row * CHUNKS + i]
            tl.store(result_ptr + row * _PITCH + n + units, tl.sum(total, 1, keep_dims=True))
    tl.debug_barrier()
    acc: tl.tuple = ()
    for j in tl.static_range(len(LINEAR.n_tiles)):
        columns = LINEAR.n_tiles[j].start + tl.arange(0, LINEAR.n_tiles[j].size)[None, :]
        ptrs = result_ptr + tl.arange(0, META.block_m)[:, None] * _PITCH + columns
        z = tl.load(ptrs, mask=columns < count, other=0.0)
        start = first + LINEAR.n_tiles[j].start
        acc += (z + start_from_bias(b_ptr, start, z.shape[1], LINEAR, META),)
    return acc


@triton.jit
def stage_input(
    acc: tl.tuple, context: Context, it: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> None:
    h, _ = input_of(acc, (), context, it, LINEAR, META)
    for i in tl.static_range(len(h)):
        columns = i * h[0].shape[1] + tl.arange(0, h[i].shape[1])[None, :]
        tl.store(context.stage_ptr + tl.arange(0, META.block_m)[:, None] * _PITCH + columns, h[i])


@triton.jit
def hidden_layers(
    acc: tl.tuple, context: Context, it: tl.tensor, LOOP: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    for i in tl.static_range(len(LOOP.body)):
        stage_input(acc, context, it, static(LOOP.body[i]), META)
        acc = linear(context.stage_ptr, context, it, 0, _PITCH, static(LOOP.body[i]), META)
    return acc


@triton.jit
def hidden_loop(
    acc: tl.tuple, context: Context, LOOP: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    if LOOP.iterations == 1:
        acc = hidden_layers(acc, context, 0, LOOP, META)
    else:
        for it in range(LOOP.iterations + opaque_zero()):
            acc = hidden_layers(acc, context, it, LOOP, META)
    return acc


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("few_rows"))
def few_rows_kernel(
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
    """Takes forward_kernel's arguments."""
    FIRST: tl.constexpr = SPEC.first
    LAST: tl.constexpr = SPEC.last
    OUTPUT: tl.constexpr = SPEC.output
    parameters = Parameters(arguments, table_ptr, workspace_ptr)
    stage_ptr = workspace_ptr + tile_id() * META.block_m * _PITCH
    for index in tl.range(tile_id(), tile_count(rows, META), tile_step(), disable_licm=True):
        context = Context(parameters, saved_ptr, stage_ptr, row_tile(index, rows, META))
        own_ptr = x_ptr + context.rows.start * FIRST.inputs
        acc = linear(own_ptr, context, 0, 0, FIRST.inputs, FIRST, META)
        for i in tl.static_range(1, len(SPEC.loops) - 1):
            acc = hidden_loop(acc, context, static(SPEC.loops[i]), META)
        stage_input(acc, context, 0, LAST, META)
        for n in tl.range(0, OUTPUT.width, OUTPUT.block, num_stages=1):
            y = linear(stage_ptr, context, 0, n, _PITCH, LAST, META)
            store_output(y_ptr, y, (), context, n, OUTPUT, META)


class FewRows(ForwardLauncher):
    def __init__(self, call: Call, configuration: Configuration, spec: ForwardSpec) -> None:
        if not takes_few_rows(call):
            raise ValueError("the kernel for few rows does not know this call")
        super().__init__(few_rows_kernel, call, configuration, spec)
        self._stage = self.tiling.rows * _PITCH.value
        self.launch.work = None  # its busiest loop takes only a few units of a layer
