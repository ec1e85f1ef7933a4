"""Deciding, without running anything, which layers of a call the kernels may take."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedmlp.kernels import compat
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

# What `describe` needs of a tensor. It is made of constants, so torch.compile can pass it too.
Facts = tuple[tuple[int, ...], torch.dtype, torch.device, bool]

# In "auto", a chain is cut so that a configuration compiles in under 10 s (docs/kernels.md).
_MOST_UNROLLED = 12


@dataclass(frozen=True)
class Piece:
    """Layers `start` to `stop`: a chain for the kernels, or the reason that there is none."""

    start: int
    stop: int
    call: Call | None
    reason: str = ""
    after: Activation = IDENTITY  # an output activation that is left to PyTorch


def facts_of(tensor: Tensor) -> Facts:
    return tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def uses_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and compat.matmul_precision() == "tf32"


def describe(
    x: Facts,
    pairs: Sequence[Any],
    activations: Sequence[Activation],
    autocast: torch.dtype | None,
    grad_mode: bool,
) -> Call | str:
    """The chain that a call computes, or why the kernels cannot. `pairs` holds Facts and None."""
    shape, input_dtype, device, input_gradient = x
    present = [facts for facts in pairs if facts is not None]
    if any(facts[2] != device for facts in present):
        return "the input and the parameters are on different devices"
    dtypes = {facts[1] for facts in present}
    if unknown := {input_dtype, *dtypes} - set(DTYPES):
        return f"the kernels do not compute in {str(unknown.pop()).removeprefix('torch.')}"
    if len(dtypes) > 1 or (autocast is None and dtypes != {input_dtype}):
        return "the input and the parameters do not share one dtype"

    layers, size = [], shape[-1] if shape else 0
    for weight, bias, activation in zip(pairs[::2], pairs[1::2], activations, strict=True):
        if weight[0][1:] != (size,):
            return f"{size} features reach a layer whose weight has the shape {list(weight[0])}"
        if bias is not None and bias[0] != weight[0][:1]:
            return f"a bias has the shape {list(bias[0])}, and its weight {list(weight[0])}"
        if 0 in weight[0]:
            return "a layer has no inputs or no outputs"
        if not all(abs(constant) < 1e30 for constant in (activation.a, activation.b)):
            return f"a constant of {activation.name} is out of range"
        if activation.name == "softplus" and (activation.a == 0 or activation.b > 88):
            return "this Softplus can overflow, and PyTorch's way of doing so is kept"
        layers.append(Layer(size, weight[0][0], bias is not None, activation))
        size = weight[0][0]

    dtype = autocast or input_dtype
    tf32, input_gradient = uses_tf32(dtype), grad_mode and input_gradient
    wanted = tuple(grad_mode and facts[3] for facts in present)
    return Call(
        Chain(tuple(layers)), dtype, input_dtype, dtypes.pop(), tf32, input_gradient, wanted
    )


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
        reason = "a single Linear has nothing to be fused with"
    else:
        reason = f"the kernels take hidden layers up to {WIDEST_HIDDEN} and ends up to {WIDEST_END}"
    pieces, done = [], 0
    for start, stop in runs:
        if start > done:
            pieces.append(Piece(done, start, None, reason))
        pieces.append(_kernel_piece(call, start, stop, autocast))
        done = stop
    return pieces + [Piece(done, count, None, reason)] * (done < count)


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
