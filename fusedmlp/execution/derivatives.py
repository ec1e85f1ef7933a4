"""A chain as nodes in autograd's graph, for losses on its value and on its derivatives.

The Functions are in the older style, as one with `setup_context` costs several times as much.

`_pull` differentiates ⟨upstream, Dᵏf(x)[directions]⟩, and with no directions that is the ordinary
backward pass. The gradient of its results is `_pull` again, so one autograd node serves every
order, and the user's calls of `autograd.grad(..., create_graph=True)` need no change.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.execution.autograd import Gradients, through_kernels, through_torch
from fusedmlp.execution.orders import Orders
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.compat import empty
from fusedmlp.kernels.planning.buffers import training_layout

if TYPE_CHECKING:
    from fusedmlp.kernels.layerwise_program import LayerwiseDerivatives
    from fusedmlp.kernels.program import Program


def differentiable(
    program: "Program", orders: Orders, x: Tensor, parameters: Sequence[Tensor]
) -> Tensor:
    """The output of a training program, as a step in autograd's graph."""
    call = program.call
    without_jets = call.chain.operands or call.chain.members
    if not call.input_gradient or (without_jets and orders.link_columns is None):
        return FusedChain.apply((program, orders), x, *parameters)
    # A hook on these would be called with None after a loss on derivatives alone.
    if hooked := [slot for slot in orders.flat.offsets if compat.has_hooks(parameters[slot])]:
        *others, last = parameters
        if hooked != [len(others)] or not any(call.wanted[:-1]) or call.chain.layers[-1].steps:
            return Reference(call.chain.layers).like_kernels(call, x, parameters)
        y = differentiable(program, orders, x, [*others, last.detach()])
        return y + (last - last.detach()).to(y.dtype)
    tokens = Gate.apply(orders, *parameters) if any(call.wanted) else (None, None)
    return GatedChain.apply((program, orders, parameters), x, *tokens)[0]


@compat.direct
class FusedChain(torch.autograd.Function):
    """For an input without a gradient, an ensemble, or most operands."""

    @staticmethod
    def forward(ctx: Any, context: tuple[Any, ...], x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.context = context
        y, saved = context[0].forward(x, parameters)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, x, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        (program, orders), tensors = ctx.context, ctx.saved_tensors
        call, x, parameters = program.call, tensors[1], tensors[2:]
        if dy is None:
            return (None,) * len(tensors)
        if not torch.is_grad_enabled():
            if orders.fit.holds((x, dy, *parameters)):
                if call.chain.operands:
                    return None, *through_kernels(call, program.backward, tensors, dy)
                dx, flat = program.backward(x, parameters, tensors[0], dy)
                return None, dx if call.input_gradient else None, *orders.flat.parts(flat)
        elif call.input_gradient:
            orders.program(1)  # there is none, and it notes why
        else:
            orders.note_no_kernel()
        asked = call.input_gradient, False, *call.wanted
        dx, _upstream, *rest = through_torch(call, (x, dy), parameters, asked)
        return None, dx, *rest


@compat.direct
class Gate(torch.autograd.Function):
    """Stands between the parameters and every node of one forward pass.

    The engine can say whether it will run this node, and so whether anyone wants the parameters'
    gradients; of a leaf it cannot. And the nodes' gradients arrive as flat vectors, so that their
    sum takes one launch and not one for each parameter.
    """

    @staticmethod
    def forward(ctx: Any, orders: Orders, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Two *tokens*, which have no values: for all gradients, and for those that come from y."""
        ctx.orders = orders
        ctx.set_materialize_grads(False)
        like, shape = parameters[0], (orders.flat.size,)
        return empty(like, shape, (0,), torch.float32), empty(like, shape, (0,), torch.float32)

    @staticmethod
    def backward(ctx: Any, flat: Tensor | None, of_value: Tensor | None) -> Any:
        call, layout = ctx.orders.call, ctx.orders.flat
        if flat is None:
            return (None,) * (1 + len(call.wanted))
        dtype = call.parameter_dtype
        gradients = layout.unpack(flat if flat.dtype is dtype else flat.to(dtype))
        for slot in layout.offsets if of_value is None else ():
            gradients[slot] = None  # optimizers tell None from zero
        return None, *gradients


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _is_wanted(token: Tensor | None) -> bool:
    return token is not None and compat.will_run(token.grad_fn)


@compat.direct
class GatedChain(torch.autograd.Function):
    """With a launch for each layer, it has a second output, the *link*: the pre-activations.

    A first derivative depends on them. Its node hands their gradient to this one, so that a single
    backward pass serves the losses on both the value and the derivative.
    """

    @staticmethod
    def forward(ctx: Any, context: tuple[Any, ...], x: Tensor, *tokens: Tensor | None) -> Any:
        program, orders, parameters = context
        ctx.context, ctx.differentiated = (program, orders, tokens[0]), False
        y, saved = program.forward(x, parameters)
        link = None
        if orders.link_columns:
            link = empty(x, (x.numel() // x.shape[-1] * orders.link_columns,), (0,), x.dtype)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(link, saved, x, *parameters)
        return y, link

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, bends: Tensor | None) -> Any:
        (_, orders, token), tensors = ctx.context, ctx.saved_tensors
        (link, saved, x), parameters = tensors[:3], tensors[3:]
        learning = _is_wanted(token)
        fits = dy is not None and orders.fit.holds((x, dy, *parameters))
        dx = flat = None
        if bends is not None:
            by_layer = _by_layer(orders)
            assert by_layer  # it made `bends`
            upstream = dy if fits else x.new_zeros((*x.shape[:-1], orders.call.chain.sizes[-1]))
            assert upstream is not None
            readable = by_layer.readable(saved, x, parameters)
            dx, flat = by_layer.finish((x, upstream), parameters, readable, bends, learning)
            if fits:
                return None, dx, flat, flat
        elif (
            orders.link_columns is not None
            and fits
            and torch.is_grad_enabled()
            and not learning
            and (by_layer := _by_layer(orders))
        ):
            context = by_layer, orders, parameters, saved
            return None, FirstDerivative.apply(context, link, token, x, dy), None, None
        if dy is None:
            return None, dx, flat, None
        own_dx, of_value = _through_value(ctx, (x, dy), parameters, saved, fits, learning)
        return None, _sum(dx, own_dx), _sum(flat, of_value), of_value


def _through_value(
    ctx: Any,
    tensors: tuple[Tensor, Tensor],
    parameters: Sequence[Tensor],
    saved: Tensor,
    fits: bool,
    learning: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and of the parameters, for (x, the gradient of y)."""
    (program, orders, token), (x, dy) = ctx.context, tensors
    create_graph = torch.is_grad_enabled()
    # After `create_graph`, the last pass takes the same kernel: it is one launch at any width.
    if create_graph or not fits or (ctx.differentiated and orders.program(0)):
        ctx.differentiated |= create_graph and not learning
        dx, _, flat = _pull(orders, token, tensors, parameters, (True, False, learning), fits)
        return dx, flat
    if token is not None and not learning and (lean := orders.input_only()):
        ours, its = (training_layout(each.call.generic).saved_columns for each in (program, lean))
        if ours != its:  # a wide layer after a norm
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
    fits: bool,
) -> Gradients:
    """For `tensors`, which is (x, upstream, *directions), and last the parameters' flat one."""
    create_graph, learning = torch.is_grad_enabled(), asked[-1]
    if create_graph and learning:
        orders.note_no_kernel()
    elif fits and (program := orders.program(len(tensors) - 2)):
        if create_graph:
            return [*Pulled.apply((program, orders, parameters, asked), token, *tensors), None]
        return program.pull(tensors, parameters, asked)
    wanted = [learning and each for each in orders.call.wanted]
    found = through_torch(orders.call, tensors, parameters, [*asked[:-1], *wanted])
    own, of_parameters = found[: len(tensors)], found[len(tensors) :]
    return [*own, orders.flat.pack(of_parameters) if learning else None]


@compat.direct
class Pulled(torch.autograd.Function):
    """`_pull` by a kernel, without the parameters' gradients."""

    @staticmethod
    def forward(ctx: Any, context: tuple[Any, ...], token: Tensor | None, *tensors: Tensor) -> Any:
        program, orders, parameters, asked = context
        ctx.context = orders, token
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *parameters)
        return tuple(program.pull(tensors, parameters, asked)[:-1])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        (orders, token), saved, count = ctx.context, ctx.saved_tensors, len(given)
        parameters, learning = saved[count:], _is_wanted(token)
        total: Gradients = []
        for index, vector in enumerate(given):
            if vector is None:
                continue
            tensors, asked = [*saved[:count]], [*ctx.needs_input_grad[2:], learning]
            if index:  # the scalar is linear in this tensor, so `vector` takes its place
                tensors[index], asked[index] = vector, False
            else:  # one more direction
                tensors.append(vector)
                asked.insert(count, False)
            if any(asked):
                fits = orders.fit.holds((*tensors, *parameters))
                found = _pull(orders, token, tensors, parameters, asked, fits)
                found = [found[-1], *found[:count]]
                total = list(map(_sum, total, found)) if total else found
        return None, *(total or [None] * (count + 1))


def _by_layer(orders: Orders) -> "LayerwiseDerivatives | None":
    program: Any = orders.program(1)
    return program if program and program.configuration.forward.layerwise else None


@compat.direct
class FirstDerivative(torch.autograd.Function):
    """The gradient of a `GatedChain`'s input, which reuses what its launches for each layer kept.

    Without a curved activation it takes no link.
    """

    @staticmethod
    def forward(
        ctx: Any,
        context: tuple[Any, ...],
        link: Tensor | None,
        token: Tensor | None,
        x: Tensor,
        dy: Tensor,
    ) -> Tensor:
        program, orders, parameters, saved = context
        ctx.context = program, orders, token
        saved = program.readable(saved, x, parameters)
        dx, kept = program.gradient(x, parameters, saved, dy)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, kept, x, dy, *parameters)
        return dx

    @staticmethod
    def backward(ctx: Any, direction: Tensor | None) -> Any:
        if direction is None:
            return (None,) * 5
        (program, orders, token), (saved, kept, x, dy, *parameters) = ctx.context, ctx.saved_tensors
        tensors, learning = (x, dy, direction), _is_wanted(token)
        fits = orders.fit.holds((*tensors, *parameters))
        if torch.is_grad_enabled() or not fits:
            asked = (True, dy.requires_grad, False, learning)
            dx, d_upstream, _, flat = _pull(orders, token, tensors, parameters, asked, fits)
            return None, None, flat, dx, d_upstream
        if not program.reads(saved):  # hooks have copied or recomputed it, and `kept` with it
            saved = program.readable(saved, x, parameters)
            kept = program.gradient(x, parameters, saved, dy)[1]
        d_upstream, bends, flat = program.tangent(tensors, parameters, saved, kept, learning)
        if not orders.link_columns:
            return None, None, flat, torch.zeros_like(x), d_upstream
        # The gradient of x goes through the link. But compiled autograd cannot add None.
        dx = torch.zeros_like(x) if compat.in_compiled_autograd() else None
        return None, bends, flat, dx, d_upstream
