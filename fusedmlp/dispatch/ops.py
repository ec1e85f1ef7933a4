"""The kernels as registered operators, for torch.compile alone: a call costs tens of microseconds.

They are opaque, since `triton_op` loses tuples of tensors. They keep no allocation, since a
CUDA graph's memory pool must account for every one.
"""

import json
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.planning import uses_tf32
from fusedmlp.execution import autograd
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Activation, Call, Chain, Layer
from fusedmlp.kernels.layout import training_layout
from fusedmlp.trust.choosing import choose
from fusedmlp.trust.trust import device_for

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program


def encode(call: Call) -> str:
    """An operator takes no objects. TF32 is left out, as it is read when the operator runs."""
    dtypes = [str(each) for each in (call.dtype, call.input_dtype, call.parameter_dtype)]
    return json.dumps(
        [[astuple(layer) for layer in call.chain.layers], dtypes, call.input_gradient, call.wanted]
    )


@lru_cache(maxsize=256)
def decode(description: str) -> Call:
    layers, names, input_gradient, wanted = json.loads(description)
    dtype, input_dtype, parameter_dtype = (getattr(torch, name[len("torch.") :]) for name in names)
    return Call(
        Chain(tuple(Layer(*linear, Activation(*activation)) for *linear, activation in layers)),
        dtype,
        input_dtype,
        parameter_dtype,
        False,
        input_gradient,
        tuple(wanted),
    )


def _program(description: str, x: Tensor) -> "Program":
    """The graph is committed to the kernels, whatever the backend has become or a race finds."""
    call = decode(description)
    if uses_tf32(call.dtype):
        call = replace(call, tf32=True)
    rows, state = x.shape[:-1].numel(), settings.now
    forced = state._replace(name="triton")
    device = device_for(x.device, forced)
    if isinstance(device, str):
        raise RuntimeError(f"a compiled fusedmlp graph cannot run here: {device}")
    choice = choose(call, device, rows, state if device.kind == "gpu" else forced)
    if choice.program is None:
        choice = choose(call, device, rows, forced)
    if choice.program is None:
        raise RuntimeError(f"a compiled fusedmlp graph cannot run here: {choice.reason}")
    return choice.program


def _forward_results(
    x: Tensor, parameters: Sequence[Tensor], description: str
) -> tuple[Tensor, Tensor]:
    call = decode(description)
    y = x.new_empty((*x.shape[:-1], call.chain.sizes[-1]), dtype=call.dtype)
    columns = training_layout(call).saved_columns if call.training else 0
    return y, y.new_empty(y.numel() // call.chain.sizes[-1] * columns)


def _backward_results(
    x: Tensor, parameters: Sequence[Tensor], saved: Tensor, dy: Tensor, description: str
) -> tuple[Tensor, Tensor]:
    call = decode(description)
    size = sum(size for _, size in training_layout(call).gradients)
    dx = x.new_empty(x.shape if call.input_gradient else 0)
    return dx, x.new_zeros(size, dtype=call.parameter_dtype)


@torch.library.custom_op("fusedmlp::forward", mutates_args=())
def forward(x: Tensor, parameters: Sequence[Tensor], description: str) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return _forward_results(x, parameters, description)
    return _program(description, x).forward(x, parameters, remember=False)


@torch.library.custom_op("fusedmlp::backward", mutates_args=())
def backward(
    x: Tensor, parameters: Sequence[Tensor], saved: Tensor, dy: Tensor, description: str
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return _backward_results(x, parameters, saved, dy, description)
    return _program(description, x).backward(x, parameters, saved, dy, remember=False)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, parameters, ctx.description = inputs
    ctx.save_for_backward(output[1], x, *parameters)
    ctx.asked = [each.requires_grad for each in (x, *parameters)]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    call, tensors = decode(ctx.description), ctx.saved_tensors
    if dy is None:
        return None, [None] * len(call.wanted), None
    # A graph may be differentiated for more than it was traced for, as the body of a scan is.
    planned = (call.input_gradient, *call.wanted)
    unplanned = any(asked > was for asked, was in zip(ctx.asked, planned, strict=True))
    # The other two need a compiler backend that leaves autograd to run eagerly.
    if unplanned or torch.is_grad_enabled() or (type(dy) is Tensor and not compat.is_plain(dy)):
        dx, *rest = autograd.through_torch(call, tensors, dy, ctx.asked)
    else:
        dx, *rest = autograd.through_kernels(
            call, lambda *given: backward(*given, ctx.description), tensors, dy
        )
    return dx, rest, None


forward.register_fake(_forward_results)
backward.register_fake(_backward_results)
forward.register_autograd(_differentiate, setup_context=_keep)
