"""Accumulating the gradients of a block of a weight, and of its bias, over tiles of rows."""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.matmul import (
    no_sum,
    over_rows,
    row_pairs,
    settled,
    sum_by_columns,
    sum_over_rows,
)
from fusedmlp.kernels.jit.memory import COMPILED, from_registers, of_member
from fusedmlp.kernels.planning.specs import Meta


@triton.constexpr_function
def by_ones(meta: Meta) -> bool:
    """A sum across rows is slow: the bias's is a product with ones, or else it is put off."""
    return meta.dtype.primitive_bitwidth == 16 and meta.block_m >= 64


@triton.jit
def zero_sums(LINEAR: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    N: tl.constexpr = LINEAR.block_n
    K: tl.constexpr = LINEAR.block_k
    # The weight's longer side comes first, since wgmma needs 64 there.
    dw = tl.full((N, K) if N >= K else (K, N), 0.0, tl.float32)
    if by_ones(META):
        db = tl.full((N, 16) if from_registers(META) else (16, N), 0.0, tl.float32)
    elif META.scaled:
        # Not as [rows / 2, N]: Triton 3.6 sums the wrong threads of such a reshape (Triton #9219).
        db = no_sum(META.block_m // 2, N).reshape(META.block_m // 16, 8, N)
    else:
        db = tl.full((META.block_m, N), 0.0, tl.float32)
    return dw, db


@triton.jit
def add_to_sums(
    sums: tl.tuple,
    dz: tl.tensor,  # [BLOCK_M, BLOCK_N]: the gradient of the Linear's output
    h: tl.tensor,  # [BLOCK_M, BLOCK_K]: its input
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    dw, db = sums
    if LINEAR.dweight >= 0:
        H_FIRST: tl.constexpr = dz.shape[1] < h.shape[1]
        a, b = (h, dz) if H_FIRST else (dz, h)
        if not META.scaled:
            dw = tl.dot(tl.trans(a), b, dw, input_precision="ieee")
        elif LINEAR.outermost:
            dw = sum_by_columns(a, b, dw, META)
        else:
            dw = sum_over_rows(dz, h, dw, H_FIRST, META)
    if LINEAR.dbias >= 0:
        if by_ones(META) and from_registers(META):  # the other way, each warp would sum it all
            db = tl.dot(tl.trans(dz), tl.full((META.block_m, 16), 1.0, tl.float32).to(dz.dtype), db)
        elif by_ones(META):
            db = tl.dot(tl.full((16, META.block_m), 1.0, tl.float32).to(dz.dtype), dz, db)
        elif META.scaled:
            db += tl.sum(row_pairs(dz), 1)
        else:
            db += dz.to(tl.float32)
    return settled(dw), settled(db)


@triton.jit
def put(ptrs: tl.tensor, value: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        tl.atomic_add(ptrs, value, mask, sem="relaxed")
    else:
        tl.store(ptrs, value, mask=mask)


@triton.jit
def store_sums(
    partial_ptr: tl.tensor,
    sums: tl.tuple,
    first_n: tl.tensor,
    first_k: tl.tensor,
    LINEAR: tl.constexpr,
    META: tl.constexpr,
    ADD: tl.constexpr = False,  # to what is there
) -> None:
    """Of all the blocks that have summed a bias's gradient, the first stores it."""
    N: tl.constexpr = LINEAR.block_n
    K: tl.constexpr = LINEAR.block_k
    dw, db = sums
    offs_n, offs_k = first_n + tl.arange(0, N), first_k + tl.arange(0, K)
    if LINEAR.dbias >= 0:
        ptrs = of_member(partial_ptr + LINEAR.dbias, LINEAR.outputs, META.members) + offs_n
        mask = (offs_n < LINEAR.outputs) & (first_k == 0)
        if by_ones(META):
            copy, db = tl.arange(0, 16)[:, None], tl.trans(db) if from_registers(META) else db
            put(ptrs[None, :] + copy, db, mask[None, :] & (copy == 0), ADD)
        elif COMPILED and ADD:
            put(ptrs, over_rows(db, SUM=True), mask, ADD)
        else:
            put(ptrs, tl.sum(tl.sum(db, 1) if META.scaled else db, 0), mask, ADD)
    if LINEAR.dweight >= 0:
        if N >= K:
            offs_n, offs_k = offs_n[:, None], offs_k[None, :]
        else:
            offs_n, offs_k = offs_n[None, :], offs_k[:, None]
        ptr = of_member(partial_ptr + LINEAR.dweight, LINEAR.outputs * LINEAR.inputs, META.members)
        if LINEAR.transposed:
            block_ptrs = ptr + offs_k * LINEAR.outputs + offs_n
        else:
            block_ptrs = ptr + offs_n * LINEAR.inputs + offs_k
        put(block_ptrs, dw, (offs_n < LINEAR.outputs) & (offs_k < LINEAR.inputs), ADD)
