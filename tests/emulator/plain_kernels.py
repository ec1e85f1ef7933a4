"""Ordinary Triton kernels in the manner of its tutorials, on which the emulator is tested."""

import triton
import triton.language as tl


@triton.jit
def add_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, sum_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    tl.store(sum_ptr + at, tl.load(x_ptr + at, inside) + tl.load(y_ptr + at, inside), inside)


@triton.jit
def softmax_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=2):
        x = tl.load(x_ptr + row * columns + column, column < columns, other=-float("inf"))
        weights = tl.exp(x - tl.max(x, 0))
        tl.store(y_ptr + row * columns + column, weights / tl.sum(weights, 0), column < columns)


@triton.jit
def matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    sizes: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    column = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for first in range(0, sizes[2], K):
        term = first + tl.arange(0, K)
        a_at = row * a_strides[0] + term[None, :] * a_strides[1]
        b_at = term[:, None] * b_strides[0] + column * b_strides[1]
        a = tl.load(a_ptr + a_at, (row < sizes[0]) & (term[None, :] < sizes[2]), other=0.0)
        b = tl.load(b_ptr + b_at, (term[:, None] < sizes[2]) & (column < sizes[1]), other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(c_ptr + row * sizes[1] + column, total, (row < sizes[0]) & (column < sizes[1]))


@triton.jit
def attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The head's size is BLOCK, and the length a multiple of it."""
    tile = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    own = tl.program_id(0) * BLOCK * BLOCK + tile
    q = tl.load(q_ptr + own)
    peak, mass = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, length, BLOCK):
        scores = tl.dot(q, tl.trans(tl.load(k_ptr + first * BLOCK + tile))) * BLOCK**-0.5
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        v = tl.load(v_ptr + first * BLOCK + tile)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None])
        peak, mass = higher, mass * shrink + tl.sum(weights, 1)
    tl.store(out_ptr + own, total / mass[:, None])


@triton.jit
def layer_norm_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    added_ptr: tl.tensor,
    locked_ptr: tl.tensor,
    lock_ptr: tl.tensor,
    columns: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Also sums its rows twice: by atomic addition, and under a lock."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * columns + column, column < columns
    x = tl.load(x_ptr + at, inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / columns, 0.0)
    y = centred / tl.sqrt(tl.sum(centred * centred) / columns + epsilon)
    tl.store(y_ptr + at, y, inside)
    tl.atomic_add(added_ptr + column, y, inside)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(locked_ptr + column, y + tl.load(locked_ptr + column, inside), inside)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


@triton.jit
def map_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, FUNCTION: tl.constexpr) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + at)
    tl.store(y_ptr + at, x if FUNCTION is None else FUNCTION(x))


@triton.jit
def reverse_kernel(x_ptr: tl.tensor, scratch_ptr: tl.tensor, BARRIER: tl.constexpr) -> None:
    """Passes values between warps through global memory."""
    at = tl.arange(0, 128)
    tl.store(scratch_ptr + at, tl.load(x_ptr + at))
    if BARRIER:
        tl.debug_barrier()
    tl.store(x_ptr + at, tl.load(scratch_ptr + 127 - at))


@triton.jit
def overlapping_kernel(y_ptr: tl.tensor) -> None:
    tl.store(y_ptr + tl.arange(0, 128), tl.program_id(0))


@triton.jit
def clearing_kernel(y_ptr: tl.tensor) -> None:
    if tl.program_id(0) == 0:
        tl.store(y_ptr + tl.arange(0, 128), 0.0)
    else:
        tl.atomic_add(y_ptr + tl.arange(0, 128), 1.0, sem="relaxed")


@triton.jit
def promised_aligned_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, start: tl.tensor) -> None:
    at = tl.arange(0, 512)
    tl.store(y_ptr + at, tl.load(x_ptr + tl.multiple_of(start * 3, 16) + at))
