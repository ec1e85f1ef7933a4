"""Hooks, saved tensors and absent gradients are as in eager."""

import copy

import pytest
import torch
from torch import nn

import fusedmlp
from tests.graph.support import LEAVES, a, assert_as_eager, assert_same_outcome, c, e
from tests.graph.test_compile import Field
from tests.support import DEVICE, assert_same, network, randn


def heads(x):
    h = a(x).tanh()
    return c(h), e(h)


def hook_calls(parameters, step):
    """For each parameter, what its hook was given."""
    seen = [[] for _ in parameters]
    handles = [p.register_hook(own.append) for p, own in zip(parameters, seen, strict=True)]
    try:
        step()
    finally:
        for handle, parameter in zip(handles, parameters, strict=True):
            handle.remove()
            parameter.grad = None
    return seen


def assert_same_calls(got, expected):
    assert [len(each) for each in got] == [len(each) for each in expected]
    assert_same_outcome(*([g for each in side for g in each] for side in (got, expected)))


def test_no_hook_fires_for_a_head_that_no_loss_reads(kernels):
    x, fast = randn(4, 5), fusedmlp.compile(heads)
    fast(x)  # the hooks come later
    calls = [hook_calls(LEAVES, lambda f=f: f(x)[0].sum().backward()) for f in (fast, heads)]
    assert_same_calls(*calls)
    assert "backward" in kernels


@pytest.mark.parametrize("front_end", [fusedmlp.compile, fusedmlp.fuse])
def test_no_hook_gets_none_from_a_loss_on_derivatives(front_end, kernels, unchecked):
    plain, x = network(activation=nn.Tanh), randn(4, 5).requires_grad_()

    def seen(model):
        def step():
            torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()

        return hook_calls(list(model.parameters()), step)

    assert_same_calls(seen(front_end(copy.deepcopy(plain))), seen(plain))
    assert "forward" in kernels


@pytest.mark.exhaustive
def test_an_unread_head_has_no_gradient_with_inductor():
    loss = fusedmlp.compile(heads, inductor=True)(randn(4, 5))[0].sum()
    assert torch.autograd.grad(loss, [c.bias, e.bias], allow_unused=True)[1] is None


def test_a_tensor_that_is_added_by_hand_may_change_before_backward(strict, unchecked):
    def function(x):
        shift = torch.ones(16, device=DEVICE)
        return c(torch.tanh(nn.functional.linear(x, a.weight) + shift)), shift

    def changing(function):
        def run(x):
            y, shift = function(x)
            shift.mul_(0.5)
            return y

        return run

    assert_as_eager(changing(function), changing(fusedmlp.compile(function)))
    assert strict == ["forward", "backward"]


@pytest.mark.filterwarnings("ignore:.*stay unfused")
@pytest.mark.parametrize("step", [lambda z, t: z / t, lambda z, t: z * t])
def test_a_factor_of_zero_gives_no_nan(step):
    zero, x = torch.tensor(0.0, device=DEVICE), randn(4, 5)

    def function(x):
        return c(torch.sigmoid(step(a(x), zero)))

    assert not function(x).isnan().any()
    assert_same(fusedmlp.compile(function)(x), function(x))


@pytest.mark.filterwarnings("ignore:.*stay unfused")
def test_a_model_is_fused_again_once_its_hook_is_gone(chains):
    model, x = fusedmlp.compile(Field()), randn(4, 5).requires_grad_()
    with model.layers[1].register_full_backward_hook(lambda *_: None):
        model(x)
    assert "5-16-16-3" not in chains
    model(x)
    assert chains[-1] == "5-16-16-3"
