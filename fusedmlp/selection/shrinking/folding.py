"""The plain chain that a module equals, if there is one once scaling and BatchNorm are folded in.

It is read from the calls that the module makes, and kept only if it gives the module's outputs.
"""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.data.dataset import blocks
from fusedmlp.deployment.activations import IDENTITY, Activations, activation_module
from fusedmlp.deployment.model import plain_network
from fusedmlp.deployment.scaling import Scaling, Weights, fold
from fusedmlp.kernels.activations import ACTIVATIONS
from fusedmlp.selection.shrinking.teacher import Step, Teacher, same, spaced
from fusedmlp.shapes.shape import MAX_DEPTH, Shape

# Tried where a `forward` calls a function, so that no module says which it is.
USUAL_ACTIVATIONS = (
    *("relu", "tanh", "sigmoid", "silu", "gelu", "gelu:tanh", "elu", "leaky_relu"),
    *("leaky_relu:0.1", "leaky_relu:0.2", "softplus", "mish", "sine", "sine:30"),
)
_CHECKED_ROWS = 2048
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class PlainChain:
    """`weights` are float64, as for `activations.network(shape)`, with zeros for absent biases."""

    shape: Shape
    weights: Weights
    activations: Activations

    def network(self, dtype: torch.dtype, device: torch.device = _CPU) -> nn.Sequential:
        network = plain_network(self.shape, self.weights, dtype, device, self.activations)
        return network.requires_grad_(False)

    def outputs(self, x: np.ndarray, dtype: torch.dtype = torch.float64) -> np.ndarray:
        network, rows = self.network(dtype), torch.tensor(x, dtype=dtype)
        parts = [network(rows[block]) for block in blocks(len(x), max(self.shape.sizes))]
        return torch.cat(parts).double().numpy()

    def inside(self, scaling: Scaling) -> "PlainChain":
        """The network that computes the same with `scaling` around it."""
        undone = Scaling(
            -scaling.input_offset * scaling.input_scale,
            1 / scaling.input_scale,
            1 / scaling.output_scale,
            -scaling.output_offset / scaling.output_scale,
        )
        return replace(self, weights=fold(self.weights, undone))

    def digest(self) -> str:
        digest = hashlib.sha256(ascii((self.shape, self.activations)).encode())
        for tensor in self.weights.values():
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()


def named(layers: Sequence[Sequence[Tensor]]) -> Weights:
    """From each layer's weight and bias."""
    return {
        f"{2 * place}.{name}": tensor.contiguous()
        for place, pair in enumerate(layers)
        for name, tensor in zip(("weight", "bias"), pair, strict=True)
    }


def equal_chain(
    teacher: Teacher, x: np.ndarray, hidden: str | None, output: str | None
) -> PlainChain | None:
    """On the rows `x`. The activations are sought, unless they are named."""
    steps = teacher.run(spaced(x), ("linear", "batch_norm"))[1]
    if (read := _layers(steps, x.shape[1])) is None:
        return None
    shape, weights = read
    dtype, outputs = teacher.like.dtype, shape.sizes[-1]
    rows = torch.tensor(spaced(x, _CHECKED_ROWS)).to(dtype).double().numpy()
    expected = teacher(rows)
    offset, scale = _input_scaling(teacher, x)
    if expected.shape[1] != outputs or not np.isfinite([*expected.flat, *offset, *scale]).all():
        return None
    rows = (rows - offset) * scale

    names = [*filter(None, map(_name_of, teacher.module.modules())), *USUAL_ACTIVATIONS]
    inner = dict.fromkeys([hidden] if hidden else names)
    outer = dict.fromkeys([output] if output else [IDENTITY, *names])
    unscaled = Scaling(offset, scale, np.ones(outputs), np.zeros(outputs))
    # Against the spread, and for each output: a large offset or neighbour must hide nothing.
    slack = teacher.rounding() * expected.std(axis=0) + 2 * torch.finfo(dtype).eps * _rms(expected)
    slack = np.maximum(slack, np.finfo(float).tiny)
    few, wanted = spaced(rows), spaced(expected)
    as_they_are, rescaled = {}, {}
    with np.errstate(all="ignore"):
        for name in inner:
            sums = PlainChain(shape, weights, Activations(name)).outputs(few)
            for last in outer:
                got = activation_module(last)(torch.from_numpy(sums)).numpy()
                as_they_are[Activations(name, last)] = _rms(got - wanted), unscaled
            if IDENTITY in outer:
                fitted = _with_output_scaling(unscaled, sums, wanted)
                rescaled[Activations(name)] = _rms(fitted.outputs(sums) - wanted), fitted
        for readings in filter(None, (as_they_are, rescaled)):
            misses = {
                k: np.nan_to_num(miss / slack, nan=np.inf).max()
                for k, (miss, _) in readings.items()
            }
            nearest = min(misses, key=misses.__getitem__)
            chain, scaling = PlainChain(shape, weights, nearest), readings[nearest][1]
            exact, rounded = (
                scaling.outputs(chain.outputs(rows, d)) for d in (torch.float64, dtype)
            )
            if (_rms(exact - expected) <= slack + 4 * _rms(rounded - exact)).all():
                return replace(chain, weights=fold(weights, scaling))
    return None


def _layers(steps: Sequence[Step], inputs: int) -> tuple[Shape, Weights] | None:
    """The Linear layers in the order of their calls, if each fits the next."""
    places = [place for place, step in enumerate(steps) if step.name == "linear"]
    sizes = [tuple(steps[place].argument(0, "weight").shape) for place in places]
    ends = [inputs, *(size[0] for size in sizes)]
    if sizes != [(b, a) for a, b in itertools.pairwise(ends)] or not 1 < len(sizes) <= MAX_DEPTH:
        return None
    layers: list[tuple[Tensor, Tensor]] = []
    ahead = None  # a BatchNorm after the activation, for the next layer to take in
    # One before the first layer is a part of the inputs' scaling.
    for before, step in itertools.pairwise([steps[places[0]], *steps[places[0] :]]):
        if step.name == "linear":
            weight, bias = _double(step.argument(0, "weight")), _double(step.argument(1, "bias"))
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            layers.append(
                (weight * ahead[0], bias + weight @ ahead[1]) if ahead else (weight, bias)
            )
            ahead = None
            continue
        weight, bias = layers[-1]
        if step.given.shape[1] != len(weight):
            return None
        shift, one = step.function(
            torch.arange(2.0).double()[:, None].repeat(1, len(weight)),
            *map(_double, step.others),
            **{name: _double(value) for name, value in step.keywords.items()},
        )
        if same(before.result, step.given) and not ahead:
            layers[-1] = weight * (one - shift)[:, None], bias * (one - shift) + shift
        else:
            ahead = one - shift, shift
    biased = any(step.name != "linear" or step.argument(1, "bias") is not None for step in steps)
    return Shape(ends, biased), named(layers)


def _input_scaling(teacher: Teacher, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offset and the scale of each column on its way to the first layer, from two rows."""
    low, high = x.min(axis=0).astype(float), x.max(axis=0).astype(float)
    high = np.where(high > low, high, low + np.maximum(np.abs(low), 1))  # it may vary in use
    ends = torch.tensor(np.stack([low, high])).to(teacher.like.dtype).double().numpy()
    seen = _double(teacher.run(ends, ("linear",))[1][0].given).numpy()
    with np.errstate(all="ignore"):
        if seen.size != ends.size or np.array_equal(seen := seen.reshape(ends.shape), ends):
            return np.zeros(len(low)), np.ones(len(low))
        scale = (seen[1] - seen[0]) / (ends[1] - ends[0])
        return np.where(scale, ends[0] - seen[0] / scale, 0), scale


def _with_output_scaling(scaling: Scaling, sums: np.ndarray, wanted: np.ndarray) -> Scaling:
    """By least squares, for each output."""
    slope = np.nan_to_num(((sums - sums.mean(0)) * (wanted - wanted.mean(0))).mean(0) / sums.var(0))
    return replace(scaling, output_scale=slope, output_offset=(wanted - slope * sums).mean(0))


def _rms(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.square(values).mean(axis=0)))


def _double(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to_dense().to("cpu", torch.float64, copy=True)


def _name_of(module: nn.Module) -> str | None:
    """Of an activation, with its constant. A user's class may bear the name of a known one."""
    for name, row in ACTIVATIONS.items():
        if name != IDENTITY and type(module).__name__ == row.module.__name__:
            value = getattr(module, row.constants[0], None) if row.constants else None
            return f"{name}:{value}" if isinstance(value, int | float) else name
    return None
