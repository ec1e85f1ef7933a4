"""One chain in one configuration on one device: tensors in, tensors out."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedmlp.kernels import compat, layout
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.configurations import Configuration
from fusedmlp.kernels.devices import Device
from fusedmlp.kernels.forward import Forward, Output, forward_kernel
from fusedmlp.kernels.gradients import Gradients, Operands
from fusedmlp.kernels.launch import INTEGER, Launch, form_of
from fusedmlp.kernels.streamed import streamed_forward_kernel
from fusedmlp.kernels.table import TableWriter

_MOST_BINDINGS = 1024
_address = Tensor.data_ptr


class Binding(NamedTuple):
    """Where a chain's parameters are, in the form that the forward kernel takes."""

    table_address: int
    arguments: tuple[int, ...]
    table: Tensor | None  # keeps the table alive


def operand(tensor: Tensor) -> Tensor:
    """The tensor itself if a kernel can read it in place, else a copy."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


class Program:
    """Callers see to it that tensors match the chain and the device, and that there are rows."""

    def __init__(self, call: Call, configuration: Configuration, device: Device) -> None:
        self.call, self.configuration, self.device = call, configuration, device
        tiling, split_fp32 = configuration.forward, configuration.split_fp32
        stages, self._places = layout.with_arguments(
            layout.forward_stages(call, tiling.columns, tiling.terms, tiling.layers_per_turn)
        )
        training = layout.training_layout(call) if call.training else None
        self._saved_columns = training.saved_columns if training else 0
        self._inputs, self._outputs = call.chain.sizes[0], call.chain.sizes[-1]
        self._tile, self._index = tiling.rows, device.index
        saved_output = training.saved_output if training else layout.ABSENT
        output = Output(
            self._outputs,
            call.chain.layers[-1].activation,
            saved_output,
            layout.pitch(self._outputs),
        )
        parameters = (call.parameter_dtype,) * len(self._places)
        self._forward = Launch(
            streamed_forward_kernel if call.streamed else forward_kernel,
            (call.input_dtype, call.dtype, call.dtype, torch.int64, parameters, INTEGER),
            (Forward(stages, output), form_of(call, tiling, split_fp32)),
            tiling.warps,
            tiling.stages,
        )
        self.launches = [self._forward]
        uses_table = any(stage.turns > 1 for stage in stages)
        if configuration.backward:
            self._gradients = Gradients(call, output, configuration.backward, split_fp32)
            self._programs = device.multiprocessors * configuration.backward.programs
            self.launches += self._gradients.launches
            uses_table |= self._gradients.uses_table
        self._write_table = TableWriter(len(call.wanted), device) if uses_table else None
        if self._write_table:
            self.launches += self._write_table.launches
        self._bindings: dict[tuple[int, tuple[int, ...]], Binding] = {}

    def for_call(self, call: Call) -> "Program":
        """This program for a call with the same `generic`, that is, with other constants."""
        if call == self.call:
            return self
        twin = Program(call, self.configuration, self.device)
        twin.load()
        return twin

    def load(self) -> None:
        """Compile and load every launch, so that none can fail in backward or in a capture."""
        if self.device.kind == "gpu":
            compat.use_writable_cache()
        with self._on_device():
            for launch in self.launches:
                launch.load(self.device)

    def infer(self, x: Tensor, addresses: tuple[int, ...]) -> Tensor | None:
        """The shortest way to a launch, for parameters that are known to be contiguous.

        None means that this call needs `forward`. Every line here counts at small batches.
        """
        index, stream = self._index, 0
        if index >= 0:
            stream = compat.current_stream(index)
            if compat.current_device() != index:
                return None
            if stream and self._write_table and torch.cuda.is_current_stream_capturing():
                return None
        binding = self._bindings.get((stream, addresses))
        x_address = x.data_ptr()
        if binding is None or x_address % 16 or not x.is_contiguous():
            return None
        *shape, _ = x.shape
        y = x.new_empty((*shape, self._outputs), dtype=self.call.dtype)
        rows = x.numel() // self._inputs
        self._forward(
            -(-rows // self._tile), 1, 1, stream,
            x_address, y.data_ptr(), 0, binding[0], binding[1], rows,
        )  # fmt: skip
        return y

    def forward(
        self, x: Tensor, parameters: Sequence[Tensor], *, remember: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The output, and what backward needs. Without `remember`, no allocation outlives them."""
        with self._on_device():
            x, parameters = operand(x), [operand(parameter) for parameter in parameters]
            rows, stream = x.numel() // self._inputs, self._stream()
            binding = self._bind(tuple(map(_address, parameters)), stream, remember)
            y = x.new_empty((*x.shape[:-1], self._outputs), dtype=self.call.dtype)
            saved = y.new_empty(rows * self._saved_columns)
            buffers = x.data_ptr(), y.data_ptr(), saved.data_ptr(), binding.table_address
            self._forward(-(-rows // self._tile), 1, 1, stream, *buffers, binding.arguments, rows)
        return y, saved

    def backward(
        self,
        x: Tensor,
        parameters: Sequence[Tensor],
        saved: Tensor,
        dy: Tensor,
        *,
        remember: bool = True,
        programs: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The input's gradient (empty unless asked for) and the parameters', flat.

        A check passes few `programs`, so that each meets several tiles of a small input.
        """
        with self._on_device():
            x, saved, dy = operand(x), operand(saved), operand(dy)
            parameters = [operand(parameter) for parameter in parameters]
            addresses, stream = tuple(map(_address, parameters)), self._stream()
            binding = self._bind(addresses, stream, remember)
            rows = x.numel() // self._inputs
            buffers = x.data_ptr(), saved.data_ptr(), binding.table_address
            at = Operands(*buffers, addresses, rows, stream, programs or self._programs)
            dx = x.new_empty(x.shape if self.call.input_gradient else 0)
            return dx, self._gradients(at, dy, dx).to(self.call.parameter_dtype)

    def _bind(self, addresses: tuple[int, ...], stream: int, remember: bool) -> Binding:
        # A table is a function of its addresses, so it cannot go stale. It belongs to the stream
        # that wrote it, and a CUDA graph writes its own, since it may outlive those kept here.
        if stream and self._write_table and torch.cuda.is_current_stream_capturing():
            remember = False
        if remember and (known := self._bindings.get((stream, addresses))):
            return known
        if not all(addresses):
            raise RuntimeError("a parameter has no memory: its storage was freed or is sharded")
        table = self._write_table(addresses, stream) if self._write_table else None
        arguments = tuple(addresses[place] for place in self._places)
        binding = Binding(0 if table is None else table.data_ptr(), arguments, table)
        if remember:
            if len(self._bindings) >= _MOST_BINDINGS:
                self._bindings.clear()
            self._bindings[stream, addresses] = binding
        return binding

    def _stream(self) -> int:
        return compat.current_stream(self._index) if self._index >= 0 else 0

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        if self._index < 0 or compat.current_device() == self._index:
            return contextlib.nullcontext()
        return torch.cuda.device(self._index)
