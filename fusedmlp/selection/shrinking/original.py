"""The trained model that is to shrink, and its data. Each says how the other is to be read."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.counting.checkpoints import BOOKKEEPING, read_checkpoint
from fusedmlp.counting.layers import Entry, by_layer
from fusedmlp.data.dataset import Dataset
from fusedmlp.data.loading import load_data
from fusedmlp.data.table import NoSuchColumn, listing
from fusedmlp.deployment.activations import IDENTITY, Activations, activation_module
from fusedmlp.deployment.folder import MODEL_FILE, holds_result
from fusedmlp.deployment.model import ScaledModel
from fusedmlp.deployment.saved import Saved, activations_of, load
from fusedmlp.deployment.scaling import Scaling, fold
from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.selection.result import Selection
from fusedmlp.selection.scoring.quality import Classes
from fusedmlp.selection.shrinking.folding import PlainChain, equal_chain, named
from fusedmlp.selection.shrinking.teacher import Teacher, Unfit, examine
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import chained_layers, dense_chain
from fusedmlp.wording import plural

GIVE_THE_MODULE = "build the model in Python, load its weights, and give it to fusedmlp.shrink"
# The names under which a layer may hold its weight: as it is, pruned, or under weight_norm.
_PRUNED = "{}_orig", "{}_mask"
_NORMED = ("{}_g", "{}_v"), ("parametrizations.{}.original0", "parametrizations.{}.original1")


@dataclass(frozen=True)
class Original:
    """The teacher gives every answer. A chain that equals it gives the smaller models a start."""

    teacher: Teacher
    chain: PlainChain | None
    inputs: int
    outputs: int
    parameters: int
    activations: Activations  # of the smaller models
    notes: tuple[str, ...] = ()
    guessed: bool = False  # it was rebuilt from a checkpoint, which shows only weights
    # What a saved result knows of its outputs.
    classes: Classes = ()
    target_names: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: str, chain: PlainChain, device: torch.device, **known: Any) -> "Original":
        # In float32, large raw inputs can lose the digits that tell them apart.
        teacher, shape = Teacher(source, chain.network(torch.float64, device)), chain.shape
        sizes = shape.sizes[0], shape.sizes[-1], shape.parameters
        return cls(teacher, chain, *sizes, chain.activations, **known)

    @property
    def source(self) -> str:
        return self.teacher.source

    @property
    def smallest(self) -> Shape:
        return Shape([self.inputs, 1, self.outputs])

    def __str__(self) -> str:
        return str(self.chain.shape) if self.chain else self.source


def open_model(
    model: Any, data: Any, hidden: Any, output: Any, options: dict[str, Any], device: torch.device
) -> tuple[Original, Dataset]:
    """`options` are those of `load_data`."""
    for flag, text in (("activation", hidden), ("output_activation", output)):
        if text is not None and not isinstance(text, str):
            raise InputError(f'{flag} must be a name such as "tanh", not {text!r:.40}')
        activation_module(text or IDENTITY)
    source = "the selection"
    if isinstance(model, Selection):
        model = model._saved
    elif isinstance(model, str | os.PathLike):
        path = user_path(model)
        if holds_result(folder := path.parent if path.name == MODEL_FILE else path):
            source, model = os.fspath(model), load(folder)

    if isinstance(model, Saved):
        if hidden or output:
            raise InputError(f"{source} records its activations; leave them out")
        original = _from_result(model, source, device)
        return original, _encoded(data, model, original, options)
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise InputError(
            f"the model must be an nn.Module, a checkpoint's path or a result of select, "
            f"not {type(model).__name__}"
        )
    if not isinstance(model, nn.Module):  # first, since the data may take long to read
        model = _from_checkpoint(model, Activations(hidden or "relu", output or IDENTITY), device)
    options = {**options, "as_numbers": True, "unlabelled": True}
    dataset = load_data(data, **options)
    try:
        if isinstance(model, nn.Module):
            return from_module(model, dataset.x, hidden, output), dataset
        if model.inputs != dataset.inputs:
            raise Unfit(f"the model takes {plural(model.inputs, 'input')}")
        return model, dataset
    except Unfit as error:
        raise InputError(
            f"{error}, but {dataset.source} has {plural(dataset.inputs, 'input')}: "
            f"{listing(dataset.input_names, 8)}; if some are not inputs, name the labels with "
            "--target, and other columns with --ignore"
        ) from error.__cause__


def _from_result(saved: Saved, source: str, device: torch.device) -> Original:
    model, report = saved.model, saved.report
    network = model.network if isinstance(model, ScaledModel) else model
    weights = {name: one.cpu().double() for name, one in network.state_dict().items()}
    if isinstance(model, ScaledModel):
        maps = (model.get_buffer(name).cpu().numpy() for name in Scaling.__dataclass_fields__)
        weights = fold(weights, Scaling(*maps))
    labels, ranges = report["classes"], report["data"]["target_outputs"]
    return Original.of(
        source,
        PlainChain(Shape(report["choice"]["sizes"]), weights, activations_of(report)),
        device,
        classes=tuple(tuple(labels[a:b]) for a, b in ranges) if labels else (),
        target_names=tuple(report["data"]["target_names"]),
    )


def _encoded(data: Any, saved: Saved, original: Original, options: dict[str, Any]) -> Dataset:
    """Through the result's own encoding, with its targets where the data has them."""
    options = {**options, "encoder": saved.encoder, "unlabelled": True}
    options["task"] = "classification" if original.classes else "regression"
    if options["target"] is None:
        with suppress(NoSuchColumn):
            labelled: dict[str, Any] = {**options, "target": original.target_names}
            return load_data(data, **labelled)
    return load_data(data, **options)


def from_module(
    model: nn.Module, x: np.ndarray, hidden: str | None, output: str | None
) -> Original:
    teacher, bound = examine(f"the {type(model).__name__}", model, x)
    # A frozen or quantised model has no parameters, and holds its weights in some other way.
    held: list[Tensor] = [*model.parameters()] or [*model.buffers()]
    if not (parameters := sum(one.numel() for one in held)):
        raise InputError(f"{teacher.source} has no parameters; give the model as it was trained")
    notes = []
    if teacher.scores:
        notes.append(
            "The original ends in a softmax. The smaller model returns the scores before it."
        )
    if chain := equal_chain(teacher, x, hidden, output):
        activations = chain.activations
        notes.append(
            f"On these rows {teacher.source} equals the plain chain {chain.shape}, with any "
            "scaling and BatchNorm folded in, so the smaller models start from its weights."
        )
    else:
        activations = Activations(hidden or "relu", output or bound or IDENTITY)
        notes.append(
            f"No plain chain was found that equals {teacher.source}, so the smaller models are "
            f"distilled from its answers alone, as {activations.hidden} networks of equal size. "
            "They start from random weights, and more --steps may do better."
        )
    outputs = teacher(x[:2]).shape[1]
    return Original(teacher, chain, x.shape[1], outputs, parameters, activations, tuple(notes))


def _from_checkpoint(
    path: str | os.PathLike[str], activations: Activations, device: torch.device
) -> Original:
    source = os.fspath(path)
    checkpoint, entries = read_checkpoint(path)
    if (shape := dense_chain(checkpoint.count)) is None:
        raise InputError(
            f"the layers of {source} do not feed one another; in Python, give fusedmlp.shrink a "
            "module that returns what you need of them as one tensor, such as a policy's mean"
        )
    if not shape.depth:
        raise InputError(f"{source} is a single layer, {shape}, with no hidden width to cut")
    names = [layer.name for layer in chained_layers(checkpoint.count)]
    read = by_layer(one for one in entries if not (one.loose or BOOKKEEPING.search(one.name)))
    unread = {name: {entry.leaf: entry for entry in layer} for name, layer in read.items()}
    pairs = [[_take(unread[name], leaf) for leaf in ("weight", "bias")] for name in names]
    # A buffer may be a scale or a norm that the model's code applies, and no file shows where.
    if extra := [entry.name for layer in unread.values() for entry in layer.values()]:
        raise InputError(
            f"{source} also holds {extra[0]}, and does not show how it is used; {GIVE_THE_MODULE}"
        )
    layers = [_checked(source, place, *pair) for place, pair in enumerate(pairs, start=1)]
    note = (
        f"A checkpoint shows no activation and no skips: took {activations.hidden}, which "
        f"--activation changes, in a plain chain. If the model does more, {GIVE_THE_MODULE}."
    )
    chain, order = PlainChain(shape, named(layers), activations), _order_notes(names, shape)
    return Original.of(source, chain, device, notes=(note, *order), guessed=True)


def _take(layer: dict[str, Entry], leaf: str) -> Tensor | None:
    """The tensor that the layer computes with. Its entries are removed from `layer`."""
    for form in (("{}",), _PRUNED, *_NORMED):
        keys = [name.format(leaf) for name in form]
        if layer.keys() >= set(keys):
            first, *rest = (one.load().to_dense() for one in map(layer.pop, keys) if one.load)
            if form in _NORMED:  # the length has a size of 1 wherever the norm runs
                over = [side for side in (0, 1) if first.dim() < 2 or first.shape[side] == 1]
                return first * rest[0] / torch.linalg.vector_norm(rest[0], dim=over, keepdim=True)
            return first * rest[0].to(first) if rest else first
    return None


def _checked(source: str, place: int, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    if weight is None or weight.is_meta or not weight.is_floating_point() or weight.itemsize < 2:
        raise InputError(f"{source} holds no float weights; give the model as it was trained")
    bias = torch.zeros(len(weight)) if bias is None else bias
    if bias.shape != weight.shape[:1]:
        raise InputError(f"the biases of {source} do not fit weights stored as nn.Linear's are")
    pair = [one.to(torch.float64, copy=True) for one in (weight, bias)]
    if not all(one.isfinite().all() for one in pair):
        raise InputError(f"layer {place} of {source} holds NaN or infinity")
    return pair


def _order_notes(names: Sequence[str], shape: Shape) -> tuple[str, ...]:
    """Square layers of one size chain in any order, and only their numbers can vouch for one."""
    stems: dict[int, set[str]] = {}
    for name, layer in zip(names, shape.layers, strict=True):
        if layer.inputs == layer.outputs:
            stems.setdefault(layer.inputs, set()).add(re.sub(r"\d+", "", name))
    if all(len(alike) == 1 for alike in stems.values()):
        return ()
    return (f"Nor does it show the order of its layers: took {', '.join(names)}.",)
