"""Where each part of a forward pass says which path it took: to `explain`, and to strict mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusedmlp.nn.backend import settings


@dataclass(frozen=True)
class Note:
    weights: Sequence[Any]  # or, for a layer that is called as a module, that module
    path: str
    reason: str


def refuse(reason: str) -> RuntimeError:
    return RuntimeError(f"fusedmlp cannot use its kernels, and strict=True: {reason}")


def note(pairs: Sequence[Any], path: str, reason: str, *, excused: bool = False) -> None:
    if settings.recorder is not None:
        settings.recorder.append(Note(pairs[::2], path, reason))
    elif path == "torch" and settings.now.strict and not excused:
        raise refuse(reason)
