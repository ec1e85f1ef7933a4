"""All that happens between two products, and its adjoint. Every kernel goes through these.

A product's result is first rounded as nn.Linear rounds it, which gives the *pre-activation*. With
an activation alone, the next operand follows in that dtype. All other steps run in fp32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedmlp.kernels.chain import OPERANDS, Step
from fusedmlp.kernels.jit.activations import activate, differentiate, preactivate
from fusedmlp.kernels.jit.matmul import as_accumulator
from fusedmlp.kernels.jit.memory import (
    Parameters,
    Rows,
    address,
    at_column,
    clip,
    entry,
    from_registers,
    load_rows,
    masked,
    of_member,
    opaque_zero,
    static,
    store_rows,
)
from fusedmlp.kernels.jit.norms import (
    affine_step,
    affine_step_backward,
    normalise,
    normalise_backward,
)
from fusedmlp.kernels.planning.specs import ABSENT, Boundary


class StepValues(NamedTuple):
    """What one boundary's steps read, in one iteration of its loop."""

    constants: tl.tuple
    scale_ptr: tl.tensor
    shift_ptr: tl.tensor
    it: tl.tensor
    statistics: tl.tuple  # the pointers of BatchNorm's mean and variance
    operands: tl.tuple  # their pointers, in the order of OPERANDS


class Passed(NamedTuple):
    """Each value is a tuple of column tiles."""

    result: tl.tuple
    skip: tl.tuple  # empty while none is live
    inputs: tl.tuple  # the value before each step, and last the result


@triton.jit
def step_values(
    parameters: Parameters, it: tl.tensor, BOUNDARY: tl.constexpr, META: tl.constexpr
) -> StepValues:
    ADVANCE: tl.constexpr = BOUNDARY.advance
    WIDTH: tl.constexpr = BOUNDARY.width
    if BOUNDARY.constants < 0:
        bits = tl.full((), 0, tl.int64)
    else:
        bits = tl.cast(entry(parameters, it, BOUNDARY.constants, ADVANCE), tl.int64)
    a = bits.to(tl.int32).to(tl.float32, bitcast=True)
    b = (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    mean_ptr = address(parameters, it, BOUNDARY.mean, ADVANCE, META)
    return StepValues(
        (a, b),
        of_member(address(parameters, it, BOUNDARY.scale, ADVANCE, META), WIDTH, META.members),
        of_member(address(parameters, it, BOUNDARY.shift, ADVANCE, META), WIDTH, META.members),
        it,
        (mean_ptr, address(parameters, it, BOUNDARY.variance, ADVANCE, META)),
        (
            address(parameters, it, BOUNDARY.factor, ADVANCE, META, True),
            address(parameters, it, BOUNDARY.factor2, ADVANCE, META, True),
            address(parameters, it, BOUNDARY.mask, ADVANCE, META, True),
            address(parameters, it, BOUNDARY.term, ADVANCE, META, True),
        ),
    )


@triton.jit
def preactivation(
    acc: tl.tensor, first: tl.tensor, BOUNDARY: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """Of the accumulator for the columns from `first` on."""
    NAME: tl.constexpr = "identity" if BOUNDARY.in_fp32 else BOUNDARY.activation
    pre = preactivate(acc, NAME, META.dtype)
    if BOUNDARY.whole_rows or not BOUNDARY.last:
        pre = clip(pre, first, BOUNDARY.width)
    return pre


@triton.jit
def converted(tiles: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    return [tile.to(DTYPE) for tile in tiles]


@triton.jit
def activated(
    tiles: tl.tuple, values: StepValues, BOUNDARY: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    NAME: tl.constexpr = BOUNDARY.activation
    if BOUNDARY.in_fp32:
        tiles = [preactivate(tile, NAME, tl.float32) for tile in tiles]
    return [activate(tile, NAME, values.constants, META) for tile in tiles]


@triton.jit
def added(tiles: tl.tuple, skip: tl.tuple, META: tl.constexpr) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        result += ((tiles[i] + skip[i].to(tl.float32)).to(META.skip_dtype).to(tl.float32),)
    return result


@triton.constexpr_function
def place_of(step: Step) -> int:
    """Among the operands, if it takes one."""
    return next((at for at, kind in enumerate(OPERANDS) if kind == step.kind), ABSENT)


@triton.constexpr_function
def gradient_column(step: Step, boundary: Boundary) -> int:
    """Of its operand, in the scratch buffer."""
    return getattr(boundary, f"d{step.kind}", ABSENT)


@triton.jit
def with_operand(
    tiles: tl.tuple, values: StepValues, rows: Rows, STEP: tl.constexpr, BOUNDARY: tl.constexpr
) -> tl.tuple:
    WIDTH: tl.constexpr = BOUNDARY.width
    ptr = values.operands[place_of(STEP)]
    result: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        other = load_rows(ptr, rows, BOUNDARY.tiles[i].start, tiles[i].shape[1], WIDTH, WIDTH)
        other = other.to(tl.float32)
        result += (tiles[i] + other if STEP.kind == "term" else tiles[i] * other,)
    return result


@triton.jit
def epilogue(
    pre: tl.tuple,
    skip: tl.tuple,
    values: StepValues,
    BOUNDARY: tl.constexpr,
    META: tl.constexpr,
    SUMMED: tl.constexpr = False,
    rows: Rows | None = None,  # for operands
) -> Passed:
    """With SUMMED, `skip` is the sum that the forward pass saved, and "add" just takes it."""
    value = converted(pre, tl.float32 if BOUNDARY.in_fp32 else META.dtype)
    inputs: tl.tuple = (value,)
    for s in tl.static_range(len(BOUNDARY.steps)):
        if BOUNDARY.steps[s].kind == "activation":
            value = activated(value, values, BOUNDARY, META)
        elif BOUNDARY.steps[s].kind == "norm":
            value = normalise(value, values.scale_ptr, values.shift_ptr, BOUNDARY, META)
        elif BOUNDARY.steps[s].kind == "affine":
            value = affine_step(value, values, static(BOUNDARY.steps[s]), BOUNDARY)
        elif place_of(BOUNDARY.steps[s]) >= 0:
            value = with_operand(value, values, rows, static(BOUNDARY.steps[s]), BOUNDARY)
        elif BOUNDARY.steps[s].kind == "gain":
            value = [tile * BOUNDARY.steps[s].by for tile in value]
        elif BOUNDARY.steps[s].kind == "offset":
            value = [tile + BOUNDARY.steps[s].by for tile in value]
        elif BOUNDARY.steps[s].kind == "skip":
            if not SUMMED:
                skip = converted(value, META.skip_dtype)
        else:
            tl.static_assert(BOUNDARY.steps[s].kind == "add", "unknown step")
            value = converted(skip, tl.float32) if SUMMED else added(value, skip, META)
            skip = ()
        inputs += (value,)
    return Passed(value, skip, inputs)


@triton.jit
def saved_at(
    saved_ptr: tl.tensor,
    rows: Rows,
    values: StepValues,
    COLUMN: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    return at_column(saved_ptr, rows.total, COLUMN + values.it * BOUNDARY.advance.saved)


@triton.jit
def save(
    saved_ptr: tl.tensor,
    tiles: tl.tuple,
    rows: Rows,
    first: tl.tensor,
    values: StepValues,
    COLUMN: tl.constexpr,
    BOUNDARY: tl.constexpr,
    META: tl.constexpr,
) -> None:
    if COLUMN >= 0:
        ptr = saved_at(saved_ptr, rows, values, COLUMN, BOUNDARY)
        for i in tl.static_range(len(tiles)):
            start, tile = first + BOUNDARY.tiles[i].start, tiles[i]
            if from_registers(META) and BOUNDARY.definition.cheap and not BOUNDARY.in_fp32:
                # The next product takes this tile too, with its registers in another order. Given
                # no copy to store, ptxas sorts them again for each of that product's instructions.
                tile = masked(tile, opaque_zero() == 0)
            store_rows(ptr, tile, rows, start, BOUNDARY.stride, BOUNDARY.stride)


@triton.jit
def saving_epilogue(
    acc: tl.tuple,
    skip: tl.tuple,
    saved_ptr: tl.tensor,
    rows: Rows,
    first: tl.tensor,
    values: StepValues,
    BOUNDARY: tl.constexpr,
    META: tl.constexpr,
) -> Passed:
    """`epilogue` for the accumulators of a forward pass, with the stores that training needs."""
    pre: tl.tuple = ()
    for i in tl.static_range(len(acc)):
        pre += (preactivation(acc[i], first + BOUNDARY.tiles[i].start, BOUNDARY, META),)
    save(saved_ptr, pre, rows, first, values, BOUNDARY.saved, BOUNDARY, META)
    passed = epilogue(pre, skip, values, BOUNDARY, META, False, rows)
    for s in tl.static_range(len(BOUNDARY.steps)):
        if BOUNDARY.steps[s].kind == "add":
            total = passed.inputs[s + 1]
            save(saved_ptr, total, rows, first, values, BOUNDARY.saved_sum, BOUNDARY, META)
    save(saved_ptr, passed.result, rows, first, values, BOUNDARY.saved_result, BOUNDARY, META)
    return passed


@triton.jit
def restore(
    saved_ptr: tl.tensor,
    rows: Rows,
    first: tl.tensor,
    values: StepValues,
    BOUNDARY: tl.constexpr,
    META: tl.constexpr,
) -> Passed:
    """One tile of the forward pass again, from what it saved. Before layer 0, that is x."""
    BLOCK: tl.constexpr = BOUNDARY.block
    STRIDE: tl.constexpr = BOUNDARY.stride
    if BOUNDARY.saved >= 0:
        ptr = saved_at(saved_ptr, rows, values, BOUNDARY.saved, BOUNDARY)
    elif BOUNDARY.saved_sum >= 0:  # nothing before the sum needs the pre-activation
        ptr = saved_at(saved_ptr, rows, values, BOUNDARY.saved_sum, BOUNDARY)
    else:
        ptr = saved_ptr
    pre = load_rows(ptr, rows, first, BLOCK, STRIDE, STRIDE)
    pre = as_accumulator(pre, META)
    total = pre
    if BOUNDARY.saved >= 0 and BOUNDARY.saved_sum >= 0:
        ptr = saved_at(saved_ptr, rows, values, BOUNDARY.saved_sum, BOUNDARY)
        total = load_rows(ptr, rows, first, BLOCK, STRIDE, STRIDE)
    return epilogue((pre,), (total,), values, BOUNDARY, META, True, rows)


@triton.jit
def skip_gradient_at(
    scratch_ptr: tl.tensor,
    rows: Rows,
    values: StepValues,
    COLUMN: tl.constexpr,
    BOUNDARY: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    ptr = at_column(scratch_ptr, rows.total, COLUMN + values.it * BOUNDARY.advance.scratch)
    if META.skip_dtype == tl.float32:
        ptr = tl.multiple_of(ptr.to(tl.pointer_type(tl.float32)), 16)
    return ptr


@triton.jit
def with_operand_backward(
    grad: tl.tensor,
    value: tl.tensor,
    scratch_ptr: tl.tensor,
    rows: Rows,
    values: StepValues,
    STEP: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    """It stores the operand's gradient, if that is wanted."""
    COLUMN: tl.constexpr = gradient_column(STEP, BOUNDARY)
    ADDS: tl.constexpr = STEP.kind == "term"
    if COLUMN >= 0:
        own = grad if ADDS else grad * value
        ptr = at_column(scratch_ptr, rows.total, COLUMN + values.it * BOUNDARY.advance.scratch)
        store_rows(ptr, own, rows, 0, BOUNDARY.width, BOUNDARY.width)
    return grad if ADDS else with_operand((grad,), values, rows, STEP, BOUNDARY)[0]


@triton.jit
def epilogue_backward(
    grad: tl.tensor,
    inputs: tl.tuple,  # Passed's
    norm_sums: tl.tuple,
    scratch_ptr: tl.tensor,
    rows: Rows,
    values: StepValues,
    BOUNDARY: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """For one tile: the gradient of the pre-activation, and the sums of the norm's gradients."""
    NAME: tl.constexpr = BOUNDARY.activation
    STRIDE: tl.constexpr = BOUNDARY.stride
    for s in tl.static_range(len(BOUNDARY.steps) - 1, -1, -1):
        value = inputs[s][0]
        if BOUNDARY.steps[s].kind == "activation":
            grad = differentiate(grad, value, NAME, values.constants, META)
        elif BOUNDARY.steps[s].kind == "norm":
            grad, norm_sums = normalise_backward(
                grad, value, values.scale_ptr, norm_sums, BOUNDARY, META
            )
        elif BOUNDARY.steps[s].kind == "affine":
            grad, norm_sums = affine_step_backward(
                grad, value, values, norm_sums, static(BOUNDARY.steps[s]), BOUNDARY
            )
        elif place_of(BOUNDARY.steps[s]) >= 0:
            grad = with_operand_backward(
                grad, value, scratch_ptr, rows, values, static(BOUNDARY.steps[s]), BOUNDARY
            )
        elif BOUNDARY.steps[s].kind == "gain":
            grad *= BOUNDARY.steps[s].by
        elif BOUNDARY.steps[s].kind == "skip":
            ptr = skip_gradient_at(scratch_ptr, rows, values, BOUNDARY.skip_read, BOUNDARY, META)
            grad += load_rows(ptr, rows, 0, BOUNDARY.block, STRIDE, STRIDE)
        elif BOUNDARY.steps[s].kind != "offset":
            tl.static_assert(BOUNDARY.steps[s].kind == "add", "unknown step")
            if BOUNDARY.skip_write >= 0:
                ptr = skip_gradient_at(
                    scratch_ptr, rows, values, BOUNDARY.skip_write, BOUNDARY, META
                )
                store_rows(ptr, grad, rows, 0, STRIDE, STRIDE)
    return grad.to(META.dtype), norm_sums
