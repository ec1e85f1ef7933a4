"""The model's tensors in a file written by torch.save, read by a weights-only load."""

import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fusedmlp.counting.layers import Entry, layer_name
from fusedmlp.counting.modules import entry_of
from fusedmlp.counting.quantised import check_name
from fusedmlp.errors import InputError

_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network")
_NOT_MODEL = re.compile(
    r"optim|^opt(_|$)|_opt$|sched|scaler|rng|callback|_extra_state", re.IGNORECASE
)
_DEEPEST = 8
_MOST_CLASSES = 100  # each costs one more attempt to load
_REMEDY = "save model.state_dict() instead"


class _Skipped:
    """Stands in for a class or function that the file names, so that none of its code runs."""

    name = ""

    def __init__(self, *arguments: Any) -> None:
        self.held: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.held = getattr(self, "held", None), state


class _SkippedDict(_Skipped):
    """PyTorch's unpickler fills only real dictionaries."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _SkippedList(_Skipped):
    """And appends only to real lists."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


def read_pickled(file: Path, *, zipped: bool) -> tuple[list[Entry], str | None]:
    """The tensors, and the key that held them in a training checkpoint."""
    content = _load(file, zipped)
    if isinstance(content, _Skipped):
        raise _unsafe(content.name)
    if not isinstance(content, Mapping):
        raise InputError(f"it holds a {type(content).__name__}; {_REMEDY}")
    section = next((key for key in _MODEL_KEYS if any(_entries(content.get(key)))), None)
    return list(_entries(content[section] if section else content)), section


def _load(file: Path, zipped: bool) -> Any:
    stand_ins: dict[str, type] = {}
    while True:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.serialization.safe_globals([(c, name) for name, c in stand_ins.items()]),
            ):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
        except Exception as error:  # a damaged file raises whatever the unpickler trips on
            refused = re.search(r"GLOBAL (\S+)", str(error))
            if not (isinstance(error, pickle.UnpicklingError) and refused):
                raise _failure(error, list(stand_ins)) from None
            name = refused[1] if "." in refused[1] else f"builtins.{refused[1]}"
            if name in stand_ins or len(stand_ins) == _MOST_CLASSES:
                raise _unsafe(name) from None
            stand_ins[name] = type("Skipped", (_stand_in_base(name),), {"name": name})


def _stand_in_base(name: str) -> type[_Skipped]:
    if name == "collections.deque":
        return _SkippedList
    return _SkippedDict if name.lower().endswith(("dict", "cfgnode")) else _Skipped


def _unsafe(name: str) -> InputError:
    return InputError(f"it holds a pickled {name}, which is not safe to load; {_REMEDY}")


def _failure(error: Exception, skipped: list[str]) -> InputError:
    if "TorchScript" in str(error):
        return InputError(f"it is a TorchScript program, which is not safe to load; {_REMEDY}")
    if "Unsupported operand" in str(error):
        return InputError("it is damaged, or its pickle_protocol is not torch.save's default")
    if skipped:
        return _unsafe(skipped[-1])
    return InputError("it is damaged, or was not written by torch.save")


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
