import subprocess
from types import SimpleNamespace

import pytest
import torch

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.latency.environment import describe_environment, resolve_device, resolve_dtype


@pytest.fixture
def two_gpus(monkeypatch):
    def properties(device):
        return SimpleNamespace(name=f"Card {device.index}", major=9, minor=0, total_memory=2**30)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)


@pytest.mark.usefixtures("two_gpus")
def test_the_facts_are_those_of_the_chosen_gpu():
    assert describe_environment().hardware == "Card 1"
    assert describe_environment(" CUDA:0").describe_hardware() == "Card 0 (sm_90), TF32 off"
    assert describe_environment("cpu").capability is None
    with pytest.raises(InputError, match="the last GPU is cuda:1"):
        resolve_device("cuda:2")


def test_dtypes_go_by_their_usual_names():
    names = ["fp16", "half", "torch.float16", "BF16", torch.float32]
    assert [resolve_dtype(name) for name in names] == [*[torch.half] * 3, torch.bfloat16, names[-1]]


def test_the_commit_of_a_surrounding_project_is_not_taken_for_ours(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "First")
    commit = git("rev-parse", "--short=12", "HEAD")
    (tmp_path / "kernels").mkdir()
    monkeypatch.setattr(fusedmlp, "__file__", str(tmp_path / "fusedmlp/__init__.py"))
    assert describe_environment("cpu").commit == commit
    monkeypatch.setattr(fusedmlp, "__file__", str(tmp_path / "venv/fusedmlp/__init__.py"))
    assert describe_environment("cpu").commit != commit
