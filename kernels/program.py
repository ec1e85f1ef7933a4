"""One call in one configuration on one device: tensors in, tensors out."""

import contextlib
import copy
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.compat import empty, empty_rows
from fusedmlp.kernels.launch import Guard, Launch, compile_together
from fusedmlp.kernels.ops import streamed
from fusedmlp.kernels.ops.backward import Backward
from fusedmlp.kernels.ops.few_rows import FewRows
from fusedmlp.kernels.ops.forward import ForwardLauncher, forward_kernel, resident_kernel
from fusedmlp.kernels.ops.launchers import (
    BackwardLauncher,
    Binding,
    Buffers,
    TableWriter,
)
from fusedmlp.kernels.ops.output_gradient import OutputGradient
from fusedmlp.kernels.ops.weight_gradient import WeightGradient
from fusedmlp.kernels.planning import buffers, layerwise
from fusedmlp.kernels.planning.buffers import segmented, training_layout
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.specs import CONSTANTS, entries_in, entry_roles
from fusedmlp.kernels.planning.tilings import FEW_ROWS, Configuration

_MOST_BINDINGS = 1024
_address, _is_contiguous = Tensor.data_ptr, Tensor.is_contiguous
_ALREADY_THERE = contextlib.nullcontext()


def operand(tensor: Tensor) -> Tensor:
    """The tensor itself if a kernel can read it in place, else a copy."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def entries_of(call: Call, addresses: Sequence[int]) -> tuple[int, ...]:
    """The parameters' addresses, with the bits of the activations' constants among them."""
    if not all(addresses):
        raise RuntimeError("a parameter has no memory: its storage was freed or is sharded")
    given = iter(addresses)
    return tuple(
        struct.unpack("<q", struct.pack("<2f", layer.activation.a, layer.activation.b))[0]
        if role == CONSTANTS
        else next(given)
        for layer in call.chain.layers
        for role in entry_roles(layer)
    )


def _forward_launcher(call: Call, configuration: Configuration) -> ForwardLauncher:
    if configuration == FEW_ROWS:
        return FewRows(call, configuration, buffers.forward_plan(call, configuration))
    if call.streamed:
        kernel = streamed.streamed_forward_kernel
        spec = buffers.streamed_spec(call, configuration.forward.columns)
    elif configuration.forward.weights == "resident":
        kernel, spec = resident_kernel, buffers.resident_spec(call)
    else:
        kernel, spec = forward_kernel, buffers.forward_plan(call, configuration)
    return ForwardLauncher(kernel, call, configuration, spec)


def _backward_launchers(call: Call, configuration: Configuration) -> list[BackwardLauncher]:
    """In the flat gradient's order. They run in that order too, but OutputGradient first."""
    training, found = training_layout(call), list[BackwardLauncher]()
    if call.streamed and call.input_gradient:
        found.append(streamed.StreamedInputGradient(call, configuration))
    if call.streamed and training.held:
        found.append(streamed.StreamedParameterGradient(call, configuration))
    if not call.streamed and any(each.on_chip or each.passes for each in training.segments):
        found.append(Backward(call, configuration))
    for loop in training.loops:
        large = [each for each in loop.body if not each.on_chip and each.linears[0].gradient_size]
        found += [WeightGradient(call, configuration, each, loop.iterations) for each in large]
    if training.boundaries[-1].saved_columns:
        found.append(OutputGradient(call, configuration))
    return found


class Program:
    """Callers see to it that tensors match the call and the device, and that there are rows."""

    def __init__(self, call: Call, configuration: Configuration, device: Device) -> None:
        self.call, self.configuration, self.device = call, configuration, device
        self._inputs, self._outputs = call.chain.sizes[0], call.chain.sizes[-1]
        self._tile, self._index = configuration.forward.rows, device.index
        self._output_dtype = call.output_dtype
        self._operands = [(at, call.chain.parameters[at].shape[1]) for at in call.chain.operands]
        self._forward_programs = device.multiprocessors * configuration.forward.programs
        self._bindings: dict[tuple[int, tuple[int, ...]], Binding] = {}
        self._write_table: TableWriter | None = None
        self._arguments: Sequence[int] = ()  # the entries that the forward kernel takes
        self._layout: object = None  # of the saved buffer, if the call's programs differ in it
        self.launches = self._prepare(call, configuration, device)

    def _prepare(self, call: Call, configuration: Configuration, device: Device) -> list[Launch]:
        planned = segmented(call.generic, device)
        self._forward = _forward_launcher(planned, configuration)
        self._arguments = self._forward.entries
        self._launch = self._forward.launch if self._forward.simple else None
        self._backward: list[BackwardLauncher] = []
        self._saved_columns = 0
        if configuration.backward:
            self._backward = _backward_launchers(planned, configuration)
            self._training = training_layout(planned)
            self._saved_columns = training_layout(call.generic).saved_columns
            if layerwise.is_offered(call):
                own = self._training.boundaries
                self._layout = tuple((x.saved, x.saved_sum, x.saved_result) for x in own)
            self._programs = device.multiprocessors * configuration.backward.programs
        self._sizes = [each.size for each in self._backward]
        self._flat_shape = (sum(self._sizes),)
        self._ends_in_linear = not any(isinstance(x, OutputGradient) for x in self._backward)
        launchers = [self._forward, *self._backward]
        launches = [x.launch for x in (*launchers, *(each.pack for each in launchers)) if x]

        entries = len(entries_in(call.chain.layers))
        loops = self._training.loops if self._backward else ()
        if len(self._arguments) < entries or any(x.iterations > 1 for x in loops):
            self._write_table = TableWriter(entries, device)
            launches += self._write_table.launches
        return launches

    def for_call(self, call: Call) -> "Program":
        """This program for a call with the same `generic`, that is, with other constants."""
        if call == self.call:
            return self
        twin = copy.copy(self)
        twin.call, twin._bindings = call, {}
        return twin

    def load(self, guard: Guard = contextlib.nullcontext) -> None:
        """Compile and load every launch, so that none can fail in backward or in a capture."""
        with self._on_device():
            if self.device.kind == "gpu":
                compat.use_writable_cache()
                compile_together(self.launches, self.device, guard)
            for launch in self.launches:
                with guard(launch):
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
            if stream and torch.cuda.is_current_stream_capturing():
                return None
        binding = self._bindings.get((stream, addresses))
        x_address = x.data_ptr()
        if binding is None or x_address % 16 or not x.is_contiguous():
            return None
        rows = x.numel() // self._inputs
        y = empty_rows(x, rows, self._outputs, self._output_dtype)
        if self._launch:
            self._launch(
                -(-rows // self._tile), 1, 1, stream,
                x_address, y.data_ptr(), 0, 0, binding[0], binding[1], rows,
            )  # fmt: skip
        else:
            self._forward(x, y.data_ptr(), 0, binding, rows, stream, self._forward_programs)
        return y

    def forward(
        self,
        x: Tensor,
        parameters: Sequence[Tensor],
        *,
        remember: bool = True,
        programs: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The output, and what backward needs. Without `remember`, no allocation outlives them.

        A check passes few `programs`, so that each meets several tiles of a small input.
        """
        if self._index >= 0 and compat.current_device() != self._index:
            with self._on_device():
                return self.forward(x, parameters, remember=remember, programs=programs)
        x, rows = operand(x), x.numel() // self._inputs
        stream, binding, parameters = self._bound(x, parameters, remember)
        y = empty_rows(x, rows, self._outputs, self._output_dtype)
        saved = empty(x, (rows * self._saved_columns,), (1,), self.call.dtype)
        if self._launch:
            self._launch(
                -(-rows // self._tile), 1, 1, stream,
                x.data_ptr(), y.data_ptr(), saved.data_ptr(), 0, binding[0], binding[1], rows,
            )  # fmt: skip
        else:
            programs = programs or self._forward_programs
            self._forward(x, y.data_ptr(), saved.data_ptr(), binding, rows, stream, programs)
        return y, self._marked(saved) if self._layout else saved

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
    ) -> tuple[Tensor | None, Tensor]:
        """The input's gradient, if it is asked for, and the parameters', flat.

        That one is in the parameters' dtype or, without `rounded`, in fp32. If operands have
        gradients, the first result is the scratch buffer that holds them, followed by the input's.
        """
        if self._index >= 0 and compat.current_device() != self._index:
            with self._on_device():
                return self.backward(
                    x, parameters, saved, dy, remember=remember, programs=programs, rounded=rounded
                )
        if self._layout:
            saved = self.readable(saved, x, parameters)
        call, rows = self.call, x.numel() // self._inputs
        x, saved, given = operand(x), operand(saved), operand(dy)
        stream, binding, parameters = self._bound(x, parameters, remember)
        dy = given if self._ends_in_linear else saved.new_empty(given.shape)
        size = rows * self._training.scratch_columns
        first: Tensor | None = None
        if self._training.operands:
            first = scratch = saved.new_empty(size + x.numel())
            dx = scratch[size:].data_ptr()
        else:
            scratch, dx = empty(x, (size,), (1,), call.dtype), 0
            if call.input_gradient:
                first = empty_rows(x, rows, self._inputs, x.dtype)
                dx = first.data_ptr()
        flat = empty(x, self._flat_shape, (1,), torch.float32)
        at = Buffers(
            x.data_ptr(), given.data_ptr(), dy.data_ptr(), dx, saved.data_ptr(),
            scratch.data_ptr(), binding.table_address, binding.entries, rows, stream,
            programs or self._programs,
        )  # fmt: skip
        if len(self._backward) == 1:
            self._backward[0](at, flat)
        else:
            steps = list(zip(self._backward, flat.split_with_sizes(self._sizes), strict=True))
            for launcher, part in steps if self._ends_in_linear else [steps[-1], *steps[:-1]]:
                launcher(at, part)
        dtype = call.parameter_dtype
        return first, flat.to(dtype) if rounded and dtype is not torch.float32 else flat

    def _bound(
        self, x: Tensor, parameters: Sequence[Tensor], remember: bool
    ) -> tuple[int, Binding, Sequence[Tensor]]:
        """The stream, and a binding with its tensors, which must be held until the launch."""
        stream = compat.current_stream(self._index) if self._index >= 0 else 0
        # A table is a function of its addresses, so it cannot go stale. It belongs to the stream
        # that wrote it, and a CUDA graph writes its own, since it may outlive those kept here.
        if stream and self._write_table and torch.cuda.is_current_stream_capturing():
            remember = False
        known = self._bindings if remember else {}
        if self._operands or not all(map(_is_contiguous, parameters)):
            parameters = self._laid_out(x, parameters)
        addresses = tuple(map(_address, parameters))
        if binding := known.get((stream, addresses)):
            return stream, binding, parameters
        if math.gcd(*addresses) % 16:  # so no such addresses are ever known
            return self._bound(x, self._laid_out(x, parameters), remember)
        if len(known) >= _MOST_BINDINGS:
            known.clear()
        binding = known[stream, addresses] = self._bind(addresses, stream)
        return stream, binding, parameters

    def _laid_out(self, x: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Contiguous and aligned, and each operand with a row for every row of `x`."""
        if self._operands:
            parameters = list(parameters)
            for at, width in self._operands:
                parameters[at] = parameters[at].expand(*x.shape[:-1], width)
        return [operand(parameter) for parameter in parameters]

    def readable(self, saved: Tensor, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """`saved` if it is known to be in this program's layout, or else the forward pass again.

        A checkpoint or a compiled graph can switch to plain fp32 between the two passes.
        """
        return saved if self.reads(saved) else self.forward(x, parameters, remember=False)[1]

    def reads(self, saved: Tensor) -> bool:
        return getattr(saved.untyped_storage(), "fusedmlp_layout", None) == self._layout

    def _marked(self, saved: Tensor) -> Tensor:
        saved.untyped_storage().fusedmlp_layout = self._layout  # type: ignore[attr-defined]
        return saved

    def _bind(self, addresses: tuple[int, ...], stream: int) -> Binding:
        entries = entries_of(self.call, addresses)
        table = self._write_table(entries, stream) if self._write_table else None
        arguments = tuple(entries[each] for each in self._arguments)
        return Binding(0 if table is None else table.data_ptr(), arguments, entries, table)

    def _stream(self) -> int:
        return compat.current_stream(self._index) if self._index >= 0 else 0

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        if self._index < 0 or compat.current_device() == self._index:
            return _ALREADY_THERE
        return torch.cuda.device(self._index)
