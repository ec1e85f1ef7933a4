"""The fused chain for weights that are in no nn.Sequential."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp import compat
from fusedmlp.dispatch import ensembles, tracing
from fusedmlp.dispatch.reports import note
from fusedmlp.dispatch.site import Site
from fusedmlp.errors import InputError
from fusedmlp.execution import activations
from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import IDENTITY, Activation, Chain, Layer

__all__ = ["mlp"]

_DEFAULTS = {each.definition.module: each for each in activations.DEFAULTS.values()}


def mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    activation: str | nn.Module | None = "relu",
    output_activation: str | nn.Module | None = None,
) -> Tensor:
    """`F.linear` with each weight in turn, and the activation between them.

    Weights are `[outputs, inputs]`, as nn.Linear keeps them. A bias may be None.
    An ensemble has weights `[members, outputs, inputs]` and biases `[members, outputs]`. Its input
    is `[members, ..., inputs]`, or `[rows, inputs]` for all members.
    """
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    if not weights:
        raise InputError("mlp needs at least one weight")
    if len(biases) != len(weights):
        raise InputError(f"mlp got {len(weights)} weights and {len(biases)} biases")
    hidden, last = _described(activation), _described(output_activation)
    if isinstance(last, nn.Module):
        return last(mlp(x, weights, biases, activation=activation))
    members = int(getattr(weights[0], "ndim", 2) == 3)
    if members:
        x = _ensemble_input(x, weights, biases)
    if isinstance(hidden, nn.Module):
        if not torch.compiler.is_compiling():
            shown = [each[0] for each in weights] if members else weights
            note(shown, "torch", f"the kernels do not have this {type(hidden).__name__}")
        linear = _linear_of_members if members else nn.functional.linear
        for index in range(len(weights) - 1):
            x = hidden(linear(x, weights[index], biases[index]))
        return activations.apply(last, linear(x, weights[-1], biases[-1]))

    biased = tuple([bias is not None for bias in biases])
    parameters: list[Any] = [None] * (2 * len(weights))
    parameters[::2], parameters[1::2] = weights, biases
    if not all(biased):
        parameters = [each for at, each in enumerate(parameters) if at % 2 == 0 or each is not None]
    if torch.compiler.is_compiling():
        return tracing.run_chain(_chain(hidden, last, biased, members), x, parameters)
    return _site(hidden, last, biased, members).run(x, parameters)


def _ensemble_input(x: Tensor, weights: list[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    """With the member axis first."""
    members = weights[0].shape[0]
    if not members:
        raise InputError("an ensemble needs at least one member")
    for weight, bias in zip(weights, biases, strict=True):
        shape = weight.shape
        if len(shape) != 3 or shape[0] != members or (bias is not None and bias.shape != shape[:2]):
            given = [list(each.shape) for each in (weight, bias) if each is not None]
            raise InputError(
                f"an ensemble of {members} needs weights [{members}, outputs, inputs] and biases "
                f"[{members}, outputs], but one layer has {given}"
            )
    if x.dim() == 2:
        return ensembles.for_each_member(x, members)
    if x.dim() < 2 or x.shape[0] != members:
        raise InputError(
            f"an ensemble of {members} needs an input [rows, inputs] or "
            f"[{members}, ..., inputs], not {list(x.shape)}"
        )
    return x


def _linear_of_members(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer = Layer(0, 0, bias is not None, members=1)
    return Reference([layer])(x, [weight] if bias is None else [weight, bias])


def _described(activation: str | nn.Module | None) -> Activation | nn.Module:
    """The module itself, if it has to be called."""
    if activation is None:
        return IDENTITY
    if not isinstance(activation, nn.Module):
        listed = activations.DEFAULTS.get(activation) if isinstance(activation, str) else None
        return listed or _DEFAULTS.get(activations.module_class(activation), IDENTITY)
    if compat.customised([activation]):
        return activation
    return (
        IDENTITY
        if type(activation) is nn.Identity
        else activations.describe(activation) or activation
    )


def _chain(hidden: Activation, last: Activation, biased: tuple[bool, ...], members: int) -> Chain:
    steps = [() if each.name == "identity" else (each,) for each in (hidden, last)]
    layers = [Layer(0, 0, bias, steps[0], members) for bias in biased[:-1]]
    return Chain((*layers, Layer(0, 0, biased[-1], steps[1], members)))


@lru_cache(maxsize=256)
def _site(hidden: Activation, last: Activation, biased: tuple[bool, ...], members: int) -> Site:
    return Site(_chain(hidden, last, biased, members))
