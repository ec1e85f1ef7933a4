"""Set-up for every test: the interpreter where there is no GPU, and a private cache."""

import gc
import logging
import os
import secrets
import site
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

from bench.gpu_tests import needs_nvidias_tools
from tests import compat_shortcuts
from tests.other_cards import hide_unsupported_gpu

pytest_plugins = ["tests.kernel_fixtures", "tests.emulator.plugin"]
pytest.register_assert_rewrite("tests.support")

hide_unsupported_gpu()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    os.environ.setdefault("TRITON_CACHE_MANAGER", "tests.triton_cache:Manager")
    compat_shortcuts.remember_interpreter_types()
compat_shortcuts.skip_guard_timing()
os.environ.pop("FUSEDMLP_BACKEND", None)
os.environ.pop("FUSEDMLP_FP32", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# pytest would give this logger a handler, and Dynamo would then spend its time describing graphs.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").disabled = True

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would pass over all that is imported


def pytest_runtest_setup(item):
    if torch.version.hip and needs_nvidias_tools(item):
        pytest.skip("needs NVIDIA's compiler, and this Triton is for ROCm")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["FUSEDMLP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


RAY_TOKEN = secrets.token_hex(32)  # one for all tests, since Ray reads it once in a process


@pytest.fixture
def ray_home(tmp_path, monkeypatch):
    """No test reads the developer's own Ray set-up. The token lets a second process join."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", RAY_TOKEN)
    monkeypatch.setenv("PYTHONUSERBASE", site.getuserbase())
    monkeypatch.setenv("HOME", str(tmp_path))


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run `fusedmlp ARGUMENTS` in this process."""
    from fusedmlp.cli.app import main

    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run
