"""Chains under torch.compile. Exports get the plain chain, so they load without this package."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp.dispatch import ops, planning
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.reports import refuse
from fusedmlp.dispatch.site import make_plan
from fusedmlp.execution import plain
from fusedmlp.execution.activations import apply
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Activation
from fusedmlp.nn import chains
from fusedmlp.trust.choosing import ROW_BOUNDS


def _wants_plain_chain() -> bool:
    return (
        compat.exporting()
        or not torch.compiler.is_dynamo_compiling()
        or settings.now.name == "torch"
    )


def run_sequential(sequential: nn.Module, x: Any) -> Any:
    steps = compat.children(sequential)
    if not (_wants_plain_chain() or chains.FUSED in sequential.__dict__):
        if not compat.has_global_hooks():
            steps = chains.find_steps(steps)
        if settings.now.strict and any(isinstance(step, nn.Linear) for step in steps):
            raise refuse("a Linear has hooks or a parametrization, or is a subclass")
    for step in steps:
        if isinstance(step, chains.Run):
            x = run_chain(x, compat.weights_and_biases(step.linears), step.activations)
        else:
            x = step(x)
    return x


def run_chain(x: Any, pairs: Sequence[Any], activations: Sequence[Activation]) -> Any:
    if _wants_plain_chain():
        return plain.run_plain(x, pairs, activations)
    tensors = [x] + [each for each in pairs if each is not None]
    if compat.transformed() or not all(_is_ordinary(each) for each in tensors):
        if settings.now.strict:
            raise refuse("torch.func is active, or a tensor is no ordinary one")
        return plain.run_plain(x, pairs, activations)
    if not (x.is_cuda or settings.now.name == "triton" or settings.now.stand_in):
        return plain.run_plain(x, pairs, activations)

    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    def facts(tensor: Tensor, sizes: Sequence[int]) -> planning.Facts:
        shape = tuple([guard_scalar(size) for size in sizes])
        return shape, tensor.dtype, tensor.device, tensor.requires_grad  # type: ignore[return-value]

    rows = 1
    for size in x.shape[:-1]:
        rows *= size
    pieces = _plan(
        facts(x, x.shape[-1:]),
        tuple([None if each is None else facts(each, each.shape) for each in pairs]),
        tuple([(each.name, guard_scalar(each.a), guard_scalar(each.b)) for each in activations]),
        guard_scalar(rows) if has_static_value(rows) else ROW_BOUNDS[-2] + 1,
        planning.autocast_dtype(x.device.type),
        torch.is_grad_enabled(),
    )
    for start, stop, description, dtype, ends_in_torch, reason in pieces:
        own = pairs[2 * start : 2 * stop]
        if description:
            x = ops.forward(x.to(dtype), [each for each in own if each is not None], description)[0]
            x = apply(activations[stop - 1], x) if ends_in_torch else x
        elif settings.now.strict:
            raise refuse(reason)
        else:
            x = plain.run_plain(x, own, activations[start:stop])
    return x


def _is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


@compat.constant_when_traced
def _plan(
    x: Any, pairs: Any, activations: Any, rows: Any, autocast: Any, grad_mode: bool
) -> tuple[tuple[int, int, str, torch.dtype, bool, str], ...]:
    """Really runs while the graph is traced, so what the kernels do not take can be compiled."""
    activations = [Activation(*each) for each in activations]
    return tuple(
        (
            piece.start,
            piece.stop,
            ops.encode(choice.program.call) if choice.program else "",
            choice.program.call.input_dtype if choice.program else torch.float32,
            piece.after.name != "identity",
            choice.reason,
        )
        for piece, choice in make_plan(x, pairs, activations, max(rows, 1), autocast, grad_mode)
    )
