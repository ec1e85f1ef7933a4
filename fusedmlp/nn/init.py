"""Starting weights for a chain of Linear layers with ReLU or sine between them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fusedmlp.errors import InputError
from fusedmlp.kernels.activations import Sine

SCHEMES = ("default", "he", "looks_linear", "siren")


def initialise(
    linears: Sequence[nn.Linear], scheme: str, activation: nn.Module | None = None
) -> None:
    """Set the weights and biases of a chain's layers, given in order, in place.

    "default" keeps what nn.Linear drew. The other schemes draw in float32 from the CPU's
    generator, so one seed gives one network on every device and, up to rounding, in every dtype.
    """
    if scheme not in SCHEMES:
        raise InputError(f"unknown init {scheme!r}: use one of {', '.join(SCHEMES)}")
    if scheme == "default":
        return
    if scheme == "siren" and not (isinstance(activation, Sine) and activation.frequency):
        raise InputError(
            'init="siren" needs a sine with a frequency, such as activation=fusedmlp.Sine(30)'
        )
    for index, linear in enumerate(linears):
        if linear.weight.is_meta or linear.weight.numel() == 0:
            continue
        outputs, inputs = linear.weight.shape
        last = index == len(linears) - 1
        bias = _zeros(outputs)
        if scheme == "siren":
            assert isinstance(activation, Sine)
            weight, bias = _siren_layer(outputs, inputs, activation.frequency, first=index == 0)
        elif scheme == "he" or len(linears) == 1:
            # No ReLU follows the last layer, so there is no lost half to make up for.
            weight = _normal(outputs, inputs, variance=(1 if last else 2) / inputs)
        elif index == 0:
            weight, bias = _first_layer(outputs, inputs)
        elif last:
            weight = _read_pairs(_normal(outputs, _signals(inputs), variance=1 / inputs**2), inputs)
        else:
            weight = _hidden_layer(outputs, inputs)
        with torch.no_grad():
            linear.weight.copy_(weight)
            if linear.bias is not None:
                linear.bias.copy_(bias)


def _siren_layer(
    outputs: int, inputs: int, frequency: float, *, first: bool
) -> tuple[Tensor, Tensor]:
    """Sitzmann et al., 2020. The first layer alone feels the frequency; the others cancel it."""
    bound = 1 / inputs if first else math.sqrt(6 / inputs) / abs(frequency)
    weight = _zeros(outputs, inputs).uniform_(-bound, bound)
    return weight, _zeros(outputs).uniform_(-(inputs**-0.5), inputs**-0.5)


# Looks-linear: a layer holds each signal z twice, as z and −z, and the next layer reads
# relu(z) − relu(−z) = z. The network starts as an affine map, so depth loses nothing.


def _first_layer(outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    # With inputs in [−1, 1] this spreads the kinks over the data, however many inputs there are.
    drawn = outputs - outputs // 2
    weight = _normal(drawn, inputs, variance=min(1, 2 / inputs))
    bias = _zeros(drawn).uniform_(-1, 1)
    return _write_pairs(weight, outputs), _write_pairs(bias, outputs)


def _hidden_layer(outputs: int, inputs: int) -> Tensor:
    pairs, signals = outputs // 2, _signals(inputs)
    # The gain keeps each unit's variance where the chain widens.
    gain = math.sqrt(max(1, pairs / signals))
    rotation = nn.init.orthogonal_(_zeros(pairs, signals), gain)
    odd_unit = _normal(outputs % 2, inputs, variance=2 / inputs)
    return _write_pairs(torch.cat([_read_pairs(rotation, inputs), odd_unit]), outputs)


def _signals(width: int) -> int:
    return max(1, width // 2)


def _write_pairs(rows: Tensor, width: int) -> Tensor:
    """[R; −R], then the unpaired unit of an odd width."""
    pairs = width // 2
    return torch.cat([rows[:pairs], -rows[:pairs], rows[pairs:]])


def _read_pairs(columns: Tensor, width: int) -> Tensor:
    """[C, −C], then zeros for the unpaired unit, which training brings in."""
    if width == 1:
        return columns
    return torch.cat([columns, -columns, _zeros(len(columns), width % 2)], dim=1)


def _normal(rows: int, columns: int, *, variance: float) -> Tensor:
    return _zeros(rows, columns).normal_(std=math.sqrt(variance))


def _zeros(*size: int) -> Tensor:
    return torch.zeros(size, dtype=torch.float32, device="cpu")
