"""Each way to write a chain is found, and gives eager's values and gradients."""

import warnings

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import fusedmlp
from fusedmlp.graph import compat_frames
from fusedmlp.kernels.chain import Activation
from tests.graph.support import a, assert_as_eager, b, c, e, gain, within
from tests.support import DEVICE, assert_equal, network, randn


def added_in_place(x, w, bias):
    z = x.matmul(w.permute(-1, -2))
    z += bias.unsqueeze(-2)
    return z


def statement(z):
    z.relu_()
    return z


PRODUCTS = [
    lambda x, w, bias: F.linear(x, w),
    lambda x, w, bias: F.linear(input=x, weight=w, bias=bias),
    lambda x, w, bias: bias + F.linear(x, w, None),
    lambda x, w, bias: x @ w.T + bias,
    lambda x, w, bias: torch.add(torch.matmul(x, w.t()), bias[None]),
    lambda x, w, bias: x.mm(w.transpose(0, 1)).add_(bias),
    lambda x, w, bias: x @ w.mT.contiguous() + bias.view(1, -1),
    lambda x, w, bias: torch.addmm(bias, x, torch.t(w)),
    lambda x, w, bias: torch.einsum("...i,oi->...o", x, w) + bias,
    lambda x, w, bias: torch.einsum("bi, io -> bo", x, w.T),
    lambda x, w, bias: x @ w.T / 3 + bias,
    lambda x, w, bias: F.linear(x, w * (w > 0), 2 * bias),
    added_in_place,
]
ACTIVATIONS = [
    (nn.ReLU(inplace=True), Activation("relu")),
    (torch.relu, Activation("relu")),
    (torch.relu_, Activation("relu")),
    (statement, Activation("relu")),
    (lambda z: z.tanh(), Activation("tanh")),
    (lambda z: z.sigmoid_(), Activation("sigmoid")),
    (F.leaky_relu, Activation("leaky_relu", 0.01)),
    (lambda z: F.leaky_relu_(z, 0.2), Activation("leaky_relu", 0.2)),
    (nn.ELU(0.5), Activation("elu", 0.5)),
    (lambda z: F.softplus(z, threshold=5, beta=3), Activation("softplus", 3, 5)),
    (nn.GELU(), Activation("gelu")),
    (nn.GELU("tanh"), Activation("gelu_tanh")),
    (nn.SiLU(inplace=True), Activation("silu")),
    (lambda z: torch.sigmoid(z) * z, Activation("silu")),
    (F.mish, Activation("mish")),
    (lambda z: z * torch.tanh(F.softplus(z)), Activation("mish")),
    (torch.sin, Activation("sine", 1)),
    (lambda z: torch.sin(3 * z / 2), Activation("sine", 1.5)),
    (lambda z: torch.sin(z * (1 / numpy.sqrt(4)) * numpy.sqrt(9)), Activation("sine", 1.5)),
    (lambda z: F.silu(z).mul(1.679) * 1.0, Activation("silu")),
    (lambda z: -torch.tanh(2 * gain * z), Activation("tanh")),
    (lambda z: F.dropout(z.relu(), 0.5, training=False), Activation("relu")),
    (lambda z: F.dropout(z, 0.0).float().contiguous().view(4, -1).relu(), Activation("relu")),
    (nn.CELU(0.1), Activation("celu", 0.1)),
    (torch.celu_, Activation("celu", 1)),
    (fusedmlp.Exp(), Activation("exp")),
    (lambda z: (-0.5 * z).exp_(), Activation("exp")),
    (fusedmlp.Squareplus(), Activation("squareplus", 0.04)),
    (lambda z: 0.5 * ((4 + z**2) ** 0.5 + z), Activation("squareplus", 4)),
    (nn.Identity(), Activation()),
]


def test_products(chains):
    def every_one(x):
        return [f(f(x, a.weight, a.bias).relu(), c.weight, c.bias) for f in PRODUCTS]

    assert_as_eager(every_one)
    assert chains == ["5-16-3"] * len(PRODUCTS)


def test_squareplus_in_half_precision(chains):
    model = nn.Sequential(nn.Linear(5, 8), fusedmlp.Squareplus(), nn.Linear(8, 3)).to(DEVICE).half()
    x = torch.randn(4, 5, device=DEVICE).half() * 1000  # its squares overflow
    with torch.no_grad():
        got = fusedmlp.compile(lambda x: model[2](model[1](model[0](x))))(x)
        torch.testing.assert_close(got, model(x), rtol=0, atol=1)
    assert chains == ["5-8-3"]


def test_what_only_resembles_squareplus(chains):
    forms = [
        lambda z: (z + torch.sqrt(z * z + 4)) / 3,
        lambda z: (z - torch.sqrt(z * z + 4)) / 2,
        lambda z: (z + torch.sqrt(z**4 + 4)) / 2,
        lambda z: (z + torch.rsqrt(z * z + 4)) / 2,
        lambda z: (z + torch.sqrt(z * z + gain)) / 2,
    ]
    assert_as_eager(lambda x: [c(form(a(x))) for form in forms])
    assert chains == ["5-16", "16-3"] * len(forms)


def test_activations(chains):
    assert_as_eager(lambda x: [c(written(a(x))) for written, _ in ACTIVATIONS])
    assert chains == ["5-16-3"] * len(ACTIVATIONS)
    assert [layers[0].activation for layers in chains.layers] == [each for _, each in ACTIVATIONS]


def test_what_only_looks_like_one(chains):
    others = [
        lambda z: z.clamp(min=0),  # it passes the gradient at 0
        lambda z: F.elu_(z, 1.0, 2.0),
        lambda z: z.relu().tanh(),
        lambda z: z * torch.sigmoid(2 * z),
        lambda z: 2 / (z.relu() + 1),
        lambda z: z.relu() * 0,
        lambda z: torch.div(z, 0.1, rounding_mode="floor"),
        lambda z: z + z,
        lambda z: z.relu().detach(),
        lambda z: z.relu().view(2, 2, 16),
    ]
    assert_as_eager(lambda x: [c(other(a(x))) for other in others])
    assert chains == ["5-16", "16-3"] * len(others)


def test_a_sum_that_is_no_bias(chains):
    def sums(x):
        scaled = torch.add(F.linear(x, a.weight), a.bias, alpha=2)
        grown = F.linear(x, a.weight) + a.bias.view(1, 1, 16)
        return c(scaled), c(grown), c(torch.addmm(a.bias, x, a.weight.T, beta=2))

    assert_as_eager(sums)
    assert set(chains) == {"5-16", "16-3"}


def test_products_that_are_no_layers(chains):
    def attention(x):
        h = a(x)
        return (h @ h.T).relu() @ h, F.linear(x, b.weight @ a.weight)

    assert_as_eager(attention)
    assert chains == ["5-16", "5-16"]


def test_points_that_the_function_draws_itself(chains):
    def sampled(x):
        return (torch.rand(len(x), 5, device=DEVICE) @ a.weight.T).tanh() @ c.weight.T

    compiled = fusedmlp.compile(sampled)
    for rows in (4, 7):
        assert_as_eager(sampled, compiled, x=randn(rows, 5))
    assert chains == ["5-16-3"] * 2


def old_weight_norm(linear):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(linear)


@pytest.mark.parametrize(
    "compute",
    [
        old_weight_norm,
        parametrizations.weight_norm,
        lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
    ],
)
def test_computed_weights_are_computed_on_every_call(compute, strict):
    model = network()
    for linear in model[::2]:
        compute(linear)
    compiled = fusedmlp.compile(model)
    for _ in range(2):
        assert_as_eager(model, compiled, leaves=list(model.parameters()))
        for parameter in model.parameters():
            parameter.data.mul_(1.5)
    assert strict == ["forward", "backward"] * 2


def test_a_number_that_changes_from_call_to_call(chains):
    def leaky(x, slope):
        return c(F.leaky_relu(b(torch.tanh(slope * a(x))), slope))

    compiled = fusedmlp.compile(leaky)
    for slope in (0.1, 0.2, 0.3, 0.0):
        assert_as_eager(lambda x, s=slope: leaky(x, s), lambda x, s=slope: compiled(x, s))
    assert chains[:3] == ["5-16-16-3"] * 3


def test_annealed_constants_are_no_new_variants(strict, unchecked, chains, monkeypatch):
    def annealed(x, k):
        h = b(torch.sin(k * b(F.softplus(a(x), k))))
        h = F.elu(b(F.leaky_relu(h, k)), k)
        return c(h), e(h)

    monkeypatch.setattr(compat_frames, "MOST_VARIANTS", 2)
    compiled = fusedmlp.compile(annealed)
    for k in (0.5, 1.5, 2.5):
        assert_as_eager(lambda x, k=k: annealed(x, k), lambda x, k=k: compiled(x, k))
    assert [layer.activation.a for layer in chains.layers[-1]] == [2.5] * 4 + [0]
    assert strict == ["forward", "backward"] * 3


def test_a_factor_that_fp16_cannot_hold_in_a_weight_stays_outside(chains):
    def small(x):
        with torch.autocast(DEVICE, torch.half):
            return c((a(x * 3000).relu() / 30000).mul(1)), c(a(x).relu() / 2)

    assert_as_eager(small, compare=within(1e-2))
    assert chains == ["5-16", "16-3", "5-16-3"]


def heads(x):
    h = b(a(x).tanh()).tanh()
    return c(h).sigmoid(), h @ e.weight.T + e.bias


@pytest.mark.parametrize("order", [0, 1])
def test_heads_are_one_last_layer(order, chains, strict):
    assert_as_eager(heads, order=order)
    assert chains == ["5-16-16-5"] and strict[0] == "forward"


@pytest.mark.parametrize("order", [0, 1])
def test_a_head_that_no_loss_reads_gets_no_gradient(order, chains):
    compiled = fusedmlp.compile(heads)
    assert_as_eager(lambda x: heads(x)[1], lambda x: compiled(x)[1], order=order)
    assert chains == ["5-16-16-5"]


def test_nor_does_a_head_that_only_an_earlier_backward_pass_read(chains):
    first, second = fusedmlp.compile(heads)(randn(4, 5))
    torch.autograd.grad(first.sum(), a.weight, retain_graph=True)
    unread, read = torch.autograd.grad(second.sum(), [c.weight, e.weight], allow_unused=True)
    assert unread is None and read.any() and chains == ["5-16-16-5"]


def test_nor_does_the_bias_of_a_head_whose_derivative_alone_is_read(strict, unchecked):
    def residual(net, x):
        u, p = net(x)
        return u, torch.autograd.grad(p.sum(), x, create_graph=True)[0]

    compiled = fusedmlp.compile(heads)
    assert_as_eager(lambda x: residual(heads, x), lambda x: residual(compiled, x))
    assert strict[0] == "forward" and "derivative" in strict


@pytest.mark.parametrize("grad_mode", [True, False])
def test_each_head_is_a_tensor_of_its_own(grad_mode, chains):
    def both(x):
        h = a(x).relu()
        return c(h), e(h)

    with torch.set_grad_enabled(grad_mode):
        first, second = fusedmlp.compile(both)(randn(4, 5))
        before = second.clone()
        first.view(-1).zero_()
    assert_equal(second, before)
    assert chains == ["5-16-5"]


def test_heads_on_a_frozen_trunk_have_backward_passes_of_their_own(chains):
    def both(x):
        h = F.linear(x, a.weight.detach()).relu()
        return c(h), e(h)

    for y, head in zip(fusedmlp.compile(both)(randn(4, 5)), (c, e), strict=True):
        torch.autograd.grad(y.sum(), head.weight)
    assert chains == ["5-16", "16-3", "16-2"]


def test_a_concatenated_skip_makes_two_chains(chains):
    late = nn.Linear(21, 16, device=DEVICE)
    assert_as_eager(lambda x: c(late(torch.cat([x, b(a(x).relu()).relu()], -1)).relu()))
    assert chains == ["5-16-16", "21-16-3"]
