import os

import joblib
import pytest

from fusedmlp import resources

GIB = 2**30


@pytest.fixture
def container(monkeypatch):
    """Six cores of a machine with 64, and 512 GiB of which 400 are free. It is the files."""
    files = {
        "/proc/meminfo": f"MemTotal: {512 * 2**20} kB\nMemAvailable: {400 * 2**20} kB\n",
        "/proc/self/status": f"RssAnon:\t{2**20} kB\n",
    }
    monkeypatch.setattr(resources, "_read", lambda path: files.get(path, ""))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 6)
    monkeypatch.setattr(os, "environ", {})
    return files


@pytest.mark.parametrize(
    ("file", "text", "workers", "free"),
    [
        ("memory.max", "max\n", 6, 400),
        ("memory.max", f"{8 * GIB}\n", 4, 7),
        ("memory/memory.limit_in_bytes", f"{GIB}\n", 1, 0),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n", 6, 400),
    ],
)
def test_a_containers_memory_limits_the_workers(container, file, text, workers, free):
    container[f"/sys/fs/cgroup/{file}"] = text
    assert (resources.workers(), resources.available_host_bytes()) == (workers, free * GIB)


def test_outside_linux_only_the_cores_count(container):
    container.clear()
    assert (resources.workers(), resources.available_host_bytes()) == (6, None)


def test_a_command_keeps_to_the_containers_cores_unless_told_otherwise(container, cli):
    container["/sys/fs/cgroup/memory.max"] = str(8 * GIB)
    cli("check", "--help")
    assert os.environ["OMP_NUM_THREADS"] == "6"
    assert os.environ["TORCHINDUCTOR_COMPILE_THREADS"] == "4"
    os.environ["OMP_NUM_THREADS"] = "9"
    cli("check", "--help")
    assert os.environ["OMP_NUM_THREADS"] == "9"
