"""Deciding, without running anything, which layers of a call the kernels may take."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.errors import Refusal
from fusedmlp.kernels.chain import (
    DTYPES,
    IDENTITY,
    WIDEST_END,
    WIDEST_HIDDEN,
    Activation,
    Call,
    Chain,
    Layer,
)

# In "auto", a chain is cut so that a configuration compiles in under 10 s (docs/kernels.md).
_MOST_UNROLLED = 12
SINGLE_LINEAR = "a single Linear has nothing to be fused with"


class Facts(NamedTuple):
    """What planning needs of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class CallFacts(NamedTuple):
    x: Facts
    parameters: Sequence[Facts]  # in the order of `Chain.parameters`
    autocast: torch.dtype | None
    grad_mode: bool


@dataclass(frozen=True)
class Piece:
    """Layers `start` to `stop`: a call for the kernels, or the reason that there is none."""

    start: int
    stop: int
    call: Call | Refusal
    after: Activation = IDENTITY  # an output activation that is left to PyTorch


def unsized(bias: bool, activation: Activation = IDENTITY) -> Layer:
    """A layer as a front end gives it. `describe` reads the sizes from each call's weights."""
    return Layer(0, 0, bias, activation)


def facts_of_call(x: Tensor, parameters: Sequence[Tensor]) -> CallFacts:
    """In the present grad mode and autocast state."""
    first, *rest = (
        Facts(tuple(each.shape), each.dtype, each.device, each.requires_grad)
        for each in (x, *parameters)
    )
    return CallFacts(first, rest, autocast_dtype(x.device.type), torch.is_grad_enabled())


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def describe(chain: Chain, facts: CallFacts) -> Call | Refusal:
    """What a call asks of the kernels, or why they cannot do it."""
    x, parameters, autocast, grad_mode = facts
    if any(each.device != x.device for each in parameters):
        return Refusal("the input and the parameters are on different devices")
    dtypes = {each.dtype for each in parameters}
    if unknown := {x.dtype, *dtypes} - set(DTYPES):
        return Refusal(f"the kernels do not compute in {str(unknown.pop()).removeprefix('torch.')}")
    if len(dtypes) > 1 or (autocast is None and dtypes != {x.dtype}):
        return Refusal("the input and the parameters do not share one dtype")

    layers, size = [], x.shape[-1] if x.shape else 0
    shapes = chain.by_layer(each.shape for each in parameters)
    for layer, own in zip(chain.layers, shapes, strict=True):
        weight = own["weight"]
        if weight[1:] != (size,):
            return Refusal(f"{size} features reach a weight of the shape {list(weight)}")
        layers.append(replace(layer, inputs=size, outputs=weight[0]))
        if refusal := _objection(layers[-1], own):
            return refusal
        size = weight[0]

    dtype = autocast or x.dtype
    return Call(
        Chain(tuple(layers)),
        dtype,
        input_dtype=x.dtype,
        parameter_dtype=dtypes.pop(),
        tf32=dtype == torch.float32 and compat.uses_tf32(),
        input_gradient=grad_mode and x.requires_grad,
        wanted=tuple(grad_mode and each.requires_grad for each in parameters),
    )


def _objection(layer: Layer, shapes: dict[str, tuple[int, ...]]) -> Refusal | None:
    for role, shape in layer.shapes.items():
        if shapes[role] != shape:
            return Refusal(f"a {role} has the shape {list(shapes[role])}, not {list(shape)}")
    if not (layer.inputs and layer.outputs):
        return Refusal("a layer has no inputs or no outputs")
    activation = layer.activation
    if not all(abs(constant) < 1e30 for constant in (activation.a, activation.b)):
        return Refusal(f"a constant of {activation.name} is out of range")
    if activation.name == "softplus" and (activation.a == 0 or activation.b > 88):
        return Refusal("this Softplus can overflow, and PyTorch's way of doing so is kept")
    return None


def cut(call: Call, *, autocast: bool, for_speed: bool) -> list[Piece]:
    """Cover a chain with pieces. `for_speed` also leaves out what is legal but cannot pay."""
    sizes, count = call.chain.sizes, len(call.chain.layers)
    wide = [] if call.streamed else [i for i in range(1, count) if sizes[i] > WIDEST_HIDDEN]
    runs = []
    for start, stop in itertools.pairwise([0, *wide, count]):
        start, stop = start + (sizes[start] > WIDEST_END), stop - (sizes[stop] > WIDEST_END)
        if stop - start > 1 or (stop - start == count and not for_speed):
            runs += _quick_to_compile(call, start, stop) if for_speed else [(start, stop)]

    if not wide and max(sizes[0], sizes[-1]) <= WIDEST_END:
        reason = SINGLE_LINEAR
    else:
        reason = f"the kernels take hidden layers up to {WIDEST_HIDDEN} and ends up to {WIDEST_END}"
    pieces, done = [], 0
    for start, stop in runs:
        if start > done:
            pieces.append(Piece(done, start, Refusal(reason)))
        pieces.append(_kernel_piece(call, start, stop, autocast))
        done = stop
    return pieces + [Piece(done, count, Refusal(reason))] * (done < count)


def _kernel_piece(call: Call, start: int, stop: int, autocast: bool) -> Piece:
    part, after = call.part(start, stop), IDENTITY
    if part.training:
        # The input is cast first, as autocast does, and backward reads the copy.
        part = replace(part, input_dtype=part.dtype)
    *layers, last = part.chain.layers
    if autocast and stop == len(call.chain.layers) and last.activation.name == "softplus":
        # CUDA's autocast gives this one activation an fp32 result.
        part = replace(part, chain=Chain((*layers, replace(last, activation=IDENTITY))))
        after = last.activation
    return Piece(start, stop, part, after=after)


def _quick_to_compile(call: Call, start: int, stop: int) -> list[tuple[int, int]]:
    """Layers that do not repeat are unrolled, so a long run of them is halved."""
    layers = list(zip(call.generic.chain.layers, call.learned, strict=True))
    costs = [
        min(len(list(run)), 2) * (2 if max(layer.inputs, layer.outputs) > 128 else 1)
        for (layer, _), run in itertools.groupby(layers[start:stop])
    ]
    equal_widths = len(costs) <= 3  # the first layer, a loop and the last
    if equal_widths or sum(costs) * (2 if call.training else 1) <= _MOST_UNROLLED:
        return [(start, stop)]
    middle = math.ceil((start + stop) / 2)
    return _quick_to_compile(call, start, middle) + _quick_to_compile(call, middle, stop)
