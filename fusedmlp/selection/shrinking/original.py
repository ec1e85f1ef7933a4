"""The trained model that is to shrink, from a module or a checkpoint."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.counting.checkpoints import BOOKKEEPING, read_checkpoint
from fusedmlp.counting.layers import Entry, by_layer
from fusedmlp.data.dataset import Label
from fusedmlp.deployment.activations import IDENTITY, Activations
from fusedmlp.errors import InputError
from fusedmlp.selection.shrinking.folding import PlainChain, equal_chain, named
from fusedmlp.selection.shrinking.teacher import Teacher, examine
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import chained_layers, dense_chain

GIVE_THE_MODULE = "build the model in Python, load its weights, and give it to fusedmlp.shrink"
# The names under which a layer may hold its weight: as it is, pruned, or under weight_norm.
_PRUNED = "{}_orig", "{}_mask"
_NORMED = (
    ("{}_g", "{}_v"),
    ("parametrizations.{}.original0", "parametrizations.{}.original1"),
)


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
    classes: tuple[tuple[Label, ...], ...] = ()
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


def from_checkpoint(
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
    chain, notes = (
        PlainChain(shape, named(layers), activations),
        (note, *_order_notes(names, shape)),
    )
    return Original.of(source, chain, device, notes=notes, guessed=True)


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
