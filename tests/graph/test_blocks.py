"""Norms and residual blocks inside a chain."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedmlp
from tests.graph.support import a, assert_as_eager, b, c, d, e, scale, shift, within
from tests.support import DEVICE
from tests.zoo import ZOO
from tests.zoo.coverage import PRODUCTS, operators_of

CASES = {}
ACT = ("activation",)


def norm(z):
    return F.layer_norm(z, (16,), scale, shift)


def gives(*steps):
    def register(function):
        CASES[function.__name__] = function, list(steps)

    return register


@gives(("norm", "activation"), ("activation", "norm"), ())
def norms_before_and_after(x):
    h = F.layer_norm(a(x), [16], eps=1e-3).relu()
    return c(F.rms_norm(b(h).tanh(), (16,), scale))


@gives(("skip", "norm"), ACT, ("add", "norm"), ())
def pre_norm(x):
    h = a(x)
    h = h + d(b(norm(h)).relu())
    return c(norm(h))


@gives(("activation", "skip"), ("add", "norm", "skip"), ("activation", "add"))
def post_norm(x):
    h = a(x).tanh()
    z = 0.5 * b(h)
    z += h
    h = norm(z)
    return torch.add(h, d(h).tanh())


@pytest.mark.parametrize("name", CASES)
def test_blocks(name, chains, strict, unchecked):
    function, steps = CASES[name]
    assert_as_eager(function)
    kinds = [tuple(step.kind for step in layer.steps) for layer in chains.layers[0]]
    assert kinds == steps and len(chains) == 1
    assert strict.count("forward") == 1 and "backward" in strict


@pytest.mark.parametrize("name", CASES)
def test_dtypes_under_autocast(name, chains):
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_as_eager(CASES[name][0], compare=within(5e-2))
    assert len(chains) == 1


def skip_from_the_input(x):
    h = a(x).tanh().clamp(max=0.5)
    return h + d(b(h).relu())


def two_skips_at_once(x):
    h = a(x)
    g = b(h)
    return h + (g + d(g))


def sum_never_reached(x):
    h = a(x)
    return h + d(b(h).cos())


def skip_overwritten(x):
    h = a(x)
    return h + b(F.dropout(h, training=False).relu_())


def skip_within_a_layer(x):
    z = a(x)
    return e(z + z.tanh())


def narrower_block(x):
    h = a(x)
    return h + F.linear(h, b.weight[:1])


def scaled_sum(x):
    h = a(x)
    return torch.add(h, b(h), alpha=2)


def norm_over_rows(x):
    return c(F.layer_norm(a(x), (4, 16)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (skip_from_the_input, ["5-16", "16-16-16"]),
        (two_skips_at_once, ["5-16", "16-16-16"]),
        (sum_never_reached, ["5-16", "16-16", "16-16"]),
        (skip_overwritten, ["5-16", "16-16"]),
        (skip_within_a_layer, ["5-16", "16-2"]),
        (narrower_block, ["5-16", "16-1"]),
        (scaled_sum, ["5-16", "16-16"]),
        (norm_over_rows, ["5-16", "16-3"]),
    ],
)
def test_what_stays_with_pytorch(function, expected, chains):
    assert_as_eager(function)
    assert chains == expected


def test_a_block_that_is_too_wide_leaves_the_rest_fused(chains):
    up, down = nn.Linear(16, 2049, device=DEVICE), nn.Linear(2049, 16, device=DEVICE)

    def function(x):
        h = b(a(x).relu())
        return h + down(up(h).relu())

    assert_as_eager(function)
    assert chains == ["5-16-16", "16-2049-16"]


def test_a_stem_with_too_many_inputs_leaves_the_blocks_fused(chains):
    stem = nn.Linear(4097, 16, device=DEVICE)

    def function(x):
        h = stem(x)
        return h + d(b(h).relu())

    assert_as_eager(function, x=torch.randn(4, 4097, device=DEVICE))
    assert chains == ["4097-16", "16-16-16"]


def test_the_input_of_a_frozen_block_may_be_overwritten(chains, strict, unchecked):
    up, down = (copy.deepcopy(each).requires_grad_(False) for each in (b, d))

    def function(x):
        h = x.repeat(1, 4)[:, :16] * 2
        return F.layer_norm(h + down(up(h).tanh()), [16]) * scale.exp(), h.mul_(3)

    assert_as_eager(function)
    assert [step.kind for step in chains.layers[-1][-1].steps] == ["term", "norm"]
    assert strict == ["forward", "output_gradient", "backward"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["meshgraphnet", "bro_actor"])
def test_no_product_or_norm_is_left_to_pytorch(name, strict, unchecked):
    case = ZOO[name]()
    compiled = fusedmlp.compile(case.model.to(DEVICE))
    case.step(compiled)
    watched = PRODUCTS | {"aten::native_layer_norm", "aten::native_layer_norm_backward"}
    assert operators_of(lambda: case.step(case.model), watched) > 0
    assert operators_of(lambda: case.step(compiled), watched) == 0
    assert {"layer", "steps"} <= set(strict)  # fp32 at these widths trains layer by layer
