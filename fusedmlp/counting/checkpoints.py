"""Counting a checkpoint, which does not say what is a parameter or what kind a layer is."""

import os
import re
from dataclasses import dataclass

from fusedmlp.counting.files import read_entries
from fusedmlp.counting.layers import Entry, layer_name, scale_names, tally_entries, weight_of
from fusedmlp.errors import InputError
from fusedmlp.files import reading, user_path
from fusedmlp.shapes.tally import Count, Kind

_BUFFER = re.compile(
    r"(^|\.)(running_(mean|var)|inv_freq|(cos|sin)_cached|freqs_(cis|cos|sin)|weight_u|_[uv]"
    r"|(\w+_)?mask|tril|masked_bias)$"
)
# What FLOP counters (thop, torchstat) and weight averaging leave in a model. It never reads them.
BOOKKEEPING = re.compile(
    r"(^|\.)(total_(ops|params)|n_averaged|num_batches_tracked|(input|output)_shape"
    r"|parameter_quantity|inference_memory|MAdd|Flops|Memory|duration)$"
)
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_MASK = re.compile(r"mask|causal", re.IGNORECASE)
_EMBEDDING = re.compile(r"(emb[^.]*|(^|\.)(wte|wpe|shared))(\.\d+)*$", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    count: Count
    buffers: int  # values left out as not being parameters, such as running statistics
    section: str | None  # the key that held the model, in a training checkpoint


def count_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Count a safetensors file, a state_dict, an index of shards, or a folder that holds one."""
    return read_checkpoint(path)[0]


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[Checkpoint, list[Entry]]:
    """The count, and every tensor of the model, buffers included."""
    with reading(file := user_path(path)):
        entries, section = read_entries(file)
        scales = scale_names(entries)
    names = {entry.name for entry in entries}
    parameters = [one for one in entries if one.name not in scales and not _is_buffer(one, names)]
    if not any(entry.size for entry in parameters):
        raise InputError(f"{file} holds no parameters; save model.state_dict() to count a model")
    buffers = sum(entry.size for entry in entries) - sum(entry.size for entry in parameters)
    return Checkpoint(tally_entries(parameters, _kind), buffers, section), entries


def _is_buffer(entry: Entry, names: set[str]) -> bool:
    if entry.leaf == "weight_v":  # weight_norm's parameter, but spectral_norm's buffer
        return entry.name.removesuffix("v") + "u" in names
    if BOOKKEEPING.search(entry.name) or _is_mask(entry):
        return True
    learnable = (entry.floating or entry.one_byte) and not entry.loose
    return bool(_BUFFER.search(entry.name)) or not (learnable or entry.is_weight)


def _is_mask(entry: Entry) -> bool:
    """One square matrix. A Linear's bias is a vector, and a learned one differs by head."""
    if len(entry.dimensions) < 2 or entry.size != entry.dimensions[-1] ** 2:
        return False
    if entry.leaf != "bias":  # GPT-2's name for its causal mask, and so that of its many copies
        return bool(_MASK.search(entry.leaf))
    for_any_head = len(entry.dimensions) == 4 and entry.size > 1
    return for_any_head or bool(_ATTENTION.search(layer_name(entry.name)))


def _kind(name: str, members: list[Entry]) -> Kind:
    rank = len(weight_of(members))
    if rank == 2:
        biased = any("bias" in entry.leaf for entry in members)
        return "embedding" if _EMBEDDING.search(name) and not biased else "dense"
    return "convolution" if rank > 2 else "other"
