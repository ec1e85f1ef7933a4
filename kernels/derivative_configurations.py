"""The tile configurations on offer for higher derivatives. Their one tiling stands in `forward`.

Each is the largest that does not spill at widths 32 and 64. No GPU has timed them yet.
"""

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.configurations import Configuration, Tiling
from fusedmlp.kernels.devices import Device


def candidates(call: Call, device: Device) -> list[Configuration]:
    """The likeliest winner first."""
    narrow = max(call.chain.sizes) <= 32
    if call.dtype.itemsize == 2:
        rows, warps = (64, 4) if call.order == 1 else (32, 4 if narrow else 8)
    else:
        rows, warps = (32 if narrow or call.order == 1 else 16), 8
    return [Configuration(Tiling(rows, 64, warps, 1, programs=8 // warps))]


def last_resort(call: Call) -> Configuration:
    """Its tiles are too small for wgmma, and fp32 does without tensor cores."""
    return Configuration(Tiling(16, 32, 4, 1, programs=2))
