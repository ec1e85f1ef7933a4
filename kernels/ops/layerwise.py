"""The kernels that take a chain one layer at a time, at any width.

planning/layerwise.py describes the operands that pass between them, and
planning/layerwise_passes.py the specs and the launches. A grid is (blocks of columns, shares of the
rows, members), so that programs which read the same rows run at the same time.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.activations import activate, derivatives, differentiate, preactivate
from fusedmlp.kernels.jit.epilogue import epilogue_backward, restore, saving_epilogue, step_values
from fusedmlp.kernels.jit.matmul import (
    add_part,
    as_accumulator,
    larger,
    largest,
    no_sum,
    operand,
    planes,
    scales,
    settled,
    tf32_planes,
)
from fusedmlp.kernels.jit.memory import (
    COMPILED,
    Parameters,
    Rows,
    clip,
    load_rows,
    masked,
    of_member,
    per_member,
    row_tile,
    static,
    store_rows,
    tile_count,
    tile_id,
    tile_step,
)
from fusedmlp.kernels.jit.norms import store_norm_sums, zero_norm_sums
from fusedmlp.kernels.ops.launchers import profiler_name
from fusedmlp.kernels.planning import layerwise, layerwise_passes

BLOCK = tl.constexpr(layerwise.BLOCK)
_UNITS = tl.constexpr(layerwise_passes.UNITS_TO_SPLIT)
_NOT_FINITE = tl.constexpr(2.0**114)  # the least scale of a row that holds Inf or NaN


@triton.jit
def offsets(M: tl.constexpr, N: tl.constexpr, pitch: tl.tensor) -> tl.tensor:
    return tl.arange(0, M)[:, None] * pitch + tl.arange(0, N)[None, :]


@triton.jit
def load_or_zero(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ptrs) if mask is None else tl.load(ptrs, mask=mask, other=0.0)


@triton.jit
def load_planes(ptrs: tl.tensor, mask: tl.tensor, META: tl.constexpr) -> tl.tuple:
    part: tl.tuple = ()
    for plane in tl.static_range(static(META.planes)):
        part += (load_or_zero(ptrs + plane * BLOCK, mask),)
    return part


@triton.jit
def store_planes(ptrs: tl.tensor, part: tl.tuple, mask: tl.tensor) -> None:
    for plane in tl.static_range(len(part)):
        tl.store(ptrs + plane * BLOCK, part[plane], mask=mask)


@triton.jit
def store_operand(
    ptrs: tl.tensor, scale_ptrs: tl.tensor, tile: tl.tensor, mask: tl.tensor, META: tl.constexpr
) -> None:
    """Each row of `tile` is one block of one row."""
    parts, scale = operand((tile,), META.block_k, META)
    store_planes(ptrs, parts[0], mask)
    if META.scaled:
        tl.store(scale_ptrs, scale, mask=mask)


@triton.jit
def load_matrix(
    ptr: tl.tensor, rows: Rows, first: tl.tensor, width: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """`load_rows`, for a width that is an argument."""
    columns = first + tl.arange(0, N)[None, :]
    at = tl.arange(0, rows.mask.shape[0])[:, None] * width + columns
    return tl.load(ptr + rows.start * width + at, mask=rows.mask & (columns < width), other=0.0)


@triton.jit
def row_of_sums(
    at: tl.tensor, share: tl.tensor, size: tl.tensor, MEMBERS: tl.constexpr
) -> tl.tensor:
    """This program's, in [shares, members, size]. That may lie anywhere in the flat gradient."""
    ptr = tl.cast(at, tl.int64).to(tl.pointer_type(tl.float32))
    return ptr + of_member(share * MEMBERS, 1, MEMBERS).to(tl.int64) * size


@triton.jit
def chosen(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Not as a chain of selections, which LLVM turns into a load from an argument's address."""
    if COMPILED:
        found = tl.full((), 0, tl.int64)
        for i in tl.static_range(len(values)):
            found |= tl.where(index == i, tl.cast(values[i], tl.int64), 0)
        return found.to(values[0].dtype)
    else:
        return values[index]


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("split_weights"))
def split_weights_kernel(
    weight_ptrs: tl.tuple,  # each tuple has an entry for each weight
    operand_ptrs: tl.tuple,
    scale_ptrs: tl.tuple,  # [span]
    spans: tl.tuple,  # the units, with padding
    unit_counts: tl.tuple,
    term_counts: tl.tuple,
    unit_strides: tl.tuple,
    term_strides: tl.tuple,
    across: tl.int32,  # programs for each weight
    in_tf32: tl.int32,  # how many of the first become TF32 planes, which have no scales
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Anew for every pass, since weights change without a trace."""
    slot, first = tl.program_id(0) // across, tl.program_id(0) % across * _UNITS
    span, units, terms = chosen(spans, slot), chosen(unit_counts, slot), chosen(term_counts, slot)
    if first >= span:
        return
    n, k = first + tl.arange(0, _UNITS)[:, None], tl.arange(0, BLOCK)[None, :]
    term_stride = chosen(term_strides, slot)
    ptrs = of_member(chosen(weight_ptrs, slot), units * terms, META.members)
    ptrs += n * chosen(unit_strides, slot) + k * term_stride
    present, n = n < units, of_member(n, span, META.members)
    target_ptr = tl.multiple_of(chosen(operand_ptrs, slot), 16)
    targets = n * (tl.cdiv(terms, BLOCK) * META.planes * BLOCK) + k
    if META.scaled and slot < in_tf32:
        wide_ptr = tl.multiple_of(target_ptr.to(tl.pointer_type(tl.float32)), 16)
        for at in range(0, terms, BLOCK):
            w = load_or_zero(ptrs + at * term_stride, present & (at + k < terms))
            store_planes(wide_ptr + targets + at * META.planes, tf32_planes(w, META), None)
        return
    if META.scaled:
        top = tl.full((_UNITS, BLOCK), 0.0, tl.float32)
        for at in range(0, terms, BLOCK):
            w = load_or_zero(ptrs + at * term_stride, present & (at + k < terms))
            top = larger(top, tl.abs(w))
        up, down = scales(largest(top, 1))
        tl.store(chosen(scale_ptrs, slot) + n, down)
    for at in range(0, terms, BLOCK):
        w = load_or_zero(ptrs + at * term_stride, present & (at + k < terms))
        part = planes(w * up if META.scaled else w, META)
        store_planes(target_ptr + targets + at * META.planes, part, None)


@triton.jit
def product(
    a_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    rows: Rows,
    terms: tl.tensor,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    """For this program's block of columns."""
    M: tl.constexpr = META.block_m
    N: tl.constexpr = SPEC.block_n
    K: tl.constexpr = SPEC.block_k
    PITCH: tl.constexpr = META.planes * BLOCK
    SCALED: tl.constexpr = META.scaled and SPEC.source == "operand"
    # Rows past the end repeat the last, which costs less than masks. Sums must leave them out.
    last = tl.minimum(rows.total - rows.start, M).to(tl.int32) - 1
    m, k = tl.minimum(tl.arange(0, M), last)[:, None], tl.arange(0, K)
    summed = rows.mask if SPEC.slope and SPEC.bias else None
    n = of_member(tl.program_id(0), tl.num_programs(0), META.members) * N + tl.arange(0, N)
    blocks, steps = tl.cdiv(terms, BLOCK), tl.cdiv(terms, K)
    w_ptrs = w_ptr + n[None, :] * (blocks * PITCH) + k[:, None]
    if SPEC.source == "operand":
        a_ptrs = a_ptr + rows.start * blocks * PITCH + m * (blocks * PITCH) + k[None, :]
        scale_ptrs = a_scales_ptr + rows.start * blocks + m * blocks
        # A block has two parts or more. Knowing of two, the compiler drops its tests before them.
        steps = tl.maximum(steps, 2)
    else:
        a_ptrs = a_ptr + rows.start * terms + (m * terms + k[None, :])
        steps = tl.maximum(steps, 1)
    acc = tl.full((M, N), 0.0, tl.float32)
    for step in range(steps):
        block = tl.cast(step, tl.int32) // (BLOCK // K)
        at = block * (PITCH - BLOCK) + step * K
        if SPEC.source == "operand":
            a = load_planes(a_ptrs + at, summed, META)
        else:
            inside = k[None, :] < terms - step * K
            x = load_or_zero(a_ptrs + step * K, inside if summed is None else inside & summed)
            a = tf32_planes(x, META) if META.scaled else (x.to(META.dtype),)
        w = load_planes(w_ptrs + at, None, META)
        if SCALED:
            scale = tl.load(scale_ptrs + block)
            acc += add_part(no_sum(M, N), a, w, META) * scale
        elif META.planes == 2:
            # As `add_part`. Unless `hi` comes first and is then a new value, Triton reads and
            # splits the matrix twice, from shared memory without a swizzle.
            small = tl.dot(a[1], w[0], tl.dot(a[0], w[1], None, "tf32"), "tf32")
            acc = settled(acc + tl.dot(settled(a[0]), w[0], small, "tf32"))
        else:
            acc = settled(add_part(acc, a, w, META))
    if SCALED:
        acc *= tl.load(w_scales_ptr + n)[None, :]
    return acc


@triton.jit
def negated_bias(
    ptr: tl.tensor, columns: tl.tensor, width: tl.tensor, SPEC: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    if SPEC.bias:
        inside = columns < width if SPEC.ragged or SPEC.sink == "matrix" else None
        bias = load_or_zero(of_member(ptr, width, META.members) + columns, inside)
        return (0.0 - bias.to(META.dtype).to(tl.float32))[None, :]
    else:
        return 0.0


@triton.jit(do_not_specialize=["rows", "constant_bits"], repr=profiler_name("layer"))
def layer_kernel(
    a_ptr: tl.tensor,  # [rows, terms]
    a_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [rows, width]
    out_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # [members, width], or the address of its gradient's sums
    mask_ptr: tl.tensor,  # [rows, width]
    pre_ptr: tl.tensor,  # these three are [rows, blocks × SPEC.block_n]
    curve_ptr: tl.tensor,
    bend_ptr: tl.tensor,
    constant_bits: tl.int64,
    terms: tl.int32,
    width: tl.int32,
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """One product, and then an activation and dropout, or their slope."""
    M: tl.constexpr = META.block_m
    N: tl.constexpr = SPEC.block_n
    NAME: tl.constexpr = SPEC.activation
    PITCH: tl.constexpr = META.planes * BLOCK
    block, blocks = tl.program_id(0), tl.num_programs(0)
    first, bits = block * N, tl.cast(constant_bits, tl.int64)
    columns, own = first + tl.arange(0, N), offsets(M, N, blocks * N)
    constants = (
        bits.to(tl.int32).to(tl.float32, bitcast=True),
        (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True),
    )
    dbias = tl.full((N,), 0.0, tl.float32)
    # Hopper's split products leave registers for it, and no second program hides a load's wait.
    EARLY: tl.constexpr = META.planes * SPEC.block_k == 128 and not SPEC.masked
    if EARLY and not SPEC.slope:
        minus_bias = negated_bias(bias_ptr, columns, width, SPEC, META)
    # Addresses that are worked out before the loop would spill beside a second and a third tile.
    IN_LOOP: tl.constexpr = (
        (SPEC.curvature != "" or SPEC.masked)
        if SPEC.slope
        else SPEC.saves and SPEC.source == "matrix"
    )
    for index in tl.range(tile_id(1), tile_count(rows, META), tile_step(1), disable_licm=IN_LOOP):
        tile = row_tile(index, rows, META)
        place = tile.start * blocks + block
        if SPEC.source == "result":
            acc = load_matrix(a_ptr, tile, first, terms, N).to(tl.float32)
        else:
            acc = product(a_ptr, a_scales_ptr, w_ptr, w_scales_ptr, tile, terms, SPEC, META)
        unmasked = acc
        if SPEC.masked:
            mask = load_matrix(mask_ptr, tile, first, width, N).to(tl.float32)
            acc = acc * mask if SPEC.slope else acc

        if not SPEC.slope:
            if not EARLY:
                minus_bias = negated_bias(bias_ptr, columns, width, SPEC, META)
            if SPEC.signed:  # this difference is never −0, so one maximum makes every zero −0
                result = larger((minus_bias - acc) * -1.0, no_sum(M, N))
            else:
                pre = preactivate(acc - minus_bias, NAME, META.dtype)
                if SPEC.saves:
                    tl.store(pre_ptr + place * N + own, pre, mask=tile.mask)
                result = activate(pre.to(tl.float32) if SPEC.masked else pre, NAME, constants, META)
            if SPEC.masked:
                result *= mask
        elif SPEC.signed:
            hi = tl.load(
                pre_ptr + place * PITCH + offsets(M, N, blocks * PITCH), mask=tile.mask, other=0.0
            )
            result = tl.where(hi.to(tl.int16, bitcast=True) == -0x8000, 0.0, acc)
        elif NAME == "identity":
            result = acc.to(META.dtype)
        else:
            pre = tl.load(pre_ptr + place * N + own, mask=tile.mask, other=0.0)
            if SPEC.curvature == "keep":  # or both derivatives would change their layout
                pre = as_accumulator(pre, META)
            result = differentiate(acc, pre, NAME, constants, META)
            if SPEC.curvature == "keep":
                second = derivatives(pre, NAME, constants, META)[2]
                tl.store(curve_ptr + place * N + own, second * acc, mask=tile.mask)
            elif SPEC.curvature == "scale":
                curve = tl.load(curve_ptr + place * N + own, mask=tile.mask, other=0.0)
                tl.store(bend_ptr + place * N + own, curve * unmasked, mask=tile.mask)
            elif SPEC.curvature == "add":
                result += tl.load(bend_ptr + place * N + own, mask=tile.mask, other=0.0)

        if SPEC.slope and SPEC.bias:
            dbias += tl.sum(result.to(tl.float32), 0)
        if SPEC.sink == "matrix":
            at = tl.arange(0, M)[:, None] * width + columns[None, :]
            tl.store(
                out_ptr + tile.start * width + at, result, tile.mask & (columns < width)[None, :]
            )
        else:
            if SPEC.ragged:
                result = masked(result, (columns < width)[None, :])
            ptrs = out_ptr + place * PITCH + offsets(M, N, blocks * PITCH)
            store_operand(
                ptrs, out_scales_ptr + place + offsets(M, 1, blocks), result, tile.mask, META
            )
    if SPEC.slope and SPEC.bias:
        sums_ptr = row_of_sums(bias_ptr, tile_id(1), width, META.members)
        tl.store(sums_ptr + columns, dbias, mask=columns < width)


@triton.jit
def shrunk(part: tl.tuple, share: tl.tensor) -> tl.tuple:
    """Times powers of two up to 1, as two factors, since fp16 has none under 2^-24."""
    first = tl.clamp(share, 2.0**-24, 1.0, tl.PropagateNan.ALL).to(tl.float16)
    second = (tl.minimum(share, 2.0**-24, tl.PropagateNan.ALL) * 2.0**24).to(tl.float16)
    result: tl.tuple = ()
    for plane in tl.static_range(len(part)):
        result += (part[plane] * first * second,)
    return result


@triton.jit
def largest_share(sides: tl.tuple, count: tl.tensor) -> tl.tensor:
    """Of the rows' scales, multiplied over (pointer, blocks) of each side, but for Inf and NaN."""
    top = tl.full((1024,), 0.0, tl.float32)
    for at in range(0, count, 1024):
        some, share = at + tl.arange(0, 1024), tl.full((1024,), 1.0, tl.float32)
        for i in tl.static_range(len(sides)):
            scale = tl.load(sides[i][0] + some * sides[i][1], mask=some < count, other=0.0)
            share *= tl.where(scale < _NOT_FINITE, scale, 0.0)
        top = larger(top, share)
    return largest(top, 0)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("layer_weight_gradient"))
def layer_weight_gradient_kernel(
    left_ptr: tl.tensor,  # [rows, left_width]
    left_scales_ptr: tl.tensor,
    right_ptr: tl.tensor,  # [rows, right_width], an operand
    right_scales_ptr: tl.tensor,
    sums_at: tl.int64,
    left_width: tl.int32,
    right_width: tl.int32,
    left_stride: tl.int32,  # in the weight
    right_stride: tl.int32,
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """leftᵀ·right. The scales of both lie along the sum, so they go into the left side."""
    P: tl.constexpr = SPEC.block
    M: tl.constexpr = META.block_m
    PITCH: tl.constexpr = META.planes * BLOCK
    left_blocks, across = tl.cdiv(left_width, BLOCK), tl.cdiv(right_width, BLOCK)
    own, share = tl.program_id(0), tile_id(1)
    first, block = own // across * P, own % across
    each = tl.cdiv(tile_count(rows, META), tile_step(1)) * M
    start, rows = share.to(tl.int64) * each, per_member(rows, META)
    count = tl.minimum(rows - start, each).to(tl.int32)
    start = of_member(start, rows, META.members)

    m, p = tl.arange(0, M), first + tl.arange(0, P)[:, None]
    right_ptrs = right_ptr + (start * across + block) * PITCH + offsets(M, BLOCK, across * PITCH)
    right_scales_ptr += start * across + block
    if SPEC.source == "matrix":
        left_ptr += start * left_width
        if META.scaled:  # a row with Inf must neither vanish nor crowd out the others
            stand_in = larger(largest_share(((right_scales_ptr, across),), count), 2.0**-100)
    else:
        left_ptr += (start * left_blocks + first // BLOCK) * PITCH + own // across % (
            BLOCK // P
        ) * P
        left_scales_ptr += start * left_blocks + first // BLOCK
        if META.scaled:
            top = largest_share(((left_scales_ptr, left_blocks), (right_scales_ptr, across)), count)
            up, down = scales(top)
            up *= 2.0**-14  # takes the largest to 1

    acc = tl.full((P, BLOCK), 0.0, tl.float32)
    for at in range(0, count, M):
        present = m < count - at
        right = load_planes(right_ptrs + at * (across * PITCH), present[:, None], META)
        if META.scaled:
            scale = tl.load(right_scales_ptr + at * across + m * across, mask=present, other=0.0)
        if SPEC.source == "matrix":
            ptrs = left_ptr + at * left_width + m[None, :] * left_width + p
            left = tl.load(ptrs, mask=present[None, :] & (p < left_width), other=0.0)
            if META.scaled:  # each column of a matrix gets a scale of its own
                left *= tl.where(scale < _NOT_FINITE, scale, stand_in)[None, :]
                parts, column_scale = operand((left,), M, META)
                acc += add_part(no_sum(P, BLOCK), parts[0], right, META) * column_scale
            else:
                acc = settled(add_part(acc, (left.to(META.dtype),), right, META))
        else:
            ptrs = left_ptr + m[None, :] * (left_blocks * PITCH) + tl.arange(0, P)[:, None]
            part = load_planes(ptrs + at * (left_blocks * PITCH), present[None, :], META)
            if META.scaled:
                ptrs = left_scales_ptr + at * left_blocks + m * left_blocks
                scale *= tl.load(ptrs, mask=present, other=0.0)
                part = shrunk(part, (scale * up)[None, :])
            acc = settled(add_part(acc, part, right, META))
    if META.scaled and SPEC.source == "operand":
        acc *= down * 2.0**14

    q = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums_ptr = row_of_sums(sums_at, share, left_width * right_width, META.members)
    inside = (p < left_width) & (q < right_width)
    tl.store(sums_ptr + p * left_stride + q * right_stride, acc, mask=inside)


# Norms need whole rows. So a layer with more than an activation gets a launch after its product's.


@triton.jit
def store_whole_rows(
    ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tile: tl.tensor,
    rows: Rows,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SPEC.boundary.width
    if SPEC.sink == "matrix":
        store_rows(ptr, tile, rows, 0, WIDTH, WIDTH)
    else:
        ACROSS: tl.constexpr = tile.shape[1] // BLOCK
        pieces = tl.arange(0, tile.shape[0] * ACROSS)[:, None]
        row, block = rows.start + pieces // ACROSS, pieces % ACROSS
        place = row * ((BLOCK + WIDTH - 1) // BLOCK) + block
        end = of_member(per_member(rows.total, META), per_member(rows.total, META), META.members)
        mask = (row < end) & (block * BLOCK < WIDTH)
        ptrs = ptr + place * (META.planes * BLOCK) + tl.arange(0, BLOCK)[None, :]
        tile = clip(tile, 0, WIDTH).reshape(tile.shape[0] * ACROSS, BLOCK)
        store_operand(ptrs, scales_ptr + place, tile, mask, META)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("steps"))
def steps_kernel(
    z_ptr: tl.tensor,  # this and the next three are [rows, width]
    added_ptr: tl.tensor,
    set_aside_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    SPEC: tl.constexpr,
    META: tl.constexpr,
) -> None:
    BOUNDARY: tl.constexpr = SPEC.boundary
    WIDTH: tl.constexpr = BOUNDARY.width
    tile = row_tile(tile_id(), rows, META)
    values = step_values(Parameters(arguments, z_ptr), 0, BOUNDARY, META)
    z = load_rows(z_ptr, tile, 0, BOUNDARY.block, WIDTH, WIDTH)
    skip: tl.tuple = ()
    if SPEC.adds:
        skip = (load_rows(added_ptr, tile, 0, BOUNDARY.block, WIDTH, WIDTH),)
    passed = saving_epilogue((z,), skip, sum_ptr, tile, 0, values, BOUNDARY, META)
    if SPEC.sets_aside:
        store_rows(set_aside_ptr, passed.skip[0], tile, 0, WIDTH, WIDTH)
    store_whole_rows(out_ptr, out_scales_ptr, passed.result[0], tile, SPEC, META)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("steps_backward"))
def steps_backward_kernel(
    dh_ptr: tl.tensor,  # [rows, width]
    saved_ptr: tl.tensor,
    scratch_ptr: tl.tensor,  # for the gradients of skips and operands
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    bias_sums_at: tl.int64,
    norm_sums_at: tl.int64,
    arguments: tl.tuple,
    rows: tl.int64,
    SPEC: tl.constexpr,
    UNSCALED: tl.constexpr,  # META, for loads that no product follows
    META: tl.constexpr,
) -> None:
    BOUNDARY: tl.constexpr = SPEC.boundary
    WIDTH: tl.constexpr = BOUNDARY.width
    values, program = step_values(Parameters(arguments, dh_ptr), 0, BOUNDARY, META), tile_id()
    sums, dbias = zero_norm_sums(BOUNDARY), tl.full((META.block_m, BOUNDARY.block), 0.0, tl.float32)
    for index in range(program, tile_count(rows, META), tile_step()):
        tile = row_tile(index, rows, META)
        dh = load_rows(dh_ptr, tile, 0, BOUNDARY.block, WIDTH, WIDTH).to(tl.float32)
        inputs = restore(saved_ptr, tile, 0, values, BOUNDARY, UNSCALED).inputs
        dz, sums = epilogue_backward(dh, inputs, sums, scratch_ptr, tile, values, BOUNDARY, META)
        dbias += dz.to(tl.float32)
        store_whole_rows(out_ptr, out_scales_ptr, dz, tile, SPEC, META)
    store_norm_sums(row_of_sums(norm_sums_at, program, BOUNDARY.gradient_size, 1), sums, BOUNDARY)
    if SPEC.bias:
        columns = tl.arange(0, BOUNDARY.block)
        sums_ptr = row_of_sums(bias_sums_at, program, WIDTH, META.members)
        tl.store(sums_ptr + columns, tl.sum(dbias, 0), mask=columns < WIDTH)
