"""An encoding's kernels as steps in autograd's graph, up to second derivatives."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedmlp import compat
from fusedmlp.execution import encodings
from fusedmlp.kernels.compat import current_stream
from fusedmlp.tcnn.dispatch import Kernels
from fusedmlp.tcnn.scaling import LossScale

_gates: "weakref.WeakValueDictionary[tuple[int, ...], Gate]" = weakref.WeakValueDictionary()


class Gate:
    """Stands between `params` and all the calls of a step, which add into one gradient.

    Autograd would give each call and each order of derivative a table-sized gradient of its own.
    The engine can also say whether it will run this node, and so whether the gradient is wanted.
    """

    def __init__(self, params: Tensor, matrices: int) -> None:
        self.sums: dict[int, Tensor] = {}  # by backward pass
        self._params = params  # so that no other tensor gets its id
        self.params, self.matrices = _Gate.apply(self.sums, matrices, params)

    @classmethod
    def of(cls, params: Tensor, matrices: int) -> "Gate":
        """It holds no values, and lasts as long as a graph that uses it."""
        if not params.is_leaf:
            return cls(params, matrices)
        stream = current_stream(params.device.index) if params.is_cuda else 0
        key = id(params), params.data_ptr(), params.get_device(), matrices, stream
        return _gates.get(key) or _gates.setdefault(key, cls(params, matrices))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: dict[int, Tensor], matrices: int, params: Tensor) -> Any:
        ctx.sums, ctx.rest = sums, len(params) - matrices
        ctx.set_materialize_grads(False)
        return params.detach(), params[:matrices].detach()

    @staticmethod
    def backward(ctx: Any, whole: Tensor | None, matrices: Tensor | None) -> Any:
        return None, None, compat.hidden_from_dynamo(_total)(ctx, whole, matrices)


def _total(ctx: Any, whole: Tensor | None, matrices: Tensor | None) -> Tensor | None:
    total = ctx.sums.pop(compat.backward_pass(), None)
    if total is None and matrices is not None:
        total = F.pad(matrices, (0, ctx.rest))
    elif matrices is not None:
        total[: len(matrices)] += matrices
    return whole if total is None else total if whole is None else total + whole


class Job(NamedTuple):
    """One call of an encoding."""

    kernels: Kernels
    gate: Gate | None  # if the table learns
    scale: LossScale


class Encoded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, x: Tensor, params: Tensor) -> Tensor:
        ctx.job = job
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, params)
        return job.kernels.features((x, params))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        return None, *compat.hidden_from_dynamo(_gradients)(ctx, upstream)[:2]


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, x: Tensor, params: Tensor, upstream: Tensor) -> Tensor:
        ctx.job = job
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, params, upstream)
        return job.kernels.input_gradient((x, params, upstream))

    @staticmethod
    def backward(ctx: Any, direction: Tensor | None) -> Any:
        return None, *compat.hidden_from_dynamo(_gradients)(ctx, direction)


def _gradients(ctx: Any, given: Tensor | None) -> list[Tensor | None]:
    """Of ⟨upstream, Dᵏf(x)[direction]⟩ by x, the params and the upstream. `given` is the last."""
    if given is None:
        return [None] * 3
    kernels, gate, scale = job = ctx.job
    tensors, create_graph = [*ctx.saved_tensors, given], torch.is_grad_enabled()
    second, of_x = len(tensors) > 3, ctx.needs_input_grad[1]
    of_table = gate is not None and compat.will_run(gate.params.grad_fn)
    of_upstream = second and ctx.needs_input_grad[3]

    def through_torch(*asked: bool) -> list[Tensor | None]:
        x, params, *vectors = tensors
        given = x, scale.enter(params), *vectors
        dx, whole, rest = encodings.gradients(kernels.layout.parts, given, asked)
        return [dx, None if whole is None else scale.unscaled(whole), rest]

    if (create_graph and second) or not _fit(kernels, tensors):
        return through_torch(of_x, of_table, of_upstream)
    if create_graph:
        whole = through_torch(False, True, False)[1] if of_table else None
        return [_InputGradient.apply(job, *tensors) if of_x else None, whole, None]

    own = None
    if of_table:
        # The gate finds the sums by their pass, and compiled autograd cannot add None.
        current = compat.backward_pass()
        sums = gate.sums if current >= 0 and not compat.in_compiled_autograd() else {}
        if current not in sums:
            sums[current] = tensors[1].new_zeros(tensors[1].shape)
        kernels.add_table_gradient(tensors, sums[current], 1 / scale.scale)
        own = None if sums is gate.sums else sums[current]
    dx = kernels.input_gradient(tensors) if of_x else None
    return [dx, own, kernels.features(tensors) if of_upstream else None]


def _fit(kernels: Kernels, tensors: Sequence[Tensor]) -> bool:
    """`x.data = ...` between the passes changes what was saved, and autograd does not notice."""
    if compat.observer() or not all(map(compat.is_plain, tensors)):
        return False
    rows, device, layout = len(tensors[-1]), tensors[-1].device, kernels.layout
    like_x = (rows, layout.inputs), torch.float32
    expected = like_x, ((kernels.size,), torch.float32), ((rows, layout.columns), kernels.dtype)
    return all(
        (each.shape, each.dtype) == facts and each.device == device
        for each, facts in zip(tensors, (*expected, like_x), strict=False)
    )
