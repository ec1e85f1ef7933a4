"""The process-wide settings that steer dispatch.

They are not per thread or per context: backward runs on another thread, and a ContextVar breaks
`fullgraph` on torch 2.11.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from fusedmlp.errors import InputError
from fusedmlp.kernels.planning.devices import INTERPRETER, Device
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.trust.programs import Policy

BACKENDS = ("auto", "triton", "torch")


class State(NamedTuple):
    name: str
    strict: bool = False
    racing: bool = True
    pinned: Configuration | None = None
    cpu: Device | None = None  # runs the kernels for CPU tensors, if anything does
    plain_fp32: bool = False

    @property
    def policy(self) -> Policy:
        return Policy(self.name == "auto" and self.racing, self.pinned)


class Settings:
    """`now` follows from the blocks that are open, so those of two threads may end in any order."""

    def __init__(self, outside: State) -> None:
        self._outside = outside
        self._blocks: dict[object, dict[str, Any]] = {}  # in the order in which they began
        self._lock = threading.Lock()
        self.now = self._resolved()

    @contextmanager
    def changed(self, **fields: Any) -> Iterator[None]:
        block = object()
        try:
            with self._lock:
                self._blocks[block] = fields
                self.now = self._resolved()
            yield
        finally:
            with self._lock:
                self._blocks.pop(block, None)
                self.now = self._resolved()

    def _resolved(self) -> State:
        state = self._outside
        for fields in self._blocks.values():
            state = state._replace(**fields)
        if state.name == "triton" and not state.cpu:
            return state._replace(cpu=INTERPRETER)
        return state


def _known(name: str, source: str, names: tuple[str, ...] = BACKENDS) -> str:
    if name not in names:
        raise InputError(f"{source} must be one of {', '.join(names)}, not {name!r}")
    return name


def from_environment() -> State:
    name = _known(os.environ.get("FUSEDMLP_BACKEND") or "auto", "FUSEDMLP_BACKEND")
    fp32 = _known(os.environ.get("FUSEDMLP_FP32") or "auto", "FUSEDMLP_FP32", ("auto", "plain"))
    return State(name, plain_fp32=fp32 == "plain")


settings = Settings(from_environment())


def backend(name: str, *, strict: bool = False) -> AbstractContextManager[None]:
    """Choose how fused models run inside a `with` block, in every thread.

    "auto" takes the fastest correct path, "triton" the kernels wherever they are legal, and
    "torch" plain PyTorch. With `strict`, "triton" raises where a Linear cannot use the kernels.
    """
    if _known(name, "the backend") != "triton" and strict:
        raise InputError(f"strict=True goes with the backend 'triton', not {name!r}")
    return settings.changed(name=name, strict=strict)


def repeatable() -> AbstractContextManager[None]:
    """Ignore races and their remembered winners, so that the same call gives the same bits."""
    return settings.changed(racing=False)


def standing_in(device: Device) -> AbstractContextManager[None]:
    """Let `device` take CPU tensors as a GPU takes its own."""
    return settings.changed(cpu=device)
