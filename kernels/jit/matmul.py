"""The product of two tiles, in each precision.

fp32 reaches the tensor cores as fp16 (Ootomo and Yokota, 2022). Each row of the left operand and
each column of the right one is scaled by a power of two, so that its largest value lies just under
fp16's limit. A scaled tile then becomes *planes*: `hi`, its rounding to fp16, and `lo`, what that
left over. Of the four products of planes, lo·lo is too small to matter. With TF32 allowed there is
only `hi`, which has as many bits as TF32.

Tensor cores truncate their sums, and that bias would add up from layer to layer. So they sum only
a *part* of 64 terms or fewer, the parts are added with rounding, and `unbiased` makes up the rest.
"""

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra.cuda import num_warps

from fusedmlp.kernels.jit.memory import COMPILED


@triton.jit
def settled(acc: tl.tensor) -> tl.tensor:
    """For every accumulator that a loop carries. It makes the loop wait for its products.

    Triton would leave a wgmma running into the next iteration, which may by then refill that
    product's buffer or reuse its registers (Triton #9433, #11781). A use of the result, even
    this empty one, keeps the wait in the same iteration. Loads still run ahead.
    """
    if COMPILED:
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@triton.jit
def as_accumulator(x: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """A loaded tile that is about to be scaled, spread over the threads as a product's result is.

    A row then lies in four threads. Left to itself, Triton loads and scales it once for each use.
    """
    if COMPILED and META.scaled:
        x = tl.dot(
            tl.zeros((x.shape[0], 16), tl.float16), tl.zeros((16, x.shape[1]), tl.float16), x
        )
    return x


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """A loaded tile of halves. Without this, Triton keeps a second copy for its transpose."""
    return tl.inline_asm_elementwise("", "=r,0", [x], x.dtype, is_pure=False, pack=2)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if COMPILED:
        return tl.reduce(tl.abs(x), AXIS, larger, keep_dims=True)
    else:  # the interpreter would call `larger` for each element. Sizes order as their bits do
        bits = tl.max(tl.abs(x).to(tl.int32, bitcast=True), AXIS, keep_dims=True)
        return bits.to(tl.float32, bitcast=True)


@triton.jit
def scales(top: tl.tensor) -> tl.tuple:
    """The power of two that takes `top` into [2^14, 2^15), and its inverse."""
    exponent = tl.maximum(top.to(tl.int32, bitcast=True) & 0x7F800000, 15 << 23) - (14 << 23)
    up = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    return up, exponent.to(tl.float32, bitcast=True)


@triton.jit
def planes(x: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """Of a tile that is scaled, if it has to be."""
    if META.planes == 1:
        return (x.to(META.operand_dtype),)
    else:
        # `hi` stays finite, so Inf is in `lo` alone and meets only the other operand's `hi`.
        # Anywhere else it would meet a `lo` of either sign, and give NaN.
        if COMPILED:
            hi = tl.inline_asm_elementwise(
                "cvt.rn.satfinite.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, True, pack=2
            )
        else:
            hi = tl.clamp(x, -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
        return hi, (x - hi.to(tl.float32)).to(tl.float16)


@triton.constexpr_function
def truncation_loss(terms: int) -> int:
    """The share of a sum that tensor cores lose on average, in units of 2^-36.

    Fitted to the model in tests/emulator, where it hardly depends on how the data are distributed.
    From Hopper on they truncate once in 16 terms, and before it once in 8.
    """
    block, each = (16, 0.135) if target_info.cuda_capability_geq(9, 0) else (8, 0.097)
    return round((0.2 + each * -(-terms // block)) * 2**13)


@triton.jit
def unbiased(
    scale: tl.tensor, top: tl.tensor, TERMS: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """Rows' scales that make up for truncation, which is under fp32's last place: by dithering.

    The dither is the bits of `top` that fp16 drops. A sum of short numbers or of integers may be
    exact, and is left so. But a large `top` is often an integer by chance, and from 2^23 always.
    """
    if COMPILED and META.planes == 2:
        dither = top.to(tl.int32, bitcast=True) & 0x1FFF
        exact = (dither == 0) | (top == tl.floor(tl.minimum(top, 2.0**20)))
        steps = tl.where(exact, 0, (dither + truncation_loss(TERMS)) >> 13)
        scale = (scale.to(tl.int32, bitcast=True) + steps).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def operand(tiles: tl.tuple, TERMS: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    """For the column tiles of a left operand: the planes of each, and the rows' scale to undo.

    TERMS is how many terms one part sums.
    """
    if META.scaled:
        top = largest(tiles[0], 1)
        for i in tl.static_range(1, len(tiles)):
            top = larger(top, largest(tiles[i], 1))
        up, down = scales(top)
        down = unbiased(down, top, TERMS, META)
        return [planes(tile * up, META) for tile in tiles], down
    else:
        return [planes(tile, META) for tile in tiles], 1.0


@triton.jit
def right_operand(b: tl.tensor, AXIS: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    """The planes and the scale of a tile that is summed along AXIS."""
    up, down = scales(largest(b, AXIS))
    return planes(b * up, META), down


@triton.jit
def add_part(acc: tl.tensor, a: tl.tuple, b: tl.tuple, META: tl.constexpr) -> tl.tensor:
    """acc + a·b, for planes [M, K] and [K, N]."""
    FP32: tl.constexpr = "tf32" if META.scaled else "ieee"  # if the planes are in fp32
    APART: tl.constexpr = COMPILED and not META.chained
    if len(a) == 1:
        return tl.dot(a[0], b[0], acc, FP32)
    elif APART and target_info.cuda_capability_geq(9, 0) and acc.shape[0] < 16 * num_warps():
        # Triton stacks all warps along the rows of a product that feeds another. Here there are too
        # few rows for that: warps would repeat each other's work, and then exchange the results.
        small = settled(tl.dot(a[1], b[0], None, FP32)) + settled(tl.dot(a[0], b[1], None, FP32))
        return acc + (small + settled(tl.dot(a[0], b[0], None, FP32)))
    else:
        small = tl.dot(a[0], b[1], tl.dot(a[1], b[0], None, FP32), FP32)
        return acc + tl.dot(a[0], b[0], small, FP32)


@triton.jit
def no_sum(M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """−0, which the compiler need not add."""
    return tl.full((M, N), -0x80000000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def dot(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, META: tl.constexpr, TERMS: tl.constexpr = 2**22
) -> tl.tensor:
    """acc + a·b, for [M, K] and [K, N]. `acc` may be None. Past TERMS, the operands are padding."""
    if META.scaled:
        left, row_scale = operand((a,), min(TERMS, a.shape[1]), META)
        right, column_scale = right_operand(b, 0, META)
        total = add_part(no_sum(a.shape[0], b.shape[1]), left[0], right, META)
        total *= row_scale * column_scale
        return total if acc is None else acc + total
    else:
        return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def transposed(part: tl.tuple) -> tl.tuple:
    return [tl.trans(plane) for plane in part]


@triton.jit
def sum_over_rows(
    dz: tl.tensor, h: tl.tensor, acc: tl.tensor, H_FIRST: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """acc + dzᵀ·h, or acc + hᵀ·dz, for scaled products.

    `dot` would scale the columns of both. This takes the planes of dz that dz·W has made anyway,
    and moves each row's scale over to h, which then needs just one scale for the whole tile.
    """
    parts, row_scale = operand((dz,), dz.shape[0], META)
    top = larger(largest(h, 1), 2.0**-112)  # for a row of zeros, the factor below would overflow
    share = top * row_scale
    # A row with Inf must not crowd out the others. Its own products are Inf at any scale.
    finite = share + largest(dz, 1) < float("inf")
    up, down = scales(largest(tl.where(finite, share, 0.0), 0))
    right = planes(h * tl.where(finite, row_scale * up, scales(top)[0]), META)
    total = no_sum(acc.shape[0], acc.shape[1])
    if H_FIRST:
        total = add_part(total, transposed(right), parts[0], META)
    else:
        total = add_part(total, transposed(parts[0]), right, META)
    return acc + total * down


@triton.jit
def row_pairs(x: tl.tensor) -> tl.tensor:
    """An accumulator as [M / 16, 2, 8, N]. Its axis 1 lies within a thread: rows r and r + 8."""
    return x.reshape(x.shape[0] // 16, 2, 8, x.shape[1])


@triton.constexpr_function
def in_threads(rows: int, columns: int, warps: int) -> tuple[int, ...]:
    """A shape for the transpose, with an axis of 2 for each doubling of what one thread holds."""
    held = min(max(2, rows * columns // (32 * warps)), rows)
    return (columns, rows // held, *[2] * (held.bit_length() - 1))


@triton.jit
def over_rows(x: tl.tensor, SUM: tl.constexpr) -> tl.tensor:
    """Each column's sum or else its largest value, for `row_pairs` with the pairs combined.

    Triton would shuffle each of a thread's 16 columns six times. `split` needs its axis within a
    thread, so this sends the tile through shared memory, after which a thread has just one column.
    """
    ROWS: tl.constexpr = x.shape[0] * x.shape[1]
    N: tl.constexpr = x.shape[2]
    x = tl.trans(x.reshape(ROWS, N)).reshape(in_threads(ROWS, N, num_warps()))
    for _ in tl.static_range(len(x.shape) - 2):
        a, b = x.split()
        x = a + b if SUM else larger(a, b)
    return tl.sum(x, 1) if SUM else tl.reduce(x, 1, larger)


@triton.jit
def column_tops(x: tl.tensor) -> tl.tensor:
    if COMPILED:
        return over_rows(tl.reduce(row_pairs(tl.abs(x)), 1, larger), SUM=False)[None, :]
    else:
        return largest(x, 0)


@triton.jit
def sum_by_columns(a: tl.tensor, b: tl.tensor, acc: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """acc + aᵀ·b, for scaled products whose columns may be in any units."""
    top = column_tops(a)
    a_up, a_down = scales(top)
    b_up, b_down = scales(column_tops(b))
    left, right = transposed(planes(a * a_up, META)), planes(b * b_up, META)
    total = add_part(no_sum(acc.shape[0], acc.shape[1]), left, right, META)
    return acc + total * (tl.trans(unbiased(a_down, top, a.shape[0], META)) * b_down)


@triton.jit
def tf32_planes(x: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """As `planes`. Tensor cores would cut the low bits off, so `hi` is rounded here."""
    finite = tl.minimum(larger(x, -3.4e38), 3.4e38, propagate_nan=tl.PropagateNan.ALL)
    hi = ((finite.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    if META.planes == 1:
        return (tl.where(finite == x, hi, x),)
    else:
        return hi, x - hi


@triton.jit
def input_dot(x: tl.tensor, b: tl.tensor, acc: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """`dot` for a chain's input, whose columns may be in any units. TF32 has fp32's range."""
    if META.scaled:
        return add_part(acc, tf32_planes(x, META), tf32_planes(b, META), META)
    else:
        return dot(x, b, acc, META)
