"""From a path to the tensors that it holds. Safetensors files need no torch."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fusedmlp.counting.layers import Entry
from fusedmlp.errors import InputError, framed

_PATTERNS = (
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
    "pytorch_model.bin",
    "pytorch_model-*.bin",
)
_OTHER_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
SHARD = re.compile(r"(?P<start>.*?)(?P<number>\d+)(?P<end>-of-(?P<total>\d+)\.\w+)")
_DTYPE_WORDS = {"F": "float", "BF": "bfloat", "C": "complex", "I": "int", "U": "uint"}


def read_entries(path: Path) -> tuple[list[Entry], str | None]:
    """The tensors, and the key that held the model in a training checkpoint."""
    files = _checkpoint_in(path) if path.is_dir() else [path]
    if files[0].suffix.lower() == ".json":
        files = _indexed(files[0])
    elif files == [path]:
        return _read(path)
    entries: dict[str, Entry] = {}
    for file in files:
        with framed(f"in {file.name}, "):
            found, section = _read(file)
        if len(files) == 1:
            return found, section
        if repeated := [entry.name for entry in found if entry.name in entries]:
            raise InputError(
                f"{repeated[0]} is in several shards, whole or in pieces; merge the shards first"
            )
        entries |= {entry.name: entry for entry in found}
    return sorted(entries.values(), key=_natural_order), None


def _checkpoint_in(folder: Path) -> list[Path]:
    """One file, or all the shards of one checkpoint."""
    groups = [sorted(folder.glob(pattern)) for pattern in _PATTERNS]
    others = sorted(file for file in folder.iterdir() if file.suffix.lower() in _OTHER_SUFFIXES)
    if not (found := next(filter(None, groups), others)):
        raise InputError("the folder holds no .safetensors, .pt, .pth, .ckpt or .bin file")
    shards = [shard for file in found if (shard := SHARD.fullmatch(file.name))]
    if len(shards) == len(found) and len({(one["start"], one["end"]) for one in shards}) == 1:
        numbers, total = sorted(int(one["number"]) for one in shards), int(shards[0]["total"])
        # Most count from 1, some from 0, and of those some name the last and not the total.
        if numbers != list(range(min(numbers[0], 1), numbers[-1] + 1)) or len(numbers) < total:
            raise InputError(f"it holds {len(numbers)} of {total} shards; fetch the others")
    elif len(found) > 1:
        raise InputError(f"the folder holds {len(found)} checkpoints; name one, such as {found[0]}")
    return found


def _indexed(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [index.parent / name for name in sorted(names)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(
            "it is not an index of checkpoint shards; for a config.json, use `fusedmlp transformer`"
        ) from None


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
        raise InputError(
            "it is neither a safetensors file nor a state_dict saved by torch.save, or is damaged"
        )
    if file.suffix == ".safetensors":  # torch.load would go by the suffix
        raise InputError("it was written by torch.save, not safetensors; rename it to end in .pt")
    from fusedmlp.counting.pickled import read_pickled  # imports torch

    return read_pickled(file, zipped=zipped)


def _read_safetensors(file: Path) -> list[Entry]:
    entries = []
    try:
        with safe_open(file, framework="numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it is no dictionary)
                part = tensors.get_slice(name)
                size, dtype = tuple(part.get_shape()), _dtype_name(part.get_dtype())
                entries.append(Entry(name, size, name, dtype, load=partial(_values, file, name)))
    except SafetensorError as error:
        raise InputError(f"it is a damaged or incomplete safetensors file ({error})") from None
    return sorted(entries, key=_natural_order)


def _dtype_name(code: str) -> str:
    """F32 is float32. Safetensors gives F4 its true size, so it is not taken for packed."""
    return re.sub(r"^[A-Z]+(?=\d)", lambda word: _DTYPE_WORDS.get(word[0], word[0]), code).lower()


def _values(file: Path, name: str) -> Any:
    with safe_open(file, framework="pt") as tensors:
        return tensors.get_tensor(name)


def _natural_order(entry: Entry) -> list[Any]:
    """The format keeps no layer order; so 2 goes before 10, and an encoder before a decoder."""
    pieces = re.split(r"([0-9]+)", re.sub(r"\bdec", "enc~", entry.name))
    return [(len(piece), piece) if odd % 2 else piece for odd, piece in enumerate(pieces)]
