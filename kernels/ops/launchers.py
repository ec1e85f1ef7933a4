"""What the kernels' launchers share. Each kernel's own stands beside it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import OPERANDS, Call
from fusedmlp.kernels.launch import INTEGER, Launch, Work
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.specs import CONSTANTS, Meta, entries_in, padded, with_arguments
from fusedmlp.kernels.planning.tilings import Configuration, Tiling

if TYPE_CHECKING:
    from fusedmlp.kernels.ops.pack import Pack

# Partial sums are one row per program, so very deep chains get fewer programs.
_MOST_PARTIAL_BYTES = 2**28
_MOST = 448  # entries in one launch, which takes 4 KB of arguments
_TRITON_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def meta_of(call: Call, tiling: Tiling, split_fp32: bool) -> Meta:
    scaled = call.tf32 or split_fp32
    return Meta(
        tiling.rows,
        tiling.block_k,
        _TRITON_DTYPES[call.dtype],
        _TRITON_DTYPES[call.parameter_dtype],
        tl.float16 if scaled else _TRITON_DTYPES[call.dtype],
        _TRITON_DTYPES[call.skip_dtype],
        scaled,
        planes=1 + split_fp32,
        stage_width=padded(max(call.chain.sizes[1:-1], default=0)) * tiling.staged,
        num_stages=min(tiling.stages, 2),
        members=call.chain.members or 1,
        chained=call.order > 0 and not tiling.layerwise,
    )


def profiler_name(kernel: str) -> Callable[[Any], str]:
    """For `triton.jit(repr=)`, as in fusedmlp_forward_fp16_m128. META is the last constant."""

    def name(specialisation: Any) -> str:
        meta = specialisation.constants["META"]
        kind = f"fp32_as_{meta.planes}" if meta.scaled else meta.dtype.name
        return f"fusedmlp_{kernel}_{kind}_m{meta.block_m}"

    return name


@triton.jit(repr=lambda _: "fusedmlp_table")
def table_kernel(table_ptr: tl.tensor, addresses: tl.tuple) -> None:
    for i in tl.static_range(len(addresses)):
        tl.store(table_ptr + i, addresses[i])


class TableWriter:
    """Writes the table of addresses through which a loop over layers reads the live weights.

    A copy from the host would synchronise, and could not be captured in a CUDA graph.
    """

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


class Binding(NamedTuple):
    """Where a chain's parameters are, in the forms that the kernels take."""

    table_address: int
    arguments: tuple[int, ...]  # the forward kernel's
    entries: tuple[int, ...]
    table: Tensor | None  # keeps the table alive


class Launcher:
    """Every kernel ends in the arguments (table_ptr, arguments, rows, a spec, META)."""

    launch: Launch
    pack: "Pack | None" = None  # runs first
    entries: Sequence[int]  # those that it takes as arguments

    def __init__(self, call: Call, tiling: Tiling, split_fp32: bool) -> None:
        self.call, self.tiling, self.meta = call, tiling, meta_of(call, tiling, split_fp32)
        self.members = self.meta.members
        self.operand_dtype = torch.float16 if self.meta.scaled else call.dtype

    def tiles(self, rows: int) -> int:
        """Of one member."""
        return -(-rows // (self.tiling.rows * self.members))

    def prepare(
        self,
        kernel: Any,
        leading: tuple[Any, ...],  # the signature, up to table_ptr
        spec: object,
        work: Work | None = None,
        entries: Sequence[int] | None = None,  # its arguments, if the spec is numbered for them
    ) -> None:
        spec, self.entries = with_arguments(spec) if entries is None else (spec, entries)
        roles, dtype = entries_in(self.call.chain.layers), self.call.parameter_dtype
        others = {CONSTANTS: INTEGER, **dict.fromkeys(OPERANDS, self.call.dtype)}
        arguments = tuple(others.get(roles[each], dtype) for each in self.entries)
        signature, tiling = (*leading, torch.int64, arguments, INTEGER), self.tiling
        self.launch = Launch(
            kernel, signature, (spec, self.meta), tiling.warps, tiling.stages, work
        )


class Buffers(NamedTuple):
    """Of one backward pass, as addresses. Every buffer is contiguous and 16-byte aligned."""

    x: int
    given: int  # the output's gradient
    dy: int  # the gradient of the last Linear's result: `given`, if nothing follows that Linear
    dx: int
    saved: int
    scratch: int
    table: int
    entries: tuple[int, ...]  # all of the chain's
    rows: int
    stream: int
    programs: int  # how many it takes to fill the device


class BackwardLauncher(Launcher):
    size = 0  # elements of the flat gradient that it fills

    def __init__(self, call: Call, configuration: Configuration, most_rows: int = 256) -> None:
        tiling = configuration.backward
        assert tiling
        super().__init__(
            call, replace(tiling, rows=min(tiling.rows, most_rows)), configuration.split_fp32
        )

    def __call__(self, at: Buffers, gradients: Tensor) -> None:
        raise NotImplementedError

    def partials(self, at: Buffers, like: Tensor, size: int, blocks: int = 1) -> Tensor:
        return like.new_empty(self.shares(at, size, blocks), size)

    def shares(self, at: Buffers, size: int, blocks: int = 1) -> int:
        """Of the rows. Each sums `size` elements, and takes `blocks` programs for each member."""
        if at.rows <= self.tiling.rows:
            return 1
        tiles, blocks = self.tiles(at.rows), blocks * self.members
        return min(tiles, at.programs // blocks, _MOST_PARTIAL_BYTES // (4 * size + 4)) or 1

    def run(self, at: Buffers, grid: tuple[int, int, int], *pointers: int) -> None:
        arguments = tuple(map(at.entries.__getitem__, self.entries))
        self.launch(*grid, at.stream, *pointers, at.table, arguments, at.rows)
