"""The process-wide settings that steer dispatch.

They are not per thread or per context: backward runs on another thread, and a ContextVar breaks
`fullgraph` on torch 2.11.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from fusedmlp.errors import InputError
from fusedmlp.kernels.configurations import Configuration
from fusedmlp.kernels.devices import Device

BACKENDS = ("auto", "triton", "torch")


class State(NamedTuple):
    name: str
    strict: bool = False
    racing: bool = True
    pinned: Configuration | None = None
    stand_in: Device | None = None  # takes CPU tensors in place of a GPU


class Settings:
    def __init__(self, name: str) -> None:
        self.now = State(name)
        self.recorder: list[Any] | None = None  # `explain` collects its reports here


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"{source} must be one of {', '.join(BACKENDS)}, not {name!r}")
    return name


settings = Settings(_known(os.environ.get("FUSEDMLP_BACKEND") or "auto", "FUSEDMLP_BACKEND"))


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    earlier = settings.now
    settings.now = earlier._replace(**fields)
    try:
        yield
    finally:
        settings.now = earlier


def backend(name: str, *, strict: bool = False) -> AbstractContextManager[None]:
    """Choose how fused models run inside a `with` block, in every thread.

    "auto" takes the fastest correct path, "triton" the kernels wherever they are legal, and
    "torch" plain PyTorch. With `strict`, "triton" raises where a Linear cannot use the kernels.
    """
    if _known(name, "the backend") != "triton" and strict:
        raise InputError(f"strict=True goes with the backend 'triton', not {name!r}")
    return changed(name=name, strict=strict)


def repeatable() -> AbstractContextManager[None]:
    """Ignore races and their remembered winners, so that the same call gives the same bits."""
    return changed(racing=False)
