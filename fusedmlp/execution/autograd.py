"""The kernels as one differentiable step, and the same gradients from PyTorch."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import OPERANDS, Call
from fusedmlp.kernels.planning.buffers import training_layout

if TYPE_CHECKING:
    from fusedmlp.execution.orders import Orders
    from fusedmlp.kernels.program import Program

Backward = Callable[[Tensor, Sequence[Tensor], Tensor, Tensor], tuple[Tensor, Tensor]]
_facts = attrgetter("shape", "dtype", "device")


@lru_cache(maxsize=256)
def _parts(call: Call) -> tuple[list[int], list[tuple[int, tuple[int, ...]]]]:
    """Of the flat gradient: their sizes, and each one's slot with its shape unless that is flat."""
    order, slots = training_layout(call).gradients, call.chain.parameters
    places = [(at, slots[at].shape if len(slots[at].shape) > 1 else ()) for at, _ in order]
    return [size for _, size in order], places


@lru_cache(maxsize=256)
def _guards(call: Call, device: torch.device) -> list[Callable[..., bool]]:
    """Empty, or a quick test for an input and parameters like the first that fitted."""
    return []


@lru_cache(maxsize=256)
def _parameter_facts(call: Call, device: torch.device) -> list[tuple[Any, ...]]:
    return [
        (slot.shape, call.dtype if slot.role in OPERANDS else call.parameter_dtype, device)
        for slot in call.chain.parameters
    ]


def unpack(call: Call, flat: Tensor) -> list[Tensor | None]:
    """One entry per parameter from the kernels' flat gradient."""
    sizes, places = _parts(call.generic)
    gradients: list[Tensor | None] = [None] * len(call.wanted)
    # Unlike views, unsafe parts do not share a version counter, so one can be changed in place.
    # A batched gradient cannot be split that way.
    split = flat.unsafe_split_with_sizes if compat.is_plain(flat) else flat.split_with_sizes
    for (place, shape), part in zip(places, split(sizes) if sizes else (), strict=True):
        gradients[place] = part.view(*shape) if shape else part
    return gradients


def pack(call: Call, gradients: Sequence[Tensor | None]) -> Tensor | None:
    """The flat gradient, in fp32, from one entry per parameter."""
    if not (present := [each for each in gradients if each is not None]):
        return None
    parts = [
        present[0].new_zeros(size) if (own := gradients[slot]) is None else own.reshape(size)
        for slot, size in training_layout(call.generic).gradients
    ]
    return torch.cat(parts).float()


def through_kernels(
    call: Call, backward: Backward, tensors: Sequence[Tensor], dy: Tensor
) -> list[Tensor | None]:
    """Gradients of the input and then the parameters. `tensors` is (saved, x, *parameters)."""
    saved, x, *parameters = tensors
    dx, flat = backward(x, parameters, saved, dy)
    gradients = unpack(call, flat)
    if call.chain.operands and (layout := training_layout(call.generic)).operands:
        scratch, rows = dx, x.numel() // x.shape[-1]
        dx = scratch[rows * layout.scratch_columns :].view(x.shape)
        for at, column in layout.operands:
            width = call.chain.parameters[at].shape[1]
            own = scratch[rows * column : rows * (column + width)].view(*x.shape[:-1], width)
            gradients[at] = own.sum_to_size(parameters[at].shape)
    return [dx if call.input_gradient else None, *gradients]


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def through_torch(
    call: Call, tensors: Sequence[Tensor], parameters: Sequence[Tensor], asked: Sequence[bool]
) -> list[Tensor | None]:
    """Gradients of ⟨upstream, Dᵏf(x)[directions]⟩, by running the chain again in PyTorch.

    `tensors` is (x, upstream, *directions). `asked` and the result have an entry for each of them
    and then for each parameter. Unlike a kernel's, this work can be batched and differentiated.
    """
    create_graph, last = torch.is_grad_enabled(), len(tensors) - 1
    found: list[Tensor | None] = [None] * len(asked)
    with torch.enable_grad():
        # Each use gets an alias of its own, or a tied weight's gradient would be counted twice.
        needed = (asked[0] or last > 1, *asked[1:])
        aliases = [
            _alias(each) if wanted else each
            for each, wanted in zip((*tensors, *parameters), needed, strict=True)
        ]
        x, *vectors = aliases[: last + 1]
        result = Reference(call.chain.layers).like_kernels(call, x, aliases[last + 1 :])
        for vector in vectors[:-1]:
            if not result.requires_grad:  # the chain is linear, and this derivative is zero
                return found
            (result,) = torch.autograd.grad(
                result, x, vector, create_graph=True, materialize_grads=True
            )
    if asked[last]:
        found[last] = result if create_graph else result.detach()
    indices = [index for index, wanted in enumerate(asked) if wanted and index != last]
    if indices and result.requires_grad:
        inputs = [aliases[index] for index in indices]
        gradients = torch.autograd.grad(
            result, inputs, vectors[-1], create_graph=create_graph, allow_unused=True
        )
        for index, gradient in zip(indices, gradients, strict=True):
            found[index] = gradient
    return found


def fits_kernels(call: Call, tensors: Sequence[Tensor], parameters: Sequence[Tensor]) -> bool:
    """Whether a kernel may take (x, upstream, *directions) in a backward pass.

    `p.data = ...` between the passes changes what was saved, and autograd does not notice.
    """
    x, upstream, *directions = tensors
    if compat.observer() or not all(map(compat.is_plain, tensors[1:])):
        return False
    shape, dtype, device = _facts(upstream)
    like_x = (*shape[:-1], call.chain.sizes[0]), call.dtype, device
    if dtype != call.output_dtype or {*map(_facts, (x, *directions))} != {like_x}:
        return False
    guards = _guards(call.generic, device)
    if guards and guards[0](x, *parameters):
        return True
    expected, found = _parameter_facts(call.generic, device), list(map(_facts, parameters))
    for at in call.chain.operands:  # a program rejects one that does not broadcast
        found[at] = expected[at][0], *found[at][1:]
    if found == expected and not guards and all(map(compat.is_plain, (x, *parameters))):
        guards.append(compat.tensor_guard(x, parameters))
    return found == expected


class FusedChain(torch.autograd.Function):
    """For an input without a gradient, operands or an ensemble; derivatives.py has the rest.

    In the older style, as one with `setup_context` costs several times as much per call.
    """

    @staticmethod
    def forward(
        ctx: Any, context: tuple["Program", "Orders"], x: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.program, ctx.orders = context
        y, saved = ctx.program.forward(x, parameters)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, x, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *compat.hidden_from_dynamo(_gradients)(ctx, dy)


def _gradients(ctx: Any, dy: Tensor | None) -> list[Tensor | None]:
    call, tensors = ctx.program.call, ctx.saved_tensors
    _, x, *parameters = tensors
    if dy is None:
        return [None] * (1 + len(parameters))
    if not torch.is_grad_enabled():
        if fits_kernels(call, (x, dy), parameters):
            return through_kernels(call, ctx.program.backward, tensors, dy)
    elif call.chain.operands or call.chain.members:
        ctx.orders.program(1)  # there is none, and it notes why
    else:
        ctx.orders.note_no_kernel()
    asked = call.input_gradient, False, *call.wanted
    dx, _upstream, *rest = through_torch(call, (x, dy), parameters, asked)
    return [dx, *rest]
