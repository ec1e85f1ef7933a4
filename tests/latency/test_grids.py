"""`bench --sweep grid`."""

import json
import sys

import pytest
import torch

import fusedmlp
from fusedmlp.latency.measure import measure_cases
from fusedmlp.latency.opponents import BUILDERS
from fusedmlp.latency.sweeps import grid_cases
from tests.support import DEVICE

pytestmark = [pytest.mark.exhaustive, pytest.mark.newest_only]


def test_the_command(cli, tmp_path):
    options = "--sweep grid --rows 64 --seconds 0.01 --json --out".split()  # noqa: SIM905
    done = cli("bench", *options, tmp_path)
    results = json.loads(done.out)["results"]
    assert [(x["implementation"], x["error"], x["grid"], x["parameters"]) for x in results] == [
        (name, None, True, 12_196_240 + 3072) for name in ("fused", "eager")
    ]
    (records,) = tmp_path.glob("*.json")
    assert "grid + 32-64-16" in cli("bench", "--redraw", records, "--out", tmp_path).out
    assert "float16 and float32" in cli("bench", *options, tmp_path, "--dtype", "bfloat16").err


def test_training_against_a_library_with_tiny_cuda_nns_interface(monkeypatch):
    monkeypatch.setitem(sys.modules, "tinycudann", fusedmlp.tcnn)
    builders = {name: BUILDERS[name] for name in ("fused", "tiny-cuda-nn")}
    cases = grid_cases("float16", "training", [64])
    results = measure_cases(cases, torch.device(DEVICE), builders, 0.01)
    assert [x.error for x in results] == [None, None]
