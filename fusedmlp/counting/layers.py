"""Grouping named tensors into layers, for modules and checkpoints alike. Imports no torch."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fusedmlp.shapes.tally import Count, Kind, Part

# A weight also under the names that attention, pruning, weight_norm and parametrize give it.
_WEIGHT = re.compile(r"(in_proj_)?weight(_orig|_v)?|parametrizations\.weight\.original1?")


@dataclass(frozen=True)
class Entry:
    """One tensor of a state_dict."""

    name: str
    dimensions: tuple[int, ...]
    memory: Hashable  # equal for tied tensors
    dtype: str  # as PyTorch names it: "float32"
    loose: bool = False  # its place in a file says that it is a loss or the like
    load: Callable[[], Any] | None = None  # its values, for a tensor in a file

    @property
    def floating(self) -> bool:
        return self.dtype.startswith(("float", "bfloat", "complex"))

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def leaf(self) -> str:
        """Its name within its layer."""
        return self.name.removeprefix(layer_name(self.name)).removeprefix(".")

    @property
    def is_weight(self) -> bool:
        return bool(_WEIGHT.fullmatch(self.leaf))


def layer_name(tensor_name: str) -> str:
    if parametrized := re.search(r"(^|\.)parametrizations\.", tensor_name):
        return tensor_name[: parametrized.start()]
    return tensor_name.rpartition(".")[0]


def by_layer(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    layers: dict[str, list[Entry]] = {}
    for entry in entries:
        layers.setdefault(layer_name(entry.name), []).append(entry)
    return layers


def weight_of(entries: Iterable[Entry]) -> tuple[int, ...]:
    return next((entry.dimensions for entry in entries if entry.is_weight), ())


def tally_entries(entries: Iterable[Entry], kinds: Mapping[str, Kind]) -> Count:
    layers = by_layer(entries)
    owners: dict[Hashable, Entry] = {}
    # Embeddings claim first, so that a tied output matrix is one wherever it is declared.
    for name in sorted(layers, key=lambda name: kinds[name] != "embedding"):
        for entry in layers[name]:
            owners.setdefault(entry.memory, entry)
    parts = []
    for name, members in layers.items():
        own = sum(entry.size for entry in members if owners[entry.memory] is entry)
        tied = sum(entry.size for entry in members) - own
        parts.append(Part(name, kinds[name], own, weight_of(members), tied))
    return Count(tuple(parts))
