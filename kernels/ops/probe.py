"""Finding out whether the interpreter can be given bf16."""

from functools import cache

import torch
import triton
import triton.language as tl

from fusedmlp.kernels import compat


@triton.jit
def probe_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor) -> None:
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(y_ptr + at, tl.dot(x, x).to(tl.bfloat16))


def interpreter_knows_bfloat16() -> bool:
    """As released, its products are garbage and its casts truncate. A test suite can patch both."""
    return _probe(compat.interpreter_arithmetic())


@cache
def _probe(arithmetic: object) -> bool:
    x = (torch.arange(256, device="cpu") % 23).view(16, 16).bfloat16()
    y = torch.zeros_like(x)
    with compat.quick_interpreter():
        probe_kernel[1,](x, y)
    return torch.equal(y, (x.float() @ x.float()).bfloat16())
