"""What the kernels' launchers share. Each kernel's own stands beside it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.launch import INTEGER, Launch, Work
from fusedmlp.kernels.planning.specs import CONSTANTS, Arguments, Meta, entry_roles, padded
from fusedmlp.kernels.planning.tilings import Configuration, Tiling

if TYPE_CHECKING:
    from fusedmlp.kernels.ops.pack import Pack

# Partial sums are one row per program, so very deep chains get fewer programs.
_MOST_PARTIAL_BYTES = 2**28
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
        stage=padded(max(call.chain.sizes[1:-1], default=0)) * tiling.staged,
        stages=min(tiling.stages, 2),
    )


def profiler_name(kernel: str) -> Callable[[Any], str]:
    """For `triton.jit(repr=)`, as in fusedmlp_forward_fp16_m128. META is the last constant."""

    def name(specialisation: Any) -> str:
        meta = specialisation.constants["META"]
        kind = f"fp32_as_{meta.planes}" if meta.scaled else meta.dtype.name
        return f"fusedmlp_{kernel}_{kind}_m{meta.block_m}"

    return name


class Binding(NamedTuple):
    """Where a chain's parameters are, in the forms that the kernels take."""

    table_address: int
    arguments: tuple[int, ...]  # the forward kernel's
    entries: tuple[int, ...]
    table: Tensor | None  # keeps the table alive


class Launcher:
    """Every kernel ends in the arguments (table_ptr, arguments, rows, a plan, META)."""

    launch: Launch

    def __init__(self, call: Call, tiling: Tiling, split_fp32: bool) -> None:
        self.call, self.tiling, self.meta = call, tiling, meta_of(call, tiling, split_fp32)
        self.operand_dtype = torch.float16 if self.meta.scaled else call.dtype

    def prepare(
        self,
        kernel: Any,
        pointers: tuple[torch.dtype, ...],
        arguments: Arguments,
        plan: object,
        work: Work | None = None,
    ) -> None:
        roles = [role for layer in self.call.chain.layers for role in entry_roles(layer)]
        kinds = [INTEGER if role == CONSTANTS else self.call.parameter_dtype for role in roles]
        self.entries = tuple(arguments.entries)
        signature = (*pointers, torch.int64, tuple(kinds[each] for each in self.entries), INTEGER)
        options = self.tiling.warps, self.tiling.stages, work
        self.launch = Launch(kernel, signature, (plan, self.meta), *options)


class ForwardLauncher(Launcher):
    """Its kernels take (x_ptr, y_ptr, saved_ptr, workspace_ptr) first."""

    def __init__(
        self,
        kernel: Any,
        call: Call,
        configuration: Configuration,
        plan: Any,
        arguments: Arguments,
        pack: "Pack | None" = None,
    ) -> None:
        super().__init__(call, configuration.forward, configuration.split_fp32)
        self.pack, self._packed = pack, plan.packed if pack else 0
        self._stage = self.meta.planes * self.meta.block_m * self.meta.stage
        # Otherwise there is one program for each tile.
        self._persistent = self.tiling.staged or self.tiling.weights == "resident"
        self.simple = not (pack or self._persistent)
        pointers = (call.input_dtype, call.output_dtype, call.dtype, self.operand_dtype)
        self.prepare(kernel, pointers, arguments, plan, self._work(plan))

    def __call__(
        self,
        x: Tensor,
        y: int,
        saved: int,
        binding: Binding,
        rows: int,
        stream: int,
        programs: int,  # how many it takes to fill the device
    ) -> None:
        programs, workspace = self._grid(rows, programs), 0
        if size := self._packed + programs * self._stage:
            held = x.new_empty(size, dtype=self.operand_dtype)
            workspace = held.data_ptr()
        rest = workspace, binding.table_address, binding.arguments, rows
        if self.pack:
            self.pack.launch(*self.pack.grid, stream, *rest)
        self.launch(programs, 1, 1, stream, x.data_ptr(), y, saved, *rest)

    def _grid(self, rows: int, programs: int) -> int:
        tiles = -(-rows // self.tiling.rows)
        return min(tiles, programs) if self._persistent else tiles

    def _work(self, plan: Any) -> Work:
        size = sum(math.prod(slot.shape) for slot in self.call.chain.parameters)
        size = 2 * self._packed or size * self.call.parameter_dtype.itemsize
        if self.tiling.weights == "resident":
            hidden, each = len(plan.loops) - 1, self.tiling.programs
            return Work(self.tiling.rows, hidden, lambda rows, n: self._grid(rows, n * each) * size)
        layers = 0.0
        for loop in [] if self.call.streamed else plan.loops:
            if loop.iterations > 1:
                chunks = -(-loop.body[0].inputs // self.tiling.block_k)
                layers = 1 / chunks if self._stage else 0.25 if loop.by_quarters else len(loop.body)
        return Work(self.tiling.rows, layers, lambda rows, _: -(-rows // self.tiling.rows) * size)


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
        """[shares of the rows, size], where each share takes `blocks` programs."""
        tiles = -(-at.rows // self.tiling.rows)
        shares = min(tiles, at.programs // blocks, _MOST_PARTIAL_BYTES // (4 * size + 4))
        return like.new_empty((max(1, shares), size))

    def run(self, at: Buffers, grid: tuple[int, int, int], *pointers: int) -> None:
        arguments = tuple([at.entries[each] for each in self.entries])
        self.launch(*grid, at.stream, *pointers, at.table, arguments, at.rows)
