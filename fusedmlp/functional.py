"""The fused chain for weights that are in no nn.Sequential."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from fusedmlp.dispatch.reports import is_traced, note
from fusedmlp.dispatch.site import Site
from fusedmlp.errors import InputError
from fusedmlp.execution import activations
from fusedmlp.execution.plain import run_plain
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import IDENTITY, Activation
from fusedmlp.nn import tracing

__all__ = ["mlp"]

_DEFAULTS = {module: activations.describe(module()) for module in activations.MODULES.values()}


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
    pairs = [entry for pair in zip(weights, biases, strict=True) for entry in pair]
    hidden, last = _described(activation), _described(output_activation)
    if isinstance(last, nn.Module):
        return last(mlp(x, weights, biases, activation=activation))
    if isinstance(hidden, nn.Module):
        if not torch.compiler.is_compiling():
            note(weights, "torch", f"the kernels do not have this {type(hidden).__name__}")
        for index in range(len(weights) - 1):
            x = hidden(nn.functional.linear(x, weights[index], biases[index]))
        return run_plain(x, pairs[-2:], [last])

    each = (hidden,) * (len(weights) - 1) + (last,)
    if torch.compiler.is_compiling():
        return tracing.run_chain(x, pairs, each)
    if reason := compat.observer() or (
        type(x) not in (Tensor, nn.Parameter) and "the input is no ordinary tensor"
    ):
        note(weights, "torch", reason, excused=is_traced(x))
        return run_plain(x, pairs, each)
    return _site(hidden, last, len(weights))(x, pairs)


def _described(activation: str | nn.Module | None) -> Activation | nn.Module:
    """The module itself, if it has to be called."""
    if activation is None:
        return IDENTITY
    if not isinstance(activation, nn.Module):
        return _DEFAULTS.get(activations.module_class(activation)) or IDENTITY
    if compat.customised([activation]):
        return activation
    return (
        IDENTITY
        if type(activation) is nn.Identity
        else activations.describe(activation) or activation
    )


@lru_cache(maxsize=256)
def _site(hidden: Activation, last: Activation, layers: int) -> Site:
    return Site((hidden,) * (layers - 1) + (last,))
