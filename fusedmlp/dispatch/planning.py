"""From a chain and the facts of its tensors to a `Call`, without running anything."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.errors import Refusal
from fusedmlp.execution.reference import DEFAULT_EPS
from fusedmlp.kernels.chain import (
    DTYPES,
    NEVER_LEARNED,
    OPERANDS,
    Activation,
    Add,
    Affine,
    Call,
    Chain,
    Gain,
    Layer,
    Norm,
    Offset,
    Operand,
    Skip,
)

LEAST_EPS = 1e-30
# Of an ensemble. They bound the check's memory, and 32-bit offsets.
_MOST_MEMBERS, _MOST_MEMBER_PARAMETERS = 128, 2**28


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
    roles = [(slot.role, each) for slot, each in zip(chain.parameters, parameters, strict=True)]
    dtypes = {each.dtype for role, each in roles if role not in OPERANDS}
    if unknown := {x.dtype, *dtypes} - set(DTYPES):
        return Refusal(f"the kernels do not compute in {str(unknown.pop()).removeprefix('torch.')}")
    if len(dtypes) > 1 or (autocast is None and dtypes != {x.dtype}):
        return Refusal("the input and the parameters do not share one dtype")
    for role, each in roles:
        if role in OPERANDS and each.dtype != (autocast or x.dtype):
            return Refusal(f"a {role} has another dtype than the products")
        if role in NEVER_LEARNED and each.requires_grad:
            return Refusal(f"a {role} requires a gradient")

    layers, size = [], x.shape[-1] if x.shape else 0
    shapes = chain.by_layer(each.shape for each in parameters)
    for layer, own in zip(chain.layers, shapes, strict=True):
        weight = own["weight"]
        if layer.members:
            if len(weight) != 3 or weight[0] != parameters[0].shape[0]:
                return Refusal(f"a weight of the shape {list(weight)} does not fit its ensemble")
            layer = replace(layer, members=weight[0])
            weight = weight[:0:-1] if layer.transposed else weight[1:]
        if weight[1:] != (size,):
            return Refusal(f"{size} features reach a weight of the shape {list(weight)}")
        if (norm := layer.norm) and norm.name == "rms" and norm.eps == DEFAULT_EPS:
            # It is this in half precision too.
            layer = layer.with_step(replace(norm, eps=torch.finfo(torch.float32).eps))
        layers.append(replace(layer, inputs=size, outputs=weight[0]))
        if refusal := _objection(layers[-1], own):
            return refusal
        size = weight[0]

    if chain.members and (refusal := _too_large(Chain(tuple(layers)))):
        return refusal
    dtype = autocast or x.dtype
    return Call(
        Chain(tuple(layers)),
        dtype,
        input_dtype=x.dtype,
        parameter_dtype=dtypes.pop(),
        tf32=dtype == torch.float32 and compat.uses_tf32(),
        input_gradient=grad_mode and x.requires_grad,
        wanted=tuple(grad_mode and each.requires_grad for each in parameters),
        fp32_output=dtype != torch.float32 and bool(autocast) and widened(layers, x.device.type),
    )


def widened(layers: Sequence[Layer], device_type: str) -> bool:
    """Whether autocast has the last layer's steps end in fp32. For one activation, see cutting.

    An fp32 vector widens what it is applied to, so no front end lets a chain end in that.
    """
    wide = wide_skip = False
    for layer in layers:
        wide = False
        for step in layer.steps:
            if isinstance(step, Skip):
                wide_skip = wide
            elif isinstance(step, Add):
                wide |= wide_skip
            elif isinstance(step, Norm):
                wide |= compat.autocast_widens(f"{step.name}_norm", device_type)
            elif isinstance(step, Activation):
                wide |= step.definition.widened and compat.autocast_widens(step.name, device_type)
            elif not isinstance(step, Affine | Operand | Gain | Offset):
                raise TypeError(f"unknown step {step!r}")
    return wide and layers[-1].in_fp32


def _too_large(ensemble: Chain) -> Refusal | None:
    if not 0 < ensemble.members <= _MOST_MEMBERS:
        return Refusal(f"the kernels take ensembles of up to {_MOST_MEMBERS} members")
    size = sum(math.prod(slot.shape) for slot in ensemble.parameters if slot.role not in OPERANDS)
    if size > _MOST_MEMBER_PARAMETERS:
        return Refusal("this ensemble has more parameters than the kernels take")
    return None


def _objection(layer: Layer, shapes: dict[str, tuple[int, ...]]) -> Refusal | None:
    for role, shape in layer.shapes.items():
        broadcasts = role in OPERANDS and shapes[role][-1:] in ((), (1,), shape[1:])
        if shapes[role] != shape and not broadcasts:
            return Refusal(f"a {role} has the shape {list(shapes[role])}, not {list(shape)}")
    if layer.members and "mean" in shapes:
        return Refusal("the kernels take no BatchNorm in an ensemble")
    if not (layer.inputs and layer.outputs):
        return Refusal("a layer has no inputs or no outputs")
    for step in layer.steps:
        eps = step.eps if isinstance(step, Norm | Affine) else None
        if eps is not None and not LEAST_EPS <= eps < 1e30:
            return Refusal(f"a norm has eps={eps}, which the kernels do not take")
        if isinstance(step, Gain | Offset) and step.by and not 1e-30 < abs(step.by) < 1e30:
            return Refusal(f"the constant {step.by} is out of range")
    activation = layer.activation
    constants = activation.a, activation.b
    if not (
        all(abs(each) < 1e30 for each in constants) and activation.definition.takes(*constants)
    ):
        return Refusal(f"a constant of {activation.name} is out of range, where it can overflow")
    return None
