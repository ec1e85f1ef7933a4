"""exp overflows early, so a chain must take it only where that changes nothing."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedmlp
from fusedmlp.dispatch import cutting
from fusedmlp.kernels.chain import Activation, uniform_call
from fusedmlp.nn.chains import find_steps
from tests.graph.support import a, assert_as_eager, b, c
from tests.support import DEVICE, assert_same, fused_copy, randn


def exp_and_sum(x):
    h = a(x).relu()
    return c(b(h).exp() + h)


def softmax(x):
    e = b(a(x).relu()).exp()
    return c(e / e.sum(-1, keepdim=True))


class TruncatedExp(torch.autograd.Function):
    """As radiance fields have it, with a gradient that is not exp's."""

    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.exp()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].clamp(-0.1, 0.1).exp()


@pytest.mark.parametrize(
    ("function", "first_chain"),
    [
        (lambda x: c(b(a(x).relu()).exp() / 50), ["relu", "exp"]),
        (lambda x: c(F.rms_norm(b(a(x).relu()).exp(), (16,))), ["relu", "exp"]),
        (lambda x: c(F.rms_norm(a(x), (16,)).exp()), ["rms"]),
        (exp_and_sum, ["relu"]),
        (softmax, ["relu", "exp"]),
        (lambda x: TruncatedExp.apply(c(a(x).relu())), ["relu"]),
    ],
)
def test_where_a_chain_ends(function, first_chain, chains):
    assert_as_eager(function)
    assert [step.name for layer in chains.layers[0] for step in layer.steps] == first_chain


def test_a_sequential_leaves_it_out_after_a_norm(strict):
    model = nn.Sequential(a, nn.ReLU(), b, nn.LayerNorm(16), fusedmlp.Exp()).to(DEVICE)
    x = randn(4, 5)
    with torch.no_grad(), torch.autocast(DEVICE, torch.half):
        got, expected = fused_copy(model)(x), model(x)
    torch.testing.assert_close(got, expected, rtol=0.01, atol=0)
    assert strict == ["forward"] and find_steps(list(model))[1:] == [model[-1]]


def test_under_autocast_pytorch_computes_the_last_one():
    """On CUDA its result is then in fp32, as a density must be."""
    call = uniform_call((5, 16, 1), torch.half, output_activation=Activation("exp"))
    (piece,) = cutting.cut(call, autocast=True, for_speed=True)
    assert piece.after == Activation("exp") and not piece.call.chain.layers[-1].steps


@pytest.mark.parametrize("order", [0, 1])
def test_rows_past_the_end_may_overflow(order, strict):
    """They are zeros, for which this model computes exp(100)."""
    model = nn.Sequential(nn.Linear(1, 4), fusedmlp.Exp(), nn.Linear(4, 1)).to(DEVICE)
    nn.init.constant_(model[0].weight, -1)
    nn.init.constant_(model[0].bias, 100)

    def gradients(model):
        x = torch.tensor([[100.0], [101.0], [99.5]], device=DEVICE, requires_grad=True)
        y = model(x)
        y = y + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square() if order else y
        return torch.autograd.grad(y.sum(), list(model.parameters()))

    assert_same(gradients(fused_copy(model)), gradients(model))
    assert ("derivative" if order else "backward") in strict
