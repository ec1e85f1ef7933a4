"""Tiles of a value together with its derivatives along some directions.

*Streams* are a tuple of tiles, each [BLOCK_M, BLOCK]. With no direction they are (value,), with
one (value, along u), and with two (value, along u, along v, along both). A Linear treats each
stream alone, and only an activation mixes them.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.activations import ACTIVATIONS
from fusedmlp.kernels.jit.activations import value_and_slope
from fusedmlp.kernels.jit.curvatures import second_and_third
from fusedmlp.kernels.jit.matmul import dot, input_dot, settled
from fusedmlp.kernels.jit.memory import clip


@triton.constexpr_function
def is_curved(name: str) -> bool:
    return ACTIVATIONS[name].curved


@triton.constexpr_function
def overflows(name: str) -> bool:
    return ACTIVATIONS[name].overflows


@triton.jit
def zero_streams(
    COUNT: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    streams: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        streams += (tl.full((META.block_m, BLOCK), 0.0, tl.float32).to(DTYPE),)
    return streams


@triton.jit
def tile_at(
    ptr: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """In memory, streams are [chunks of columns, COUNT, BLOCK_M, BLOCK], padding included."""
    offsets = tl.arange(0, META.block_m)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    return ptr + first * (COUNT * META.block_m) + offsets


@triton.jit
def load_streams(
    ptr: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    ptrs = tile_at(ptr, first, COUNT, BLOCK, META)
    streams: tl.tuple = ()
    for s in tl.static_range(COUNT):
        streams += (tl.load(ptrs + s * META.block_m * BLOCK),)
    return streams


@triton.jit
def store_streams(ptr: tl.tensor, first: tl.tensor, streams: tl.tuple, META: tl.constexpr) -> None:
    BLOCK: tl.constexpr = streams[0].shape[1]
    ptrs = tile_at(ptr, first, len(streams), BLOCK, META)
    for s in tl.static_range(len(streams)):
        tl.store(ptrs + s * META.block_m * BLOCK, streams[s])


# Streams that fit in one tile go from layer to layer in registers, and wider ones through memory.


@triton.jit
def hand_on(
    ptr: tl.tensor, first: tl.tensor, streams: tl.tuple, WIDTH: tl.constexpr, META: tl.constexpr
) -> None:
    if streams[0].shape[1] < WIDTH:
        store_streams(ptr, first, streams, META)


@triton.jit
def take_over(
    ptr: tl.tensor, first: tl.tensor, held: tl.tuple, WIDTH: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    if held[0].shape[1] < WIDTH:
        held = load_streams(ptr, first, len(held), held[0].shape[1], META)
    return held


@triton.jit
def multiply_streams(
    streams: tl.tuple, w: tl.tensor, acc: tl.tuple, META: tl.constexpr, INPUT: tl.constexpr = False
) -> tl.tuple:
    """INPUT is for the chain's own input, whose columns may be in any units."""
    sums: tl.tuple = ()
    for s in tl.static_range(len(streams)):
        if INPUT:
            sums += (settled(input_dot(streams[s], w, acc[s], META)),)
        else:
            sums += (settled(dot(streams[s], w, acc[s], META)),)
    return sums


@triton.jit
def rounded(
    streams: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    result: tl.tuple = ()
    for s in tl.static_range(len(streams)):
        result += (clip(streams[s], first, WIDTH).to(META.dtype),)
    return result


@triton.jit
def chain_rule(
    z: tl.tuple, streams: tl.tuple, NAME: tl.constexpr, constants: tl.tuple, META: tl.constexpr
) -> tl.tuple:
    """The activation of z[0], then its slope times each of `streams`, all in fp32."""
    pre = z[0].to(tl.float32)
    if NAME == "identity":
        value = pre
    elif NAME == "relu":
        value = tl.where(pre <= 0, 0.0, pre)
    else:
        value, slope = value_and_slope(z[0], NAME, constants, META)
    result: tl.tuple = (value,)
    for s in tl.static_range(len(streams)):
        stream = streams[s].to(tl.float32)
        if NAME == "relu":
            stream = tl.where(pre <= 0, 0.0, stream)  # blocked at 0, passed at NaN
        elif NAME != "identity":
            stream *= slope
        result += (stream,)
    return result


@triton.jit
def bends(z: tl.tuple, NAME: tl.constexpr, constants: tl.tuple, META: tl.constexpr) -> tl.tuple:
    value, slope = value_and_slope(z[0], NAME, constants, META)
    return second_and_third(z[0].to(tl.float32), value, slope, NAME, constants)


@triton.jit
def activate_streams(
    z: tl.tuple, NAME: tl.constexpr, constants: tl.tuple, META: tl.constexpr
) -> tl.tuple:
    """The streams after an activation, in fp32."""
    h = chain_rule(z, z[1:], NAME, constants, META)
    if len(z) == 4 and is_curved(NAME):
        second, _ = bends(z, NAME, constants, META)
        h = (h[0], h[1], h[2], h[3] + second * z[1] * z[2])
    return h


@triton.jit
def differentiate_streams(
    g: tl.tuple, z: tl.tuple, NAME: tl.constexpr, constants: tl.tuple, META: tl.constexpr
) -> tl.tuple:
    """From the gradients of the streams after an activation to those before it, in fp32."""
    dz = chain_rule(z, g, NAME, constants, META)[1:]
    if len(z) > 1 and is_curved(NAME):
        second, third = bends(z, NAME, constants, META)
        if len(z) == 2:
            dz = (dz[0] + second * z[1] * g[1], dz[1])
        else:
            through_value = second * (z[1] * g[1] + z[2] * g[2] + z[3] * g[3])
            through_value += third * z[1] * z[2] * g[3]
            both = second * g[3]
            dz = (dz[0] + through_value, dz[1] + both * z[2], dz[2] + both * z[1], dz[3])
    return dz
