"""Kernels for one very wide hidden layer, such as 2-4999-1: computed in chunks, never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.jit.epilogue import (
    StepValues,
    epilogue,
    epilogue_backward,
    preactivation,
    step_values,
)
from fusedmlp.kernels.jit.matmul import dot, input_dot, settled
from fusedmlp.kernels.jit.memory import (
    Parameters,
    Rows,
    clip,
    load_rows,
    load_weight,
    masked,
    row_tile,
    start_from_bias,
    static,
    store_rows,
    tile_count,
    tile_id,
    tile_step,
    weight_and_bias,
)
from fusedmlp.kernels.jit.weight_gradients import add_to_sums, store_sums, zero_sums
from fusedmlp.kernels.ops.forward import Context, store_output
from fusedmlp.kernels.ops.launchers import BackwardLauncher, Buffers, profiler_name
from fusedmlp.kernels.planning import buffers
from fusedmlp.kernels.planning.tilings import Configuration


@triton.jit
def hidden_chunk(
    x: tl.tensor, parameters: Parameters, n: tl.tensor, SPEC: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """The pre-activations from unit `n` on, and the weights that lead into and out of them."""
    UP: tl.constexpr = SPEC.first
    DOWN: tl.constexpr = SPEC.last
    w_ptr, b_ptr = weight_and_bias(parameters, 0, UP, META)
    up = load_weight(w_ptr, n, 0, UP.block_n, UP.block_k, UP, META)
    w_ptr = weight_and_bias(parameters, 0, DOWN, META)[0]
    down = load_weight(w_ptr, 0, n, DOWN.block_n, DOWN.block_k, DOWN, META)
    acc = input_dot(x, tl.trans(up), start_from_bias(b_ptr, n, UP.block_n, UP, META), META)
    return preactivation(acc, n, static(DOWN.prologue), META), up, down


@triton.jit
def hidden_gradient(
    dh: tl.tensor,
    pre: tl.tensor,
    rows: Rows,
    values: StepValues,
    HIDDEN: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    inputs = epilogue((pre,), (), values, HIDDEN, META).inputs
    return epilogue_backward(dh, inputs, (), values.scale_ptr, rows, values, HIDDEN, META)[0]


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("streamed_forward"))
def streamed_forward_kernel(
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
    UP: tl.constexpr = SPEC.first
    DOWN: tl.constexpr = SPEC.last
    HIDDEN: tl.constexpr = DOWN.prologue
    parameters, tile = Parameters(arguments, table_ptr), row_tile(tile_id(), rows, META)
    values = step_values(parameters, 0, HIDDEN, META)
    x = load_rows(x_ptr, tile, 0, UP.block_k, UP.inputs, UP.inputs).to(META.dtype)
    y = start_from_bias(weight_and_bias(parameters, 0, DOWN, META)[1], 0, DOWN.block_n, DOWN, META)
    for n in range(0, UP.outputs, UP.block_n):
        pre, _up, down = hidden_chunk(x, parameters, n, SPEC, META)
        h = epilogue((pre,), (), values, HIDDEN, META).result[0].to(META.dtype)
        y = settled(dot(h, tl.trans(down), y, META))
    context = Context(parameters, saved_ptr, workspace_ptr, tile)
    store_output(y_ptr, (y,), (), context, 0, static(SPEC.output), META)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("streamed_input_gradient"))
def streamed_input_gradient_kernel(
    x_ptr: tl.tensor,  # [rows, inputs]
    dy_ptr: tl.tensor,  # [rows, outputs]
    dx_ptr: tl.tensor,  # [rows, inputs]
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    UP: tl.constexpr = SPEC.first
    DOWN: tl.constexpr = SPEC.last
    HIDDEN: tl.constexpr = DOWN.prologue
    parameters, tile = Parameters(arguments, table_ptr), row_tile(tile_id(), rows, META)
    values = step_values(parameters, 0, HIDDEN, META)
    x = load_rows(x_ptr, tile, 0, UP.block_k, UP.inputs, UP.inputs)
    dy = load_rows(dy_ptr, tile, 0, DOWN.block_n, DOWN.outputs, DOWN.outputs)
    dx = tl.full(x.shape, 0.0, tl.float32)
    for n in range(0, UP.outputs, UP.block_n):
        pre, up, down = hidden_chunk(x, parameters, n, SPEC, META)
        dz = hidden_gradient(dot(dy, down, None, META), pre, tile, values, HIDDEN, META)
        dx = settled(dot(clip(dz, n, UP.outputs), up, dx, META))
    store_rows(dx_ptr, dx.to(META.dtype), tile, 0, UP.inputs, UP.inputs)


class StreamedInputGradient(BackwardLauncher):
    def __init__(self, call: Call, configuration: Configuration) -> None:
        super().__init__(call, configuration)
        spec = buffers.streamed_spec(call, self.tiling.columns)
        self.prepare(streamed_input_gradient_kernel, (call.dtype,) * 3, spec)

    def __call__(self, at: Buffers, gradients: Tensor) -> None:
        self.run(at, (-(-at.rows // self.tiling.rows), 1, 1), at.x, at.dy, at.dx)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("streamed_parameter_gradient"))
def streamed_parameter_gradient_kernel(
    x_ptr: tl.tensor,  # [rows, inputs]
    dy_ptr: tl.tensor,  # [rows, outputs]
    partial_ptr: tl.tensor,  # [shares, both layers' gradients]
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """The grid is (chunks of the hidden layer, shares of the rows)."""
    UP: tl.constexpr = SPEC.first
    DOWN: tl.constexpr = SPEC.last
    HIDDEN: tl.constexpr = DOWN.prologue
    parameters, n = Parameters(arguments, table_ptr), tl.program_id(0) * UP.block_n
    values = step_values(parameters, 0, HIDDEN, META)
    up_sums, down_sums = zero_sums(UP, META), zero_sums(DOWN, META)

    for index in range(tile_id(1), tile_count(rows, META), tile_step(1)):
        tile = row_tile(index, rows, META)
        x = load_rows(x_ptr, tile, 0, UP.block_k, UP.inputs, UP.inputs)
        dy = load_rows(dy_ptr, tile, 0, DOWN.block_n, DOWN.outputs, DOWN.outputs)
        pre, _up, down = hidden_chunk(x, parameters, n, SPEC, META)
        pre = masked(pre, tile.mask)
        dz = hidden_gradient(dot(dy, down, None, META), pre, tile, values, HIDDEN, META)
        up_sums = add_to_sums(up_sums, dz, x, UP, META)
        h = epilogue((pre,), (), values, HIDDEN, META).result[0].to(META.dtype)
        down_sums = add_to_sums(down_sums, dy, h, DOWN, META)

    partial_ptr += tile_id(1).to(tl.int64) * (UP.gradient_size + DOWN.gradient_size)
    store_sums(partial_ptr, up_sums, n, 0, UP, META)
    store_sums(partial_ptr, down_sums, 0, n, DOWN, META)


class StreamedParameterGradient(BackwardLauncher):
    def __init__(self, call: Call, configuration: Configuration) -> None:
        super().__init__(call, configuration)
        spec = buffers.streamed_spec(call, self.tiling.columns)
        self.size = buffers.training_layout(call).held
        self._chunks = -(-spec.first.outputs // spec.first.block_n)
        pointers = (call.dtype, call.dtype, torch.float32)
        self.prepare(streamed_parameter_gradient_kernel, pointers, spec)

    def __call__(self, at: Buffers, gradients: Tensor) -> None:
        partials = self.partials(at, gradients, self.size, self._chunks)
        self.run(at, (self._chunks, len(partials), 1), at.x, at.dy, partials.data_ptr())
        torch.sum(partials, 0, out=gradients)
