"""The kernels as one differentiable step."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.layout import training_layout

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

Backward = Callable[[Tensor, Sequence[Tensor], Tensor, Tensor], tuple[Tensor, Tensor]]


@lru_cache(maxsize=256)
def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [slot.shape for slot in call.chain.parameters]


def unpack(call: Call, flat: Tensor) -> list[Tensor | None]:
    """One entry per parameter from the kernels' flat gradient."""
    order, shapes = training_layout(call).gradients, _shapes(call)
    gradients: list[Tensor | None] = [None] * len(shapes)
    # Unlike views, these parts do not share a version counter, so one can be changed in place.
    parts = flat.unsafe_split_with_sizes([size for _, size in order]) if order else ()
    for (place, _), part in zip(order, parts, strict=True):
        gradients[place] = part.view(shapes[place]) if len(shapes[place]) > 1 else part
    return gradients


def through_kernels(
    call: Call, backward: Backward, tensors: Sequence[Tensor], dy: Tensor
) -> list[Tensor | None]:
    """Gradients of the input and then the parameters. `tensors` is (saved, x, *parameters)."""
    saved, x, *parameters = tensors
    dx, flat = backward(x, parameters, saved, dy)
    return [dx if call.input_gradient else None, *unpack(call, flat)]


def through_torch(
    call: Call, tensors: Sequence[Tensor], dy: Tensor, asked: Sequence[bool]
) -> list[Tensor | None]:
    """The same by running the chain again, which can be differentiated and batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each use gets an alias of its own, or a tied weight's gradient would be counted twice.
        aliases = [
            tensor.view_as(tensor)
            if tensor.requires_grad
            else tensor.detach().requires_grad_(wanted)
            for tensor, wanted in zip(tensors[1:], asked, strict=True)
        ]
        y = Reference(call.chain.layers).like_kernels(call, aliases[0], aliases[1:])
    inputs = [alias for alias, wanted in zip(aliases, asked, strict=True) if wanted]
    found = iter(torch.autograd.grad(y, inputs, dy, create_graph=create_graph))
    return [next(found) if wanted else None for wanted in asked]


def _as_in_forward(call: Call, tensors: Sequence[Tensor], dy: Tensor) -> bool:
    """`p.data = ...` between the passes changes what was saved, and autograd does not notice."""
    _, x, *parameters = tensors
    dtype, device = call.parameter_dtype, dy.device
    return (
        (x.dtype, x.device, x.shape) == (call.dtype, device, (*dy.shape[:-1], call.chain.sizes[0]))
        and [parameter.shape for parameter in parameters] == _shapes(call)
        and all(each.dtype == dtype and each.device == device for each in parameters)
    )


class FusedChain(torch.autograd.Function):
    """In the older style, as one with `setup_context` costs several times as much per call."""

    @staticmethod
    def forward(ctx: Any, program: "Program", x: Tensor, *parameters: Tensor) -> Tensor:
        y, saved = program.forward(x, parameters)
        ctx.program = program
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, x, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *compat.hidden_from_dynamo(_gradients)(ctx, dy)


def _gradients(ctx: Any, dy: Tensor | None) -> list[Tensor | None]:
    program, tensors, asked = ctx.program, ctx.saved_tensors, ctx.needs_input_grad[1:]
    if dy is None:
        return [None] * len(asked)
    if (
        torch.is_grad_enabled()
        or compat.observer()
        or not compat.is_plain(dy)
        or not _as_in_forward(program.call, tensors, dy)
    ):
        return through_torch(program.call, tensors, dy, asked)
    return through_kernels(program.call, program.backward, tensors, dy)
