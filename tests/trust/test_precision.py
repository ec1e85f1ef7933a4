"""What the check lets pass, on programs made of PyTorch's operations with known faults."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fusedmlp.execution.reference import Reference
from fusedmlp.kernels.chain import Activation, Call, Chain, Layer, Norm, uniform_call
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import last_resort
from fusedmlp.trust.checking import check


class Imitation(TorchFunctionMode):
    """A program for inference in which `replacement` computes `function`."""

    def __init__(self, call, function, replacement, *, split_fp32=True):
        self.call, self.device, self.replaced = call, devices.INTERPRETER, {function: replacement}
        self.configuration = replace(last_resort(call), split_fp32=split_fp32)

    def __torch_function__(self, function, types, arguments=(), options=None):
        return self.replaced.get(function, function)(*arguments, **(options or {}))

    def forward(self, x, parameters, **options):
        with self:
            return Reference(self.call.chain.layers)(x, parameters), None


def tf32(x):
    return ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def of_parts(terms):
    """Each operand is its TF32 part (0) plus the rest (1). A term multiplies two parts."""

    def linear(x, weight, bias):
        x, weight = ([tf32(each), tf32(each - tf32(each))] for each in (x, weight))
        return sum(x[left] @ weight[right].t() for left, right in terms) + bias

    return linear


@pytest.mark.parametrize("sizes", [(32, 32, 4), (32, *[64] * 16, 4), (63, *[256] * 4, 4)], ids=len)
@pytest.mark.parametrize(
    ("terms", "passes"),
    [
        ([(1, 0), (0, 1), (0, 0)], True),
        ([(0, 0)], False),
        ([(1, 0), (0, 0)], False),
        ([(0, 1), (0, 0)], False),
    ],
    ids=["three", "one", "no rest of the weight", "no rest of the input"],
)
def test_a_split_product_needs_all_three_terms(sizes, terms, passes):
    mismatch = check(Imitation(uniform_call(sizes, torch.float32), F.linear, of_parts(terms)))
    assert mismatch is None if passes else "the output is off by" in mismatch.message


@pytest.mark.parametrize(("times", "passes"), [(3.8, True), (5, False)])
def test_split_products_may_have_four_times_eagers_error(times, passes):
    call = uniform_call((32, *[64] * 16, 4), torch.float32, activation=Activation("silu"))
    program, reference = Imitation(call, None, None), Reference(call.chain.layers)

    def forward(x, parameters, **options):
        exact = reference(x.double(), [each.double() for each in parameters])
        return (exact + times * (reference(x, parameters) - exact)).float(), None

    program.forward = forward
    assert (check(program) is None) == passes


def centred(x):
    return (x - x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True)


VARIANCES = {
    "right": lambda x, eps: centred(x) + eps,
    "from the sum of squares": lambda x, eps: (
        x.square().mean(-1, keepdim=True) - x.mean(-1, keepdim=True).square() + eps
    ),
    "with padding": lambda x, eps: centred(F.pad(x, (0, 1))) + eps,
    "without eps, which only a constant row shows": lambda x, eps: centred(x),
}


@pytest.mark.parametrize("variance", VARIANCES)
def test_faults_of_a_norm(variance):
    def layer_norm(x, shape, weight, bias, eps):
        return (x - x.mean(-1, keepdim=True)) * VARIANCES[variance](x, eps).rsqrt() * weight

    normed = Layer(9, 40, steps=(Norm("layer", 1e-7),))
    call = Call(Chain((normed, Layer(40, 3))), *[torch.float32] * 3, False, False, (False,) * 5)
    mismatch = check(Imitation(call, F.layer_norm, layer_norm, split_fp32=False))
    assert (mismatch is None) == (variance == "right")


def test_a_deep_siren_is_not_so_chaotic_that_anything_passes():
    call = uniform_call((2, *[32] * 8, 1), torch.float32, activation=Activation("sine", 30.0))
    assert check(Imitation(call, F.linear, F.linear)) is None
    assert check(Imitation(call, F.linear, of_parts([(0, 0)])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("name", "function", "least", "most", "bias"),
    [
        ("tanh", torch.tanh, -2.5, 2.5, True),
        ("tanh", torch.tanh, -2.5, 2.5, False),
        ("sigmoid", torch.sigmoid, -5, None, True),
        ("silu", F.silu, None, 7, True),
        ("elu", F.elu, -4, None, True),
    ],
)
def test_an_activation_that_sticks_is_found(name, function, least, most, bias, dtype):
    call = uniform_call((16, *[32] * 4, 4), dtype, activation=Activation(name, 1.0), bias=bias)

    def stuck(z, *constants, **options):
        return function(z.clamp(least, most))

    assert check(Imitation(call, None, None, split_fp32=False)) is None
    assert check(Imitation(call, function, stuck, split_fp32=False))


def test_an_activation_that_overflows_far_out_is_found():
    def tanh(z):
        return (2 * z).expm1() / ((2 * z).exp() + 1)

    call = uniform_call((16, 32, 4), torch.float32, activation=Activation("tanh"))
    assert "nan" in check(Imitation(call, torch.tanh, tanh)).message
