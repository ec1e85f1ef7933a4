"""Quantised weights. At a byte each they can be counted; packed more tightly, they cannot."""

import re
from collections.abc import Iterable

from fusedmlp.counting.layers import Entry, by_layer
from fusedmlp.errors import InputError

# Where torch.ao keeps weights outside any tensor: in most layers, in RNNs, and in their cells.
PACKED_ATTRIBUTES = ("_packed_params", "_all_weight_values", "_packed_weight_ih")
_PACKED_NAME = re.compile(
    rf"(^|\.)({'|'.join(PACKED_ATTRIBUTES)}|q_?weight|weight_packed|quant_state|W_q)(\.|$)"
)
# What libraries pack several weights into. A file does not say how many.
_CONTAINERS = ("uint8", "uint16", "uint32", "int16", "int32", "float4_e2m1fn_x2")
_SCALE = re.compile(r"scale|zero_point|^(SCB|weight_format|zeros)$")
_OBSERVER = re.compile(r"(^|\.)(activation_post_process|weight_fake_quant)\.")


def packed(name: str) -> InputError:
    return InputError(
        f"{name} is quantised and packed, which hides its size; count the original model"
    )


def check_name(name: str) -> None:
    if _PACKED_NAME.search(name):
        raise packed(name)


def is_one_byte(entry: Entry) -> bool:
    """Quantised, with one element for each weight."""
    return entry.dtype.startswith(("float8", "qint", "quint")) or (
        entry.dtype == "int8" and entry.is_weight
    )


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
        if any(is_one_byte(entry) or entry.leaf == "zero_point" for entry in members):
            names |= {entry.name for entry in scales}
        names |= {entry.name for entry in members if _OBSERVER.search(entry.name)}
    return names
