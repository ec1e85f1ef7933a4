"""The affine maps around a network, and folding them into its first and last layers."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fusedmlp.data.dataset import Dataset, blocks

Weights = dict[str, Tensor]  # the state_dict of an nn.Sequential of Linear and ReLU

# Standard deviations of a column that spans [−1, 1].
_UNIFORM_SPREAD = 3**-0.5
_LONG_TAIL = 0.25
_MOST_STRETCH = 8  # a column that is nearly always the same must not shout when it is not


@dataclass(frozen=True)
class Scaling:
    """y = network((x − input_offset) · input_scale) · output_scale + output_offset, in float64."""

    input_offset: np.ndarray
    input_scale: np.ndarray
    output_scale: np.ndarray
    output_offset: np.ndarray

    def inputs(self, x: np.ndarray) -> np.ndarray:
        return (x - self.input_offset) * self.input_scale

    def targets(self, y: np.ndarray) -> np.ndarray:
        return (y - self.output_offset) / self.output_scale

    def outputs(self, predicted: np.ndarray) -> np.ndarray:
        return predicted * self.output_scale + self.output_offset

    def only(self, inputs: np.ndarray, outputs: np.ndarray) -> "Scaling":
        """The identity, except in the columns that the two masks mark."""
        return Scaling(
            np.where(inputs, self.input_offset, 0.0),
            np.where(inputs, self.input_scale, 1.0),
            np.where(outputs, self.output_scale, 1.0),
            np.where(outputs, self.output_offset, 0.0),
        )


def fit_scaling(data: Dataset, rows: np.ndarray) -> Scaling:
    """Inputs to about [−1, 1] and regression targets to unit variance, from these rows alone."""
    low, high = np.full(data.inputs, np.inf), np.full(data.inputs, -np.inf)
    for block in blocks(len(rows), data.inputs):
        x = data.x[rows[block]]
        low, high = np.minimum(low, x.min(axis=0)), np.maximum(high, x.max(axis=0))
    # A column that never varied taught the network nothing, so it gets the scale 0.
    varies = high - low > np.finfo(np.float64).tiny
    input_scale = np.divide(2, high - low, out=np.zeros(data.inputs), where=varies)
    mean, deviation = np.zeros(data.outputs), np.ones(data.outputs)
    if not data.classes:
        for place in range(data.outputs):
            y = data.y[rows, place]
            mean[place] = y.mean()
            if y.max() > y.min() and y.std() > 0:
                deviation[place] = y.std()
    by_range = Scaling((low + high) / 2, input_scale, deviation, mean)
    return _centred_where_lopsided(by_range, data, rows)


def _centred_where_lopsided(by_range: Scaling, data: Dataset, rows: np.ndarray) -> Scaling:
    """By its range alone, a flag or a column with a long tail would sit near −1 in most rows."""
    mean, square = np.zeros((2, data.inputs))
    for block in blocks(len(rows), data.inputs):
        x = by_range.inputs(data.x[rows[block]])
        mean, square = mean + x.sum(axis=0) / len(rows), square + (x**2).sum(axis=0) / len(rows)
    spread = np.sqrt(np.maximum(square - mean**2, 0))
    two_valued = square > 1 - 1e-9
    tailed = (spread < _LONG_TAIL) & (by_range.input_scale > 0)
    stretch = _UNIFORM_SPREAD / np.maximum(spread, _UNIFORM_SPREAD / _MOST_STRETCH)
    shift = np.divide(
        mean, by_range.input_scale, out=np.zeros(data.inputs), where=two_valued | tailed
    )
    return replace(
        by_range,
        input_offset=by_range.input_offset + shift,
        input_scale=by_range.input_scale * np.select([two_valued, tailed], [0.5, stretch], 1),
    )


def fold(weights: Weights, scaling: Scaling) -> Weights:
    """float64 weights that compute the scaling too."""
    folded = {name: tensor.double() for name, tensor in weights.items()}
    folded["0.weight"] = folded["0.weight"] * torch.from_numpy(scaling.input_scale)
    shift = folded["0.weight"] @ torch.from_numpy(scaling.input_offset)
    folded["0.bias"] = folded["0.bias"] - shift
    weight, bias = last_layer(weights)
    scale = torch.from_numpy(scaling.output_scale)
    folded[weight] = folded[weight] * scale[:, None]
    folded[bias] = folded[bias] * scale + torch.from_numpy(scaling.output_offset)
    return folded


def last_layer(weights: Weights) -> tuple[str, str]:
    index = len(weights) - 2  # two tensors and two places for each layer
    return f"{index}.weight", f"{index}.bias"
