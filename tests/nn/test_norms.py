"""LayerNorm and RMSNorm in a Sequential are part of the chain."""

import pytest
import torch
from torch import nn

import fusedmlp
from tests.support import DEVICE, assert_same, fused_copy, randn, results

pytestmark = pytest.mark.filterwarnings("ignore:fuse found no chain")


def model_with(*between, width=20):
    """`between` follows the first of two layers."""
    model = nn.Sequential(nn.Linear(5, width), *between, nn.Linear(width, 3)).to(DEVICE)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


# Each with the number of forward launches that it takes.
MODELS = {
    "before the activation": (lambda: model_with(nn.LayerNorm(20), nn.ReLU()), 1),
    "after it": (lambda: model_with(nn.Tanh(), nn.Dropout(0), nn.LayerNorm(20, 0.1)), 1),
    "without a bias": (lambda: model_with(nn.LayerNorm(20, bias=False)), 1),
    "without parameters": (lambda: model_with(nn.LayerNorm(20, elementwise_affine=False)), 1),
    "rms, and at the end": (lambda: model_with(nn.RMSNorm(20)).append(nn.RMSNorm(3, 0.1)), 1),
    "two in a row": (lambda: model_with(nn.LayerNorm(20), nn.RMSNorm(20)), 2),
    "over two dimensions": (lambda: model_with(nn.LayerNorm([8, 20])), 2),
    "eps of 0": (lambda: model_with(nn.LayerNorm(20, 0)), 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients(name, strict, unchecked):
    make, count = MODELS[name]
    model, x, dy = make().to(DEVICE), randn(8, 5), randn(8, 3)
    assert_same(results(fused_copy(model), x, dy), results(model, x, dy))
    assert strict.count("forward") == count


@pytest.mark.parametrize(("width", "count"), [(257, 1), (2049, 0)])
def test_a_norm_is_fused_up_to_the_widest_hidden_layer(width, count, strict, unchecked):
    model, x = model_with(nn.LayerNorm(width), width=width).to(DEVICE), randn(3, 5)
    assert_same(results(fused_copy(model), x), results(model, x))
    assert strict.count("steps") == count and "layer" in strict


CHANGES = {
    "eps": lambda norm: setattr(norm, "eps", 3.0),
    "bias removed": lambda norm: setattr(norm, "bias", None),
    "weight removed": lambda norm: setattr(norm, "weight", None),
    "hook": lambda norm: norm.register_forward_hook(lambda module, inputs, y: y / 2),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_after_fuse_is_honoured(change, strict):
    model, x = model_with(nn.LayerNorm(20), nn.ReLU()), randn(8, 5)
    fused = fused_copy(model)
    before = fused(x)
    CHANGES[change](model[1]), CHANGES[change](fused[1])
    assert_same([fused(x), fused(x)], [model(x)] * 2)
    assert not torch.allclose(model(x), before, atol=1e-3) and len(strict) >= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@torch.no_grad()
def test_the_default_eps_of_rmsnorm_follows_the_dtype(dtype, kernels):
    model = model_with(nn.RMSNorm(20)).to(dtype)
    model[0].bias.zero_()
    x = 1e-4 * randn(8, 5, dtype=dtype)  # so that eps matters
    assert_same([fused_copy(model)(x), fusedmlp.freeze(model)(x)], [model(x)] * 2)
    assert kernels == ["forward"] * 2 * (dtype == torch.float32)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_eagers_dtypes(norm, strict):
    model, x, dy = model_with(nn.ReLU()).append(norm(3)).to(DEVICE), randn(8, 5), randn(8, 3)
    exact = results(model, x, dy)
    with torch.autocast(DEVICE, torch.half):
        ours, eagers = results(fused_copy(model), x, dy), results(model, x, dy)
    assert [each.dtype for each in ours] == [each.dtype for each in eagers]
    errors = [
        torch.stack([(a - b).norm() / b.norm() for a, b in zip(each, exact, strict=True)]).sum()
        for each in (ours, eagers)
    ]
    assert errors[0] <= 2 * errors[1] and strict.count("forward") == 1


@torch.no_grad()
def test_a_norm_in_fp32_among_half_layers_does_not_cost_them_their_kernels(strict, unchecked):
    model, x = model_with(nn.LayerNorm(20)).half(), randn(8, 5).half()
    model[1].float()
    assert fusedmlp.explain(fused_copy(model), x).chains[0].sizes == (5, 20)
    assert strict == ["forward"] * 2


def test_second_derivatives(strict):
    model, x, found = model_with(nn.LayerNorm(20), nn.Tanh()), randn(8, 5, requires_grad=True), []
    for each in (fused_copy(model), model):
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), list(each[:2].parameters())))
    assert_same(*found)
    assert strict[0] == "forward"
