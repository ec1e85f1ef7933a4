"""Programs with one launch for each layer (planning/layerwise_passes.py)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.compat import empty, empty_rows
from fusedmlp.kernels.launch import INTEGER, Launch, Work
from fusedmlp.kernels.ops import layerwise as kernels
from fusedmlp.kernels.ops.launchers import meta_of
from fusedmlp.kernels.planning.buffers import training_layout
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.layerwise_passes import Argument, Pass, Planner, Run
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.kernels.program import Program, entries_of, operand

_LONGEST_SHARE = 2**16  # rows. Tensor cores truncate, so a much longer sum would drift
# Up to so many rows, the host's time for a sum of shares outweighs what they save. Not measured.
_ONE_SHARE = 256


class LayerwiseProgram(Program):
    def _prepare(self, call: Call, configuration: Configuration, device: Device) -> list[Launch]:
        planner = Planner(call.generic, configuration, device)
        self._layout = "layerwise", planner.scaled, planner.planes
        self._gradient_size, self._bend_columns = planner.gradient_size, planner.curvatures[-1]
        self._saved_columns = training_layout(call.generic).saved_columns if call.training else 0
        self._training, self._members = planner.scratch, planner.members
        self._passes = self._plan(planner)
        self._launches: dict[str, list[Launch]] = {}
        distinct: dict[str, Launch] = {}
        for name, own in self._passes.items():
            launches = [_launch_of(run, call.generic, configuration) for run in own.runs]
            self._launches[name] = [distinct.setdefault(each.recipe, each) for each in launches]
        return list(distinct.values())

    def _plan(self, planner: Planner) -> dict[str, Pass]:
        if not self.call.training:
            return {"forward": planner.forward()}
        return {"forward": planner.forward(), "backward": planner.backward()}

    def infer(self, x: Tensor, addresses: tuple[int, ...]) -> None:
        """Beside a launch for each layer, a shorter way would save little."""

    def forward(
        self,
        x: Tensor,
        parameters: Sequence[Tensor],
        *,
        remember: bool = True,
        programs: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        y = empty_rows(x, x.numel() // self._inputs, self._outputs, self._output_dtype)
        saved = self._columns(x, self._saved_columns)
        self._run("forward", parameters, programs, x=x, y=y, saved=saved)
        return y, self._marked(saved)

    def backward(
        self,
        x: Tensor,
        parameters: Sequence[Tensor],
        saved: Tensor,
        dy: Tensor,
        *,
        remember: bool = True,
        programs: int | None = None,
        rounded: bool = True,
    ) -> tuple[Tensor, Tensor]:
        saved = self.readable(saved, x, parameters)
        size = x.numel() // self._inputs * self._training.scratch_columns
        if self._training.operands:
            first = scratch = x.new_empty(size + x.numel())
            dx = scratch[size:]
        else:
            first = dx = x.new_empty(x.shape if self.call.input_gradient else 0)
            scratch = x.new_empty(size)
        flat = x.new_empty(self._gradient_size, dtype=torch.float32)
        self._run(
            "backward", parameters, programs, flat, x=x, saved=saved, dy=dy, dx=dx, scratch=scratch
        )
        return first, flat.to(self.call.parameter_dtype) if rounded else flat

    def _columns(self, x: Tensor, columns: int) -> Tensor:
        return empty(x, (x.numel() // self._inputs * columns,), (1,), self.call.dtype)

    def _run(
        self,
        name: str,
        parameters: Sequence[Tensor],
        programs: int | None,
        flat: Tensor | None = None,  # without it, no parameter's gradient is computed
        **given: Tensor,
    ) -> None:
        own, x, members = self._passes[name], given["x"], self._members
        rows, programs = x.numel() // self._inputs, programs or self.device.multiprocessors
        with self._on_device():
            tensors = {key: operand(each) for key, each in given.items()}
            for key, (columns, more) in own.scratch.items():
                tensors[key] = empty(x, (rows * columns + more,), (1,), self.call.dtype)
            parameters = self._laid_out(x, parameters)
            entries = entries_of(self.call, [each.data_ptr() for each in parameters])
            bases: dict[str | int, int] = {"": 0, **dict(enumerate(entries))}
            bases |= {key: each.data_ptr() for key, each in tensors.items()}
            stream, flat_at = self._stream(), 0 if flat is None else flat.data_ptr()

            for run, launch in zip(own.runs, self._launches[name], strict=True):
                if flat is None and run.kernel == "layer_weight_gradient":
                    continue
                shares = _shares(run, rows // members, programs // members)
                direct = flat_at and shares == 1  # its sums are the gradients
                for buffer, start, size in run.sums:
                    if not direct:
                        tensors[buffer] = empty(x, (shares, size), (size, 1), torch.float32)
                    bases[buffer] = flat_at + 4 * start if direct else tensors[buffer].data_ptr()
                arguments = [
                    bases[one[0]] + rows * one[2] + one[3]
                    if type(one) is Argument
                    else tuple([bases[at[0]] + rows * at[2] + at[3] for at in one])
                    for one in run.arguments
                ]
                grid = (run.blocks, shares) if run.blocks else (shares, 1)
                launch(*grid, members, stream, *arguments, rows)
                if flat is not None and not direct:
                    for buffer, start, size in run.sums:
                        torch.sum(tensors[buffer], 0, out=flat[start : start + size])
            if flat is not None:
                for buffer, start, size in own.sums:
                    out = flat[start : start + size].view(members, -1)
                    values = tensors[buffer].view(members, -1, size // members)
                    torch.sum(values, 1, dtype=torch.float32, out=out)


class LayerwiseDerivatives(LayerwiseProgram):
    """For a loss on first derivatives, in PyTorch's six products for each layer.

    Those are one each of `forward` and `gradient`, and two each of `tangent` and `finish`.
    """

    directions = (0, 1)

    def _plan(self, planner: Planner) -> dict[str, Pass]:
        return {
            "forward": planner.forward(),
            "gradient": planner.backward("keep"),
            "tangent": planner.tangent(),
            "finish": planner.backward("add"),
        }

    def gradient(
        self, x: Tensor, parameters: Sequence[Tensor], saved: Tensor, dy: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The input's gradient, and what `tangent` needs. Here and below `saved` is `readable`."""
        dx, kept = x.new_empty(x.shape), self._columns(x, self._passes["gradient"].kept_columns)
        self._run("gradient", parameters, None, x=x, saved=saved, dy=dy, dx=dx, kept=kept)
        return dx, kept

    def tangent(
        self,
        tensors: Sequence[Tensor],
        parameters: Sequence[Tensor],
        saved: Tensor,
        kept: Tensor,
        learning: bool,
        programs: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`tensors` is (x, dy, the gradient of dx).

        Returns the gradients of dy, of the pre-activations (for `finish`) and of the parameters.
        """
        x, dy, direction = tensors
        y, bends = dy.new_empty(dy.shape), self._columns(x, self._bend_columns)
        flat = x.new_zeros(self._gradient_size, dtype=torch.float32) if learning else None
        self._run(
            "tangent", parameters, programs, flat,
            x=x, dy=dy, direction=direction, saved=saved, kept=kept, y=y, bends=bends,
        )  # fmt: skip
        return y, bends, flat

    def finish(
        self,
        tensors: Sequence[Tensor],
        parameters: Sequence[Tensor],
        saved: Tensor,
        bends: Tensor,
        learning: bool,
        programs: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """An ordinary backward pass for (x, dy), which adds `bends` on its way."""
        x, dy = tensors
        dx = x.new_empty(x.shape)
        flat = x.new_empty(self._gradient_size, dtype=torch.float32) if learning else None
        self._run("finish", parameters, programs, flat, x=x, saved=saved, dy=dy, dx=dx, bends=bends)
        return dx, flat

    def pull(
        self,
        tensors: Sequence[Tensor],
        parameters: Sequence[Tensor],
        asked: Sequence[bool],
        programs: int | None = None,
    ) -> list[Tensor | None]:
        """As `DerivativeProgram.pull`, with nothing kept from earlier passes."""
        (x, dy, *direction), learning = tensors, asked[-1]
        y, saved = self.forward(x, parameters)
        if direction:
            d_direction, kept = self.gradient(x, parameters, saved, dy)
            y, bends, early = self.tangent(tensors, parameters, saved, kept, learning, programs)
            dy, rest = torch.zeros_like(y), [d_direction]
        else:
            bends, early, rest = self._columns(x, self._bend_columns).zero_(), None, []
        dx, flat = self.finish((x, dy), parameters, saved, bends, learning, programs)
        found = [each if own else None for each, own in zip((dx, y, *rest), asked, strict=False)]
        return [*found, flat if flat is None or early is None else flat + early]


def _shares(run: Run, rows: int, programs: int) -> int:
    if run.kernel == "split_weights" or (run.sums and run.blocks and rows <= _ONE_SHARE):
        return 1
    tiles = -(-rows // run.tiling.rows)
    if not run.tiling.programs:
        return tiles
    filling = programs * run.tiling.programs // max(1, run.blocks)
    return min(tiles, max(filling, -(-rows // _LONGEST_SHARE)))


def _launch_of(run: Run, call: Call, configuration: Configuration) -> Launch:
    def kinds(argument: Any) -> Any:
        return argument.kind if type(argument) is Argument else tuple(map(kinds, argument))

    meta, tiling = meta_of(call, run.tiling, configuration.split_fp32), run.tiling
    if not run.kernel.startswith("steps"):  # or chains with and without skips would not share it
        meta = replace(meta, skip_dtype=meta.dtype)
    kernel, signature = getattr(kernels, f"{run.kernel}_kernel"), (*kinds(run.arguments), INTEGER)
    unscaled = [replace(meta, scaled=False)] if run.kernel == "steps_backward" else []
    constants = run.spec, *unscaled, meta
    return Launch(kernel, signature, constants, tiling.warps, tiling.stages, _work(run, call))


def _work(run: Run, call: Call) -> Work | None:
    """Of a hidden layer. An iteration takes one block of the result over a part of the sum."""
    if not 0 < run.layer < len(call.chain.layers) - 1 or run.spec.source != "operand":
        return None
    layer, tiling = call.chain.layers[run.layer], run.tiling
    if run.kernel == "layer_weight_gradient":
        return Work(tiling.rows, 1 / run.blocks, lambda *_: 0)
    size = sum(x.inputs * x.outputs for x in call.chain.layers) * call.dtype.itemsize
    iterations = run.blocks * -(-layer.inputs // tiling.block_k)
    return Work(tiling.rows, 1 / iterations, lambda rows, _: -(-rows // tiling.rows) * size)
