"""The activations alone: on every fp16 and bf16 value, and on a sample of fp32 values.

Compiled, they run in the emulator, whose approximate instructions err as far as the PTX manual
allows, and on a GPU where there is one.
"""

import math

import pytest
import torch

from fusedmlp.execution.activations import apply
from fusedmlp.kernels.chain import Activation
from tests.support import DEVICE

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter

ACTIVATIONS = [
    Activation("leaky_relu", 0.2),
    Activation("elu", 0.7),
    Activation("tanh"),
    Activation("sigmoid"),
    Activation("softplus", 1.0, 20.0),
    Activation("softplus", 100.0, 20.0),
    Activation("silu"),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("mish"),
    Activation("sine", 1.0),
    Activation("sine", 30.0),
    Activation("squareplus", 0.04),
    Activation("exp"),
    Activation("celu", 0.1),
]
HALVES = [torch.float16, torch.bfloat16]
SPECIAL = [math.nan, math.inf, -math.inf, 3e38, -3e38, 1e19, -1e19, 0.0]


def evaluate(activation, z, device):
    """The kernels' value and derivatives for a result of z's dtype, before they are rounded."""
    from tests.kernels.activation_kernel import derivatives_of

    return [each.cpu() for each in derivatives_of(activation, z.to(device))]


@pytest.fixture(params=["directly", pytest.param("emulated", marks=pytest.mark.exhaustive)])
def kernel(request, bfloat16):
    if request.param == "directly":
        return lambda activation, z: evaluate(activation, z, DEVICE)
    emulate = request.getfixturevalue("emulate")
    return lambda activation, z: emulate(90, evaluate, activation, z, "cpu")


def exact(activation, z):
    """Value and slope in float64, by formulas that do not cancel in the negative tail."""
    x = z.double().requires_grad_()
    if activation.name == "gelu":
        y = x * torch.special.erfc(-x / 2**0.5) / 2
    elif activation.name == "gelu_tanh":
        y = x * torch.sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3))
    elif activation.name == "squareplus":
        size = torch.where(x < 0, -x, x)
        y = (x + size) / 2 + activation.a / 2 / (size + (x * x + activation.a).sqrt())
    elif activation.name == "sine":
        angle = (activation.a * z).double()  # as PyTorch rounds it
        return angle.sin(), activation.a * angle.cos()
    else:
        y = apply(activation, x)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


def places(values):
    """Neighbouring half-precision values get neighbouring numbers."""
    size = values.abs().view(torch.int16).int()
    return torch.where(values < 0, -size, size)


def assert_same_specials(value, expected):
    assert torch.equal(value.isnan(), expected.isnan())
    assert torch.equal(value[expected.isinf()], expected[expected.isinf()].to(value.dtype))


def assert_close_slopes(slope, expected, z, activation, error):
    """Past 1e19 the square of z overflows in PyTorch's own formulas."""
    if activation.name == "exp":  # which is as precise, relative to its size
        slope, expected = slope / expected.clamp(min=1), expected.float() / expected.clamp(min=1)
    usual = (z.abs() < 1e19) & expected.isfinite()
    scale = activation.a if activation.name == "sine" else 1
    assert (slope - expected)[usual].abs().max() <= error * scale
    assert slope[z.isnan()].isnan().all() or activation.name in ("leaky_relu", "elu", "celu")


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: f"{each.name}-{each.a}")
def test_every_half_precision_result_is_within_one_ulp(activation, dtype, kernel):
    z = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    (value, slope, *_), (true_value, true_slope) = kernel(activation, z), exact(activation, z)
    value, rounded = value.to(dtype), true_value.to(dtype)
    assert_same_specials(value, rounded)
    steps = (places(value) - places(rounded))[rounded.isfinite()].abs()
    assert steps.max() <= 1, z[rounded.isfinite()][steps > 1]
    assert_close_slopes(slope, true_slope, z, activation, 2**-10)


def sample():
    """Ordinary values, those of every size and sign, and the special ones."""
    generator = torch.Generator().manual_seed(0)
    ordinary = torch.randn(2**14, generator=generator) * 2
    bits = torch.randint(-(2**31), 2**31, (2**14 - len(SPECIAL),), generator=generator)
    return torch.cat([ordinary, bits.int().view(torch.float32), torch.tensor(SPECIAL)])


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: f"{each.name}-{each.a}")
def test_fp32_results_are_as_close_as_pytorchs(activation, kernel):
    z, ulp = sample(), torch.finfo(torch.float32).eps
    (value, slope, *_), (true_value, true_slope) = kernel(activation, z), exact(activation, z)
    assert_same_specials(value, true_value.float())
    finite = true_value.float().isfinite()
    # exp(t) has the rounding error of t. PyTorch's GELU cancels, and so has an absolute error.
    relative = ulp * (4 + (z * (activation.a or 1)).abs().clamp(max=100) * (z < 0))
    absolute = {"gelu": ulp, "gelu_tanh": ulp, "sine": 1.5 * ulp}.get(activation.name, 1e-37)
    relative = 0 if activation.name == "sine" else relative
    assert ((value - true_value).abs() <= relative * true_value.abs() + absolute)[finite].all()
    assert_close_slopes(slope, true_slope, z, activation, 4 * ulp)

    ordinary = slice(2**14)
    ours, theirs = ((y - true_value)[ordinary].norm() for y in (value, apply(activation, z)))
    assert ours <= 2 * theirs


CURVED = [each for each in ACTIVATIONS if each.definition.curved]


@pytest.mark.parametrize("activation", CURVED, ids=lambda each: f"{each.name}-{each.a}")
def test_higher_derivatives_are_autograds(activation, kernel):
    z = torch.randn(2**11, generator=torch.Generator().manual_seed(0))
    z = torch.cat([z * 2, z * 20]).clamp(-80, 80).mul(64).round().div(64) + 2**-7  # off the kinks
    x = z.double().requires_grad_()
    expected = [apply(activation, x)]
    for _ in range(3):
        expected += torch.autograd.grad(expected[-1].sum(), x, create_graph=True)
    for ours, true in zip(kernel(activation, z)[2:], expected[2:], strict=True):
        true = true.nan_to_num()  # PyTorch's third for the tanh GELU overflows where it is 0
        scale = true.abs().clamp(min=1) if activation.name == "exp" else true.abs().max()
        assert ((ours - true).abs() / scale).max() <= 8 * torch.finfo(torch.float32).eps


def test_sine_keeps_its_relative_precision_near_its_zeros(kernel):
    z = (torch.arange(2**12, dtype=torch.float64) * 5 * math.pi).float()
    value, *_ = kernel(Activation("sine", 1.0), z)
    torch.testing.assert_close(value.double(), z.double().sin(), rtol=2**-22, atol=0)
