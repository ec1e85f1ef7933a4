"""From trained weights to the file that is shipped, scored as its user will run it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fusedmlp.data.dataset import Dataset, Label
from fusedmlp.data.table import listing
from fusedmlp.deployment import folder as layout
from fusedmlp.deployment.model import ScaledModel as ScaledModel  # pickles name it here
from fusedmlp.deployment.scaling import Weights, fold, last_layer
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.selection.result import json_bytes
from fusedmlp.selection.scoring.quality import Problem, show_error
from fusedmlp.selection.trials.training import Trainer
from fusedmlp.shapes.shape import Shape

_TOLERATED_RISE = 1.05  # well inside the spread between seeds
_TOLERATED_ROWS = 0.002  # rounding may tip a row that lies on a class boundary
_SUSPECTS = 8


@dataclass(frozen=True)
class Shipment:
    files: dict[str, bytes]  # all but the report
    record: dict[str, Any]  # what the report says of them
    outputs: np.ndarray  # for the test rows


def ship(
    trainer: Trainer, shape: Shape, weights: Weights, error_limit: float, notes: list[str]
) -> Shipment:
    """Fold the scaling in, unless that costs quality on the validation rows."""
    problem, dtype = trainer.problem, resolve_dtype(trainer.deployed_dtype)
    files = {layout.ENCODING_FILE: json_bytes(problem.data.encoder.to_json())}
    beside = None
    if harmed := _harmed_by_folding(trainer, shape, weights, error_limit, notes):
        beside = problem.scaling
        formula = "y = model((x - input_offset) * input_scale) * output_scale + output_offset"
        head = {"format": "fusedmlp-scaling", "format_version": 1, "formula": formula}
        maps = {name: values.tolist() for name, values in vars(beside).items()}
        files[layout.SCALING_FILE] = json_bytes(head | maps)
    else:
        weights = fold(weights, problem.scaling)

    order = _class_order(problem.data)
    stored = {name: tensor.to(dtype).contiguous() for name, tensor in weights.items()}
    metadata = {
        "format": "pt",  # the value that other loaders of safetensors files insist on
        "fusedmlp-model": "1",  # the version of this format
        "sizes": str(list(shape.sizes)),
        "inputs": "scaled by scaling.json" if harmed else "raw",
    }
    content = safetensors.torch.save(_with_outputs(stored, order), metadata)
    reloaded = _with_outputs(safetensors.torch.load(content), np.argsort(order))
    outputs = problem.outputs(trainer.deployed(shape, reloaded), problem.split.test, beside)
    record = {
        "file": layout.MODEL_FILE,
        "sha256": layout.checksum(layout.MODEL_FILE, content),
        "checksums": {name: layout.checksum(name, other) for name, other in files.items()},
        "dtype": trainer.deployed_dtype,
        "activation": problem.activations.hidden,
        "output_activation": problem.activations.output,
        "encoding": layout.ENCODING_FILE,
        "raw_inputs": not harmed,
        "scaling": layout.SCALING_FILE if harmed else None,
        "columns_harmed_by_folding": harmed,
    }
    return Shipment({layout.MODEL_FILE: content, **files}, record, outputs)


def _harmed_by_folding(
    trainer: Trainer, shape: Shape, weights: Weights, error_limit: float, notes: list[str]
) -> list[str]:
    problem, dtype = trainer.problem, trainer.deployed_dtype
    data, scaling, metric = problem.data, problem.scaling, problem.metric

    def error_when_folding(marked: np.ndarray) -> float:
        """The other columns are scaled outside."""
        inputs, outputs = np.split(marked, [data.inputs])
        model = trainer.deployed(shape, fold(weights, scaling.only(inputs, outputs)))
        return problem.validate(model, scaling.only(~inputs, ~outputs))[0]

    columns = np.arange(data.inputs + data.outputs)
    unfolded, folded = error_when_folding(columns < 0), error_when_folding(columns >= 0)
    tolerated = unfolded * _TOLERATED_RISE + (_TOLERATED_ROWS if data.classes else 0)
    if unfolded <= error_limit:
        tolerated = min(tolerated, error_limit)
    if folded <= tolerated:
        return []
    errors = {c: error_when_folding(columns == c) for c in _suspects(problem, resolve_dtype(dtype))}
    # Where only their sum does the harm, the worst one is named.
    guilty = [c for c in errors if errors[c] > tolerated] or [max(errors, key=errors.__getitem__)]
    harmed = [(*data.input_names, *data.target_names)[column] for column in guilty]
    effect = "give infinities"
    if math.isfinite(folded):
        change = f"{show_error(unfolded, metric)} to {show_error(folded, metric)}"
        effect = f"raise the validation {metric} from {change}"
    notes.append(
        f"The weights take scaled inputs, not raw ones: `predict` applies scaling.json. Folded "
        f"into {dtype} weights, the scaling of {listing(harmed)} would {effect}."
    )
    return harmed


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
