"""Counting a checkpoint without running code from it. Safetensors files need no torch."""

import json
import os
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fusedmlp.counting.layers import Entry, by_layer, layer_name, tally_entries, weight_of
from fusedmlp.errors import InputError
from fusedmlp.shapes.tally import Count, Kind

_PATTERNS = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin")
_OTHER_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network")
_NOT_MODEL = re.compile(
    r"optim|^opt(_|$)|_opt$|sched|scaler|rng|callback|_extra_state", re.IGNORECASE
)
# A file does not say which tensors are parameters or what kind a layer is; names must do.
_BUFFER = re.compile(
    r"(^|\.)(running_(mean|var)|inv_freq|weight_u|(weight|bias)_mask|_[uv]"
    r"|(attn|attention)\.(masked_)?bias)$"
)
_EMBEDDING = re.compile(r"(emb[^.]*|(^|\.)(wte|wpe|shared))(\.\d+)*$", re.IGNORECASE)
_PACKED = re.compile(r"(^|\.)(_packed_params|qweight|weight_packed|quant_state)(\.|$)")
_FLOATING = ("F", "BF", "C")  # how safetensors' dtype names begin
_NEITHER = "it is neither a safetensors file nor a state_dict saved by torch.save, or is damaged"


@dataclass(frozen=True)
class Checkpoint:
    count: Count
    buffers: int  # values left out as not being parameters, such as running statistics
    section: str | None  # the key that held the model, in a training checkpoint


def count_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Count a safetensors file, a state_dict, an index of shards, or a folder that holds one."""
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            file = _only_checkpoint(file)
        entries, section = _read_shards(file) if file.suffix.lower() == ".json" else _read(file)
    except OSError as error:
        problem = error.strerror or error
        raise InputError(f"cannot read {error.filename or file}: {problem}") from None
    except InputError as error:
        raise InputError(f"cannot read {file}: {error}") from None
    names = {entry.name for entry in entries}
    parameters = [entry for entry in entries if not _is_buffer(entry, names)]
    if not any(entry.size for entry in parameters):
        raise InputError(f"{file} holds no parameters; save model.state_dict() to count a model")
    layers = by_layer(parameters)
    kinds = {name: _kind(name, members) for name, members in layers.items()}
    buffers = sum(entry.size for entry in entries) - sum(entry.size for entry in parameters)
    return Checkpoint(tally_entries(parameters, kinds), buffers, section)


def _only_checkpoint(folder: Path) -> Path:
    groups = [sorted(folder.glob(pattern)) for pattern in _PATTERNS]
    groups.append(
        sorted(file for file in folder.iterdir() if file.suffix.lower() in _OTHER_SUFFIXES)
    )
    found = next(filter(None, groups), [])
    if not found:
        raise InputError("the folder holds no .safetensors, .pt, .pth, .ckpt or .bin file")
    if len(found) > 1:
        raise InputError(f"the folder holds {len(found)} checkpoints; name one, such as {found[0]}")
    return found[0]


def _read_shards(index: Path) -> tuple[list[Entry], None]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        shards = [index.parent / name for name in sorted(names)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(
            "it is not an index of checkpoint shards; for a config.json, use `fusedmlp transformer`"
        ) from None
    entries = []
    for shard in shards:
        try:
            entries += _read(shard)[0]
        except InputError as error:
            raise InputError(f"in {shard.name}, {error}") from None
    return sorted(entries, key=_natural_order), None


def _read(file: Path) -> tuple[list[Entry], str | None]:
    with file.open("rb") as stream:
        start = stream.read(32)
    if not start:
        raise InputError("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer; fetch the weights with `git lfs pull`")
    if start[8:9] == b"{":
        return _read_safetensors(file), None
    zipped = start.startswith(b"PK\x03\x04")
    if not zipped and not start.startswith(b"\x80"):  # how a pickle begins
        raise InputError(_NEITHER)
    if file.suffix == ".safetensors":  # torch.load would go by the suffix
        raise InputError("it was written by torch.save, not safetensors; rename it to end in .pt")
    return _read_state_dict(file, zipped)


def _read_safetensors(file: Path) -> list[Entry]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            names = tensors.keys()
            slices = {name: tensors.get_slice(name) for name in names}
            entries = [
                Entry(name, tuple(part.get_shape()), name, part.get_dtype().startswith(_FLOATING))
                for name, part in slices.items()
            ]
    except SafetensorError as error:
        raise InputError(f"it is a damaged or incomplete safetensors file ({error})") from None
    for entry in entries:
        _refuse_packed(entry.name)
    return sorted(entries, key=_natural_order)


def _natural_order(entry: Entry) -> list[Any]:
    """The format keeps no layer order; this at least puts layer 2 before layer 10."""
    pieces = re.split(r"([0-9]+)", entry.name)
    return [(len(piece), piece) if odd % 2 else piece for odd, piece in enumerate(pieces)]


def _read_state_dict(file: Path, zipped: bool) -> tuple[list[Entry], str | None]:
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # a damaged file raises whatever the unpickler trips on
        raise InputError(_load_failure(error)) from None
    if not isinstance(content, Mapping):
        raise InputError(f"it holds a {type(content).__name__}; save model.state_dict() instead")
    section = next((key for key in _MODEL_KEYS if any(_entries(content.get(key)))), None)
    return list(_entries(content[section] if section else content)), section


def _load_failure(error: Exception) -> str:
    remedy = "save model.state_dict() instead"
    if "TorchScript" in str(error):
        return f"it is a TorchScript program, which is not safe to load; {remedy}"
    refused = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and refused:
        return f"it holds a pickled {refused[1]}, which is not safe to load; {remedy}"
    if "Unsupported operand" in str(error):
        return "it is damaged, or its pickle_protocol is not torch.save's default"
    return _NEITHER


def _entries(content: Any, prefix: str = "", levels: int = 8) -> Iterator[Entry]:
    """The tensors of a state_dict, or of all those that a dictionary holds."""
    import torch

    from fusedmlp.counting.modules import memory_of

    # Only an optimizer's state has param_groups.
    if not isinstance(content, Mapping) or "param_groups" in content or not levels:
        return
    nested = [
        entry
        for key, value in content.items()
        if not _NOT_MODEL.search(str(key))
        for entry in _entries(value, f"{prefix}{key}.", levels - 1)
    ]
    for key, value in content.items():
        _refuse_packed(str(key))
        if isinstance(value, torch.Tensor):
            # Beside whole state_dicts, a tensor that belongs to no layer is a loss or the like.
            loose = nested and not layer_name(str(key))
            learnable = (value.is_floating_point() or value.is_complex()) and not loose
            yield Entry(f"{prefix}{key}", tuple(value.shape), memory_of(value), learnable)
    yield from nested


def _refuse_packed(name: str) -> None:
    if _PACKED.search(name):
        raise InputError(
            f"{name} is quantised and packed, which hides its size; count the original model"
        )


def _is_buffer(entry: Entry, names: set[str]) -> bool:
    if entry.leaf == "weight_v":  # weight_norm's parameter, but spectral_norm's buffer
        return entry.name.removesuffix("v") + "u" in names
    return bool(_BUFFER.search(entry.name)) or not (entry.learnable or entry.is_weight)


def _kind(name: str, members: list[Entry]) -> Kind:
    rank = len(weight_of(members))
    if rank == 2:
        biased = any("bias" in entry.leaf for entry in members)
        return "embedding" if _EMBEDDING.search(name) and not biased else "dense"
    return "convolution" if rank > 2 else "other"
