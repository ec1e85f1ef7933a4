"""Results of checks and races, kept on disk by GPU, versions and kernel source.

Each is one small file that is replaced atomically, so processes need no lock. It is only a
cache: a file that is missing, damaged or cannot be written means that the work is done again.
"""

import hashlib
import importlib
import json
import os
from functools import cache
from pathlib import Path

import torch

import fusedmlp
from fusedmlp.files import write_atomically
from fusedmlp.kernels.planning.devices import Device

FORMAT_VERSION = 1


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


def _key(device: Device, question: object) -> str:
    assembler = os.environ.get("TRITON_PTXAS_PATH")
    facts = (_software(), assembler, device.name, device.architecture, device.multiprocessors)
    return hashlib.sha256(repr((*facts, question)).encode()).hexdigest()


def _record(device: Device, key: str, answer: str) -> dict[str, object]:
    seal = hashlib.sha256(f"{key} {answer!r}".encode()).hexdigest()
    return {"format_version": FORMAT_VERSION, "gpu": device.name, "answer": answer, "seal": seal}


def recall(device: Device, question: object) -> str | None:
    if device.kind != "gpu":
        return None
    key = _key(device, question)
    try:
        record = json.loads((folder() / f"{key}.json").read_bytes())
        return str(record["answer"]) if record == _record(device, key, record["answer"]) else None
    except (OSError, RuntimeError, ValueError, KeyError, TypeError):
        return None


def remember(device: Device, question: object, answer: str) -> bool:
    """Whether the answer could be kept."""
    if device.kind != "gpu":
        return False
    key = _key(device, question)
    try:
        folder().mkdir(parents=True, exist_ok=True)
        write_atomically(
            folder() / f"{key}.json", json.dumps(_record(device, key, answer)).encode()
        )
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return False
    return True
