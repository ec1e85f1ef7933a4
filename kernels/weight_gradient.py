"""Parameter gradients of layers that are too large for the backward kernel to hold.

torch.mm could take these products, but it would round its result to half precision, need the
activation applied beforehand and a second pass for the bias, and launch once per layer.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.activations import activate
from fusedmlp.kernels.sums import add_to_sums, store_sums, zero_sums
from fusedmlp.kernels.tiles import load_rows, row_tile


@triton.jit(do_not_specialize=["rows"])
def weight_gradient_kernel(
    kept_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    rows: tl.int64,
    SEGMENT: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """The grid is (blocks of the weight, shares of the rows, turns of the segment)."""
    STEP: tl.constexpr = SEGMENT.steps[0]
    ACTIVATION: tl.constexpr = STEP.before
    OUT: tl.constexpr = STEP.output_tiles[0][1]
    IN: tl.constexpr = STEP.input_tiles[0][1]
    ACROSS: tl.constexpr = (STEP.inputs + IN - 1) // IN
    unit, source = tl.program_id(0) // ACROSS * OUT, tl.program_id(0) % ACROSS * IN
    share, turn = tl.program_id(1), tl.program_id(2)
    kept_ptr += rows * turn * SEGMENT.saved_stride
    dz_ptr += rows * turn * SEGMENT.scratch_stride

    sums = zero_sums(OUT, IN, FORM)
    tiles = ((rows + (FORM.rows - 1)) // FORM.rows).to(tl.int32)
    for tile in range(share, tiles, tl.num_programs(1)):
        start, inside = row_tile(tile, rows, FORM)
        tile_ptr = dz_ptr + start * SEGMENT.read_pitch
        dz = load_rows(tile_ptr, inside, unit, OUT, SEGMENT.read_columns, SEGMENT.read_pitch)
        kept = load_rows(kept_ptr + start * STEP.pitch, inside, source, IN, STEP.pitch, STEP.pitch)
        sums = add_to_sums(sums, dz, activate(kept, ACTIVATION, FORM), STEP, FORM)

    partial_ptr += (share.to(tl.int64) * SEGMENT.turns + turn) * SEGMENT.gradient_stride
    store_sums(partial_ptr, sums, unit, source, OUT, IN, STEP, FORM)
