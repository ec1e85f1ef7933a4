"""Jets, and the layers of ops/higher_order.py: up the chain, and down again.

A *jet* is a value with its derivatives along some directions, as a tuple of tiles, each
[BLOCK_M, BLOCK]. With no direction its terms are (value,), with one (value, along u), and with two
(value, along u, along v, along both). A Linear treats each alone; only an activation mixes them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedmlp.kernels.jit.activations import derivatives
from fusedmlp.kernels.jit.epilogue import StepValues, saved_at, step_values
from fusedmlp.kernels.jit.matmul import dot, input_dot, settled, sum_over_rows
from fusedmlp.kernels.jit.memory import (
    Parameters,
    Rows,
    at_column,
    clip,
    load_weight,
    masked,
    start_from_bias,
    static,
    weight_and_bias,
)


class Memory(NamedTuple):
    """What the layers of one tile of rows read and write."""

    parameters: Parameters
    scratch_ptr: tl.tensor
    rows: Rows  # its `total` is that of the scratch area: the terms of a jet × BLOCK_M
    relay_columns: tl.tensor
    partial_ptr: tl.tensor
    learning: tl.tensor  # whether this launch computes the parameters' gradients


@triton.jit
def zero_jet(
    TERMS: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    jet: tl.tuple = ()
    for _ in tl.static_range(TERMS):
        jet += (tl.full((META.block_m, BLOCK), 0.0, tl.float32).to(DTYPE),)
    return jet


@triton.jit
def tile_at(
    ptr: tl.tensor, first: tl.tensor, TERMS: tl.constexpr, BLOCK: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """In memory, a jet is [chunks of columns, TERMS, BLOCK_M, BLOCK], padding included."""
    offsets = tl.arange(0, META.block_m)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    return ptr + first * (TERMS * META.block_m) + offsets


@triton.jit
def load_jet(
    ptr: tl.tensor, first: tl.tensor, TERMS: tl.constexpr, BLOCK: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    ptrs = tile_at(ptr, first, TERMS, BLOCK, META)
    jet: tl.tuple = ()
    for s in tl.static_range(TERMS):
        jet += (tl.load(ptrs + s * META.block_m * BLOCK),)
    return jet


@triton.jit
def store_jet(ptr: tl.tensor, first: tl.tensor, jet: tl.tuple, META: tl.constexpr) -> None:
    BLOCK: tl.constexpr = jet[0].shape[1]
    ptrs = tile_at(ptr, first, len(jet), BLOCK, META)
    for s in tl.static_range(len(jet)):
        tl.store(ptrs + s * META.block_m * BLOCK, jet[s])


# A jet that fits in one tile goes from layer to layer in registers, and a wider one through memory.


@triton.jit
def hand_on(
    ptr: tl.tensor, first: tl.tensor, jet: tl.tuple, WIDTH: tl.constexpr, META: tl.constexpr
) -> None:
    if jet[0].shape[1] < WIDTH:
        store_jet(ptr, first, jet, META)


@triton.jit
def take_over(
    ptr: tl.tensor, first: tl.tensor, held: tl.tuple, WIDTH: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    if held[0].shape[1] < WIDTH:
        held = load_jet(ptr, first, len(held), held[0].shape[1], META)
    return held


@triton.jit
def multiply_jet(
    jet: tl.tuple, w: tl.tensor, acc: tl.tuple, META: tl.constexpr, INPUT: tl.constexpr = False
) -> tl.tuple:
    """INPUT is for the chain's own input, whose columns may be in any units."""
    sums: tl.tuple = ()
    for s in tl.static_range(len(jet)):
        total = input_dot(jet[s], w, acc[s], META) if INPUT else dot(jet[s], w, acc[s], META)
        sums += (settled(total),)
    return sums


@triton.jit
def rounded(jet: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    return [clip(term, first, WIDTH).to(META.dtype) for term in jet]


@triton.jit
def chain_rule(
    z: tl.tuple, jet: tl.tuple, values: StepValues, BOUNDARY: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """The activation of z[0], then its slope times each term of `jet`, all in fp32."""
    NAME: tl.constexpr = BOUNDARY.activation
    pre = z[0].to(tl.float32)
    if NAME == "identity":
        value = pre
    elif NAME == "relu":
        value = tl.where(pre <= 0, 0.0, pre)
    else:
        value, slope, _, _ = derivatives(z[0], NAME, values.constants, META)
    result: tl.tuple = (value,)
    for s in tl.static_range(len(jet)):
        term = jet[s].to(tl.float32)
        if NAME == "relu":
            term = tl.where(pre <= 0, 0.0, term)  # blocked at 0, passed at NaN
        elif NAME != "identity":
            term *= slope
        result += (term,)
    return result


@triton.jit
def activate_jet(
    z: tl.tuple, values: StepValues, BOUNDARY: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """The jet after an activation, in fp32."""
    h = chain_rule(z, z[1:], values, BOUNDARY, META)
    if BOUNDARY.offset != 0:
        h = (h[0] + BOUNDARY.offset,) + h[1:]
    if len(z) == 4 and BOUNDARY.definition.curved:
        second = derivatives(z[0], static(BOUNDARY.activation), values.constants, META)[2]
        h = (h[0], h[1], h[2], h[3] + second * z[1] * z[2])
    return h


@triton.jit
def differentiate_jet(
    g: tl.tuple, z: tl.tuple, values: StepValues, BOUNDARY: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """From the gradient of the jet after an activation to that before it, in fp32."""
    dz = chain_rule(z, g, values, BOUNDARY, META)[1:]
    if len(z) > 1 and BOUNDARY.definition.curved:
        _, _, second, third = derivatives(z[0], static(BOUNDARY.activation), values.constants, META)
        if len(z) == 2:
            dz = (dz[0] + second * z[1] * g[1], dz[1])
        else:
            through_value = second * (z[1] * g[1] + z[2] * g[2] + z[3] * g[3])
            through_value += third * z[1] * z[2] * g[3]
            both = second * g[3]
            dz = (dz[0] + through_value, dz[1] + both * z[2], dz[2] + both * z[1], dz[3])
    return dz


@triton.jit
def kept_at(memory: Memory, values: StepValues, BOUNDARY: tl.constexpr) -> tl.tensor:
    return saved_at(memory.scratch_ptr, memory.rows, values, BOUNDARY.saved, BOUNDARY)


@triton.jit
def relay_at(memory: Memory, it: tl.tensor, BOUNDARY: tl.constexpr) -> tl.tensor:
    column = ((BOUNDARY.index + it) & 1) * memory.relay_columns
    return at_column(memory.scratch_ptr, memory.rows.total, column)


@triton.jit
def layer_up(
    h: tl.tuple, memory: Memory, it: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """From the jet that enters a layer to the one that leaves its activation."""
    AFTER: tl.constexpr = LINEAR.epilogue
    BLOCK_N: tl.constexpr = LINEAR.block_n
    BLOCK_K: tl.constexpr = LINEAR.block_k
    w_ptr, b_ptr = weight_and_bias(memory.parameters, it, LINEAR, META)
    values = step_values(memory.parameters, it, AFTER, META)
    source_ptr = relay_at(memory, it, static(LINEAR.prologue))
    target_ptr = relay_at(memory, it, AFTER)
    result = zero_jet(len(h), BLOCK_N, META.dtype, META)
    for n in range(0, LINEAR.outputs, BLOCK_N):
        acc = (start_from_bias(b_ptr, n, BLOCK_N, LINEAR, META),)
        acc += zero_jet(len(h) - 1, BLOCK_N, tl.float32, META)
        for k in range(0, LINEAR.inputs, BLOCK_K):
            w = load_weight(w_ptr, n, k, BLOCK_N, BLOCK_K, LINEAR, META, TRANSPOSED=True)
            chunk = take_over(source_ptr, k, h, LINEAR.inputs, META)
            acc = multiply_jet(chunk, w, acc, META, LINEAR.prologue.first)
        z = rounded(acc, n, LINEAR.outputs, META)
        if AFTER.definition.overflows:  # Inf in a row past the end would put NaN in the sums
            z = [masked(z[0], memory.rows.mask)] + z[1:]
        store_jet(kept_at(memory, values, AFTER), n, z, META)
        result = rounded(activate_jet(z, values, AFTER, META), 0, 0, META)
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
    LINEAR: tl.constexpr,
    META: tl.constexpr,
) -> None:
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
    dz: tl.tuple, memory: Memory, it: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """From the gradient of a layer's pre-activation to that of the layer before."""
    BEFORE: tl.constexpr = LINEAR.prologue
    BLOCK_N: tl.constexpr = LINEAR.block_n
    BLOCK_K: tl.constexpr = LINEAR.block_k
    w_ptr = weight_and_bias(memory.parameters, it, LINEAR, META)[0]
    values = step_values(memory.parameters, it, BEFORE, META)
    source_ptr = relay_at(memory, it, static(LINEAR.epilogue))
    target_ptr = relay_at(memory, it, BEFORE)
    partial_ptr = memory.partial_ptr + it * LINEAR.advance.gradient
    if LINEAR.dbias >= 0:  # noqa: SIM102
        if memory.learning:
            db_ptr = partial_ptr + LINEAR.dbias
            for n in range(0, LINEAR.outputs, BLOCK_N):
                db = tl.sum(take_over(source_ptr, n, dz, LINEAR.outputs, META)[0].to(tl.float32), 0)
                offs_n = n + tl.arange(0, BLOCK_N)
                tl.atomic_add(db_ptr + offs_n, db, offs_n < LINEAR.outputs, sem="relaxed")
    result = zero_jet(len(dz), BLOCK_K, META.dtype, META)
    for k in range(0, LINEAR.inputs, BLOCK_K):
        saved_ptr = kept_at(memory, values, BEFORE)
        if LINEAR.dweight >= 0:  # noqa: SIM102
            if memory.learning:
                z = load_jet(saved_ptr, k, len(dz), BLOCK_K, META)
                h = rounded(activate_jet(z, values, BEFORE, META), 0, 0, META)
                dw_ptr = partial_ptr + LINEAR.dweight
                for n in range(0, LINEAR.outputs, BLOCK_N):
                    chunk = take_over(source_ptr, n, dz, LINEAR.outputs, META)
                    add_weight_gradient(dw_ptr, chunk, h, n, k, LINEAR, META)
        acc = zero_jet(len(dz), BLOCK_K, tl.float32, META)
        for n in range(0, LINEAR.outputs, BLOCK_N):
            w = load_weight(w_ptr, n, k, BLOCK_N, BLOCK_K, LINEAR, META)
            acc = multiply_jet(take_over(source_ptr, n, dz, LINEAR.outputs, META), w, acc, META)
        z = load_jet(saved_ptr, k, len(dz), BLOCK_K, META)
        result = rounded(differentiate_jet(acc, z, values, BEFORE, META), k, LINEAR.inputs, META)
        hand_on(target_ptr, k, result, LINEAR.inputs, META)
    if LINEAR.inputs > BLOCK_K or LINEAR.outputs > BLOCK_N:
        tl.debug_barrier()
    return result


@triton.jit
def loop_up(h: tl.tuple, memory: Memory, LOOP: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    if LOOP.iterations == 1:
        h = layer_up(h, memory, 0, static(LOOP.body[0]), META)
    else:
        for it in tl.range(LOOP.iterations, num_stages=1):
            h = layer_up(h, memory, it, static(LOOP.body[0]), META)
    return h


@triton.jit
def loop_down(dz: tl.tuple, memory: Memory, LOOP: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    if LOOP.iterations == 1:
        dz = layer_down(dz, memory, 0, static(LOOP.body[0]), META)
    else:
        for done in tl.range(LOOP.iterations, num_stages=1):
            dz = layer_down(dz, memory, LOOP.iterations - 1 - done, static(LOOP.body[0]), META)
    return dz
