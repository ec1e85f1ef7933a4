"""A kernel that only applies an activation."""

import torch
import triton
import triton.language as tl

from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.jit.activations import derivatives
from fusedmlp.kernels.ops.launchers import meta_of
from fusedmlp.kernels.planning.tilings import Tiling


@triton.jit
def activation_kernel(
    z_ptr, out_ptr, constants_ptr, NAME: tl.constexpr, BLOCK: tl.constexpr, META: tl.constexpr
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    constants = tl.load(constants_ptr), tl.load(constants_ptr + 1)
    found = derivatives(tl.load(z_ptr + at), NAME, constants, META)
    for order in tl.static_range(4):
        # One after another: with interleaved stores, Triton 3.6's layout pass fails for ELU.
        tl.store(out_ptr + order * tl.num_programs(0) * BLOCK + at, found[order])


def derivatives_of(activation, z):
    out = torch.empty(4, len(z), device=z.device)
    constants = out.new_tensor([activation.a, activation.b])
    block = len(z) if triton.knobs.runtime.interpret else 512
    meta = meta_of(uniform_call((16, 16), z.dtype), Tiling(block, 16, 4), False)
    activation_kernel[len(z) // block,](z, out, constants, activation.name, block, meta)
    return out.unbind()
