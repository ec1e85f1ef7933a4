"""Where each part of a forward pass says which path it took: to `explain`, and to strict mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusedmlp.dispatch.backend import settings
from fusedmlp.kernels import compat


@dataclass(frozen=True)
class Note:
    layers: Sequence[Any]  # each a weight or a Linear
    path: str
    reason: str


def refuse(reason: str) -> RuntimeError:
    return RuntimeError(f"fusedmlp cannot use its kernels, and strict=True: {reason}")


def is_traced(x: object) -> bool:
    """A tracer is after the plain chain, so strict mode has nothing to object to."""
    return not isinstance(x, torch.Tensor) or compat.observer() is compat.TRACED


def note(layers: Sequence[Any], path: str, reason: str, *, excused: bool = False) -> None:
    if settings.recorder is not None:
        settings.recorder.append(Note(layers, path, reason))
    elif path == "torch" and settings.now.strict and not excused:
        raise refuse(reason)
