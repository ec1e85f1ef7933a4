"""Whole models in files: today's, and those that an earlier release wrote."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedmlp
from tests.support import DEVICE, SMALL, assert_same, network, randn

STORED = Path(__file__).parent / "samples" / "pickles-v1"


class Head(nn.Sequential):
    pass


class Sized(nn.Sequential):
    def __init__(self, sizes):
        super().__init__(*network(sizes))
        self.sizes = sizes


class Derived(fusedmlp.FusedMLP):
    pass


MODELS = {
    fusedmlp.FusedMLP: lambda: fusedmlp.FusedMLP(SMALL, device=DEVICE),
    Derived: lambda: Derived(SMALL, device=DEVICE),
    nn.Sequential: network,
    Head: lambda: Head(*network()),
    Sized: lambda: Sized(SMALL),
}


@pytest.mark.parametrize("kind", MODELS, ids=lambda kind: kind.__name__)
@torch.no_grad()
def test_torch_load_needs_only_the_models_own_classes(kind, strict):
    model, x = fusedmlp.fuse(MODELS[kind]()), randn(4, 5)
    y, fused = model(x), type(model)
    torch.save([model, model], buffer := io.BytesIO())
    with torch.serialization.safe_globals([kind, nn.Linear, nn.ReLU]):
        loaded, again = torch.load(io.BytesIO(buffer.getvalue()))
    assert type(loaded) is kind and loaded is again and type(model) is fused
    assert_same([fusedmlp.fuse(loaded)(x), model(x)], [y, y])
    assert strict == ["forward"] * 3


def test_a_model_stays_fused_when_pickling_fails():
    class Local(Sized):
        pass

    model = fusedmlp.fuse(Local(SMALL))
    fused = type(model)
    with pytest.raises((AttributeError, pickle.PicklingError)):
        pickle.dumps(model)
    assert type(model) is fused


@pytest.mark.parametrize("name", ["fusedmlp", "fused", "frozen"])
@torch.no_grad()
def test_a_model_of_version_0_1_0(name, strict):
    model, x, y = torch.load(STORED / f"{name}.pt", DEVICE, weights_only=False)
    if name == "fused":
        assert type(model) is nn.Sequential
        fusedmlp.fuse(model)
    model.load_state_dict(model.state_dict())  # a frozen model has a hook for this
    assert_same(model(x), y)
    assert strict == ["forward"]


def test_a_shape_and_a_selected_model_of_version_0_1_0():
    assert torch.load(STORED / "shape.pt", weights_only=False) == fusedmlp.Shape([5, 16, 3], False)
    model, x, y = torch.load(STORED / "scaled.pt", weights_only=False)
    assert_same(model(x), y)
