"""The model's tensors in a file written by torch.save, read by a weights-only load."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from fusedmlp.counting.compat import refused_globals
from fusedmlp.counting.layers import Entry, check_name, layer_name
from fusedmlp.counting.modules import entry_of
from fusedmlp.errors import InputError

_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network")
_NOT_MODEL = re.compile(
    r"optim|^opt(_|$)|_opt$|sched|scaler|rng|callback|_extra_state", re.IGNORECASE
)
_DEEPEST = 8
_MOST_CLASSES = 100
_POLICY = "policy.pth"  # the networks in the zip file of stable-baselines3
_MOST_UNPACKED = 2**31
_REMEDY = "save model.state_dict() instead"


class _Skipped:
    """Stands in for a class or function that the file names, so that none of its code runs."""

    name = ""

    def __init__(self, *arguments: Any) -> None:
        self.held: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.held = getattr(self, "held", None), state


def read_pickled(file: Path, *, zipped: bool) -> tuple[list[Entry], str | None]:
    """The tensors, and the key that held them in a training checkpoint."""
    try:
        content, member = _load(file, zipped)
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            "it is damaged, or its pickle_protocol is not torch.save's default"
        ) from None
    except Exception:  # a damaged file raises whatever the unpickler trips on
        raise InputError("it is damaged, or was not written by torch.save") from None
    if isinstance(content, _Skipped):
        raise _unsafe(content.name)
    if not isinstance(content, Mapping):
        raise InputError(f"it holds a {type(content).__name__}; {_REMEDY}")
    section = next((key for key in _MODEL_KEYS if any(_entries(content.get(key)))), None)
    return list(_entries(content[section] if section else content)), member or section


def _load(file: Path, zipped: bool) -> tuple[Any, str | None]:
    """The content, and the member that held it if the file is an archive of other files."""
    if not zipped:
        with file.open("rb") as stream:  # three pickles of headers, then the content
            refused = [refused_globals(stream) for _ in range(4)][-1]
        return _weights_only(file, refused, mmap=False), None
    with zipfile.ZipFile(file) as archive:
        names = {Path(name).name: name for name in archive.namelist()}
        if _POLICY in names:
            if archive.getinfo(names[_POLICY]).file_size > _MOST_UNPACKED:
                raise InputError(f"its {_POLICY} is too large to read in place; unpack it first")
            policy = archive.read(names[_POLICY])
            unsafe = get_unsafe_globals_in_checkpoint(BytesIO(policy))
            return _weights_only(BytesIO(policy), unsafe, mmap=False), _POLICY
    if "data.pkl" not in names:
        raise InputError("it is a zip archive that torch.save did not write; give a file from it")
    if "constants.pkl" in names:
        raise InputError(f"it is a TorchScript program, which is not safe to load; {_REMEDY}")
    return _weights_only(file, get_unsafe_globals_in_checkpoint(file), mmap=True), None


def _weights_only(source: Path | BytesIO, refused: Collection[str], *, mmap: bool) -> Any:
    if len(refused) > _MOST_CLASSES:
        raise _unsafe(min(refused))
    stand_ins = safe_globals([(_stand_in(name), name) for name in refused])
    try:
        with warnings.catch_warnings(action="ignore"), stand_ins:
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception:
        if refused:
            raise _unsafe(" or ".join(sorted(refused)[:3])) from None
        raise


def _stand_in(name: str) -> type:
    members: dict[str, Any] = {"name": name}
    # PyTorch's unpickler appends only to real lists, and fills only real dictionaries.
    if name == "collections.deque":
        members["__new__"] = lambda *_: []
    elif name.lower().endswith(("dict", "cfgnode")):
        members["__new__"] = lambda *_: OrderedDict()
    return type("Skipped", (_Skipped,), members)


def _unsafe(name: str) -> InputError:
    return InputError(f"it holds a pickled {name}, which is not safe to load; {_REMEDY}")


def _entries(content: Any, prefix: str = "", levels: int = _DEEPEST) -> Iterator[Entry]:
    """The tensors of a state_dict, or of all those that a dictionary holds."""
    # Only an optimizer's state has param_groups.
    if not isinstance(content, Mapping) or "param_groups" in content or not levels:
        return
    wanted = {str(key): value for key, value in content.items() if not _NOT_MODEL.search(str(key))}
    nested = [
        entry
        for key, value in wanted.items()
        for entry in _entries(value, f"{prefix}{key}.", levels - 1)
    ]
    for key, value in content.items():
        check_name(key := str(key))
        if isinstance(value, torch.Tensor):
            # Beside whole state_dicts, a tensor that belongs to no layer is a loss or the like.
            yield entry_of(f"{prefix}{key}", value, loose=bool(nested) and not layer_name(key))
        elif isinstance(value, _Skipped) and key in wanted and _hides_weights(key, value):
            raise _unsafe(value.name)
    yield from nested


def _hides_weights(key: str, start: _Skipped) -> bool:
    """To skip a module, or a weight in a class of its own, would give a wrong count."""
    if key.rpartition(".")[2] in ("weight", "bias"):
        return True
    waiting: list[Any] = [start]
    seen = set()  # a pickle can hold cycles
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor) and value.dim() > 1:
            return True
        if isinstance(value, _Skipped):
            waiting.append(getattr(value, "held", None))
        elif isinstance(value, Mapping | list | tuple):
            waiting += value.values() if isinstance(value, Mapping) else value
    return False
