"""Loading and storing tiles of rows and of parameters.

Throughout the kernels, META is a `specs.Meta`, LINEAR a `specs.Linear` and BOUNDARY a
`specs.Boundary`. `it` counts the iterations of a loop over layers, and is 0 outside one.

In an ensemble, the members share out the rows of every buffer equally and in order, and each
parameter and its gradient have a member axis in front. The grid's last axis gives the member.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra.cuda import num_warps

from fusedmlp.kernels import compat

# The interpreter has no inline assembly, so each use of it has a plain twin.
COMPILED = tl.constexpr(not compat.interpreting())


class Rows(NamedTuple):
    """One tile of rows."""

    total: tl.tensor  # of the whole call
    start: tl.tensor  # in 64 bits, before anything multiplies it
    mask: tl.tensor  # [BLOCK_M, 1]: which of its rows exist


class Parameters(NamedTuple):
    """Where a kernel finds its entries (planning/specs.py), and packed weights (ops/pack.py)."""

    arguments: tl.tuple
    table_ptr: tl.tensor
    packed_ptr: tl.tensor = 0


@triton.constexpr_function
def static(part: Any) -> Any:
    """Part of a spec, as an argument. Triton 3.6 takes only numbers without this."""
    return part


@triton.constexpr_function
def from_registers(meta: Any) -> bool:
    """Half precision on a GPU whose products (mma.sync) take all their operands from registers."""
    at_least = target_info.cuda_capability_geq
    older = COMPILED.value and (not at_least(9, 0) or at_least(12, 0))
    return bool(older and meta.dtype.primitive_bitwidth == 16)


@triton.jit
def tile_id(AXIS: tl.constexpr = 0) -> tl.tensor:
    """This program's tile of rows or, if it takes several, the first."""
    return tl.program_id(AXIS)


@triton.jit
def tile_step(AXIS: tl.constexpr = 0) -> tl.tensor:
    """From one of a program's tiles of rows to its next."""
    return tl.num_programs(AXIS)


@triton.jit
def of_member(first: tl.tensor, SIZE: tl.tensor, MEMBERS: tl.constexpr) -> tl.tensor:
    """From a pointer or a row of the first member to that of this program's."""
    if MEMBERS > 1:
        first += tl.program_id(2) * SIZE
    return first


@triton.jit
def per_member(total: tl.tensor, META: tl.constexpr) -> tl.tensor:
    if META.members > 1:
        total //= META.members
    return total


@triton.jit
def row_tile(tile: tl.tensor, total: tl.tensor, META: tl.constexpr) -> Rows:
    start, own = tl.cast(tile, tl.int64) * META.block_m, per_member(total, META)
    left = tl.minimum(own - start, META.block_m).to(tl.int32)
    start = of_member(start, own, META.members)
    return Rows(total, start, tl.arange(0, META.block_m)[:, None] < left)


@triton.jit
def tile_count(total: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return ((per_member(total, META) + (META.block_m - 1)) // META.block_m).to(tl.int32)


@triton.jit
def load_rows(
    ptr: tl.tensor,
    rows: Rows,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_M, BLOCK] from column `first` on, of a matrix [rows.total, COLUMNS]."""
    ptr += rows.start * STRIDE
    columns = first + tl.arange(0, BLOCK)[None, :]
    offsets = tl.arange(0, rows.mask.shape[0])[:, None] * STRIDE + columns
    return tl.load(ptr + offsets, mask=rows.mask & (columns < COLUMNS), other=0.0)


@triton.jit
def store_rows(
    ptr: tl.tensor,
    tile: tl.tensor,
    rows: Rows,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    ptr += rows.start * STRIDE
    columns = first + tl.arange(0, tile.shape[1])[None, :]
    offsets = tl.arange(0, tile.shape[0])[:, None] * STRIDE + columns
    tl.store(ptr + offsets, tile, mask=rows.mask & (columns < COLUMNS))


@triton.jit
def at_column(buffer_ptr: tl.tensor, total: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A matrix in the saved or the scratch buffer (planning/buffers.py)."""
    return buffer_ptr + tl.multiple_of(total * column, 16)


@triton.jit
def opaque_zero() -> tl.tensor:
    """No compiler can prove it zero, so what it is added to is neither folded nor unrolled."""
    return (tl.num_programs(0) - 1 - tl.program_id(0)) >> 31


@triton.jit
def masked(tile: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """tl.where(mask, tile, 0), in one instruction for each pair of halves."""
    if COMPILED and tile.dtype.primitive_bitwidth == 16:
        bits = tl.where(mask, -1, 0).to(tl.int16)
        return tl.inline_asm_elementwise(
            "and.b32 $0, $1, $2;", "=r,r,r", [tile, bits], tile.dtype, is_pure=True, pack=2
        )
    else:
        return tl.where(mask, tile, 0.0)


@triton.jit
def clip(tile: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Zero the padding, where Inf times a padded weight has left NaN."""
    if tl.constexpr(COLUMNS) % tile.shape[1] != 0:
        # ptxas waits after every wgmma if it can prove one column of an accumulator unused (C7511).
        columns = first + tl.arange(0, tile.shape[1])[None, :]
        tile = masked(tile, (columns < COLUMNS // 8 * 8) | (columns < COLUMNS + opaque_zero()))
    return tile


@triton.jit
def entry(
    parameters: Parameters, it: tl.tensor, ENTRY: tl.constexpr, ADVANCE: tl.constexpr
) -> tl.tensor:
    if ADVANCE.entry and not ADVANCE.choices:
        return tl.load(parameters.table_ptr + ENTRY + it * ADVANCE.entry)
    else:
        chosen = parameters.arguments[ENTRY]
        for i in tl.static_range(1, tl.constexpr(ADVANCE.choices)):
            chosen = tl.where(it == i, parameters.arguments[ENTRY + i * ADVANCE.entry], chosen)
        return chosen


@triton.jit
def address(
    parameters: Parameters,
    it: tl.tensor,
    ENTRY: tl.constexpr,
    ADVANCE: tl.constexpr,
    META: tl.constexpr,
    OPERAND: tl.constexpr = False,
) -> tl.tensor:
    """A parameter's pointer. One that is absent gets a placeholder, which nothing may read."""
    if ENTRY < 0:
        return parameters.table_ptr
    elif ADVANCE.entry and not ADVANCE.choices:
        DTYPE: tl.constexpr = META.dtype if OPERAND else META.parameter_dtype
        return tl.multiple_of(entry(parameters, it, ENTRY, ADVANCE).to(tl.pointer_type(DTYPE)), 16)
    else:
        return entry(parameters, it, ENTRY, ADVANCE)


@triton.jit
def weight_and_bias(
    parameters: Parameters, it: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    ADVANCE: tl.constexpr = LINEAR.advance
    if LINEAR.packed >= 0:
        w_ptr = parameters.packed_ptr + LINEAR.packed + it * ADVANCE.packed
        b_ptr = (w_ptr + META.planes * LINEAR.packed_plane).to(tl.pointer_type(tl.float32))
        return w_ptr, tl.multiple_of(b_ptr, 16)
    else:
        w_ptr = address(parameters, it, LINEAR.weight, ADVANCE, META)
        w_ptr = of_member(w_ptr, LINEAR.outputs * LINEAR.inputs, META.members)
        b_ptr = address(parameters, it, LINEAR.bias, ADVANCE, META)
        return w_ptr, of_member(b_ptr, LINEAR.outputs, META.members)


@triton.jit
def load_weight(
    w_ptr: tl.tensor,
    first_n: tl.tensor,
    first_k: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K] of a weight, or that block as [BLOCK_K, BLOCK_N]. It must start inside."""
    offs_n, offs_k = first_n + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K) + first_k
    if TRANSPOSED:
        offs_n, offs_k = offs_n[None, :], offs_k[:, None]
    else:
        offs_n, offs_k = offs_n[:, None], offs_k[None, :]
    if LINEAR.packed >= 0:
        return tl.load(w_ptr + offs_n * LINEAR.packed_stride + offs_k)
    else:
        if LINEAR.transposed:
            ptrs = w_ptr + offs_k * LINEAR.outputs + offs_n
        else:
            ptrs = w_ptr + offs_n * LINEAR.inputs + offs_k
        if tl.constexpr(LINEAR.outputs) % BLOCK_N + tl.constexpr(LINEAR.inputs) % BLOCK_K == 0:
            block = tl.load(ptrs)
        else:
            mask = (offs_n < LINEAR.outputs) & (offs_k < LINEAR.inputs)
            block = tl.load(ptrs, mask=mask, other=0.0)
        return block.to(META.dtype)


@triton.jit
def load_vector(
    ptr: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    offsets = first + tl.arange(0, BLOCK)
    if tl.constexpr(SIZE) % BLOCK == 0:
        return tl.load(ptr + offsets)
    else:
        return tl.load(ptr + offsets, mask=offsets < SIZE, other=0.0)


@triton.jit
def start_from_bias(
    b_ptr: tl.tensor,
    first_n: tl.tensor,
    BLOCK_N: tl.constexpr,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    """An accumulator, [BLOCK_M, BLOCK_N]."""
    if LINEAR.bias >= 0:
        if LINEAR.packed >= 0:
            bias = load_vector(b_ptr, first_n, BLOCK_N, BLOCK_N)
        else:
            bias = load_vector(b_ptr, first_n, BLOCK_N, LINEAR.outputs).to(META.dtype)
        bias = bias.to(tl.float32)[None, :]
        if from_registers(META) and META.block_m >= 32 * num_warps():
            # A product starts from four registers, for rows r and r + 8. If two of them are equal,
            # ptxas copies all four for every 16 rows. So it must not know that they are.
            twin = bias + opaque_zero().to(tl.float32, bitcast=True)
            bias = tl.where(tl.arange(0, META.block_m)[:, None] & 8 == 0, bias, twin)
        return tl.broadcast_to(bias, (META.block_m, BLOCK_N))
    else:
        return tl.full((META.block_m, BLOCK_N), 0.0, tl.float32)
