"""The kernels' results, through the public API."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fusedmlp
from tests.support import (
    assert_equal,
    assert_same,
    fused_copy,
    integer_network,
    integers,
    network,
    randn,
    results,
)

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
pytestmark = pytest.mark.usefixtures("bfloat16")


def assert_exact(model, x, launches):
    fused, dy = fused_copy(model), integers(*x.shape[:-1], model[-1].out_features)
    expected = results(copy.deepcopy(model).double(), x.double(), dy)
    launches.clear()
    with torch.no_grad():
        assert_equal(fused(x), expected[0].to(x.dtype))
    assert len(launches) == 1
    assert_equal(results(fused, x, dy), [each.to(x.dtype) for each in expected])
    assert len(launches) > 2
    return expected


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((32, *[64] * 8, 4), torch.float16),
        ((32, *[64] * 5, 4), torch.bfloat16),
        ((32, *[64] * 5, 4), torch.float32),
        ((3, *[17] * 64, 2), torch.float16),
        ((7, *[128] * 4, 5), torch.float16),
        ((7, *[96] * 5, 5), torch.float32),
        ((9, *[192] * 4, 5), torch.float16),
        ((9, 256, 255, 5), torch.float32),
        ((4, *[20, 40] * 4, 2), torch.float16),
        ((1, 1, 1, 1), torch.float32),
        ((1024, 24, 1023), torch.float16),
        ((130, 70), torch.float16),
        ((2, 4999, 1), torch.float16),
        ((60, 300, 33), torch.float32),
    ],
    ids=lambda each: str(fusedmlp.Shape(each)) if isinstance(each, tuple) else str(each)[6:],
)
def test_integers_are_exact(sizes, dtype, strict, unchecked):
    rows = 35 if sum(sizes) > 450 else 131
    model = integer_network(sizes, dtype=dtype)
    if sizes[0] == 1:
        for linear in model[::2]:
            nn.init.ones_(linear.weight)
    y, dx, *_ = assert_exact(model, integers(rows, sizes[0], dtype=dtype), strict)
    assert y.std(0).max() > 0 and dx.abs().max() > 0


@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(1, 140), min_size=2, max_size=5),
    leading=st.lists(st.integers(1, 9), max_size=2),
    step=st.integers(1, 3),
    offset=st.integers(0, 3),
    dtype=st.sampled_from(DTYPES),
    bias=st.booleans(),
)
def test_any_sizes_rows_strides_and_dtypes(sizes, leading, step, offset, dtype, bias, strict):
    torch.manual_seed(sum(sizes))
    x = integers(*leading, offset + step * sizes[0], dtype=dtype)[..., offset::step]
    assert_exact(integer_network(sizes, bias=bias, dtype=dtype), x, strict)


def errors(model, x, dy):
    """Of the fused model and of eager, against float64."""
    truth = results(copy.deepcopy(model).double(), x.double(), dy.to(x.dtype))
    return [
        [
            float((got - exact).norm())
            for got, exact in zip(results(each, x, dy), truth, strict=True)
        ]
        for each in (fused_copy(model), model)
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_error_on_random_data_is_at_most_twice_eagers(dtype, strict):
    model, x = network((27, 64, 64, 64, 16), dtype=dtype), randn(1500, 27, dtype=dtype)
    # A pre-activation near zero may round either way, and one flip outweighs all other error.
    h, clear = x.double(), True
    for linear in model[:-1:2]:
        z = nn.functional.linear(h, linear.weight.double(), linear.bias.double())
        h, clear = z.relu(), clear & (z.abs().amin(1) > 2 * torch.finfo(dtype).eps)
    x = x[clear][:128]
    assert len(x) == 128
    for ours, eagers in zip(*errors(model, x, randn(128, 16)), strict=True):
        assert ours <= 2 * eagers
    assert strict == ["forward", "backward"]


ACTIVATIONS = {
    "leaky_relu": lambda: nn.LeakyReLU(0.2),
    "elu": lambda: nn.ELU(0.7),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": lambda: nn.Softplus(beta=100),
    "softplus_threshold": lambda: nn.Softplus(beta=2, threshold=1.5),
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "mish": nn.Mish,
    "sine": lambda: fusedmlp.Sine(0.5),
    "squareplus": fusedmlp.Squareplus,
    "exp": fusedmlp.Exp,
    "celu": lambda: nn.CELU(0.7),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_hidden_and_output(name, strict):
    model, x = network((5, 17, 20, 3), ACTIVATIONS[name], ACTIVATIONS[name]), randn(40, 5)
    dy = randn(40, 3)
    if name == "exp":  # or exp(exp(z)) magnifies any rounding a thousandfold
        x /= 4
        model[2].weight.detach().div_(4)
    assert_same(results(fused_copy(model), x, dy), results(model, x, dy))
    assert strict == ["forward", "output_gradient", "backward"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_from_tiny_to_huge(name, dtype, strict, unchecked):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), ACTIVATIONS[name]())
    nn.init.ones_(model[0].weight).requires_grad_(False)
    sizes = torch.tensor([1e-4, 3e-3, 0.02, 0.1, 0.3, 0.6, 1, 2, 5, 9, 21, 50, 89, 200, 6e4])
    x = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    x = x[:, None].half().to(randn(1).device, dtype)
    y, dx = results(fused_copy(model.to(x)), x)
    exact_y, exact_dx = (each.to(dtype) for each in results(model.double(), x.double()))
    # Small values keep their relative precision, except where PyTorch's own formula cancels.
    ulp = torch.finfo(dtype).eps
    cancels = ulp if name.startswith("gelu") else 0
    torch.testing.assert_close(y, exact_y, rtol=8 * ulp, atol=cancels + 1e-9, equal_nan=True)
    torch.testing.assert_close(dx[:-3], exact_dx[:-3], rtol=4 * ulp, atol=4 * ulp)
    assert "forward" in strict


def test_tf32_rounds_its_operands(strict, tf32):
    model, x = network((32, *[64] * 8, 16)), randn(64, 32)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        error = float((fused_copy(model)(x) - exact).norm() / exact.norm())
    # Full fp32 gives about 3e-7 here, and truncated operands about 6e-3.
    assert 1e-4 < error < 2e-3
    assert strict == ["forward"]


def test_a_nan_of_all_ones_survives_rounding_to_tf32(strict, tf32):
    x = randn(3, 5)
    x.view(torch.int32)[1, 0] = 0x7FFFFFFF  # what a GPU's arithmetic produces
    with torch.no_grad():
        assert fused_copy(network())(x).isnan().all(1).tolist() == [False, True, False]
    assert strict == ["forward"]
