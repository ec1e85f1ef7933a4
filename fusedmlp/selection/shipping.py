"""From trained weights to the file that is shipped, scored as its user will run it."""

import math
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import nn

from fusedmlp.data.dataset import Dataset, Label
from fusedmlp.data.table import listing
from fusedmlp.deployment.model import ScaledModel as ScaledModel  # pickles name it here
from fusedmlp.deployment.model import plain_network
from fusedmlp.deployment.scaling import Scaling, Weights, fold, last_layer
from fusedmlp.latency.environment import dtype_name
from fusedmlp.selection.scoring.quality import Problem, Quality, assess, show_error
from fusedmlp.shapes.shape import Shape

FORMAT = "fusedmlp-model"
FORMAT_VERSION = 1
_TOLERATED_RISE = 1.05  # well inside the spread between seeds
_TOLERATED_ROWS = 0.002  # rounding may tip a row that lies on a class boundary
_SUSPECTS = 8


@dataclass(frozen=True)
class Shipment:
    """`content` is model.safetensors. It takes raw inputs unless there is a `scaling`."""

    shape: Shape
    content: bytes
    dtype: torch.dtype
    test: Quality
    scaling: Scaling | None = None
    harmed_columns: tuple[str, ...] = ()
    warning: str | None = None


def ship(
    problem: Problem,
    shape: Shape,
    weights: Weights,
    dtype: torch.dtype,
    device: torch.device,
    error_limit: float | None = None,
) -> Shipment:
    """Fold the scaling in, unless that costs quality on the validation rows."""
    data, scaling, metric = problem.data, problem.scaling, problem.metric

    def network(weights: Weights) -> nn.Sequential:
        return plain_network(shape, weights, dtype, device, problem.activations)

    def validate(inputs: np.ndarray, outputs: np.ndarray) -> float:
        """The error with the marked columns folded, and the others scaled outside."""
        model = network(fold(weights, scaling.only(inputs, outputs)))
        outside = scaling.only(~inputs, ~outputs)
        return assess(problem, problem.split.validation, model, outside).error

    def error_when_folding(marked: np.ndarray) -> float:
        return validate(*np.split(marked, [data.inputs]))

    columns = np.arange(data.inputs + data.outputs)
    unfolded, folded = error_when_folding(columns < 0), error_when_folding(columns >= 0)
    tolerated = unfolded * _TOLERATED_RISE + (_TOLERATED_ROWS if data.classes else 0)
    if error_limit is not None and unfolded <= error_limit:
        tolerated = min(tolerated, error_limit)
    beside, harmed, warning = None, [], None
    if folded <= tolerated:
        weights = fold(weights, scaling)
    else:
        suspects = _suspects(problem, dtype)
        errors = {column: error_when_folding(columns == column) for column in suspects}
        # Where only their sum does the harm, the worst one is named.
        guilty = [c for c in suspects if errors[c] > tolerated] or [
            max(errors, key=errors.__getitem__)
        ]
        names = (*data.input_names, *data.target_names)
        beside, harmed = scaling, [names[column] for column in guilty]
        effect = "give infinities"
        if math.isfinite(folded):
            change = f"{show_error(unfolded, metric)} to {show_error(folded, metric)}"
            effect = f"raise the validation {metric} from {change}"
        warning = (
            f"The weights take scaled inputs, not raw ones: `predict` applies scaling.json. Folded "
            f"into {dtype_name(dtype)} weights, the scaling of {listing(harmed)} would {effect}."
        )

    order = _class_order(data)
    stored = {name: tensor.to(dtype).contiguous() for name, tensor in weights.items()}
    metadata = {
        "format": "pt",  # the value that other loaders of safetensors files insist on
        FORMAT: str(FORMAT_VERSION),
        "sizes": str(list(shape.sizes)),
        "inputs": "raw" if beside is None else "scaled by scaling.json",
    }
    content = safetensors.torch.save(_with_outputs(stored, order), metadata)
    reloaded = _with_outputs(safetensors.torch.load(content), np.argsort(order))
    test = assess(problem, problem.split.test, network(reloaded), beside)
    return Shipment(shape, content, dtype, test, beside, tuple(harmed), warning)


def shipped_classes(data: Dataset) -> list[Label]:
    """The label of each output of the shipped model."""
    labels = [label for head in data.classes for label in head]
    return [labels[place] for place in _class_order(data)] if labels else []


def _class_order(data: Dataset) -> np.ndarray:
    """Training has classes in order of appearance; users expect each target's sorted."""
    order: list[int] = []
    for head in data.classes:
        order += [len(order) + place for place in np.argsort(np.array(head), kind="stable")]
    return np.array(order or range(data.outputs))


def _with_outputs(weights: Weights, order: np.ndarray) -> Weights:
    rows = torch.from_numpy(order)
    return {**weights, **{name: weights[name][rows] for name in last_layer(weights)}}


def _suspects(problem: Problem, dtype: torch.dtype) -> list[int]:
    """The columns, inputs then targets, whose variation the dtype resolves least well."""
    scaling, limits = problem.scaling, torch.finfo(dtype)
    offset, scale = scaling.input_offset, scaling.input_scale
    if not problem.data.classes:
        offset = np.concatenate([offset, scaling.output_offset])
        scale = np.concatenate([scale, 1 / scaling.output_scale])
    reach = np.divide(1, scale, out=np.zeros(len(scale)), where=scale > 0)
    out_of_range = (np.abs(offset) + reach > limits.max) | (scale > limits.max)
    risk = np.where(out_of_range, np.inf, np.abs(offset) * scale + reach * limits.tiny)
    return np.argsort(-risk, kind="stable")[:_SUSPECTS].tolist()
