"""One call of a module in eager code: its encoding, and then its network."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.dispatch import reports
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.plans import programs_for
from fusedmlp.dispatch.site import Site
from fusedmlp.errors import Refusal
from fusedmlp.execution.encodings import encode
from fusedmlp.kernels.chain import Chain
from fusedmlp.kernels.encodings import Layout
from fusedmlp.tcnn.autograd import Encoded, Gate, Job
from fusedmlp.tcnn.dispatch import Kernels
from fusedmlp.tcnn.scaling import LossScale

_NO_ROWS = Refusal("there are no rows")


class Runner:
    """All that follows from a module's configuration."""

    def __init__(self, layout: Layout, chain: Chain | None, outputs: int | None) -> None:
        self.layout, self.chain = layout, chain
        self.matrices = layout.parts[0].first_parameter  # values
        self.size = self.matrices + sum(part.parameters for part in layout.parts)
        self.description = json.dumps([layout, self.size])  # for operators, which take no records
        self._in_tables = [
            part._replace(first_parameter=part.first_parameter - self.matrices)
            for part in layout.parts
        ]
        self._site = Site(chain) if chain else None
        self._shapes = [(x.outputs, x.inputs) for x in chain.layers] if chain else []
        if outputs:  # the rows that pad the last matrix are never read
            self._shapes[-1] = outputs, self._shapes[-1][1]
        self._sizes = [rows * columns for rows, columns in self._shapes]
        self._sizes.append(self.matrices - sum(self._sizes))

    def __call__(self, x: Tensor, params: Tensor, dtype: torch.dtype, loss_scale: float) -> Tensor:
        """Both tensors are fp32, on one device."""
        unusual = compat.observer()
        if not (unusual or (compat.is_plain(x) and compat.is_plain(params))):
            unusual = "the input or a parameter is no ordinary tensor"
        inner = self.inner_dtype(x, dtype, plain=bool(unusual))
        scale = LossScale(loss_scale if self._site and inner == torch.float16 else 1)
        kernels = Refusal(unusual) if unusual else self._kernels(x, params, inner)
        if reports.listening():
            self._note(kernels, x, params)

        matrices, learning = params, torch.is_grad_enabled() and params.requires_grad
        if isinstance(kernels, Refusal) or kernels.programs.device.kind == "absent":
            tables = params
            if 0 < self.matrices < self.size:  # two slices would each get a whole gradient
                matrices, tables = params.split([self.matrices, self.size - self.matrices])
            y = scale.enter(encode(self._in_tables, x, tables)).to(inner)
        elif learning and (self.size > self.matrices or not self.size):  # DDP waits for any params
            gate = Gate.of(params, self.matrices)
            y = Encoded.apply(Job(kernels, gate, scale), scale.enter(x), gate.params)
            matrices = gate.matrices
        elif x.requires_grad and torch.is_grad_enabled():
            y = Encoded.apply(Job(kernels, None, scale), scale.enter(x), params.detach())
        else:
            y = kernels.features((x, params))
        if self._site is None:
            return y.to(dtype)
        matrices = matrices[: self.matrices] if len(matrices) > self.matrices else matrices
        return scale.leave(self.network(self._site.run, y, scale.enter(matrices)).to(dtype))

    def inner_dtype(self, x: Tensor, dtype: torch.dtype, *, plain: bool) -> torch.dtype:
        """Of the features. A network is fp32 where fp16 would be slow or have no loss scale."""
        has_kernels = x.is_cuda or settings.now.cpu is not None
        return dtype if self.chain is None or (has_kernels and not plain) else torch.float32

    def network(
        self, run: Callable[[Tensor, Sequence[Tensor]], Tensor], x: Tensor, matrices: Tensor
    ) -> Tensor:
        """In the dtype of `x`, whatever the caller's autocast."""
        parts = matrices.split(self._sizes)
        weights = [parts[index].view(shape) for index, shape in enumerate(self._shapes)]
        half = x.dtype == torch.float16
        casting = half or compat.any_autocast()
        with (
            torch.autocast(x.device.type, torch.float16, half, False) if casting else nullcontext()
        ):
            return run(x, weights)

    def _kernels(self, x: Tensor, params: Tensor, dtype: torch.dtype) -> Kernels | Refusal:
        if isinstance(programs := programs_for(x.device, settings.now), Refusal):
            return programs
        if not len(x):
            return _NO_ROWS
        kernels = Kernels(programs, self.layout, self.size, dtype)
        return kernels.refusal("features") or kernels

    def _note(self, kernels: Kernels | Refusal, x: Tensor, params: Tensor) -> None:
        name = " + ".join(part.kind for part in self.layout.parts) + " encoding"
        sizes = self.layout.inputs, self.layout.columns
        if isinstance(kernels, Refusal):
            excused = kernels is _NO_ROWS or reports.is_traced(x)
            return reports.note_encoding(sizes, "torch", f"{name}: {kernels}", excused=excused)
        if torch.is_grad_enabled() and reports.listening_here():
            of_table = params.requires_grad and kernels.refusal("table")
            if refusal := of_table or (x.requires_grad and kernels.refusal("input")):
                name += f"; backward needs PyTorch: {refusal}"
        interpreted = kernels.programs.device.kind == "interpreter"
        reports.note_encoding(sizes, "interpreter" if interpreted else "triton", name)
