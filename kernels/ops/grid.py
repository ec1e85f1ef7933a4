"""A multiresolution grid: its features, and the gradients of its input and its table.

A program takes one level for a tile of rows, and the programs of a level run together, so that one
level's table is in the cache at a time. Values are tiles of [rows, 1] or [rows, features], and what
differs between the corners of a cell is a tuple of those.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.memory import COMPILED, static
from fusedmlp.kernels.ops.encodings import pad, profiler_name, rows_of


@triton.jit
def _locate(x: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The cell, and the place within it. Too far off, the cell saturates, and NaN gives cell 0."""
    if COMPILED:
        place = tl.fma(x, scale, 0.5)
        cell = tl.inline_asm_elementwise(
            "cvt.rmi.s32.f32 $0, $1;", "=r,r", [place], tl.uint32, is_pure=True, pack=1
        )
    else:
        place = (x.to(tl.float64) * scale.to(tl.float64) + 0.5).to(tl.float32)
        wide = tl.where(place == place, tl.floor(place), 0.0).to(tl.float64)
        cell = tl.minimum(tl.maximum(wide, -(2.0**31)), 2.0**31).to(tl.int64)
        cell = tl.minimum(cell, 2**31 - 1).to(tl.uint32)
    return cell, place - tl.floor(place)


@triton.jit
def _joined(terms: tl.tuple, HASHED: tl.constexpr) -> tl.tuple:
    """For each corner, of each axis's terms."""
    found = terms[0]
    for axis in tl.static_range(1, len(terms)):
        doubled: tl.tuple = ()
        for side in tl.static_range(len(terms[axis])):
            for c in tl.static_range(len(found)):
                if HASHED:
                    doubled += (found[c] ^ terms[axis][side],)
                else:
                    doubled += (found[c] + terms[axis][side],)
        found = doubled
    return found


@triton.jit
def _indices(terms: tl.tuple, size: tl.tensor, inverse: tl.tensor) -> tl.tuple:
    """Each is below `size`, whatever the input. `inverse` is ⌊(2^32 − 1) / size⌋, or 0 to hash."""
    found = _joined(terms, True)
    if inverse == 0:
        found = [each & (size - 1) for each in found]
    else:
        sums = _joined(terms, False)
        rests = [each - tl.umulhi(each, inverse) * size for each in sums]  # under twice the size
        found = [tl.minimum(each, each - size) for each in rests]
    return found


@triton.jit
def _shares(first: tl.tensor, weights: tl.tuple, BY: tl.constexpr, ORDER: tl.constexpr) -> tl.tuple:
    """`first` times each corner's share, differentiated by axis BY if it is one, and ORDER times.

    `weights` has for each axis the far side's weight, two of its derivatives, and the direction.
    """
    values: tl.tuple = (first,)
    tangents: tl.tuple = (first,)
    for axis in tl.static_range(len(weights)):
        weight, slope, curvature, direction = weights[axis]
        if axis == BY:
            sides, moved = (-slope, slope), curvature * direction
        else:
            sides, moved = (1 - weight, weight), slope * direction
        moves = (-moved, moved)
        next_values: tl.tuple = ()
        next_tangents: tl.tuple = ()
        for side in tl.static_range(2):
            for c in tl.static_range(len(values)):
                next_values += (values[c] * sides[side],)
                if axis == 0:
                    next_tangents += (values[c] * moves[side],)
                else:
                    next_tangents += (values[c] * moves[side] + tangents[c] * sides[side],)
        values, tangents = next_values, next_tangents
    if ORDER:
        return tangents
    else:
        return values


@triton.jit
def _blend(entries: tl.tuple, shares: tl.tuple) -> tl.tensor:
    total = entries[0] * shares[0]
    for c in tl.static_range(1, len(shares)):
        total += entries[c] * shares[c]
    return total


@triton.jit(do_not_specialize=["rows"], repr=profiler_name)
def grid_kernel(
    x_ptr: tl.tensor,  # [rows, SPEC.x_width]
    params_ptr: tl.tensor,
    facts_ptr: tl.tensor,  # [levels, 8]: the scale's bits, start, size, inverse and steps
    upstream_ptr: tl.tensor,  # [rows, SPEC.y_width]
    direction_ptr: tl.tensor,  # like x
    out_ptr: tl.tensor,  # like the upstream, like the params, or [levels, rows, inputs]
    factor: tl.float32,  # of the table's gradient
    rows: tl.int64,
    SPEC: tl.constexpr,
) -> None:
    first, row, live = rows_of(rows, SPEC)
    level, feature = tl.program_id(1), tl.arange(0, SPEC.group)[None, :]
    facts = facts_ptr + 8 * level
    scale = tl.load(facts).to(tl.float32, bitcast=True)
    one = tl.full((SPEC.rows, 1), 1.0, tl.float32)
    terms: tl.tuple = ()
    weights: tl.tuple = ()
    for axis in tl.static_range(static(SPEC.inputs)):
        at = first * SPEC.x_width + (row * SPEC.x_width + (SPEC.first_input + axis))
        cell, t = _locate(tl.load(x_ptr + at, live, 0.0), scale)
        step = tl.load(facts + 4 + axis).to(tl.uint32)
        if SPEC.blend == "nearest":
            terms += ((cell * step,),)
        else:
            terms += ((cell * step, cell * step + step),)
        direction = one
        if SPEC.order:
            direction = tl.load(direction_ptr + at, live, 0.0)
        if SPEC.blend == "smoothstep":
            slope, curvature = 6 * t * (1 - t) * scale, (6 - 12 * t) * scale * scale
            weights += ((t * t * (3 - 2 * t), slope, curvature, direction),)
        elif SPEC.blend == "linear":
            weights += ((t, one * scale, one * 0.0, direction),)
    indices = _indices(terms, tl.load(facts + 2).to(tl.uint32), tl.load(facts + 3).to(tl.uint32))
    start = tl.load(facts + 1).to(tl.uint32).to(tl.int64) * SPEC.group + SPEC.first_parameter
    places = first * SPEC.y_width + (row * SPEC.y_width + feature)
    column = SPEC.first_column + level * SPEC.group

    if SPEC.result == "table":
        upstream = tl.load(upstream_ptr + column + places, live, 0.0).to(tl.float32)
        shares = _shares(upstream * factor, weights, -1, SPEC.order)
        for c in tl.static_range(len(indices)):
            sums = out_ptr + start + indices[c].to(tl.int64) * SPEC.group + feature
            tl.atomic_add(sums, shares[c], sem="relaxed")  # a mask would cost a branch for each
    else:
        table = params_ptr + start
        entries = [tl.load(table + each.to(tl.int64) * SPEC.group + feature) for each in indices]
        if SPEC.result == "features":
            y = _blend(entries, _shares(one, weights, -1, SPEC.order))
            tl.store(out_ptr + column + places, y.to(out_ptr.dtype.element_ty), live)
            if SPEC.padding and level == tl.num_programs(1) - 1:
                pad(out_ptr + column + SPEC.group, first, row, live, 0.0, SPEC)
        else:
            upstream = tl.load(upstream_ptr + column + places, live, 0.0).to(tl.float32)
            entries = [tl.sum(each * upstream, 1, keep_dims=True) for each in entries]
            out = out_ptr + (level * rows + first) * SPEC.inputs + row * SPEC.inputs
            for axis in tl.static_range(static(SPEC.inputs)):
                tl.store(out + axis, _blend(entries, _shares(one, weights, axis, SPEC.order)), live)
