"""Each activation with its derivatives, in fp32, as PyTorch defines them.

A result in fp16 or bf16 is within one unit in the last place of the rightly rounded one.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.elementary import (
    LOG2_E,
    exp,
    expm1,
    log1p,
    normal_cdf,
    precise_exp,
    reciprocal,
    sigmoid_and_slope,
    sine_and_cosine,
    tanh,
)
from fusedmlp.kernels.jit.memory import COMPILED


@triton.jit
def value_and_slope(
    pre: tl.tensor, NAME: tl.constexpr, constants: tl.tuple, META: tl.constexpr
) -> tl.tuple:
    """The compiler drops whichever of the two goes unused. `constants` are Activation's a and b."""
    DTYPE: tl.constexpr = META.dtype
    a, b = constants
    z = pre.to(tl.float32)
    if NAME == "leaky_relu":
        slope = tl.where(z > 0, 1.0, a)
        return z * slope, slope
    elif NAME == "elu":
        return tl.where(z <= 0, a * expm1(z, DTYPE), z), tl.where(z <= 0, a * exp(z, DTYPE), 1.0)
    elif NAME == "tanh":
        value = tanh(z, DTYPE)
        return value, 1.0 - value * value
    elif NAME == "sigmoid":
        return sigmoid_and_slope(z, DTYPE)
    elif NAME == "softplus":
        t = z * a
        small = exp(-tl.abs(t), DTYPE)
        smooth = tl.maximum(t, 0.0, propagate_nan=tl.PropagateNan.ALL) + log1p(small, DTYPE)
        slope = tl.where(t < 0, small, 1.0) * reciprocal(1.0 + small)
        return tl.where(t > b, z, smooth * (1.0 / a)), tl.where(t > b, 1.0, slope)
    elif NAME == "silu":
        gate, slope = sigmoid_and_slope(z, DTYPE)
        return z * gate, gate + z * slope
    elif NAME == "gelu":
        gate = normal_cdf(z, DTYPE)
        return z * gate, gate + z * tl.exp2(z * z * (-0.5 * LOG2_E)) * 0.3989422804014327
    elif NAME == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the first constant is 2·sqrt(2/π).
        gate, slope = sigmoid_and_slope(z * (1.5957691216057308 + 0.0713548162726 * (z * z)), DTYPE)
        return z * gate, gate + z * slope * (1.5957691216057308 + 0.2140644488178 * (z * z))
    elif NAME == "mish":
        # With e = exp(z) and n = e·(e + 2), tanh(softplus(z)) is n / (n + 2).
        e = exp(z, DTYPE)
        share = reciprocal(e * (e + 2.0) + 2.0)
        gate = tl.where(z > 0, 1.0 - 2.0 * share, e * ((e + 2.0) * share))
        slope = tl.where(z > 40, 0.0, 4.0 * (e * share) * ((e + 1.0) * share))
        return z * gate, gate + z * slope
    elif NAME == "celu":
        t = z * (1.0 / a)
        return tl.where(z <= 0, a * expm1(t, DTYPE), z), tl.where(z <= 0, exp(t, DTYPE), 1.0)
    elif NAME == "exp":
        value = precise_exp(z) if DTYPE.is_fp32() else exp(z, DTYPE)
        return value, value
    elif NAME == "squareplus":
        # It is ReLU and a bump, and in that form nothing cancels.
        half = 0.5 * tl.abs(z)
        root = tl.where(half > 1e18, half, 0.5 * tl.sqrt(z * z + a))  # also halved
        bump = 0.25 * a * reciprocal(half + root)
        slope = 0.5 * bump * reciprocal(root)
        return (0.5 * z + half) + bump, tl.where(z < 0, slope, 1.0 - slope)
    else:
        tl.static_assert(NAME == "sine")
        sine, cosine = sine_and_cosine((z * a).to(pre.dtype))  # rounded as PyTorch rounds it
        return sine, cosine * a


_RELU_FP16 = tl.constexpr("cvt.rn.relu.f16x2.f32 $0, $2, $1;")
_RELU_BF16 = tl.constexpr("cvt.rn.relu.bf16x2.f32 $0, $2, $1;")
# Two at a time. ReLU's result is never negative, and only a zero in bf16 is a zero in fp16.
_GATE = tl.constexpr(
    "{ .reg .b32 m, z; mov.b32 z, 0; set.gtu.u32.f16x2 m, $2, z; and.b32 $0, $1, m; }"
)

# An activation runs in two halves, so that training can store what lies between them: the
# pre-activation rounded as nn.Linear rounds it or, for ReLU, the activation itself.


@triton.jit
def preactivate(z: tl.tensor, NAME: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if NAME == "relu" and COMPILED and tl.float32 != DTYPE:
        # ptxas does not always fold a maximum into the conversion. This keeps NaN.
        if tl.float16 == DTYPE:
            z = tl.inline_asm_elementwise(_RELU_FP16, "=r,r,r", [z], tl.float16, True, pack=2)
        else:
            z = tl.inline_asm_elementwise(_RELU_BF16, "=r,r,r", [z], tl.bfloat16, True, pack=2)
    elif NAME == "relu":  # the default maximum drops NaN on a GPU
        z = tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return z.to(DTYPE)


@triton.jit
def activate(
    pre: tl.tensor, NAME: tl.constexpr, constants: tl.tuple, META: tl.constexpr
) -> tl.tensor:
    """The result has the dtype of `pre`, as has the next function's."""
    if NAME != "relu" and NAME != "identity":
        value, _ = value_and_slope(pre, NAME, constants, META)
        pre = value.to(pre.dtype)
    return pre


@triton.jit
def differentiate(
    grad: tl.tensor, pre: tl.tensor, NAME: tl.constexpr, constants: tl.tuple, META: tl.constexpr
) -> tl.tensor:
    """From the gradient of an activation's output, in fp32, to the gradient of its input."""
    if NAME == "relu" and COMPILED and pre.dtype != tl.float32:
        grad = tl.inline_asm_elementwise(
            _GATE, "=r,r,r", [grad.to(pre.dtype), pre], pre.dtype, is_pure=True, pack=2
        )
    elif NAME == "relu":
        grad = tl.where(pre <= 0, 0.0, grad)  # blocked at 0, passed at NaN
    elif NAME != "identity":
        _, slope = value_and_slope(pre, NAME, constants, META)
        grad = grad * slope
    return grad.to(pre.dtype)


# The second and third derivatives, as PyTorch's autograd gives them.


@triton.jit
def sigmoid_derivatives(t: tl.tensor) -> tl.tuple:
    """The sigmoid, and its first three derivatives."""
    gate, slope = sigmoid_and_slope(t, tl.float32)
    return gate, slope, slope * (1.0 - 2.0 * gate), slope * (1.0 - 6.0 * slope)


@triton.jit
def gate_derivatives(z: tl.tensor, NAME: tl.constexpr) -> tl.tuple:
    """The first three of the gate, for an activation that is z times a gate."""
    if NAME == "silu":
        _, first, second, third = sigmoid_derivatives(z)
    elif NAME == "gelu":
        first = tl.exp(-0.5 * z * z) * 0.3989422804014327
        second = -z * first
        third = -z * second - first
    elif NAME == "gelu_tanh":
        # The gate is sigmoid(u), where u = 2·sqrt(2/π)·(z + 0.044715 z³).
        u3: tl.constexpr = 6 * 0.044715 * 1.5957691216057308
        u1, u2 = 1.5957691216057308 + 0.5 * u3 * z * z, u3 * z
        _, s1, s2, s3 = sigmoid_derivatives(z * (1.5957691216057308 + u3 / 6 * z * z))
        first = s1 * u1
        second = s2 * u1 * u1 + s1 * u2
        third = s3 * u1 * u1 * u1 + 3.0 * s2 * u1 * u2 + s1 * u3
    else:
        tl.static_assert(NAME == "mish")
        # The gate is tanh(softplus(z)), a ratio of polynomials in exp(z). It is 1 from z = 20 on.
        e = tl.exp(tl.where(z > 20.0, 20.0, z))
        share = reciprocal(e * (e + 2.0) + 2.0)
        gate, p = e * (e + 2.0) * share, e * reciprocal(1.0 + e)
        first = tl.where(z > 20.0, 0.0, 4.0 * (e * share) * ((1.0 + e) * share))
        bend = 1.0 - p - 2.0 * gate * p  # the second derivative over the first
        second = first * bend
        third = second * bend - first * (p * (1.0 - p) * (1.0 + 2.0 * gate) + 2.0 * first * p)
    return first, second, third


@triton.jit
def second_and_third(
    z: tl.tensor, value: tl.tensor, slope: tl.tensor, NAME: tl.constexpr, constants: tl.tuple
) -> tl.tuple:
    """For an activation that is not piecewise linear. The compiler drops what goes unused."""
    a, b = constants
    if NAME == "elu":
        second = tl.where(z < 0, slope, 0.0)
        third = second
    elif NAME == "tanh":
        second, third = -2.0 * value * slope, slope * (4.0 - 6.0 * slope)
    elif NAME == "sigmoid":
        _, _, second, third = sigmoid_derivatives(z)
    elif NAME == "softplus":
        _, s1, s2, _ = sigmoid_derivatives(z * a)
        second, third = tl.where(z * a >= b, 0.0, a * s1), tl.where(z * a >= b, 0.0, a * a * s2)
    elif NAME == "sine":
        second, third = -a * a * value, -a * a * slope
    elif NAME == "celu":
        second = tl.where(z < 0, slope * (1.0 / a), 0.0)
        third = second * (1.0 / a)
    elif NAME == "exp":
        second, third = value, value
    elif NAME == "squareplus":
        inverse = tl.rsqrt(z * z + a)
        second = 0.5 * a * inverse * inverse * inverse
        third = -3.0 * (z * inverse) * inverse * second
    else:
        g1, g2, g3 = gate_derivatives(z, NAME)
        second, third = 2.0 * g1 + z * g2, 3.0 * g2 + z * g3
    return second, third
