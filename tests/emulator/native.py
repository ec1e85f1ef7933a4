"""Building the C++ core, once for each version of its source."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from tests.emulator import isa

_SOURCE = Path(__file__).with_name("core")
_FLAGS = "-std=c++20 -O3 -march=native -ffp-contract=off -fno-trapping-math -fno-math-errno"
_BUILDS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusedmlp-emulator"


def obstacle() -> str | None:
    """Why the emulator cannot run on this machine, if it cannot."""
    if not importlib.util.find_spec("triton"):
        return "the emulator needs Triton"
    return None if shutil.which("g++") else "the emulator needs g++ to build its core"


def _build(library: Path) -> None:
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        Path(scratch, "isa.h").write_text(isa.header())
        built = Path(scratch, "core.so")
        command = ["g++", *_FLAGS.split(), "-shared", "-fPIC", "-I", scratch]
        subprocess.run([*command, _SOURCE / "run.cpp", "-o", built], check=True)
        built.replace(library)


@functools.cache
def core() -> ctypes.CDLL:
    texts = [path.read_text() for path in sorted(_SOURCE.iterdir())]
    # The build is for this machine's processor, and a home folder may be shared.
    key = hashlib.sha256("".join([*texts, isa.header(), _FLAGS, platform.node()]).encode())
    library = _BUILDS / f"core-{key.hexdigest()[:16]}.so"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _build(library)
    loaded = ctypes.CDLL(str(library))
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    loaded.launch.argtypes = [*[pointer] * 6, number, pointer, pointer, number]
    loaded.launch.restype = number
    return loaded
