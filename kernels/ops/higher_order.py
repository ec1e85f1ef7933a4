"""The kernel behind losses on a chain's derivatives.

For a chain f and k directions, it differentiates the scalar ⟨upstream, Dᵏf(x)[directions]⟩ with
respect to everything in it. k = 0 is an ordinary backward pass, and the gradient of a kernel's
result is the same kernel with one more direction. It needs nothing from the forward pass: a
program takes a tile of rows up the chain as a jet (jit/jets.py), keeps the pre-activations in
its scratch area (planning/higher_order_buffers.py), and brings the gradients down again.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.compat import empty, empty_rows
from fusedmlp.kernels.jit.epilogue import step_values
from fusedmlp.kernels.jit.jets import (
    Memory,
    activate_jet,
    differentiate_jet,
    hand_on,
    kept_at,
    load_jet,
    loop_down,
    loop_up,
    relay_at,
    rounded,
    store_jet,
    take_over,
    zero_jet,
)
from fusedmlp.kernels.jit.memory import (
    Parameters,
    Rows,
    row_tile,
    static,
    store_rows,
    tile_count,
    tile_id,
    tile_step,
)
from fusedmlp.kernels.launch import INTEGER
from fusedmlp.kernels.ops.launchers import Launcher, profiler_name
from fusedmlp.kernels.planning.higher_order_buffers import sweep_of
from fusedmlp.kernels.planning.specs import entries_in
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
def enter(inputs: tl.tuple, memory: Memory, INPUT: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    """The jet of x. Along both directions, it does not change."""
    TERMS: tl.constexpr = 2 ** (len(inputs) - 1)
    values = step_values(memory.parameters, 0, INPUT, META)
    h = zero_jet(TERMS, INPUT.block, META.dtype, META)
    for k in range(0, INPUT.width, INPUT.block):
        loaded: tl.tuple = ()
        for s in tl.static_range(len(inputs)):
            loaded += (load_matrix(inputs[s], memory.rows, k, INPUT, META),)
        h = loaded + zero_jet(TERMS - len(inputs), INPUT.block, META.dtype, META)
        store_jet(kept_at(memory, values, INPUT), k, h, META)
        hand_on(relay_at(memory, 0, INPUT), k, h, INPUT.width, META)
    if INPUT.width > INPUT.block:
        tl.debug_barrier()
    return h


@triton.jit
def turn(
    upstream: tl.tuple,
    d_upstream: tl.tensor,
    memory: Memory,
    TERMS: tl.constexpr,
    OUTPUT: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """At the top, the last term is Dᵏf(x)[directions], and `upstream` is its gradient."""
    values, rows = step_values(memory.parameters, 0, OUTPUT, META), memory.rows
    target_ptr = relay_at(memory, 0, OUTPUT)
    dz = zero_jet(TERMS, OUTPUT.block, META.dtype, META)
    tl.debug_barrier()
    for n in range(0, OUTPUT.width, OUTPUT.block):
        z = load_jet(kept_at(memory, values, OUTPUT), n, TERMS, OUTPUT.block, META)
        top = activate_jet(z, values, OUTPUT, META)[TERMS - 1]
        store_matrix(d_upstream, top, rows, n, OUTPUT.width, META)
        g = zero_jet(TERMS - 1, OUTPUT.block, tl.float32, META)
        g += (load_matrix(upstream, rows, n, OUTPUT, META).to(tl.float32),)
        dz = rounded(differentiate_jet(g, z, values, OUTPUT, META), 0, 0, META)
        hand_on(target_ptr, n, dz, OUTPUT.width, META)
    if OUTPUT.width > OUTPUT.block:
        tl.debug_barrier()
    return dz


@triton.jit(do_not_specialize=["learning", "rows"], repr=profiler_name("derivative"))
def derivative_kernel(
    inputs: tl.tuple,  # x, then each direction: [rows, inputs], as `load_matrix` takes them
    upstream: tl.tuple,  # [rows, outputs]
    d_inputs: tl.tuple,  # addresses for their gradients, which are contiguous
    d_upstream: tl.int64,
    scratch_ptr: tl.tensor,  # [programs, SWEEP.scratch_columns, terms × BLOCK_M]
    partial_ptr: tl.tensor,  # [programs, SWEEP.gradient_stride]
    learning: tl.int64,
    table_ptr: tl.tensor,  # there is none: choosing among arguments costs little beside a layer
    arguments: tl.tuple,
    rows: tl.int64,
    SWEEP: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Only one program adds to a row of partial sums, a tile at a time, so the bits repeat."""
    TERMS: tl.constexpr = 2 ** (len(inputs) - 1)
    INPUT: tl.constexpr = SWEEP.input
    program, parameters = tile_id(), Parameters(arguments, table_ptr)
    scratch_ptr += program.to(tl.int64) * (SWEEP.scratch_columns * TERMS * META.block_m)
    partial_ptr += program.to(tl.int64) * SWEEP.gradient_stride
    learns = learning != 0
    if learns:
        for first in range(0, SWEEP.gradient_size, 1024):
            offsets = first + tl.arange(0, 1024)
            tl.store(partial_ptr + offsets, 0.0, mask=offsets < SWEEP.gradient_size)

    area = tl.full((), TERMS * META.block_m, tl.int32)
    for index in tl.range(program, tile_count(rows, META), tile_step(), disable_licm=True):
        tile = row_tile(index, rows, META)
        own = Rows(area, tile.start, tile.mask)
        memory = Memory(parameters, scratch_ptr, own, SWEEP.relay_columns, partial_ptr, learns)
        jet = enter(inputs, memory, INPUT, META)
        for i in tl.static_range(len(SWEEP.loops)):
            jet = loop_up(jet, memory, static(SWEEP.loops[i]), META)
        jet = turn(upstream, d_upstream, memory, TERMS, static(SWEEP.output), META)
        for i in tl.static_range(len(SWEEP.loops) - 1, -1, -1):
            jet = loop_down(jet, memory, static(SWEEP.loops[i]), META)
        for k in range(0, INPUT.width, INPUT.block):
            dx = take_over(scratch_ptr, k, jet, INPUT.width, META)
            for s in tl.static_range(len(inputs)):
                store_matrix(d_inputs[s], dx[s], tile, k, INPUT.width, META)
        tl.debug_barrier()


class HigherOrder(Launcher):
    """The launcher for one number of directions."""

    def __init__(self, call: Call, configuration: Configuration, directions: int) -> None:
        # Four terms take more instructions and registers to scale than TF32 would save.
        tiling, tf32 = configuration.forward, call.tf32 and call.order < 2
        super().__init__(replace(call, tf32=tf32), tiling, configuration.split_fp32)
        sweep = sweep_of(call, tiling.columns)
        self._scratch = sweep.scratch_columns * 2**directions * tiling.rows
        self._size, self._stride = sweep.gradient_size, sweep.gradient_stride
        each_bytes = self._scratch * call.dtype.itemsize + 4 * self._stride
        self._most_programs = max(1, _MOST_WORKSPACE_BYTES // each_bytes)
        self._inputs, self._outputs = call.chain.sizes[0], call.chain.sizes[-1]
        matrix, inputs = (INTEGER,) * 3, 1 + directions
        tensors = (matrix,) * inputs, matrix, (INTEGER,) * inputs, INTEGER
        every = range(len(entries_in(call.chain.layers)))
        self.prepare(
            derivative_kernel, (*tensors, call.dtype, torch.float32, INTEGER), sweep, entries=every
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
        x, learning, inputs = tensors[0], asked[-1], self._inputs
        rows = x.numel() // inputs
        programs = min(programs, -(-rows // self.tiling.rows), self._most_programs)
        matrices = tensors if x.dim() == 2 else [each.reshape(rows, -1) for each in tensors]
        given, written = [], []
        found: list[Tensor | None] = [None] * len(asked)
        for at, each in enumerate(matrices):
            given.append((each.data_ptr(), *each.stride()))
            if asked[at]:
                width = self._outputs if at == 1 else inputs
                found[at] = gradient = empty_rows(x, rows, width, each.dtype)
            written.append(gradient.data_ptr() if asked[at] else 0)
        upstream, d_upstream = given.pop(1), written.pop(1)
        scratch, sums = empty(x, (programs * self._scratch,), (1,), x.dtype), None
        if learning and programs == 1:  # its sums are the gradients, which saves one launch
            sums = empty(x, (self._size,), (1,), torch.float32)
        elif learning:
            sums = empty(x, (programs, self._size), (self._stride, 1), torch.float32)
        self.launch(
            programs, 1, 1, stream,
            tuple(given), upstream, tuple(written), d_upstream, scratch.data_ptr(),
            0 if sums is None else sums.data_ptr(), int(learning), 0, entries, rows,
        )  # fmt: skip
        found[-1] = sums.sum(0) if sums is not None and programs > 1 else sums
        return found
