"""The affine maps around a network, and folding them into its first and last layers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fusedmlp.data.dataset import Dataset, blocks

Weights = dict[str, Tensor]  # the state_dict of an nn.Sequential of Linear and ReLU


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
    """Inputs to [−1, 1] and regression targets to unit variance, from the given rows alone."""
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
    return Scaling((low + high) / 2, input_scale, deviation, mean)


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
