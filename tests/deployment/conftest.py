"""The selector's quick set-up, and one model of a table with a column of every kind."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch

import fusedmlp
from tests.selection.conftest import _constant_baseline_only, measured, single, xy  # noqa: F401

ZONE = "America/Denver"
_trained = []


def visits(rows=120):
    random = np.random.default_rng(0)
    hours = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 24 * 40, rows), "h")
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(0, 365, rows), "D")
    frame = pd.DataFrame(
        {
            "t": random.normal(size=rows),
            "T": np.where(random.random(rows) < 0.2, np.nan, random.random(rows)),
            "price": [f"${one:.2f}" for one in random.uniform(1, 900, rows)],
            "shop": random.choice(["007", "Köln", "NA"], rows),
            "day": days.strftime("%d/%m/%Y %H:%M:%S"),
            "at": hours.tz_localize(ZONE),
            "wait": pd.to_timedelta(random.integers(1, 200_000, rows), "s"),
            "batch": pd.Categorical(random.choice(pd.date_range("2024-01-01", periods=2), rows)),
        }
    )
    return frame.assign(y=frame["t"] + (frame["shop"] == "007"))


@pytest.fixture
def mixed(tmp_path):
    """The folder of a model of `visits`."""
    if not _trained:
        options = {"params": 500, "depths": [1], "steps": 20, "seeds": 1, "device": "cpu"}
        _trained.append(fusedmlp.select(visits(), **options))
    _trained[0].save(tmp_path / "mixed")
    return tmp_path / "mixed"


@pytest.fixture(scope="module")
def runtime():
    """ONNX Runtime. PyTorch lists its operators only once, and exports each model only once."""
    onnxruntime = pytest.importorskip("onnxruntime")
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    programs = {}

    def export_once(model, example, export=torch.onnx.export, **options):
        weights = [(one.dtype, one.tolist()) for one in model.state_dict().values()]
        if (key := repr((model, weights, example[0].dtype))) not in programs:
            programs[key] = export(model, example, **options)
        return programs[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.onnx, "export", export_once)
        once = functools.cache(ONNXRegistry.from_torchlib)
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(once))
        yield onnxruntime
