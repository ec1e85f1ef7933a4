"""The fused chain for weights that are in no nn.Sequential."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp import compat
from fusedmlp.dispatch import tracing
from fusedmlp.dispatch.reports import note
from fusedmlp.dispatch.site import Site
from fusedmlp.errors import InputError
from fusedmlp.execution import activations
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
    if isinstance(hidden, nn.Module):
        if not torch.compiler.is_compiling():
            note(weights, "torch", f"the kernels do not have this {type(hidden).__name__}")
        for index in range(len(weights) - 1):
            x = hidden(nn.functional.linear(x, weights[index], biases[index]))
        return activations.apply(last, nn.functional.linear(x, weights[-1], biases[-1]))

    biased = tuple([bias is not None for bias in biases])
    parameters: list[Any] = [None] * (2 * len(weights))
    parameters[::2], parameters[1::2] = weights, biases
    if not all(biased):
        parameters = [each for at, each in enumerate(parameters) if at % 2 == 0 or each is not None]
    if torch.compiler.is_compiling():
        return tracing.run_chain(_chain(hidden, last, biased), x, parameters)
    return _site(hidden, last, biased).run(x, parameters)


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


def _chain(hidden: Activation, last: Activation, biased: tuple[bool, ...]) -> Chain:
    steps = [() if each.name == "identity" else (each,) for each in (hidden, last)]
    layers = [Layer(0, 0, bias, steps[0]) for bias in biased[:-1]]
    return Chain((*layers, Layer(0, 0, biased[-1], steps[1])))


@lru_cache(maxsize=256)
def _site(hidden: Activation, last: Activation, biased: tuple[bool, ...]) -> Site:
    return Site(_chain(hidden, last, biased))
