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

from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Activation, Chain, Layer
from fusedmlp.kernels.layout import training_layout
from fusedmlp.nn import autograd
from fusedmlp.nn.backend import settings
from fusedmlp.nn.choosing import choose
from fusedmlp.nn.planning import uses_tf32
from fusedmlp.nn.trust import device_for

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program


def encode(chain: Chain) -> str:
    """An operator takes no objects. TF32 is left out, as it is read when the operator runs."""
    dtypes = [str(each) for each in (chain.dtype, chain.input_dtype, chain.parameter_dtype)]
    return json.dumps([[astuple(layer) for layer in chain.layers], dtypes, chain.input_gradient])


@lru_cache(maxsize=256)
def decode(description: str) -> Chain:
    layers, names, input_gradient = json.loads(description)
    dtype, input_dtype, parameter_dtype = (getattr(torch, name[len("torch.") :]) for name in names)
    return Chain(
        tuple(Layer(a, b, Activation(*activation), *rest) for a, b, activation, *rest in layers),
        dtype,
        input_dtype,
        parameter_dtype,
        input_gradient=input_gradient,
    )


def _program(description: str, x: Tensor) -> "Program":
    """The graph is committed to the kernels, whatever the backend has become or a race finds."""
    chain = decode(description)
    if uses_tf32(chain.dtype):
        chain = replace(chain, tf32=True)
    rows, state = x.shape[:-1].numel(), settings.now
    forced = state._replace(name="triton")
    device = device_for(x.device, forced)
    if isinstance(device, str):
        raise RuntimeError(f"a compiled fusedmlp graph cannot run here: {device}")
    choice = choose(chain, device, rows, state if device.kind == "gpu" else forced)
    if choice.program is None:
        choice = choose(chain, device, rows, forced)
    if choice.program is None:
        raise RuntimeError(f"a compiled fusedmlp graph cannot run here: {choice.reason}")
    return choice.program


def _forward_results(
    x: Tensor, parameters: Sequence[Tensor], description: str
) -> tuple[Tensor, Tensor]:
    chain = decode(description)
    y = x.new_empty((*x.shape[:-1], chain.sizes[-1]), dtype=chain.dtype)
    columns = training_layout(chain).saved_columns if chain.training else 0
    return y, y.new_empty(y.numel() // chain.sizes[-1] * columns)


def _backward_results(
    x: Tensor, parameters: Sequence[Tensor], saved: Tensor, dy: Tensor, description: str
) -> tuple[Tensor, Tensor]:
    chain = decode(description)
    size = sum(size for _, size in training_layout(chain).gradients)
    dx = x.new_empty(x.shape if chain.input_gradient else 0)
    return dx, x.new_zeros(size, dtype=chain.parameter_dtype)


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
    chain, tensors = decode(ctx.description), ctx.saved_tensors
    if dy is None:
        return None, [None] * len(chain.wanted), None
    # A graph may be differentiated for more than it was traced for, as the body of a scan is.
    planned = (chain.input_gradient, *chain.wanted)
    unplanned = any(asked > was for asked, was in zip(ctx.asked, planned, strict=True))
    # The other two need a compiler backend that leaves autograd to run eagerly.
    if unplanned or torch.is_grad_enabled() or (type(dy) is Tensor and not compat.is_plain(dy)):
        dx, *rest = autograd.through_torch(chain, tensors, dy, ctx.asked)
    else:
        dx, *rest = autograd.through_kernels(
            chain, lambda *given: backward(*given, ctx.description), tensors, dy
        )
    return dx, rest, None


forward.register_fake(_forward_results)
backward.register_fake(_backward_results)
forward.register_autograd(_differentiate, setup_context=_keep)
