"""A chain's gradients from the kernels, and the same from PyTorch. derivatives.py has the nodes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import attrgetter

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import OPERANDS, Affine, Call
from fusedmlp.kernels.compat import part_of
from fusedmlp.kernels.planning.buffers import training_layout

Backward = Callable[[Tensor, Sequence[Tensor], Tensor, Tensor], tuple[Tensor | None, Tensor]]
Gradients = list[Tensor | None]
_facts = attrgetter("shape", "dtype", "device")
_MOST_GUARDS = 4  # for each number of directions


class FlatGradient:
    """Where each parameter's gradient lies in the one vector that the kernels write."""

    def __init__(self, call: Call) -> None:
        self._order, self._count = training_layout(call).gradients, len(call.wanted)
        self._parts: list[tuple[int, tuple[int, ...], tuple[int, ...], int]] = []
        self.size = 0
        for slot, size in self._order:
            shape = call.chain.parameters[slot].shape
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            self._parts.append((slot, shape, strides, self.size))
            self.size += size
        self.offsets = _offsets(call)

    def parts(self, flat: Tensor) -> Gradients:
        """`unpack` for what a kernel has just written, where nothing observes the call."""
        gradients: Gradients = [None] * self._count
        for slot, shape, strides, start in self._parts:
            gradients[slot] = part_of(flat, shape, strides, start)
        return gradients

    def unpack(self, flat: Tensor) -> Gradients:
        """One entry per parameter. They share no version counter, so one may change in place."""
        plain = compat.is_plain(flat)
        if plain and not (flat.requires_grad or compat.observer()):
            return self.parts(flat)
        # A batched gradient can only be split into views.
        split = flat.unsafe_split_with_sizes if plain else flat.split_with_sizes
        gradients: Gradients = [None] * self._count
        parts = split([size for _, size in self._order]) if self._order else ()
        for (slot, shape, _, _), part in zip(self._parts, parts, strict=True):
            gradients[slot] = part.view(shape)
        return gradients

    def pack(self, gradients: Sequence[Tensor | None]) -> Tensor | None:
        """In fp32, from one entry per parameter."""
        if not (present := [each for each in gradients if each is not None]):
            return None
        parts = [
            present[0].new_zeros(size) if (own := gradients[slot]) is None else own.reshape(size)
            for slot, size in self._order
        ]
        return torch.cat(parts).float()


flat_gradient = lru_cache(maxsize=256)(FlatGradient)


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


def through_kernels(
    call: Call, backward: Backward, tensors: Sequence[Tensor], dy: Tensor
) -> Gradients:
    """Gradients of the input and then the parameters. `tensors` is (saved, x, *parameters)."""
    saved, x, *parameters = tensors
    dx, flat = backward(x, parameters, saved, dy)
    gradients = flat_gradient(call.generic).unpack(flat)
    if call.chain.operands and (layout := training_layout(call.generic)).operands:
        assert dx is not None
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
) -> Gradients:
    """`by_autograd` for a chain."""
    function = partial(Reference(call.chain.layers).like_kernels, call)
    return by_autograd(function, tensors, parameters, asked)


def by_autograd(
    function: Callable[[Tensor, Sequence[Tensor]], Tensor],
    tensors: Sequence[Tensor],
    parameters: Sequence[Tensor],
    asked: Sequence[bool],
) -> Gradients:
    """Gradients of ⟨upstream, Dᵏf(x)[directions]⟩, by running f(x, parameters) again.

    `tensors` is (x, upstream, *directions). `asked` and the result have an entry for each of them
    and then for each parameter. Unlike a kernel's, this work can be batched and differentiated.
    """
    create_graph, last = torch.is_grad_enabled(), len(tensors) - 1
    found: Gradients = [None] * len(asked)
    with torch.enable_grad():
        # Each use gets an alias of its own, or a tied weight's gradient would be counted twice.
        needed = (asked[0] or last > 1, *asked[1:])
        aliases = [
            _alias(each) if wanted else each
            for each, wanted in zip((*tensors, *parameters), needed, strict=True)
        ]
        x, *vectors = aliases[: last + 1]
        result = function(x, aliases[last + 1 :])
        for vector in vectors[:-1]:
            if not result.requires_grad:  # f is linear, and this derivative is zero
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


class Fit:
    """Whether a kernel may take the tensors of a backward pass.

    `p.data = ...` between the passes changes what was saved, and autograd does not notice.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._inputs, self._outputs = call, call.chain.sizes[0], call.chain.sizes[-1]
        # By the number of tensors: quick tests for tensors like some that have fitted.
        self._guards: dict[int, list[Callable[..., bool]]] = defaultdict(list)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """`tensors` is (x, upstream, *directions, *parameters)."""
        if compat.observer():
            return False
        guards, count = self._guards[len(tensors)], len(tensors) - len(self._call.wanted)
        for guard in guards:
            if guard(*tensors):  # which leaves the rows open
                size = tensors[0].numel()
                for direction in tensors[2:count]:
                    if direction.numel() != size:
                        return False
                return tensors[1].numel() * self._inputs == size * self._outputs
        fits = self._in_full(tensors[:count], tensors[count:])
        if fits and len(guards) < _MOST_GUARDS:
            guards.append(compat.tensor_guard(tensors[:count], tensors[count:]))
        return fits

    def _in_full(self, tensors: Sequence[Tensor], parameters: Sequence[Tensor]) -> bool:
        if not all(map(compat.is_plain, (*tensors, *parameters))):
            return False
        call, (x, upstream, *directions) = self._call, tensors
        shape, dtype, device = _facts(upstream)
        like_x = (*shape[:-1], self._inputs), call.dtype, device
        if dtype != call.output_dtype or {*map(_facts, (x, *directions))} != {like_x}:
            return False
        return all(
            _facts(each) == (slot.shape, call.parameter_dtype, device)
            if slot.role not in OPERANDS
            # A program rejects an operand that does not broadcast.
            else (each.dtype, each.device) == (call.dtype, device)
            for slot, each in zip(call.chain.parameters, parameters, strict=True)
        )
