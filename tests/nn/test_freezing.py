import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedmlp
from fusedmlp import compat
from tests.support import DEEP, KERNEL_PATH, assert_same, needs_gpu, network, randn, results


@pytest.mark.parametrize("rows", [None, 4])
def test_a_frozen_copy_keeps_its_weights_and_its_outputs(rows, strict):
    model, inputs = network(DEEP), [randn(4, 5), randn(4, 5), randn(9, 5), randn(5)]
    expected, frozen = [model(x) for x in inputs], fusedmlp.freeze(model, rows=rows)
    nn.init.zeros_(model[0].weight)
    outputs = [frozen(x) for x in inputs]
    assert_same(outputs, expected)
    assert not any(each.requires_grad for each in (*outputs, *frozen.parameters()))
    assert type(model) is nn.Sequential and model.training and model[0].weight.requires_grad
    assert set(strict) == {"forward"} and fusedmlp.explain(frozen, inputs[0]).path == KERNEL_PATH


def test_the_weights_are_not_looked_at_again(strict, monkeypatch):
    model, x = network(DEEP), randn(4, 5)
    model[2].weight.data = model[2].weight.data.t()
    frozen = fusedmlp.freeze(model)
    frozen(x)
    monkeypatch.setattr(compat.Watch, "parameters", None)
    monkeypatch.setattr("fusedmlp.nn.chains.Run.parameters", None)
    for name in ("customised", "is_plain"):
        monkeypatch.setattr(compat, name, None)
    monkeypatch.setattr("fusedmlp.kernels.program.operand", None)
    assert_same(frozen(x), model(x))
    assert strict == ["forward"] * 2


def test_it_is_always_in_eval_mode(strict):
    model = nn.Sequential(network(), nn.Dropout(), nn.BatchNorm1d(3), network((3, 2))).to(randn(1))
    frozen, x = nn.Sequential(fusedmlp.freeze(model)).train(), randn(4, 5)
    assert_same(frozen(x), model.eval()(x))
    assert strict == ["forward"]


def test_an_input_that_asks_gets_its_gradient(strict):
    model, x = network(), randn(4, 5)
    assert_same(results(fusedmlp.freeze(model, rows=4), x), results(model, x)[:2])
    assert strict == ["forward", "backward"]


def test_a_copy_leaves_the_original_frozen(strict, monkeypatch):
    model, x = network(), randn(4, 5)
    frozen = fusedmlp.freeze(model)
    copy.deepcopy(frozen), pickle.dumps(frozen)
    monkeypatch.setattr(compat.Watch, "parameters", None)
    assert_same(frozen(input=x), model(x))
    assert strict == ["forward"]


def test_moving_loading_and_copying_pack_again(kernels):
    model, other, x = network(DEEP), network(DEEP), randn(4, 5)
    frozen = fusedmlp.freeze(model)
    frozen(x)
    for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert_same(twin(x), model(x))
    frozen.load_state_dict(fusedmlp.freeze(other).state_dict(), assign=True)
    assert_same(frozen(x), other(x))
    assert kernels == ["forward"] * 4
    assert_same(frozen.double()(x.double()), other.double()(x.double()))


COMPUTED = {
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "parametrized": parametrizations.weight_norm,
    "a result kept in a list": lambda layer: setattr(layer, "seen", [layer(randn(1, 5))]),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", COMPUTED)
def test_a_model_that_holds_computed_tensors(name):
    model, x = network().eval(), randn(4, 5)
    COMPUTED[name](model[0])
    expected, frozen = model(x), fusedmlp.freeze(model)
    assert model[0].weight.requires_grad
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(frozen(x), expected)
    assert not frozen(x).requires_grad


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "inside another model"])
def test_script_and_fx_get_the_plain_chain(inside, strict):
    model, x = network(), randn(4, 5)
    frozen = fusedmlp.freeze(model, rows=9)
    frozen = nn.Sequential(frozen) if inside else frozen
    keys = list(frozen.state_dict())
    torch.jit.save(torch.jit.script(frozen), buffer := io.BytesIO())
    scripted, traced = (
        torch.jit.load(io.BytesIO(buffer.getvalue())),
        torch.fx.symbolic_trace(frozen),
    )
    assert_same([scripted(x), traced(x)], [model(x)] * 2)
    assert not strict and list(frozen.state_dict()) == keys
    assert_same(frozen(x), model(x))
    assert strict == ["forward"]


def test_tracing_a_model_of_several_arguments():
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = network()

        def forward(self, state, action, scale=1):
            return scale * self.mlp(state + action)

    model, x = Critic(), randn(4, 5)
    frozen = fusedmlp.freeze(model)
    traced = torch.fx.symbolic_trace(frozen)
    assert_same(traced(x, 2 * x), model(x, 2 * x))
    for call in (lambda: traced(x, x, 2), lambda: traced(x, x, scale=2)):
        with pytest.raises(AssertionError, match="2 positional"):
            call()
    with pytest.raises(TypeError, match=r"script its `\.model`"):
        torch.jit.script(frozen)


def test_bad_input(kernels):
    with pytest.raises(ValueError, match="rows"):
        fusedmlp.freeze(network(), rows=0)
    frozen = fusedmlp.freeze(network())
    frozen(randn(4, 5))
    for wrong in (randn(4, 6), randn(4, 5).half()):
        with pytest.raises(RuntimeError):
            frozen(wrong)


@needs_gpu
def test_rows_replays_a_graph(strict):
    model = network(DEEP)
    frozen, inputs = fusedmlp.freeze(model, rows=4), [randn(4, 5) for _ in range(3)]
    with torch.inference_mode():
        frozen(inputs[0])
    strict.clear()
    assert_same([frozen(x) for x in inputs], [model(x) for x in inputs])
    assert not strict
