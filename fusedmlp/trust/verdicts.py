"""Results of checks and races, kept on disk by GPU, versions and kernel source.

Each is one small file that is replaced atomically, so readers need no lock. It is only a
cache: a file that is missing, damaged or cannot be written means that the work is done again.
"""

import hashlib
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import filelock
import torch

import fusedmlp
from fusedmlp.files import write_atomically
from fusedmlp.kernels.planning.devices import Device

FORMAT_VERSION = 1
_UNWRITABLE = (OSError, RuntimeError)  # the second: there is no home folder, or no locking


def folder() -> Path:
    if chosen := os.environ.get("FUSEDMLP_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusedmlp")


@cache
def source_digest(*packages: str) -> str:
    """Of every file in these packages of fusedmlp, at any depth."""
    digest = hashlib.sha256()
    for package in packages:
        root = Path(next(iter(importlib.import_module(f"fusedmlp.{package}").__path__)))
        for path in sorted(root.rglob("*.py")):
            digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def _software() -> str:
    source = source_digest("kernels", "execution", "trust")
    triton = importlib.import_module("triton").__version__
    return f"{fusedmlp.__version__} {source} torch {torch.__version__} triton {triton}"


def path_of(device: Device, question: object) -> Path:
    facts = (_software(), device.name, device.architecture, device.multiprocessors)
    return folder() / f"{hashlib.sha256(repr((*facts, question)).encode()).hexdigest()}.json"


def _record(device: Device, path: Path, answer: str) -> dict[str, object]:
    seal = hashlib.sha256(f"{path.stem} {answer!r}".encode()).hexdigest()
    return {"format_version": FORMAT_VERSION, "gpu": device.name, "answer": answer, "seal": seal}


def recall(device: Device, question: object) -> str | None:
    if device.kind != "gpu":
        return None
    try:
        path = path_of(device, question)
        record = json.loads(path.read_bytes())
        return str(record["answer"]) if record == _record(device, path, record["answer"]) else None
    except (OSError, RuntimeError, ValueError, KeyError, TypeError):
        return None


def remember(device: Device, question: object, answer: str) -> bool:
    """Whether the answer could be kept."""
    if device.kind != "gpu":
        return False
    try:
        folder().mkdir(parents=True, exist_ok=True)
        path = path_of(device, question)
        write_atomically(path, json.dumps(_record(device, path, answer)).encode())
    except _UNWRITABLE:
        return False
    return True


def forget(device: Device, question: object) -> None:
    with suppress(*_UNWRITABLE):
        path_of(device, question).unlink()


@contextmanager
def locked(device: Device, question: object, seconds: float) -> Iterator[bool]:
    """Whether this process got the question to itself within that time."""
    with ExitStack() as stack:
        held = False
        if device.kind == "gpu":
            with suppress(*_UNWRITABLE):  # a timeout is an OSError
                folder().mkdir(parents=True, exist_ok=True)
                path = path_of(device, question).with_suffix(".lock")
                held = bool(stack.enter_context(filelock.FileLock(path, seconds)))
        yield held
