"""`compile` says so when it runs unfused."""

import random
import warnings

import pytest
import torch
from torch import nn

import fusedmlp
from tests.graph.test_compile import Field
from tests.support import DEVICE, assert_same, network, randn


@pytest.mark.parametrize("inplace", [False, True])
def test_it_warns_once_when_most_layers_stay_unfused(inplace):
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)).to(DEVICE)
    model = fusedmlp.compile(model, inplace=inplace)
    with pytest.warns(UserWarning, match="2 of 2 layers stay unfused on a GPU") as said:
        for rows in (4, 4, 6):
            model(randn(rows, 5))
    assert len(said) == 1


def test_a_model_that_is_mostly_fused_gets_no_warning():
    model = nn.Sequential(network(), nn.BatchNorm1d(3), nn.Linear(3, 1)).to(DEVICE)
    with warnings.catch_warnings(action="error", category=UserWarning):
        fusedmlp.compile(model)(randn(4, 5))


def test_a_second_model_that_shares_the_graph_after_a_break_gets_no_warning():
    class Model(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.name, (self.a, self.b) = name, network((5, 8, 3))[::2]

        def forward(self, x):
            x = x * len(self.name) * random.random()
            return self.b(self.a(x).relu())

    with warnings.catch_warnings(action="error", category=UserWarning):
        for name in ("first", "second"):
            fusedmlp.compile(Model(name))(randn(4, 5))


def test_a_capture_at_a_new_number_of_rows(chains, monkeypatch):
    plain = Field().cpu()
    model, x = fusedmlp.compile(plain), torch.randn(6, 5)
    model(x[:4].clone())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with warnings.catch_warnings(action="error"):
        model(x[:4].clone())
    with pytest.warns(UserWarning, match="being captured"):
        assert_same(model(x), plain(x))
    with fusedmlp.backend("triton", strict=True), pytest.raises(RuntimeError, match="captured"):
        model(x)
    assert chains == ["5-16-16-3"] * 2
