"""A T4 and a card of AMD's, as PyTorch describes them."""

import os
import warnings
from types import SimpleNamespace

import pytest
import torch

from bench import gpu_report
from fusedmlp.dispatch.backend import State
from fusedmlp.dispatch.plans import programs_for
from fusedmlp.kernels.planning import devices
from tests.other_cards import hide_unsupported_gpu

T4 = {"name": "Tesla T4", "major": 7, "minor": 5, "shared_memory_per_block_optin": 2**16}
INSTINCT = {"name": "AMD Instinct MI300X", "major": 9, "minor": 4}  # ROCm has no such field


@pytest.fixture(params=[(T4, None, "Tesla T4 is sm_75"), (INSTINCT, "7.0", "MI300X runs on ROCm")])
def cause(request, monkeypatch, untrusted):
    facts, hip, words = request.param
    card = SimpleNamespace(**facts, multi_processor_count=40)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(devices, "gpu", devices.gpu.__wrapped__)
    return words


def test_dispatch_warns_once(cause):
    with warnings.catch_warnings(record=True, action="always") as caught:
        refusals = [programs_for(torch.device("cuda", 0), State("auto")) for _ in range(2)]
    (warning,) = caught
    assert all(cause in str(each) for each in (*refusals, warning.message))


def test_the_gpu_report_refuses_before_it_writes_anything(cause, tmp_path, capsys):
    assert gpu_report.main(["--out", str(tmp_path / "report")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "report").exists()


@pytest.mark.parametrize(
    ("hip", "major", "hidden"), [(None, 7, True), ("7.0", 9, True), (None, 8, False)]
)
def test_the_tests_hide_such_a_card(hip, major, hidden, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text(f"class cuda: get_device_capability = lambda: ({major}, 5)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    hide_unsupported_gpu()
    assert (os.environ.get("CUDA_VISIBLE_DEVICES") == "-1") == hidden
