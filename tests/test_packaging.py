"""Installed from a wheel or from git, the package runs from anywhere."""

import shutil
import subprocess
import zipfile

import pytest

from tests.support import ROOT, run_python

PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
SCRIPT = """if True:
    import sys, torch, fusedmlp
    from fusedmlp.kernels import chain
    assert fusedmlp.__file__.startswith(sys.argv[1]) and chain.__file__.startswith(sys.argv[1])
    with fusedmlp.backend("triton", strict=True), torch.no_grad():
        print(fusedmlp.explain(fusedmlp.FusedMLP([3, 8, 2]), torch.ones(3)).path)
"""


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree's sources, so that building leaves nothing in the checkout."""
    copy = tmp_path / "source"
    for folder in ("fusedmlp", "kernels"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def assert_runs(target, tmp_path):
    assert not (target / "kernels").exists()  # that name belongs to Hugging Face
    place = {"cwd": tmp_path, "PYTHONPATH": target, "TRITON_INTERPRET": 1}
    assert run_python("-c", SCRIPT, target, **place).strip() == "interpreter"
    assert "1,347,834" in run_python(
        target / "bin" / "fusedmlp", "count", "40-1024-1024-250", **place
    )


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    pytest.importorskip("build")
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    packed = {
        name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("fusedmlp/kernels/")
    }
    assert packed == {f"fusedmlp/{path.relative_to(ROOT)}" for path in ROOT.glob("kernels/**/*.py")}
    run_python(*PIP, "install", *OFFLINE, "--target", tmp_path / "target", wheel)
    assert_runs(tmp_path / "target", tmp_path)


@pytest.mark.exhaustive
def test_a_git_url(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Sources"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    run_python(*PIP, "install", *OFFLINE, "--target", tmp_path / "target", f"git+{source.as_uri()}")
    assert_runs(tmp_path / "target", tmp_path)
