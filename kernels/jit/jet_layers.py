"""One run of equal layers in the kernel of ops/higher_order.py: up the chain, and down again.

RUN and SWEEP are the plans of derivative_layout.py, and COLUMN is the number of elements in one
column of the scratch area.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedmlp.kernels.jit.jets import (
    activate_streams,
    differentiate_streams,
    hand_on,
    load_streams,
    multiply_streams,
    overflows,
    rounded,
    store_streams,
    take_over,
    zero_streams,
)
from fusedmlp.kernels.jit.matmul import dot, sum_over_rows
from fusedmlp.kernels.jit.memory import load_weight, masked, start_from_bias


class Memory(NamedTuple):
    """What the layers of one program read and write."""

    entries: tl.tuple  # all of the chain's (planning/specs.py)
    scratch_ptr: tl.tensor
    partial_ptr: tl.tensor
    learning: tl.tensor  # whether this launch computes the parameters' gradients
    mask: tl.tensor  # of the rows that exist


@triton.jit
def entry(memory: Memory, it: tl.tensor, FIRST: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Chosen among the arguments, which costs little beside a layer and spares a table."""
    chosen = memory.entries[FIRST]
    for i in tl.static_range(1, tl.constexpr(RUN.layers)):
        chosen = tl.where(it == i, memory.entries[FIRST + i * RUN.after.advance.entry], chosen)
    return chosen


@triton.jit
def constants_of(
    memory: Memory, it: tl.tensor, BOUNDARY: tl.constexpr, RUN: tl.constexpr
) -> tl.tuple:
    if BOUNDARY.constants < 0:
        bits = tl.full((), 0, tl.int64)
    else:
        bits = tl.cast(entry(memory, it, BOUNDARY.constants, RUN), tl.int64)
    low, high = bits.to(tl.int32), (bits >> 32).to(tl.int32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def saved_at(
    memory: Memory, it: tl.tensor, BOUNDARY: tl.constexpr, COLUMN: tl.constexpr
) -> tl.tensor:
    return memory.scratch_ptr + (BOUNDARY.saved + it * BOUNDARY.advance.saved) * COLUMN


@triton.jit
def relay_at(
    memory: Memory, boundary: tl.tensor, SWEEP: tl.constexpr, COLUMN: tl.constexpr
) -> tl.tensor:
    """`boundary` counts from 0 at the chain's input."""
    return memory.scratch_ptr + (boundary & 1) * (SWEEP.relay_columns * COLUMN)


@triton.jit
def layer_up(
    h: tl.tuple,
    memory: Memory,
    it: tl.tensor,
    RUN: tl.constexpr,
    SWEEP: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """From the streams that enter a layer to those that leave its activation."""
    LINEAR: tl.constexpr = RUN.linear
    AFTER: tl.constexpr = RUN.after
    NAME: tl.constexpr = AFTER.activation
    BLOCK_N: tl.constexpr = LINEAR.block_n
    BLOCK_K: tl.constexpr = LINEAR.block_k
    COLUMN: tl.constexpr = len(h) * META.block_m
    w_ptr = entry(memory, it, LINEAR.weight, RUN)
    b_ptr = w_ptr if LINEAR.bias < 0 else entry(memory, it, LINEAR.bias, RUN)
    constants = constants_of(memory, it, AFTER, RUN)
    source_ptr = relay_at(memory, RUN.start + it, SWEEP, COLUMN)
    target_ptr = relay_at(memory, RUN.start + it + 1, SWEEP, COLUMN)
    result = zero_streams(len(h), BLOCK_N, META.dtype, META)
    for n in range(0, LINEAR.outputs, BLOCK_N):
        acc = (start_from_bias(b_ptr, n, BLOCK_N, LINEAR, META),)
        acc += zero_streams(len(h) - 1, BLOCK_N, tl.float32, META)
        for k in range(0, LINEAR.inputs, BLOCK_K):
            w = load_weight(w_ptr, n, k, BLOCK_N, BLOCK_K, LINEAR, META, TRANSPOSED=True)
            chunk = take_over(source_ptr, k, h, LINEAR.inputs, META)
            acc = multiply_streams(chunk, w, acc, META, RUN.start == 0)
        z = rounded(acc, n, LINEAR.outputs, META)
        if overflows(NAME):  # Inf in a row past the end would put NaN in the sums
            z = (masked(z[0], memory.mask),) + z[1:]
        store_streams(saved_at(memory, it, AFTER, COLUMN), n, z, META)
        result = rounded(activate_streams(z, NAME, constants, META), 0, 0, META)
        hand_on(target_ptr, n, result, LINEAR.outputs, META)
    if LINEAR.inputs > BLOCK_K or LINEAR.outputs > BLOCK_N:
        tl.debug_barrier()
    return result


@triton.jit
def add_weight_gradient(
    dw_ptr: tl.tensor,
    dz: tl.tuple,
    h: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    RUN: tl.constexpr,
    META: tl.constexpr,
) -> None:
    LINEAR: tl.constexpr = RUN.linear
    dw = tl.full((LINEAR.block_n, LINEAR.block_k), 0.0, tl.float32)
    for s in tl.static_range(len(h)):
        if META.scaled and not LINEAR.outermost:
            dw = sum_over_rows(dz[s], h[s], dw, False, META)
        else:
            dw = dot(tl.trans(dz[s]), h[s], dw, META)
    offs_n, offs_k = n + tl.arange(0, dw.shape[0])[:, None], k + tl.arange(0, dw.shape[1])[None, :]
    mask = (offs_n < LINEAR.outputs) & (offs_k < LINEAR.inputs)
    tl.atomic_add(dw_ptr + offs_n * LINEAR.inputs + offs_k, dw, mask, sem="relaxed")


@triton.jit
def layer_down(
    dz: tl.tuple,
    memory: Memory,
    it: tl.tensor,
    RUN: tl.constexpr,
    SWEEP: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """From the gradient of a layer's pre-activation to that of the layer before."""
    LINEAR: tl.constexpr = RUN.linear
    BEFORE: tl.constexpr = LINEAR.prologue
    NAME: tl.constexpr = BEFORE.activation
    BLOCK_N: tl.constexpr = LINEAR.block_n
    BLOCK_K: tl.constexpr = LINEAR.block_k
    COLUMN: tl.constexpr = len(dz) * META.block_m
    w_ptr = entry(memory, it, LINEAR.weight, RUN)
    constants = constants_of(memory, it, BEFORE, RUN)
    source_ptr = relay_at(memory, RUN.start + it + 1, SWEEP, COLUMN)
    target_ptr = relay_at(memory, RUN.start + it, SWEEP, COLUMN)
    partial_ptr = memory.partial_ptr + it * RUN.after.advance.gradient
    if LINEAR.dbias >= 0:  # noqa: SIM102
        if memory.learning:
            db_ptr = partial_ptr + LINEAR.dbias
            for n in range(0, LINEAR.outputs, BLOCK_N):
                db = tl.sum(take_over(source_ptr, n, dz, LINEAR.outputs, META)[0].to(tl.float32), 0)
                offs_n = n + tl.arange(0, BLOCK_N)
                tl.atomic_add(db_ptr + offs_n, db, offs_n < LINEAR.outputs, sem="relaxed")
    result = zero_streams(len(dz), BLOCK_K, META.dtype, META)
    for k in range(0, LINEAR.inputs, BLOCK_K):
        saved_ptr = saved_at(memory, it, BEFORE, COLUMN)
        if LINEAR.dweight >= 0:  # noqa: SIM102
            if memory.learning:
                z = load_streams(saved_ptr, k, len(dz), BLOCK_K, META)
                h = rounded(activate_streams(z, NAME, constants, META), 0, 0, META)
                dw_ptr = partial_ptr + LINEAR.dweight
                for n in range(0, LINEAR.outputs, BLOCK_N):
                    chunk = take_over(source_ptr, n, dz, LINEAR.outputs, META)
                    add_weight_gradient(dw_ptr, chunk, h, n, k, RUN, META)
        acc = zero_streams(len(dz), BLOCK_K, tl.float32, META)
        for n in range(0, LINEAR.outputs, BLOCK_N):
            w = load_weight(w_ptr, n, k, BLOCK_N, BLOCK_K, LINEAR, META)
            acc = multiply_streams(take_over(source_ptr, n, dz, LINEAR.outputs, META), w, acc, META)
        z = load_streams(saved_ptr, k, len(dz), BLOCK_K, META)
        result = rounded(
            differentiate_streams(acc, z, NAME, constants, META), k, LINEAR.inputs, META
        )
        hand_on(target_ptr, k, result, LINEAR.inputs, META)
    if LINEAR.inputs > BLOCK_K or LINEAR.outputs > BLOCK_N:
        tl.debug_barrier()
    return result


@triton.jit
def run_up(
    h: tl.tuple, memory: Memory, INDEX: tl.constexpr, SWEEP: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    RUN: tl.constexpr = SWEEP.runs[INDEX]
    if RUN.layers == 1:
        h = layer_up(h, memory, 0, RUN, SWEEP, META)
    else:
        for it in tl.range(RUN.layers, num_stages=1):
            h = layer_up(h, memory, it, RUN, SWEEP, META)
    return h


@triton.jit
def run_down(
    dz: tl.tuple, memory: Memory, INDEX: tl.constexpr, SWEEP: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    RUN: tl.constexpr = SWEEP.runs[INDEX]
    if RUN.layers == 1:
        dz = layer_down(dz, memory, 0, RUN, SWEEP, META)
    else:
        for it in tl.range(RUN.layers, num_stages=1):
            dz = layer_down(dz, memory, RUN.layers - 1 - it, RUN, SWEEP, META)
    return dz
