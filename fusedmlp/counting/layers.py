"""Grouping named tensors into layers, for modules and checkpoints alike. Imports no torch.

Quantised weights of a byte each can be counted; packed more tightly, they cannot.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.shapes.tally import Count, Kind, Part

# A weight also under the names that attention, pruning, weight_norm and parametrize give it.
_WEIGHT = re.compile(r"(in_proj_)?weight(_orig|_v)?|parametrizations\.weight\.original1?")
# Where torch.ao keeps weights outside any tensor: in most layers, in RNNs, and in their cells.
PACKED_ATTRIBUTES = ("_packed_params", "_all_weight_values", "_packed_weight_ih")
_PACKED_NAME = re.compile(
    rf"(^|\.)({'|'.join(PACKED_ATTRIBUTES)}|q_?weight|weight_packed|quant_state|W_q)(\.|$)"
)
# What libraries pack several weights into. A file does not say how many.
_CONTAINERS = ("uint8", "uint16", "uint32", "int16", "int32", "float4_e2m1fn_x2")
_SCALE = re.compile(r"scale|zero_point|^(SCB|weight_format|zeros)$")
_OBSERVER = re.compile(r"(^|\.)(activation_post_process|weight_fake_quant)\.")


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

    @property
    def one_byte(self) -> bool:
        """Quantised, with one element for each weight."""
        coded = self.dtype.startswith(("float8", "qint", "quint"))
        return coded or (self.dtype == "int8" and self.is_weight)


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


def tally_entries(entries: Iterable[Entry], kind_of: Callable[[str, list[Entry]], Kind]) -> Count:
    layers = by_layer(entries)
    kinds = {name: kind_of(name, members) for name, members in layers.items()}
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


def packed(name: str) -> InputError:
    return InputError(
        f"{name} is quantised and packed, which hides its size; count the original model"
    )


def check_name(name: str) -> None:
    if _PACKED_NAME.search(name):
        raise packed(name)


def scale_names(entries: Iterable[Entry]) -> set[str]:
    """The tensors that only say how to decode others. Refuses a layer that is packed."""
    names = set()
    for members in by_layer(entries).values():
        scales = [entry for entry in members if _SCALE.search(entry.leaf)]
        for entry in members:
            check_name(entry.name)
            if entry.is_weight:
                hidden = entry.dtype in _CONTAINERS
            else:  # such as a mixture's `down_proj_blocks` beside `down_proj_scales`
                coded = entry.dtype in (*_CONTAINERS, "int8") and len(entry.dimensions) > 1
                hidden = coded and any(len(s.dimensions) > 0 for s in scales if s is not entry)
            if hidden and entry not in scales and not entry.leaf.endswith("mask"):
                raise packed(entry.name)
        if any(entry.one_byte or entry.leaf == "zero_point" for entry in members):
            names |= {entry.name for entry in scales}
        names |= {entry.name for entry in members if _OBSERVER.search(entry.name)}
    return names
