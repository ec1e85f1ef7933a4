"""Norms and affine steps, in fp32, over rows that are a tuple of column tiles."""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.memory import clip, load_vector, of_member


@triton.jit
def row_mean(tiles: tl.tuple, BOUNDARY: tl.constexpr) -> tl.tensor:
    """[BLOCK_M, 1]. The padding must be zero."""
    total = tl.sum(tiles[0], 1)
    for i in tl.static_range(1, len(tiles)):
        total += tl.sum(tiles[i], 1)
    return total[:, None] * (1.0 / BOUNDARY.width)


@triton.jit
def shifted(tiles: tl.tuple, by: tl.tensor, BOUNDARY: tl.constexpr) -> tl.tuple:
    """With zeros in the padding."""
    result: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        result += (clip(tiles[i] - by, BOUNDARY.tiles[i].start, BOUNDARY.width),)
    return result


@triton.jit
def standardise(x: tl.tuple, BOUNDARY: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    """The centred rows, and the reciprocal of their deviation."""
    x = shifted(x, 0.0, BOUNDARY)
    if BOUNDARY.norm.name == "layer":
        x = shifted(x, row_mean(x, BOUNDARY), BOUNDARY)
        if META.dtype == tl.float32 or tl.constexpr(BOUNDARY.width & (BOUNDARY.width - 1)) != 0:
            # The mean was rounded, and in a constant row that error would be all there is.
            x = shifted(x, row_mean(x, BOUNDARY), BOUNDARY)
    return x, tl.rsqrt(row_mean([tile * tile for tile in x], BOUNDARY) + BOUNDARY.norm.eps)


@triton.jit
def affine(ptr: tl.tensor, I: tl.constexpr, BOUNDARY: tl.constexpr) -> tl.tensor:  # noqa: E741
    """Tile I of the scale or the shift. Autocast does not round these."""
    TILE: tl.constexpr = BOUNDARY.tiles[I]
    return load_vector(ptr, TILE.start, TILE.size, BOUNDARY.width).to(tl.float32)[None, :]


@triton.jit
def scaled_and_shifted(
    y: tl.tensor,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    I: tl.constexpr,  # noqa: E741
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    if BOUNDARY.scale >= 0:
        y *= affine(scale_ptr, I, BOUNDARY)
    if BOUNDARY.shift >= 0:
        y += affine(shift_ptr, I, BOUNDARY)
    return y


@triton.jit
def scaled_and_shifted_backward(
    grad: tl.tensor, x_hat: tl.tensor, scale_ptr: tl.tensor, sums: tl.tuple, BOUNDARY: tl.constexpr
) -> tl.tuple:
    dscale, dshift = sums
    if BOUNDARY.dscale >= 0:
        dscale += tl.sum(grad * x_hat, 0)
    if BOUNDARY.dshift >= 0:
        dshift += tl.sum(grad, 0)
    if BOUNDARY.scale >= 0:
        grad *= affine(scale_ptr, 0, BOUNDARY)
    return grad, (dscale, dshift)


@triton.jit
def normalise(
    x: tl.tuple,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    BOUNDARY: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    centred, rstd = standardise(x, BOUNDARY, META)
    result: tl.tuple = ()
    for i in tl.static_range(len(x)):
        result += (scaled_and_shifted(centred[i] * rstd, scale_ptr, shift_ptr, i, BOUNDARY),)
    return result


@triton.jit
def normalise_backward(
    grad: tl.tensor,
    x: tl.tensor,
    scale_ptr: tl.tensor,
    sums: tl.tuple,
    BOUNDARY: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """For rows in one tile: the gradient of x, and `sums` with this tile's dscale and dshift."""
    centred, rstd = standardise((x,), BOUNDARY, META)
    x_hat, grad = centred[0] * rstd, clip(grad, 0, BOUNDARY.width)
    grad, sums = scaled_and_shifted_backward(grad, x_hat, scale_ptr, sums, BOUNDARY)
    along = x_hat * row_mean((grad * x_hat,), BOUNDARY)
    if BOUNDARY.norm.name == "layer":
        along += row_mean((grad,), BOUNDARY)
    return clip((grad - along) * rstd, 0, BOUNDARY.width), sums


@triton.jit
def by_statistics(
    x: tl.tensor,
    statistics: tl.tuple,  # the pointers of the mean and the variance
    I: tl.constexpr,  # noqa: E741
    STEP: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tl.tuple:
    """Tile I as BatchNorm standardises it, and the slope of that."""
    if BOUNDARY.mean >= 0:
        rstd = tl.rsqrt(affine(statistics[1], I, BOUNDARY) + STEP.eps)
        return (x - affine(statistics[0], I, BOUNDARY)) * rstd, rstd
    else:
        return x, 1.0


@triton.jit
def affine_step(
    x: tl.tuple, values: tl.tuple, STEP: tl.constexpr, BOUNDARY: tl.constexpr
) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(x)):
        y = by_statistics(x[i], values.statistics, i, STEP, BOUNDARY)[0]
        result += (scaled_and_shifted(y, values.scale_ptr, values.shift_ptr, i, BOUNDARY),)
    return result


@triton.jit
def affine_step_backward(
    grad: tl.tensor,
    x: tl.tensor,
    values: tl.tuple,
    sums: tl.tuple,
    STEP: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tl.tuple:
    x_hat, slope = by_statistics(x, values.statistics, 0, STEP, BOUNDARY)
    grad, sums = scaled_and_shifted_backward(grad, x_hat, values.scale_ptr, sums, BOUNDARY)
    return grad * slope, sums


@triton.jit
def zero_norm_sums(BOUNDARY: tl.constexpr) -> tl.tuple:
    zeros = tl.full((BOUNDARY.block,), 0.0, tl.float32)
    return zeros, zeros


@triton.jit
def store_norm_sums(partial_ptr: tl.tensor, sums: tl.tuple, BOUNDARY: tl.constexpr) -> None:
    offsets = tl.arange(0, BOUNDARY.block)
    partial_ptr = of_member(partial_ptr, BOUNDARY.width, BOUNDARY.members)
    if BOUNDARY.dscale >= 0:
        tl.store(partial_ptr + BOUNDARY.dscale + offsets, sums[0], mask=offsets < BOUNDARY.width)
    if BOUNDARY.dshift >= 0:
        tl.store(partial_ptr + BOUNDARY.dshift + offsets, sums[1], mask=offsets < BOUNDARY.width)
