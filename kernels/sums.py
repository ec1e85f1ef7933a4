"""Accumulating the gradients of a block of a weight, and of its bias, over tiles of rows."""

import triton
import triton.language as tl

from fusedmlp.kernels.tiles import dot


@triton.jit
def zero_sums(OUT: tl.constexpr, IN: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    # The weight's longer side comes first, since wgmma needs 64 there.
    dw = tl.full((OUT, IN) if OUT >= IN else (IN, OUT), 0.0, tl.float32)
    # A sum across rows is slow. wgmma does it as a product with ones; else it is put off.
    if FORM.dtype.primitive_bitwidth == 16 and OUT >= 64:
        db = tl.full((OUT, 16), 0.0, tl.float32)
    else:
        db = tl.full((FORM.rows, OUT), 0.0, tl.float32)
    return dw, db


@triton.jit
def add_to_sums(
    sums: tl.tuple, dz: tl.tensor, h: tl.tensor, STEP: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """`dz` is the gradient of the layer's output, and `h` its input."""
    dw, db = sums
    if STEP.weight_gradient >= 0:
        if dz.shape[1] >= h.shape[1]:
            dw = dot(tl.trans(dz), h, dw, FORM)
        else:
            dw = dot(tl.trans(h), dz, dw, FORM)
    if STEP.bias_gradient >= 0:
        if FORM.dtype.primitive_bitwidth == 16 and dz.shape[1] >= 64:
            ones = tl.full((FORM.rows, 16), 1.0, tl.float32).to(FORM.dtype)
            db = tl.dot(tl.trans(dz), ones, db)
        else:
            db += dz.to(tl.float32)
    return dw, db


@triton.jit
def store_sums(
    partial_ptr: tl.tensor,
    sums: tl.tuple,
    first_out: tl.tensor,
    first_in: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    STEP: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Of all the blocks that have summed a bias's gradient, the first stores it."""
    dw, db = sums
    unit, source = first_out + tl.arange(0, OUT), first_in + tl.arange(0, IN)
    if STEP.bias_gradient >= 0:
        at = partial_ptr + STEP.bias_gradient + unit
        inside = (unit < STEP.outputs) & (first_in == 0)
        if FORM.dtype.primitive_bitwidth == 16 and OUT >= 64:
            copy = tl.arange(0, 16)[None, :]
            tl.store(at[:, None] + copy, db, mask=inside[:, None] & (copy == 0))
        else:
            tl.store(at, tl.sum(db, 0), mask=inside)
    if STEP.weight_gradient >= 0:
        if OUT >= IN:
            unit, source = unit[:, None], source[None, :]
        else:
            unit, source = unit[None, :], source[:, None]
        block_ptr = partial_ptr + STEP.weight_gradient + unit * STEP.inputs + source
        tl.store(block_ptr, dw, mask=(unit < STEP.outputs) & (source < STEP.inputs))
