"""The launches of a backward pass, and the buffers between them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedmlp.kernels import layout, streamed
from fusedmlp.kernels.backward import Backward, backward_kernel, output_gradient_kernel
from fusedmlp.kernels.chain import IDENTITY, Call
from fusedmlp.kernels.configurations import Tiling
from fusedmlp.kernels.forward import Output
from fusedmlp.kernels.launch import INTEGER, Launch, form_of
from fusedmlp.kernels.weight_gradient import weight_gradient_kernel

# Partial sums are one row per program, so very deep chains get fewer programs.
_MOST_PARTIAL_BYTES = 2**28


@dataclass(frozen=True)
class Operands:
    """Addresses. Every buffer is contiguous and 16-byte aligned."""

    x: int
    saved: int
    table: int
    parameters: tuple[int, ...]  # all of the chain's
    rows: int
    stream: int
    programs: int  # how many it takes to fill the device


class Gradients:
    def __init__(self, call: Call, output: Output, tiling: Tiling, split_fp32: bool) -> None:
        self._call, self._tiling, self._output = call, tiling, output
        self._layout = layout.training_layout(call)
        self._form = form_of(call, tiling, split_fp32)
        self.launches: list[Launch] = []
        self.uses_table = any(segment.turns > 1 for segment in self._layout.segments)
        if output.activation != IDENTITY:
            chunk = min(layout.padded(output.size), 64)
            signature = (call.dtype,) * 3
            self._output_launch = self._add(output_gradient_kernel, signature, output, chunk)
        if call.streamed:
            self._plan_streamed()
        else:
            self._plan_segments()

    def _add(self, kernel: object, pointers: tuple[object, ...], *constants: object) -> Launch:
        signature, tiling = (*pointers, INTEGER), self._tiling
        launch = Launch(kernel, signature, (*constants, self._form), tiling.warps, tiling.stages)
        self.launches.append(launch)
        return launch

    def _plan_streamed(self) -> None:
        call, dtype = self._call, self._call.dtype
        self._stage = layout.streamed_stage(self._layout.segments[0], self._tiling.columns)
        parameters = (call.parameter_dtype,) * len(call.wanted)
        if call.input_gradient:
            kernel = streamed.streamed_input_gradient_kernel
            self._to_input = self._add(kernel, (dtype, dtype, dtype, parameters), self._stage)
        if any(call.wanted):
            kernel = streamed.streamed_parameter_gradient_kernel
            signature = (dtype, dtype, torch.float32, parameters)
            self._to_parameters = self._add(kernel, signature, self._stage)

    def _plan_segments(self) -> None:
        call, dtype, columns = self._call, self._call.dtype, self._tiling.columns
        whole = max(layout.padded(size) for size in call.chain.sizes)
        segments, self._places = layout.with_arguments(
            [
                layout.with_single_tiles(
                    s, *([whole] * 2 if s.on_chip else [columns, min(self._tiling.terms, 64)])
                )
                for s in self._layout.segments
            ]
        )
        self._on_chip = sum(s.gradient_stride * s.turns for s in segments if s.on_chip)
        self._walk = None
        if any(segment.on_chip or segment.passes for segment in segments):
            plan = Backward(
                segments, max(1, self._layout.scratch_columns), layout.pitch(self._on_chip)
            )
            parameters = (call.parameter_dtype,) * len(self._places)
            signature = (*[dtype] * 5, torch.float32, torch.int64, parameters)
            self._walk = self._add(backward_kernel, signature, plan)
        self._large = []
        for segment in segments:
            if segment.gradient_stride and not segment.on_chip:
                blocked = layout.with_single_tiles(segment, columns, columns)
                launch = self._add(weight_gradient_kernel, (dtype, dtype, torch.float32), blocked)
                self._large.append((blocked, launch))

    def __call__(self, at: Operands, dy: Tensor, dx: Tensor) -> Tensor:
        """Fill `dx`, and return the flat fp32 gradient that `Training.gradients` describes."""
        tiles = -(-at.rows // self._tiling.rows)
        if self._output.activation != IDENTITY:
            given, dy = dy, dy.new_empty(dy.shape)
            kept = self._column(at.saved, self._output.saved, at)
            self._output_launch(
                tiles, 1, 1, at.stream, given.data_ptr(), kept, dy.data_ptr(), at.rows
            )
        flat = dy.new_empty(sum(size for _, size in self._layout.gradients), dtype=torch.float32)
        if self._call.streamed:
            self._run_streamed(at, tiles, dy.data_ptr(), dx.data_ptr(), flat)
        else:
            self._run_segments(at, dy.data_ptr(), dx.data_ptr(), flat)
        return flat

    def _column(self, buffer: int, column: int, at: Operands) -> int:
        return buffer + column * at.rows * self._call.dtype.itemsize

    def _partials(self, flat: Tensor, size: int, at: Operands, blocks: int = 1) -> Tensor:
        tiles = -(-at.rows // self._tiling.rows)
        shares = min(tiles, -(-at.programs // blocks), _MOST_PARTIAL_BYTES // (4 * size + 4))
        return flat.new_empty((max(1, shares), size))

    def _run_streamed(self, at: Operands, tiles: int, dy: int, dx: int, flat: Tensor) -> None:
        if self._call.input_gradient:
            self._to_input(tiles, 1, 1, at.stream, at.x, dy, dx, at.parameters, at.rows)
        if len(flat):
            chunks = -(-self._call.chain.sizes[1] // self._tiling.columns)
            partials = self._partials(flat, len(flat), at, chunks)
            arguments = at.x, dy, partials.data_ptr(), at.parameters, at.rows
            self._to_parameters(chunks, len(partials), 1, at.stream, *arguments)
            torch.sum(partials, 0, out=flat)

    def _run_segments(self, at: Operands, dy: int, dx: int, flat: Tensor) -> None:
        scratch = flat.new_empty(at.rows * self._layout.scratch_columns, dtype=self._call.dtype)
        done = self._on_chip
        if self._walk:
            partials = self._partials(flat, layout.pitch(done), at)
            buffers = at.x, dy, dx, at.saved, scratch.data_ptr(), partials.data_ptr(), at.table
            parameters = tuple(at.parameters[place] for place in self._places)
            self._walk(len(partials), 1, 1, at.stream, *buffers, parameters, at.rows)
            if done:
                torch.sum(partials[:, :done], 0, out=flat[:done])
        for segment, launch in self._large:
            step, size = segment.steps[0], segment.gradient_stride * segment.turns
            blocks = -(-step.inputs // step.input_tiles[0][1])
            blocks *= -(-step.outputs // step.output_tiles[0][1])
            partials = self._partials(flat, size, at, blocks * segment.turns)
            kept = at.x if segment.first else self._column(at.saved, step.saved, at)
            dz = dy
            if not segment.last:
                dz = self._column(
                    scratch.data_ptr(), segment.reads % self._layout.scratch_columns, at
                )
            grid = blocks, len(partials), segment.turns
            launch(*grid, at.stream, kept, dz, partials.data_ptr(), at.rows)
            torch.sum(partials, 0, out=flat[done : done + size])
            done += size
