"""The encodings without a table: their features, and the gradient of their input.

The kernels have the arguments of grid.py's, so that one launcher serves all.
"""

import math
from typing import Any

import triton
import triton.language as tl

from fusedmlp.kernels.jit.elementary import sine_and_cosine
from fusedmlp.kernels.jit.memory import static

_PI = tl.constexpr(math.pi)


def profiler_name(specialisation: Any) -> str:
    """For `triton.jit(repr=)`, as in fusedmlp_grid_table_0."""
    spec = specialisation.constants["SPEC"]
    return f"fusedmlp_{spec.kind}_{spec.result}_{spec.order}"


@triton.jit
def rows_of(rows: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The tile's first row, its rows from there as a column, and which of them exist."""
    first = tl.program_id(0).to(tl.int64) * SPEC.rows
    row = tl.arange(0, SPEC.rows)[:, None]
    return first, row, row < tl.minimum(rows - first, SPEC.rows).to(tl.int32)


@triton.jit
def pad(
    y_ptr: tl.tensor,  # at the padding's first column
    first: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    VALUE: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    column = tl.arange(0, 16)[None, :]
    places = y_ptr + first * SPEC.y_width + (row * SPEC.y_width + column)
    tl.store(places, VALUE, live & (column < SPEC.padding))


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _quartic(edge: tl.tensor) -> tl.tuple:
    """The kernel's integral from its middle to `edge`, and its value there. NaN stays NaN."""
    u = tl.where(edge < -1, -1.0, tl.where(edge > 1, 1.0, edge))
    square = u * u
    integral = u * (15 / 16 + square * (square * (3 / 16) - 5 / 8))
    return integral, 15 / 16 * (1 - square) * (1 - square)


@triton.jit
def _value_and_slope(x: tl.tensor, k: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Of an input's k-th column."""
    if SPEC.kind == "frequency":
        octave = _power_of_two(k >> 1)
        half_turns = x * octave
        sine, cosine = sine_and_cosine((half_turns - 2 * tl.floor(half_turns * 0.5 + 0.5)) * _PI)
        even = k & 1 == 0
        return tl.where(even, sine, cosine), tl.where(even, cosine, -sine) * (octave * _PI)
    elif SPEC.kind == "triangle":
        octave = _power_of_two(k - 1)
        phase = x * octave + k * 0.25
        phase -= tl.floor(phase)
        sign = tl.where(phase < 0.5, -1.0, 1.0)
        return sign * (4 * phase - 2) - 1, 4 * sign * octave
    elif SPEC.kind == "blob":
        place = x * SPEC.group  # subtracted last, which is exact where an edge is near
        value, slope = tl.zeros_like(k - place), tl.zeros_like(k - place)
        for wrap in tl.static_range(-1, 2):
            below, left = _quartic(k + wrap * SPEC.group - place)
            above, right = _quartic(k + (wrap * SPEC.group + 1) - place)
            value += above - below
            slope += left - right
        return value, slope * SPEC.group
    else:
        return x * SPEC.scale + SPEC.offset, tl.full(x.shape, SPEC.scale, tl.float32)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name)
def by_input_kernel(
    x_ptr: tl.tensor,
    params_ptr: tl.tensor,
    facts_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    out_ptr: tl.tensor,  # like the upstream, or like x
    factor: tl.float32,
    rows: tl.int64,
    SPEC: tl.constexpr,
) -> None:
    """Each input makes a group of columns by itself. Tiles are [rows, inputs, group]."""
    first, row, live = rows_of(rows, SPEC)
    axis = tl.program_id(1) * SPEC.tile_inputs + tl.arange(0, SPEC.tile_inputs)[None, :]
    k = tl.arange(0, SPEC.tile_group)[None, None, :]
    present = live & (axis < SPEC.inputs)
    at = first * SPEC.x_width + SPEC.first_input + (row * SPEC.x_width + axis)
    value, slope = _value_and_slope(tl.load(x_ptr + at, present, 0.0)[:, :, None], k, SPEC)
    start = first * SPEC.y_width + SPEC.first_column
    places = (row * SPEC.y_width + axis * SPEC.group)[:, :, None] + k
    mask = present[:, :, None] & (k < SPEC.group)
    if SPEC.result == "features":
        tl.store(out_ptr + start + places, value.to(out_ptr.dtype.element_ty), mask)
        if SPEC.padding and tl.program_id(1) == 0:
            pad(out_ptr + SPEC.first_column + SPEC.inputs * SPEC.group, first, row, live, 1.0, SPEC)
    else:
        upstream = tl.load(upstream_ptr + start + places, mask, 0.0).to(tl.float32)
        tl.store(out_ptr + at, tl.sum(tl.where(mask, upstream * slope, 0.0), 2), present)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name)
def harmonics_kernel(
    x_ptr: tl.tensor,
    params_ptr: tl.tensor,
    facts_ptr: tl.tensor,  # [1 + degree, 64]: each column's m, then the bits of its polynomial
    upstream_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    out_ptr: tl.tensor,  # like the upstream, or like x
    factor: tl.float32,
    rows: tl.int64,
    SPEC: tl.constexpr,
) -> None:
    """A column is a polynomial in z, times Re (x + iy)^m, or for m < 0 times Im (x + iy)^−m."""
    first, row, live = rows_of(rows, SPEC)
    column = tl.arange(0, SPEC.tile_group)[None, :]
    at = first * SPEC.x_width + SPEC.first_input + row * SPEC.x_width
    x = 2 * tl.load(x_ptr + at, live, 0.0) - 1
    y = 2 * tl.load(x_ptr + at + 1, live, 0.0) - 1
    z = 2 * tl.load(x_ptr + at + 2, live, 0.0) - 1
    m, zero = tl.load(facts_ptr + column), tl.full((SPEC.rows, SPEC.tile_group), 0, tl.float32)
    real, imaginary = zero + tl.where(m < 0, 0.0, 1.0), zero + tl.where(m < 0, -1.0, 0.0)
    by_x, by_y, by_z = zero, zero, zero
    polynomial = zero + tl.load(facts_ptr + 64 * SPEC.group + column).to(tl.float32, bitcast=True)
    for step in tl.static_range(1, static(SPEC.group)):
        coefficient = tl.load(facts_ptr + 64 * (SPEC.group - step) + column)
        by_z = by_z * z + polynomial
        polynomial = polynomial * z + coefficient.to(tl.float32, bitcast=True)
        goes_on = tl.abs(m) >= step
        by_x, by_y = (
            tl.where(goes_on, step * real, by_x),
            tl.where(goes_on, -step * imaginary, by_y),
        )
        real, imaginary = (
            tl.where(goes_on, real * x - imaginary * y, real),
            tl.where(goes_on, real * y + imaginary * x, imaginary),
        )
    start = first * SPEC.y_width + (SPEC.first_column + SPEC.padding)
    places, mask = row * SPEC.y_width + column, live & (column < SPEC.group * SPEC.group)
    if SPEC.result == "features":
        tl.store(out_ptr + start + places, (polynomial * real).to(out_ptr.dtype.element_ty), mask)
        if SPEC.padding:
            pad(out_ptr + SPEC.first_column, first, row, live, 1.0, SPEC)
    else:
        upstream = 2 * tl.load(upstream_ptr + start + places, mask, 0.0).to(tl.float32)
        slopes = (polynomial * by_x, polynomial * by_y, real * by_z)
        for axis in tl.static_range(3):
            tl.store(out_ptr + at + axis, tl.sum(upstream * slopes[axis], 1, keep_dims=True), live)
