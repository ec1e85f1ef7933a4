"""One Linear of a forward pass. Each function returns a tuple of accumulators, one per N tile.

Its input comes from the chain's input, from registers, or from a *stage*: a program's own
[planes, BLOCK_M, META.stage_width] in the workspace, which stays in the L2 cache. Staging is for
layers whose operand and result do not fit in registers together.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.matmul import add_part, input_dot, no_sum, operand, right_operand, settled
from fusedmlp.kernels.jit.memory import (
    Rows,
    load_rows,
    load_weight,
    opaque_zero,
    start_from_bias,
    static,
)


@triton.jit
def first_sum(
    b_ptr: tl.tensor, n: tl.tensor, N: tl.constexpr, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """In fp32 the bias comes last, or every term would be rounded to a large bias's last place."""
    if META.dtype == tl.float32:
        return no_sum(META.block_m, N)
    else:
        return start_from_bias(b_ptr, n, N, LINEAR, META)


@triton.jit
def with_bias(
    acc: tl.tensor, b_ptr: tl.tensor, n: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """Completes a sum that began as `first_sum`."""
    if META.dtype == tl.float32:
        if not META.scaled:  # or Triton may move the bias into the product again
            acc = settled(acc)
        acc += start_from_bias(b_ptr, n, acc.shape[1], LINEAR, META)
    return acc


@triton.jit
def linear_of_input(
    x_ptr: tl.tensor,
    rows: Rows,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    first_n: tl.tensor,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """For the outputs from `first_n` on. The input is read in chunks."""
    K: tl.constexpr = LINEAR.block_k
    acc: tl.tuple = ()
    for j in tl.static_range(len(LINEAR.n_tiles)):
        start = first_n + LINEAR.n_tiles[j].start
        acc += (first_sum(b_ptr, start, LINEAR.n_tiles[j].size, LINEAR, META),)
    # TF32's planes of the next chunk would not fit in shared memory beside this one's.
    for k in tl.range(0, LINEAR.inputs, K, num_stages=1 if META.scaled else META.num_stages):
        x = load_rows(x_ptr, rows, k, K, LINEAR.inputs, LINEAR.inputs).to(META.dtype)
        summed: tl.tuple = ()
        for j in tl.static_range(len(acc)):
            n = first_n + LINEAR.n_tiles[j].start
            weight = load_weight(w_ptr, n, k, acc[j].shape[1], K, LINEAR, META, True)
            summed += (settled(input_dot(x, weight, acc[j], META)),)
        acc = summed
    whole: tl.tuple = ()
    for j in tl.static_range(len(acc)):
        whole += (with_bias(acc[j], b_ptr, first_n + LINEAR.n_tiles[j].start, LINEAR, META),)
    return whole


@triton.jit
def left_operand(
    h: tl.tuple, stage_ptr: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """What `linear` takes: the parts, unless they are staged, and the rows' scale."""
    PART: tl.constexpr = META.block_k if META.stage_width else LINEAR.block_k
    parts, scale = operand(h, min(PART, LINEAR.inputs), META)
    if META.stage_width:
        tl.debug_barrier()  # the layer before has been read
        for i in tl.static_range(len(h)):
            columns = tl.arange(0, h[i].shape[1])[None, :] + i * h[0].shape[1]
            ptrs = stage_ptr + tl.arange(0, META.block_m)[:, None] * META.stage_width + columns
            for plane in tl.static_range(static(META.planes)):
                tl.store(ptrs + plane * META.block_m * META.stage_width, parts[i][plane])
        tl.debug_barrier()
        parts = ()
    return parts, scale


@triton.jit
def staged_part(
    stage_ptr: tl.tensor, k: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    columns = k + tl.arange(0, META.block_k)[None, :]
    ptrs = stage_ptr + tl.arange(0, META.block_m)[:, None] * META.stage_width + columns
    part: tl.tuple = ()
    for plane in tl.static_range(static(META.planes)):
        plane_ptrs = ptrs + plane * META.block_m * META.stage_width
        if tl.constexpr(LINEAR.k_span) % META.block_k == 0:
            part += (tl.load(plane_ptrs),)
        else:
            part += (tl.load(plane_ptrs, mask=columns < LINEAR.k_span, other=0.0),)
    return part


@triton.jit
def add_product(
    acc: tl.tensor,
    part: tl.tuple,
    w_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    N: tl.constexpr = acc.shape[1]
    K: tl.constexpr = part[0].shape[1]
    weight: tl.tuple = (load_weight(w_ptr, n, k, N, K, LINEAR, META, True),)
    if LINEAR.packed >= 0 and META.planes == 2:
        weight += (load_weight(w_ptr + LINEAR.packed_plane, n, k, N, K, LINEAR, META, True),)
    if META.scaled and LINEAR.packed < 0:
        right, scale = right_operand(weight[0], 0, META)
        return acc + add_part(no_sum(META.block_m, N), part, right, META) * scale
    else:
        return add_part(acc, part, weight, META)


@triton.jit
def linear(
    left: tl.tuple,
    stage_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    first_n: tl.tensor,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """For the outputs from `first_n` on."""
    parts, row_scale = left
    acc: tl.tuple = ()
    for j in tl.static_range(len(LINEAR.n_tiles)):
        n = first_n + LINEAR.n_tiles[j].start
        tile = first_sum(b_ptr, n, LINEAR.n_tiles[j].size, LINEAR, META)
        for i in tl.static_range(len(parts)):
            if i * LINEAR.block_k < LINEAR.inputs:
                tile = add_product(tile, parts[i], w_ptr, n, i * LINEAR.block_k, LINEAR, META)
        acc += (tile,)
    if META.stage_width:
        for k in range(0, LINEAR.inputs + opaque_zero(), META.block_k):
            part = staged_part(stage_ptr, k, LINEAR, META)
            summed: tl.tuple = ()
            for j in tl.static_range(len(acc)):
                start = first_n + LINEAR.n_tiles[j].start
                summed += (settled(add_product(acc[j], part, w_ptr, start, k, LINEAR, META)),)
            acc = summed
    whole: tl.tuple = ()
    for j in tl.static_range(len(acc)):
        n, tile = first_n + LINEAR.n_tiles[j].start, acc[j]
        if META.scaled:
            scale = row_scale
            if LINEAR.packed >= 0:  # the units' scales follow the bias
                scale *= tl.load(b_ptr + LINEAR.n_span + n + tl.arange(0, tile.shape[1]))[None, :]
            tile *= scale
        whole += (with_bias(tile, b_ptr, n, LINEAR, META),)
    return whole
