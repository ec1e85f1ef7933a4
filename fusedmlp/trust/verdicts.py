"""Results of checks and races, kept on disk by GPU, versions and kernel source.

Each is one small file that is replaced atomically, so processes need no lock. It is only a
cache: a file that is missing, damaged or cannot be written means that the work is done again.
"""

import contextlib
import hashlib
import importlib
import json
import os
from functools import cache
from pathlib import Path

import torch

import fusedmlp
from fusedmlp.files import write_atomically
from fusedmlp.kernels import chain
from fusedmlp.kernels.devices import Device

FORMAT_VERSION = 1


def folder() -> Path:
    if chosen := os.environ.get("FUSEDMLP_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusedmlp")


@cache
def _software() -> str:
    source = hashlib.sha256()
    for path in sorted(Path(chain.__file__).parent.glob("*.py")):
        source.update(path.read_bytes())
    triton = importlib.import_module("triton").__version__
    return f"{fusedmlp.__version__} {source.hexdigest()} torch {torch.__version__} triton {triton}"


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


def remember(device: Device, question: object, answer: str) -> None:
    if device.kind != "gpu":
        return
    key = _key(device, question)
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: there is no home folder
        folder().mkdir(parents=True, exist_ok=True)
        write_atomically(
            folder() / f"{key}.json", json.dumps(_record(device, key, answer)).encode()
        )
