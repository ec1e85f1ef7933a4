"""The tile configurations on offer for higher derivatives. Their one tiling stands in `forward`.

Each is the largest tried whose loop does not spill at widths 32 and 64
(docs/reference/derivatives.md). No GPU has timed them yet.
"""

import torch

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.planning import layerwise
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.higher_order_buffers import fits_jets
from fusedmlp.kernels.planning.tilings import LAYERWISE_LAST_RESORT, Configuration, Tiling, by_layer


def _tiling(rows: int, warps: int, columns: int = 64) -> Tiling:
    """Eight warps take all of a multiprocessor's registers."""
    return Tiling(rows, columns, warps, stages=1, block_k=columns, programs=8 // warps)


def candidates(call: Call, device: Device) -> list[Configuration]:
    """The likeliest winner first."""
    if not layerwise.is_offered(call):
        return _in_one_kernel(call, device)
    first = by_layer(call, device)
    if not fits_jets(call):
        return [first] + [last_resort(call)] * first.split_fp32
    return [first] + [each for each in _in_one_kernel(call, device) if not each.split_fp32]


def _in_one_kernel(call: Call, device: Device) -> list[Configuration]:
    narrow, wide = max(call.chain.sizes) <= 32, max(call.chain.sizes[1:-1], default=0) > 64
    rows = 32 // call.order
    if narrow:
        on_tensor_cores = _tiling(64 if call.order == 1 else 16, 4)
    elif call.order == 1 and call.dtype.itemsize == 2 and device.architecture == 90:
        on_tensor_cores = _tiling(64, 4)
    else:  # wide layers accept a few spills, to read each weight half as often
        on_tensor_cores = _tiling(rows * (1 + wide), 8)
    if call.dtype != torch.float32 or (call.tf32 and call.order == 1):
        return [Configuration(on_tensor_cores)]

    plain = Configuration(_tiling(32 if narrow else rows, 8))
    if call.order == 2:  # splitting four terms takes more instructions than it saves
        return [plain]
    split = Configuration(on_tensor_cores, split_fp32=True)
    # Narrow networks mostly wait for the host, and the plain kernel compiles sooner.
    return [plain, split] if narrow else [split, plain]


def last_resort(call: Call) -> Configuration:
    """Its tiles are too small for wgmma, and fp32 does without tensor cores."""
    if not fits_jets(call):
        return Configuration(LAYERWISE_LAST_RESORT)
    return Configuration(_tiling(16, 4, columns=32))
