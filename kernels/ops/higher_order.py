"""The kernel behind losses on a chain's derivatives.

For a chain f and k directions, it differentiates the scalar ⟨upstream, Dᵏf(x)[directions]⟩ with
respect to everything in it. k = 0 is an ordinary backward pass, and the gradient of a kernel's
result is the same kernel with one more direction. It needs nothing from the forward pass: a
program takes a tile of rows up the chain as 2ᵏ streams (jit/jets.py), keeps the pre-activations in
its scratch area (derivative_layout.py), and brings the gradients down again.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.jit.jet_layers import (
    Memory,
    constants_of,
    relay_at,
    run_down,
    run_up,
    saved_at,
)
from fusedmlp.kernels.jit.jets import (
    activate_streams,
    differentiate_streams,
    hand_on,
    load_streams,
    rounded,
    store_streams,
    take_over,
    zero_streams,
)
from fusedmlp.kernels.jit.memory import Rows, row_tile, static, store_rows, tile_count
from fusedmlp.kernels.launch import INTEGER, Launch
from fusedmlp.kernels.ops.launchers import meta_of, profiler_name
from fusedmlp.kernels.planning.higher_order_buffers import sweep_of
from fusedmlp.kernels.planning.specs import CONSTANTS, entry_roles
from fusedmlp.kernels.planning.tilings import Configuration

_MOST_WORKSPACE_BYTES = 2**29  # very large chains get fewer programs


@triton.jit
def load_matrix(
    matrix: tl.tuple, rows: Rows, first: tl.tensor, BOUNDARY: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """From (address, stride of rows, stride of columns). Gradients come with any strides."""
    ptr = tl.cast(matrix[0], tl.int64).to(tl.pointer_type(META.dtype))
    columns = first + tl.arange(0, BOUNDARY.block)[None, :]
    offsets = (rows.start + tl.arange(0, META.block_m)[:, None]) * matrix[1] + columns * matrix[2]
    return tl.load(ptr + offsets, mask=rows.mask & (columns < BOUNDARY.width), other=0.0)


@triton.jit
def store_matrix(
    address: tl.tensor,
    tile: tl.tensor,
    rows: Rows,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Nothing is stored at the address 0."""
    if address != 0:
        ptr = tl.multiple_of(tl.cast(address, tl.int64).to(tl.pointer_type(META.dtype)), 16)
        store_rows(ptr, tile.to(META.dtype), rows, first, WIDTH, WIDTH)


@triton.jit
def enter(
    inputs: tl.tuple, rows: Rows, memory: Memory, SWEEP: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """The streams of x. Along both directions, it does not change."""
    INPUT: tl.constexpr = SWEEP.runs[0].linear.prologue
    STREAMS: tl.constexpr = 2 ** (len(inputs) - 1)
    COLUMN: tl.constexpr = STREAMS * META.block_m
    h = zero_streams(STREAMS, INPUT.block, META.dtype, META)
    for k in range(0, INPUT.width, INPUT.block):
        loaded: tl.tuple = ()
        for s in tl.static_range(len(inputs)):
            loaded += (load_matrix(inputs[s], rows, k, INPUT, META),)
        h = loaded + zero_streams(STREAMS - len(inputs), INPUT.block, META.dtype, META)
        store_streams(saved_at(memory, 0, INPUT, COLUMN), k, h, META)
        hand_on(relay_at(memory, 0, SWEEP, COLUMN), k, h, INPUT.width, META)
    if INPUT.width > INPUT.block:
        tl.debug_barrier()
    return h


@triton.jit
def turn(
    upstream: tl.tuple,
    d_upstream: tl.tensor,
    rows: Rows,
    memory: Memory,
    STREAMS: tl.constexpr,
    SWEEP: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """At the top, the last stream is Dᵏf(x)[directions], and `upstream` is its gradient."""
    OUTPUT: tl.constexpr = SWEEP.output
    NAME: tl.constexpr = OUTPUT.activation
    LAST: tl.constexpr = SWEEP.runs[len(SWEEP.runs) - 1]
    COLUMN: tl.constexpr = STREAMS * META.block_m
    constants = constants_of(memory, LAST.layers - 1, static(LAST.after), LAST)
    target_ptr = relay_at(memory, LAST.start + LAST.layers, SWEEP, COLUMN)
    dz = zero_streams(STREAMS, OUTPUT.block, META.dtype, META)
    tl.debug_barrier()
    for n in range(0, OUTPUT.width, OUTPUT.block):
        z = load_streams(saved_at(memory, 0, OUTPUT, COLUMN), n, STREAMS, OUTPUT.block, META)
        top = activate_streams(z, NAME, constants, META)[STREAMS - 1]
        store_matrix(d_upstream, top, rows, n, OUTPUT.width, META)
        g = zero_streams(STREAMS - 1, OUTPUT.block, tl.float32, META)
        g += (load_matrix(upstream, rows, n, OUTPUT, META).to(tl.float32),)
        dz = rounded(differentiate_streams(g, z, NAME, constants, META), 0, 0, META)
        hand_on(target_ptr, n, dz, OUTPUT.width, META)
    if OUTPUT.width > OUTPUT.block:
        tl.debug_barrier()
    return dz


@triton.jit(do_not_specialize=["learning", "total"], repr=profiler_name("derivative"))
def derivative_kernel(
    inputs: tl.tuple,  # x, then each direction: [total, inputs], as `load_matrix` takes them
    upstream: tl.tuple,  # [total, outputs]
    d_inputs: tl.tuple,  # addresses for their gradients, which are contiguous
    d_upstream: tl.int64,
    entries: tl.tuple,
    scratch_ptr: tl.tensor,  # [programs, SWEEP.scratch_columns, streams × BLOCK_M]
    partial_ptr: tl.tensor,  # [programs, SWEEP.gradient_stride]
    learning: tl.int64,
    total: tl.int64,
    SWEEP: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Only one program adds to a row of partial sums, a tile at a time, so the bits repeat."""
    STREAMS: tl.constexpr = 2 ** (len(inputs) - 1)
    INPUT: tl.constexpr = SWEEP.runs[0].linear.prologue
    program = tl.program_id(0)
    scratch_ptr += program.to(tl.int64) * (SWEEP.scratch_columns * STREAMS * META.block_m)
    partial_ptr += program.to(tl.int64) * SWEEP.gradient_stride
    learns = learning != 0
    if learns:
        for first in range(0, SWEEP.gradient_size, 1024):
            offsets = first + tl.arange(0, 1024)
            tl.store(partial_ptr + offsets, 0.0, mask=offsets < SWEEP.gradient_size)

    for tile in tl.range(program, tile_count(total, META), tl.num_programs(0), disable_licm=True):
        rows = row_tile(tile, total, META)
        memory = Memory(entries, scratch_ptr, partial_ptr, learns, rows.mask)
        streams = enter(inputs, rows, memory, SWEEP, META)
        for r in tl.static_range(len(SWEEP.runs)):
            streams = run_up(streams, memory, r, SWEEP, META)
        streams = turn(upstream, d_upstream, rows, memory, STREAMS, SWEEP, META)
        for r in tl.static_range(len(SWEEP.runs) - 1, -1, -1):
            streams = run_down(streams, memory, r, SWEEP, META)
        for k in range(0, INPUT.width, INPUT.block):
            dx = take_over(scratch_ptr, k, streams, INPUT.width, META)
            for s in tl.static_range(len(inputs)):
                store_matrix(d_inputs[s], dx[s], rows, k, INPUT.width, META)
        tl.debug_barrier()


class Pull:
    """The launcher for one number of directions."""

    def __init__(self, call: Call, configuration: Configuration, directions: int) -> None:
        tiling = configuration.forward
        sweep, self._tile = sweep_of(call, tiling.columns), tiling.rows
        self._scratch = sweep.scratch_columns * 2**directions * tiling.rows
        self._size, self._stride = sweep.gradient_size, sweep.gradient_stride
        each_bytes = self._scratch * call.dtype.itemsize + 4 * self._stride
        self._most_programs = max(1, _MOST_WORKSPACE_BYTES // each_bytes)
        roles = [role for layer in call.chain.layers for role in entry_roles(layer)]
        entries = tuple(INTEGER if role == CONSTANTS else call.parameter_dtype for role in roles)
        matrix, inputs = (INTEGER,) * 3, 1 + directions
        signature = ((matrix,) * inputs, matrix, (INTEGER,) * inputs, INTEGER, entries)
        # Four streams take more instructions and registers to scale than TF32 would save.
        products = replace(call, tf32=call.tf32 and call.order < 2)
        self.launch = Launch(
            derivative_kernel,
            (*signature, call.dtype, torch.float32, INTEGER, INTEGER),
            (sweep, meta_of(products, tiling, configuration.split_fp32)),
            tiling.warps,
            tiling.stages,
        )

    def __call__(
        self,
        tensors: Sequence[Tensor],
        asked: Sequence[bool],
        entries: tuple[int, ...],
        stream: int,
        programs: int,
    ) -> list[Tensor | None]:
        """`tensors` is (x, upstream, *directions), and `asked` has one more, for the parameters.

        Returns the gradients that are asked for, the parameters' as one flat vector in fp32.
        """
        x, learning = tensors[0], asked[-1]
        rows = x.numel() // x.shape[-1]
        programs = min(programs, -(-rows // self._tile), self._most_programs)
        matrices = [each if each.dim() == 2 else each.reshape(rows, -1) for each in tensors]
        first, upstream, *directions = [(each.data_ptr(), *each.stride()) for each in matrices]
        found = [t.new_empty(t.shape) if own else None for t, own in zip(tensors, asked)]  # noqa: B905
        dx, d_upstream, *d_directions = [0 if each is None else each.data_ptr() for each in found]
        scratch = x.new_empty(programs * self._scratch)
        partials = None
        if learning:
            shape, strides = (programs, self._size), (self._stride, 1)
            partials = x.new_empty_strided(shape, strides, dtype=torch.float32)
        self.launch(
            programs, 1, 1, stream,
            (first, *directions), upstream, (dx, *d_directions), d_upstream, entries,
            scratch.data_ptr(), 0 if partials is None else partials.data_ptr(), int(learning), rows,
        )  # fmt: skip
        return [*found, None if partials is None else partials.sum(0)]
