"""The cores and memory that this process may use. In a container they are not the machine's."""

import os
import re
from pathlib import Path

_WORKER_BYTES = 2**31  # a process that has imported torch, at work
_MOST_INDUCTOR_WORKERS = 32  # its own limit


def cores() -> int:
    import joblib  # which loads NumPy

    return int(joblib.cpu_count())


def workers(bytes_each: int = _WORKER_BYTES) -> int:
    """One for each core, unless memory is too small for that."""
    limits = filter(None, (_proc_bytes("meminfo", "MemTotal"), _container_bytes()))
    return max(1, min([cores(), *(limit // bytes_each for limit in limits)]))


def limit_threads() -> None:
    """For a command, before it imports torch, which counts the machine's cores.

    The library never calls it: the threads of a user's program are that program's business.
    """
    visible = os.cpu_count() or 1
    if cores() < visible:
        os.environ.setdefault("OMP_NUM_THREADS", str(cores()))
    if workers() < min(visible, _MOST_INDUCTOR_WORKERS):
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(workers()))


def available_host_bytes() -> int | None:
    """The lesser of the machine's free memory and a container's limit; None outside Linux."""
    limits = [_proc_bytes("meminfo", "MemAvailable")]
    if limit := _container_bytes():
        limits.append(limit - (_proc_bytes("self/status", "RssAnon") or 0))
    return min((each for each in limits if each is not None), default=None)


def _container_bytes() -> int | None:
    names = ("memory.max", "memory/memory.limit_in_bytes")  # versions 2 and 1 of cgroups
    texts = (_read(f"/sys/fs/cgroup/{name}").strip() for name in names)
    return next((int(text) for text in texts if text.isdigit()), None)


def _proc_bytes(file: str, field: str) -> int | None:
    found = re.search(rf"{field}:\s*(\d+) kB", _read(f"/proc/{file}"))
    return int(found[1]) * 1024 if found else None


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
