"""Layers that take a tensor from outside their chain, and convolutions of size 1."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedmlp
from tests.graph.support import LEAVES, a, assert_as_eager, b, c, d, e, gain, scale, shift, within
from tests.support import DEVICE, randn

CASES = {}
mean, variance = randn(16), randn(16).abs() + 0.5


def gives(*layers):
    """The steps of each layer of the last chain."""

    def register(function):
        CASES[function.__name__] = function, list(layers)
        return function

    return register


def kinds(layers):
    return [" ".join(step.kind for step in layer.steps) for layer in layers]


def code(x):
    return a(x).cos()


def batch_norm(z):
    return F.batch_norm(z, mean, variance, scale, shift)


@gives("activation mask", "mask activation", "")
def dropout(x):
    h = F.dropout(a(x).relu(), 0.3)
    noise = torch.rand_like(x[:, :3])  # drawn between the masks
    return c(F.dropout(b(h), 0.5, inplace=True).tanh()) + noise


@gives("factor term activation", "term activation", "")
def film_and_a_code_for_all_rows(x):
    own = code(x)
    h = F.silu(a(x) * (1 + own) + own.sin())
    return c((own[:1, :1] + b(h)).relu())


@gives("activation factor term", "activation factor term", "")
def gates(x):
    u, v = code(x), code(2 * x)
    g = a(x).tanh()
    g = b(g * u + (1 - g) * v).sigmoid()
    return c(u * (1 - g) + v * g)


@gives("factor term activation mask factor2", "activation factor factor2 term", "")
def two_factors(x):
    u, v = code(x), code(2 * x)
    h = F.dropout((a(x) * u + v).relu(), 0.3) * v[:1, :1]
    g = b(h).tanh() * u.sin()
    return c(g * u + (1 - g) * v)


@gives("factor factor2 activation", "")
def a_third_factor_ends_the_chain(x):
    u = code(x)
    h = b(a(x) * u * u.sin() * u.cos())
    return c((d(h.cos()) * u * u.sin()).tanh())


@gives("affine activation", "activation affine", "affine")
def batch_norm_and_factors(x):
    h = batch_norm(a(x)).relu()
    return batch_norm(d(b(h).tanh() * scale + shift[None]))


@gives("activation", "term gain skip", "activation", "mask add")
def blocks_without_a_stem(x):
    h = code(x)
    h = (h + d(b(h).relu())) / math.sqrt(2)
    return h + F.dropout(d(b(h).relu()), 0.2)


@gives("activation offset", "activation offset", "")
def shifted_activations(x):
    return c(F.elu(b(F.softplus(a(x)) - math.log(2))) + 1)


@gives("activation factor term", "")
def a_learned_share(x):
    return c(gain * a(x).tanh() + (1 - gain) * code(x))


@gives("activation mask", "")
def dropout_before_heads(x):
    h = F.dropout(a(x).relu())
    return c(h), e(h)


@gives("activation", "")
def operands_after_the_last_layer_stay_outside(x):
    return F.dropout((b(a(x).tanh()) * scale + x[:, :1]).tanh())


@pytest.mark.parametrize("name", CASES)
def test_through_the_kernels(name, chains, strict, unchecked):
    function, steps = CASES[name]
    assert_as_eager(function)
    assert kinds(chains.layers[-1]) == steps
    assert strict.count("forward") == len(chains) and "backward" in strict


@pytest.mark.parametrize("name", ["gates", "shifted_activations", "batch_norm_and_factors"])
def test_a_loss_on_derivatives_is_exact(name, strict, unchecked):
    assert_as_eager(CASES[name][0], order=1, compare=within(1e-4))
    assert "forward" in strict and ("derivative" in strict) == (name != "batch_norm_and_factors")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_dtypes_under_autocast(name, chains):
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_as_eager(CASES[name][0], compare=within(5e-2))
    assert chains


def test_a_checkpoint_draws_the_same_masks_again(strict, unchecked):
    assert_as_eager(lambda x: checkpoint(dropout, x, use_reentrant=False))
    assert strict == ["forward", "forward", "backward"]


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_with_inductor(strict, unchecked):
    function = CASES["film_and_a_code_for_all_rows"][0]
    assert_as_eager(function, fusedmlp.compile(function, inductor=True))
    assert strict == ["forward"] * 2 + ["backward"] * 2


def test_other_row_counts_need_no_new_plan(strict, unchecked, monkeypatch):
    def block(x):  # its input is also an operand
        return c((x + b(x)).relu())

    compiled = fusedmlp.compile(block)
    for rows in (4, 5, 6):
        assert_as_eager(block, compiled, x=randn(rows, 2, 16))
        if rows == 5:
            monkeypatch.setattr("fusedmlp.dispatch.site.make_plan", None)
    assert strict == ["forward", "backward"] * 3


def test_an_added_tensor_may_be_overwritten_before_backward(strict, unchecked):
    def overwriting(x):
        own = x[:, :1] * 2
        y = c((a(x) + own).tanh())
        own.mul_(3)
        return y, own

    assert_as_eager(overwriting)
    assert strict == ["forward", "backward"]


def test_what_only_looks_like_one(chains):
    def changed_meanwhile(z):
        u = scale * 1
        with_u = z * u
        u.mul_(2)
        return with_u + (1 - z) * shift

    ones = torch.ones(16, 4, device=DEVICE).T
    others = [
        lambda z: z + ones.expand(2, 4, 16),
        lambda z: ones + z,  # the sum has its strides
        lambda z: z * scale + (2 - z) * shift,
        lambda z: 1 - z.relu(),
        lambda z: F.alpha_dropout(z, 0.5, True),
        lambda z: F.batch_norm(z, None, None, training=True),
        lambda z: z.chunk(1, -1)[0],
        changed_meanwhile,
    ]
    with torch.no_grad():
        assert_as_eager(lambda x: [c(other(a(x))) for other in others])
        assert_as_eager(lambda x: c(batch_norm(a(x))), x=randn(2, 16, 5))  # over the other axis
    assert chains == ["5-16", "16-3"] * (len(others) + 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_of_size_one(layout, chains, strict, unchecked):
    up, norm, down = nn.Conv2d(5, 16, 1), nn.BatchNorm2d(16), nn.Conv2d(16, 3, 1)
    model = nn.Sequential(up, norm, nn.GELU(), down).to(DEVICE).eval()
    norm.running_mean.normal_()

    def function(x):
        return down(F.gelu(norm(up(x)) + shift[:, None, None]))

    x, compiled = randn(2, 5, 16, 2).to(memory_format=layout), fusedmlp.compile(function)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_as_eager(function, compiled, x=x, leaves=[*model.parameters(), shift])
    assert chains == ["5-16-3"] and strict == ["forward", "backward"]
    assert compiled(x).stride() == function(x).stride()
    explanation = fusedmlp.explain(compiled, x)
    assert (explanation.fused_layers, explanation.total_layers) == (2, 2)


@pytest.mark.filterwarnings("ignore:.*stay unfused")
def test_other_convolutions_stay_with_pytorch(chains):
    up, down = nn.Conv1d(4, 4, 1, device=DEVICE), nn.Conv1d(4, 4, 1, device=DEVICE)
    options = [{"stride": 2}, {"padding": 1}]

    def function(x):
        h = [F.conv1d(up(x).relu(), down.weight, **each) for each in options]
        h.append(F.conv1d(up(x).relu(), down.weight[:, :2], groups=2))
        h.append(F.conv1d(up(x).relu(), down.weight.repeat(1, 1, 2)))
        return *h, down(F.layer_norm(up(x), (4,))), down(up(x[0]))

    assert_as_eager(function, x=randn(2, 4, 4), leaves=[*up.parameters(), *LEAVES])
    assert not chains
