"""A chain whose input has a gradient, which a loss may in turn depend on.

`_pull` differentiates ⟨upstream, Dᵏf(x)[directions]⟩, and with no directions that is the ordinary
backward pass. The gradient of its results is `_pull` again, so one autograd node serves every
order, and the user's calls of `autograd.grad(..., create_graph=True)` need no change.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.execution.autograd import FusedChain, fits_kernels, pack, through_torch, unpack
from fusedmlp.execution.orders import Orders
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import Affine, Call
from fusedmlp.kernels.planning.buffers import training_layout

if TYPE_CHECKING:
    from fusedmlp.kernels.derivative_program import DerivativeProgram
    from fusedmlp.kernels.layerwise_program import LayerwiseDerivatives
    from fusedmlp.kernels.program import Program

Gradients = list[Tensor | None]


def differentiable(
    program: "Program", orders: Orders, x: Tensor, parameters: Sequence[Tensor]
) -> Tensor:
    """The output of a training program, as a step in autograd's graph."""
    call = program.call
    if not call.input_gradient or call.chain.operands or call.chain.members:
        return FusedChain.apply((program, orders), x, *parameters)
    # A hook on these would be called with None after a loss on derivatives alone.
    if hooked := [slot for slot in _offsets(call.generic) if compat.has_hooks(parameters[slot])]:
        *others, last = parameters
        if hooked != [len(others)] or not any(call.wanted[:-1]) or call.chain.layers[-1].steps:
            return Reference(call.chain.layers).like_kernels(call, x, parameters)
        y = differentiable(program, orders, x, [*others, last.detach()])
        return y + (last - last.detach()).to(y.dtype)
    of_value, of_derivatives = Gate.apply(call, *parameters) if any(call.wanted) else (None, None)
    if orders.link_columns is not None:
        return LinkedChain.apply((program, orders, parameters), x, of_value, of_derivatives)[0]
    return GatedChain.apply((program, orders, parameters, of_derivatives), x, of_value)


class Gate(torch.autograd.Function):
    """Stands between the parameters and every node of one forward pass.

    The engine can say whether it will run this node, and so whether anyone wants the parameters'
    gradients; of a leaf it cannot. And the nodes' gradients arrive as flat vectors, so that their
    sum takes one launch and not one for each parameter.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Tensors with no values, for gradients that come through y and through its derivatives."""
        ctx.call = call
        ctx.set_materialize_grads(False)
        size = _gradient_size(call.generic)
        token = parameters[0].new_empty_strided((size,), (0,), dtype=torch.float32)
        return token, token.detach()

    @staticmethod
    def backward(ctx: Any, of_value: Tensor | None, of_derivatives: Tensor | None) -> Any:
        return None, *compat.hidden_from_dynamo(_shared_out)(ctx.call, of_value, of_derivatives)


@lru_cache(maxsize=256)
def _gradient_size(call: Call) -> int:
    return sum(size for _, size in training_layout(call).gradients)


def _saved_columns(call: Call) -> int:
    return training_layout(call.generic).saved_columns


def _shared_out(call: Call, of_value: Tensor | None, of_derivatives: Tensor | None) -> Gradients:
    if (flat := _sum(of_value, of_derivatives)) is None:
        return [None] * len(call.wanted)
    gradients = unpack(call, flat.to(call.parameter_dtype))
    for slot in _offsets(call.generic) if of_value is None else ():
        gradients[slot] = None  # optimizers tell None from zero
    return gradients


@lru_cache(maxsize=256)
def _offsets(call: Call) -> tuple[int, ...]:
    """The slots that are only added after the last bend, so that no derivative depends on them."""
    found: list[int] = []
    for index, layer in enumerate(call.chain.layers):
        slots = dict(zip(layer.shapes, itertools.count(call.chain.span(index, index).start)))
        found += [slots["bias"]] if layer.bias else []
        for step in layer.steps:
            if isinstance(step, Affine) and step.eps is None:
                found += [slots["shift"]] if step.shift else []
            elif step.reads_input:
                found = [slots["shift"]] if "shift" in step.shapes(0) else []
    return tuple(found)


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _is_wanted(token: Tensor | None) -> bool:
    return token is not None and compat.will_run(token.grad_fn)


class GatedChain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: tuple[Any, ...], x: Tensor, of_value: Tensor | None) -> Tensor:
        ctx.program, ctx.orders, parameters, ctx.token = context
        y, saved = ctx.program.forward(x, parameters)
        ctx.differentiated = False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, x, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        return None, *compat.hidden_from_dynamo(_chain_gradients)(ctx, dy, ctx.saved_tensors)


def _chain_gradients(
    ctx: Any, dy: Tensor | None, tensors: Sequence[Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    if dy is None:
        return None, None
    saved, x, *parameters = tensors
    program, orders, learning = ctx.program, ctx.orders, _is_wanted(ctx.token)
    create_graph = torch.is_grad_enabled()
    # After `create_graph`, the last pass takes the same kernel: it is one launch at any width.
    if (
        create_graph
        or (ctx.differentiated and orders.program(0))
        or not fits_kernels(program.call, (x, dy), parameters)
    ):
        ctx.differentiated |= create_graph and not learning
        dx, _, flat = _pull(orders, ctx.token, (x, dy), parameters, (True, False, learning))
        return dx, flat
    if ctx.token is not None and not learning and (lean := orders.input_only()):
        if _saved_columns(lean.call) != _saved_columns(program.call):  # a wide layer after a norm
            saved = lean.forward(x, parameters)[1]
        program = lean
    dx, flat = program.backward(x, parameters, saved, dy, rounded=False)
    return dx, flat if learning else None


def _pull(
    orders: Orders,
    token: Tensor | None,
    tensors: Sequence[Tensor],
    parameters: Sequence[Tensor],
    asked: Sequence[bool],
) -> Gradients:
    """For `tensors`, which is (x, upstream, *directions), and last the parameters' flat one."""
    call, create_graph, learning = orders.call, torch.is_grad_enabled(), asked[-1]
    if create_graph and learning:
        orders.note_no_kernel()
    elif fits_kernels(call, tensors, parameters) and (program := orders.program(len(tensors) - 2)):
        if create_graph:
            return [*Pulled.apply((program, orders, parameters, asked), token, *tensors), None]
        return program.pull(tensors, parameters, asked)
    wanted = [learning and each for each in call.wanted]
    found = through_torch(call, tensors, parameters, [*asked[:-1], *wanted])
    own, of_parameters = found[: len(tensors)], found[len(tensors) :]
    return [*own, pack(call, of_parameters) if learning else None]


class Pulled(torch.autograd.Function):
    """`_pull` by a kernel, without the parameters' gradients."""

    @staticmethod
    def forward(ctx: Any, context: tuple[Any, ...], token: Tensor | None, *tensors: Tensor) -> Any:
        program: DerivativeProgram
        program, ctx.orders, parameters, asked = context
        ctx.token = token
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *parameters)
        return tuple(program.pull(tensors, parameters, asked)[:-1])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        *own, flat = compat.hidden_from_dynamo(_pulled_gradients)(ctx, given)
        return None, flat, *own


def _pulled_gradients(ctx: Any, given: Sequence[Tensor | None]) -> Gradients:
    count, saved = len(given), ctx.saved_tensors
    total: Gradients = [None] * (count + 1)
    for index, vector in enumerate(given):
        if vector is None:
            continue
        tensors = list(saved[:count])
        asked = [*ctx.needs_input_grad[2:], _is_wanted(ctx.token)]
        if index:  # the scalar is linear in this tensor, so `vector` takes its place
            tensors[index], asked[index] = vector, False
        else:  # one more direction
            tensors.append(vector)
            asked.insert(count, False)
        if any(asked):
            found = _pull(ctx.orders, ctx.token, tensors, saved[count:], asked)
            total = list(map(_sum, total, [*found[:count], found[-1]]))
    return total


# With a launch for each layer, a loss on first derivatives reuses what earlier passes have kept.


class LinkedChain(torch.autograd.Function):
    """`GatedChain` with a second output, the *link*: it stands for the pre-activations.

    A first derivative depends on them. Its node hands their gradient to this one, so that a single
    backward pass serves the losses on both the value and the derivative.
    """

    @staticmethod
    def forward(ctx: Any, context: tuple[Any, ...], x: Tensor, *tokens: Tensor | None) -> Any:
        (ctx.program, ctx.orders, parameters), ctx.token = context, tokens[1]
        y, saved = ctx.program.forward(x, parameters)
        size = x.numel() // x.shape[-1] * ctx.orders.link_columns
        link = x.new_empty_strided((size,), (0,))
        ctx.differentiated = False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(link, saved, x, *parameters)
        return y, link

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, bends: Tensor | None) -> Any:
        return None, *compat.hidden_from_dynamo(_linked_gradients)(ctx, dy, bends)


def _by_layer(orders: Orders) -> "LayerwiseDerivatives | None":
    program: Any = orders.program(1)
    return program if program and program.configuration.forward.layerwise else None


def _linked_gradients(ctx: Any, dy: Tensor | None, bends: Tensor | None) -> Gradients:
    """Of x and of the two tokens."""
    link, *tensors = ctx.saved_tensors
    saved, x, *parameters = tensors
    orders, learning = ctx.orders, _is_wanted(ctx.token)
    if bends is None:
        if (
            dy is not None
            and torch.is_grad_enabled()
            and not learning
            and fits_kernels(orders.call, (x, dy), parameters)
            and (program := _by_layer(orders))
        ):
            context, link = (program, orders, parameters, saved), link if link.numel() else None
            return [FirstDerivative.apply(context, link, ctx.token, x, dy), None, None]
        return [*_chain_gradients(ctx, dy, tensors), None]

    program = _by_layer(orders)
    assert program  # it made `bends`
    joined = dy is not None and fits_kernels(orders.call, (x, dy), parameters)
    upstream = dy if joined else x.new_zeros((*x.shape[:-1], orders.call.chain.sizes[-1]))
    assert upstream is not None
    saved = program.readable(saved, x, parameters)
    dx, flat = program.finish((x, upstream), parameters, saved, bends, learning)
    if joined:
        return [dx, flat, None]
    own_dx, of_value = _chain_gradients(ctx, dy, tensors)
    return [_sum(dx, own_dx), of_value, flat]


class FirstDerivative(torch.autograd.Function):
    """The gradient of a `LinkedChain`'s input. Without a curved activation it takes no link."""

    @staticmethod
    def forward(
        ctx: Any,
        context: tuple[Any, ...],
        link: Tensor | None,
        token: Tensor | None,
        x: Tensor,
        dy: Tensor,
    ) -> Tensor:
        ctx.program, ctx.orders, parameters, saved = context
        ctx.token, ctx.linked = token, link is not None
        saved = ctx.program.readable(saved, x, parameters)
        dx, kept = ctx.program.gradient(x, parameters, saved, dy)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, kept, x, dy, *parameters)
        return dx

    @staticmethod
    def backward(ctx: Any, direction: Tensor | None) -> Any:
        return None, *compat.hidden_from_dynamo(_first_derivative_gradients)(ctx, direction)


def _first_derivative_gradients(ctx: Any, direction: Tensor | None) -> Gradients:
    if direction is None:
        return [None] * 4
    saved, kept, x, dy, *parameters = ctx.saved_tensors
    program, tensors, learning = ctx.program, (x, dy, direction), _is_wanted(ctx.token)
    if torch.is_grad_enabled() or not fits_kernels(ctx.orders.call, tensors, parameters):
        asked = (True, dy.requires_grad, False, learning)
        dx, d_upstream, _, flat = _pull(ctx.orders, ctx.token, tensors, parameters, asked)
        return [None, flat, dx, d_upstream]
    if not program.reads(saved):  # hooks have copied or recomputed it, and `kept` with it
        saved = program.readable(saved, x, parameters)
        kept = program.gradient(x, parameters, saved, dy)[1]
    d_upstream, bends, flat = program.tangent(tensors, parameters, saved, kept, learning)
    if ctx.linked:
        return [bends, flat, None, d_upstream]
    return [None, flat, torch.zeros_like(x), d_upstream]
