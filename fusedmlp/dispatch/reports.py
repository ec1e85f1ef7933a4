"""Where each part of a forward pass says which path it took: to `explain`, and to strict mode."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fusedmlp import compat
from fusedmlp.dispatch.backend import settings


@dataclass
class Note:
    layers: Sequence[Any]  # each a weight or a Linear
    path: str
    reason: str
    tiles: str = ""
    launching: bool = False  # whether what runs now is part of launching its kernel


class Notes(list[Note]):
    def __init__(self) -> None:
        self.encodings: list[tuple[tuple[int, int], str, str]] = []  # sizes, path and reason


# By thread. While it is empty, which is nearly always, no call spends time on notes.
recorders: dict[int, Notes] = {}
graph_watchers: dict[int, AbstractContextManager[Any]] = {}  # entered while a compiled graph runs


@contextmanager
def recording() -> Iterator[Notes]:
    """Collect the notes of this thread's calls. Strict mode does not raise in them meanwhile."""
    thread = threading.get_ident()
    outer, recorders[thread] = recorders.get(thread), Notes()
    try:
        yield recorders[thread]
    finally:
        if outer is None:
            del recorders[thread]
        else:
            recorders[thread] = outer


def listening() -> bool:
    return bool(recorders) or settings.now.strict


def listening_here() -> bool:
    return threading.get_ident() in recorders


def note_launching(now: bool) -> None:
    if notes := recorders.get(threading.get_ident()):
        notes[-1].launching = now


def note(
    layers: Sequence[Any], path: str, reason: str, tiles: str = "", *, excused: bool = False
) -> None:
    if (notes := recorders.get(threading.get_ident())) is not None:
        notes.append(Note(layers, path, reason, tiles))
    elif path == "torch" and settings.now.strict and not excused:
        raise strict_error(reason)


def note_encoding(sizes: tuple[int, int], path: str, reason: str, *, excused: bool = False) -> None:
    if (notes := recorders.get(threading.get_ident())) is not None:
        notes.encodings.append((sizes, path, reason))
    else:
        note((), path, reason, excused=excused)


def strict_error(reason: str) -> RuntimeError:
    return RuntimeError(f"fusedmlp cannot use its kernels, and strict=True: {reason}")


def is_traced(x: object) -> bool:
    """A tracer is after the plain chain, so strict mode has nothing to object to."""
    return not isinstance(x, torch.Tensor) or compat.observer() is compat.TRACED
