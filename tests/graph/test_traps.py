"""Where a chain has to end, or where Dynamo by itself would differ from eager."""

import functools

import numpy
import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedmlp
from fusedmlp.graph.backend import fuse_graph
from tests.graph.support import a, assert_as_eager, b, c, d, e, within
from tests.support import DEVICE, assert_equal, assert_same, randn

CASES = {}


def gives(*expected):
    def register(function):
        CASES[function.__name__] = function, list(expected)
        return function

    return register


@gives("5-16", "16-3")
def input_overwritten(x):
    x = x.detach().clone()
    with torch.no_grad():
        h = F.relu(a(x))
        x.mul_(2)
        return c(h), x


@gives(*["5-16", "16-3"] * 5)
def input_overwritten_in_other_words(x):
    writes = [
        lambda x: x[0].zero_(),
        lambda x: x.__setitem__(0, 1.0),
        lambda x: F.hardtanh(x, 0.0, 0.1, True),
        lambda x: torch.add(x, 1, out=x),
        lambda x: F.dropout(x, training=False).mul_(2),
    ]
    outputs = []
    with torch.no_grad():
        for write in writes:
            own = x.clone()
            h = a(own).relu()
            write(own)
            outputs.append(c(h))
    return outputs


@gives("5-16", "16-3")
def weight_overwritten(x):
    with torch.no_grad():
        weight = a.weight.clone()
        h = (x @ weight.T).relu()
        weight.data.zero_()
        return c(h)


@gives("5-16", "16-3")
def frozen_trunk(x):
    with torch.no_grad():
        h = F.relu(a(x))
    return c(h)


@gives("5-16-3")
def transposed_without_gradients(x):
    with torch.no_grad():
        weight = (2 * c.weight).T
    return a(x).relu() @ weight


@gives("5-16", "16-3")
def head_under_autocast(x):
    h = F.relu(a(x))
    with torch.autocast(DEVICE, torch.bfloat16):
        return c(h)


@gives("5-16", "16-16-3")
def hidden_value_returned(x):
    h = a(x).relu()
    return c(b(h).relu()), h


@gives("5-16", "16-3")
def old_name_sees_the_activation(x):
    z = a(x)
    F.relu(z, inplace=True)
    return c(z), z


@gives("5-16", "16-3")
def a_view_sees_the_activation(x):
    z = a(x)
    first = z[0]
    return c(z.relu_()), first


@gives("5-16", "16-3")
def sum_written_to_the_other_operand(x):
    bias = a.bias.clone()
    bias += F.linear(x[0], a.weight)
    return c(bias.relu()), bias


@gives("5-16-16")
def shape_changed_in_place(x):
    return d(b(a(x).relu()).relu()).unsqueeze_(0)


@gives("5-16-3", "5-16-2")
def interleaved(x):
    first, second = a(x), a(2 * x)
    first, second = first.relu_(), second.tanh_()
    return c(first), e(second)


@gives("5-16-16", "5-16-4")
def another_chain_makes_the_weight(x):
    weight = b(a(x).tanh())
    return F.linear(a(x).tanh(), weight)


@gives("5-16", "16-3", "16-2")
def a_head_is_read_before_the_next_has_its_weight(x):
    h = a(x).relu()
    first = c(h).sum()
    return F.linear(h, e.weight * first, e.bias)


@gives("5-16-3")
def inside_vmap(x):
    return torch.vmap(lambda row: c(a(row).relu()))(x), c(a(x).relu())


@pytest.mark.parametrize("name", CASES)
def test_where_a_chain_ends(name, chains):
    function, expected = CASES[name]
    assert_as_eager(function)
    assert chains == expected


def test_derivatives_by_an_input_that_the_weights_depend_on(strict, unchecked):
    assert_as_eager(another_chain_makes_the_weight, order=1, compare=within(1e-4))
    assert strict[:2] == ["forward"] * 2


def test_a_patch_that_dynamo_takes_for_pytorchs_own(chains, monkeypatch):
    @functools.wraps(F.relu)
    def relu(z):
        return z.cos()

    monkeypatch.setattr(F, "relu", torch.compiler.allow_in_graph(relu))
    assert_as_eager(lambda x: c(F.relu(a(x))))
    assert chains == ["5-16", "16-3"]


def test_two_arguments_that_overlap_on_a_later_call(chains):
    @torch.no_grad()
    def function(x, other):
        h = a(x).relu()
        other.add_(1)
        return c(h)

    compiled, results = fusedmlp.compile(function), []
    compiled(randn(4, 5), randn(4, 5))
    for each in (compiled, function):
        x = torch.ones(4, 5, device=DEVICE)
        results.append(each(x, x.view(4, 5)))
    assert_same(*results)
    assert chains == ["5-16", "16-3"] * 2


def test_a_bias_by_hand_gives_fp32_under_autocast(chains):
    def by_hand(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return (x @ a.weight.T + a.bias).tanh() @ c.weight.T + c.bias

    assert_as_eager(by_hand, compare=within(3e-2))
    assert chains == ["5-16-3"]


class TruncatedExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.exp()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0].clamp(-15, 15).exp()


def test_second_derivatives_through_a_custom_function(chains):
    def density(x):
        return TruncatedExp.apply(c(a(x).tanh()))

    assert_as_eager(density, order=1)
    assert chains == ["5-16-3"]
    assert_as_eager(density, torch.compile(density, backend=fuse_graph), order=1)


def test_a_checkpointed_region_is_fused_and_recomputed_with_its_own_dropout(chains):
    def region(x):
        return F.dropout(b(a(x).tanh()), 0.5).tanh()

    assert_as_eager(lambda x: checkpoint(region, x, use_reentrant=False))
    assert chains == ["5-16-16"] * 2


def test_numpy_keeps_its_own_random_numbers():
    def noisy(x):
        return c(a(x).relu()) + torch.from_numpy(numpy.random.rand(3)).to(x)

    x, results = randn(4, 5), []
    for function in (fusedmlp.compile(noisy), noisy):
        numpy.random.seed(0)
        results.append(function(x))
    assert_equal(*results)


def test_numpy_keeps_its_precision(chains):
    def net(x):
        return c(a(x).relu())

    _, grid = fusedmlp.compile(lambda x: (net(x), numpy.arange(3) / 3))(randn(4, 5))
    assert grid.tolist() == [0, 1 / 3, 2 / 3] and chains == ["5-16-3"]
