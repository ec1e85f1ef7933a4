"""Loading, storing and multiplying tiles. `FORM` is a `layout.Form` throughout."""

import triton
import triton.language as tl


@triton.jit
def row_tile(tile: tl.tensor, rows: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """A tile's first row, in 64 bits before anything multiplies it, and which of its rows exist."""
    start = tl.cast(tile, tl.int64) * FORM.rows
    left = tl.minimum(rows - start, FORM.rows).to(tl.int32)
    return start, tl.arange(0, FORM.rows)[:, None] < left


@triton.jit
def load_rows(
    ptr: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PITCH: tl.constexpr,
) -> tl.tensor:
    """WIDTH columns from `first` on, of rows that lie PITCH apart and end after COLUMNS."""
    column = first + tl.arange(0, WIDTH)[None, :]
    at = tl.arange(0, inside.shape[0])[:, None] * PITCH + column
    return tl.load(ptr + at, mask=inside & (column < COLUMNS), other=0.0)


@triton.jit
def store_rows(
    ptr: tl.tensor,
    tile: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    PITCH: tl.constexpr,
) -> None:
    column = first + tl.arange(0, tile.shape[1])[None, :]
    at = tl.arange(0, tile.shape[0])[:, None] * PITCH + column
    tl.store(ptr + at, tile, mask=inside & (column < COLUMNS))


@triton.jit
def clip(tile: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Zero the padding, where Inf times a padded weight has left NaN."""
    if tl.constexpr(COLUMNS) % tile.shape[1] != 0:
        tile = tl.where(first + tl.arange(0, tile.shape[1])[None, :] < COLUMNS, tile, 0.0)
    return tile


@triton.jit
def parameters_of(
    parameters: tl.tuple,
    table_ptr: tl.tensor,
    turn: tl.tensor,
    STAGE: tl.constexpr,
    INDEX: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Pointers to a step's weight and bias; without a bias, the weight's twice."""
    STEP: tl.constexpr = STAGE.steps[INDEX]
    if STAGE.turns == 1:
        return parameters[STEP.place], parameters[STEP.place + STEP.bias]
    else:
        entry_ptr = table_ptr + STEP.place + turn * STAGE.place_stride
        POINTER: tl.constexpr = tl.pointer_type(FORM.parameter_dtype)
        w_ptr = tl.multiple_of(tl.load(entry_ptr).to(POINTER), 16)
        b_ptr = tl.multiple_of(tl.load(entry_ptr + STEP.bias).to(POINTER), 16)
        return w_ptr, b_ptr


@triton.jit
def load_weight(
    w_ptr: tl.tensor,
    first_out: tl.tensor,
    first_in: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    STEP: tl.constexpr,
    FORM: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """An [OUT, IN] block of a Linear's weight, or that block as [IN, OUT]. It must start inside."""
    unit, source = first_out + tl.arange(0, OUT), first_in + tl.arange(0, IN)
    if TRANSPOSED:
        unit, source = unit[None, :], source[:, None]
    else:
        unit, source = unit[:, None], source[None, :]
    at = w_ptr + unit * STEP.inputs + source
    if tl.constexpr(STEP.outputs) % OUT == 0 and tl.constexpr(STEP.inputs) % IN == 0:
        block = tl.load(at)
    else:
        block = tl.load(at, mask=(unit < STEP.outputs) & (source < STEP.inputs), other=0.0)
    return block.to(FORM.dtype)


@triton.jit
def start_from_bias(
    b_ptr: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """An accumulator for WIDTH of a layer's units."""
    if STEP.bias:
        unit = first + tl.arange(0, WIDTH)
        if tl.constexpr(STEP.outputs) % WIDTH == 0:
            bias = tl.load(b_ptr + unit)
        else:
            bias = tl.load(b_ptr + unit, mask=unit < STEP.outputs, other=0.0)
        bias = bias.to(FORM.dtype).to(tl.float32)
        return tl.broadcast_to(bias[None, :], (FORM.rows, WIDTH))
    else:
        return tl.full((FORM.rows, WIDTH), 0.0, tl.float32)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores would cut the low bits off, and that bias adds up from layer to layer."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)  # a NaN's bits may carry over


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.precision == "tf32":
        a, b = round_to_tf32(a), round_to_tf32(b)
    return tl.dot(a, b, total, input_precision=FORM.precision)
