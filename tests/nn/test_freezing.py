import copy
import pickle

import pytest
import torch
from torch import nn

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
    for name in ("parameters_at", "customised", "is_plain"):
        monkeypatch.setattr(compat, name, None)
    monkeypatch.setattr("fusedmlp.kernels.program.operand", None)
    assert_same(frozen(x), model(x))
    assert strict == ["forward"] * 2


def test_it_is_always_in_eval_mode(strict):
    model = nn.Sequential(network(), nn.Dropout(), nn.BatchNorm1d(3), network((3, 2))).to(randn(1))
    frozen, x = nn.Sequential(fusedmlp.freeze(model)).train(), randn(4, 5)
    assert_same(frozen(x), model.eval()(x))
    assert strict == ["forward"] * 2


def test_an_input_that_asks_gets_its_gradient(strict):
    model, x = network(), randn(4, 5)
    assert_same(results(fusedmlp.freeze(model, rows=4), x), results(model, x)[:2])
    assert strict == ["forward", "backward"]


def test_a_copy_leaves_the_original_frozen(strict, monkeypatch):
    model, x = network(), randn(4, 5)
    frozen = fusedmlp.freeze(model)
    copy.deepcopy(frozen), pickle.dumps(frozen)
    monkeypatch.setattr(compat, "parameters_at", None)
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
