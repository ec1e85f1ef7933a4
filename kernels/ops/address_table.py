"""Tables of addresses, through which a loop over layers reads the live weights.

A kernel writes the table from its own arguments. A copy from the host would synchronise, and
could not be captured in a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.launch import INTEGER, Launch
from fusedmlp.kernels.planning.devices import Device

_MOST = 448  # a launch takes 4 KB of arguments


@triton.jit(repr=lambda _: "fusedmlp_table")
def table_kernel(table_ptr: tl.tensor, addresses: tl.tuple) -> None:
    for i in tl.static_range(len(addresses)):
        tl.store(table_ptr + i, addresses[i])


class TableWriter:
    def __init__(self, entries: int, device: Device) -> None:
        self._device = device.tensors
        self.launches = [
            Launch(table_kernel, (torch.int64, (INTEGER,) * min(_MOST, entries - first)), (), 1, 1)
            for first in range(0, entries, _MOST)
        ]

    def __call__(self, addresses: tuple[int, ...], stream: int) -> Tensor:
        table = torch.empty(len(addresses), dtype=torch.int64, device=self._device)
        for first, launch in zip(range(0, len(addresses), _MOST), self.launches, strict=True):
            launch(1, 1, 1, stream, table.data_ptr() + 8 * first, addresses[first : first + _MOST])
        return table
