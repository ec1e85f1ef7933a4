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
def sigmoid_derivatives(t: tl.tensor) -> tl.tuple:
    """The first three, which do not cancel in either tail."""
    gate, first = sigmoid_and_slope(t, tl.float32)
    return first, first * (1.0 - 2.0 * gate), first * (1.0 - 6.0 * first)


@triton.jit
def derivatives(
    pre: tl.tensor, NAME: tl.constexpr, constants: tl.tuple, META: tl.constexpr
) -> tl.tuple:
    """The value and the first three derivatives. The compiler drops whichever go unused.

    `constants` are Activation's a and b. Where the value is z times a gate, g1 to g3 are the
    gate's derivatives.
    """
    DTYPE: tl.constexpr = META.dtype
    a, b = constants
    z = pre.to(tl.float32)
    if NAME == "leaky_relu":
        slope = tl.where(z > 0, 1.0, a)
        return z * slope, slope, 0.0, 0.0
    elif NAME == "elu":
        value = tl.where(z <= 0, a * expm1(z, DTYPE), z)
        slope = tl.where(z <= 0, a * exp(z, DTYPE), 1.0)
        second = tl.where(z < 0, slope, 0.0)
        return value, slope, second, second
    elif NAME == "tanh":
        value = tanh(z, DTYPE)
        slope = 1.0 - value * value
        return value, slope, -2.0 * value * slope, slope * (4.0 - 6.0 * slope)
    elif NAME == "sigmoid":
        value, slope = sigmoid_and_slope(z, DTYPE)
        _, second, third = sigmoid_derivatives(z)
        return value, slope, second, third
    elif NAME == "softplus":
        t = z * a
        small = exp(-tl.abs(t), DTYPE)
        smooth = tl.maximum(t, 0.0, propagate_nan=tl.PropagateNan.ALL) + log1p(small, DTYPE)
        numerator, large = tl.where(t < 0, small, 1.0), reciprocal(1.0 + small)
        gate, second = numerator * large, tl.where(t >= b, 0.0, a * (small * large * large))
        value, slope = tl.where(t > b, z, smooth * (1.0 / a)), tl.where(t > b, 1.0, gate)
        return value, slope, second, a * second * (1.0 - 2.0 * gate)
    elif NAME == "silu":
        gate, slope = sigmoid_and_slope(z, DTYPE)
        g1, g2, g3 = sigmoid_derivatives(z)
        return z * gate, gate + z * slope, 2.0 * g1 + z * g2, 3.0 * g2 + z * g3
    elif NAME == "gelu":
        gate, bell = normal_cdf(z, DTYPE), tl.exp2(z * z * (-0.5 * LOG2_E))
        g1 = bell * 0.3989422804014327
        g2 = -z * g1
        slope = gate + z * bell * 0.3989422804014327
        return z * gate, slope, 2.0 * g1 + z * g2, 3.0 * g2 - z * (z * g2 + g1)
    elif NAME == "gelu_tanh":
        # The gate is sigmoid(u), where u = 2·sqrt(2/π)·(z + 0.044715 z³).
        u = z * (1.5957691216057308 + 0.0713548162726 * (z * z))
        gate, slope = sigmoid_and_slope(u, DTYPE)
        s1, s2, s3 = sigmoid_derivatives(u)
        u1, u2 = 1.5957691216057308 + 0.2140644488178 * (z * z), 0.4281288976356 * z
        g2 = s2 * u1 * u1 + s1 * u2
        g3 = s3 * u1 * u1 * u1 + 3.0 * s2 * u1 * u2 + s1 * 0.4281288976356
        return z * gate, gate + z * slope * u1, 2.0 * s1 * u1 + z * g2, 3.0 * g2 + z * g3
    elif NAME == "mish":
        # With e = exp(z) and n = e·(e + 2), tanh(softplus(z)) is n / (n + 2).
        e = exp(z, DTYPE)
        share = reciprocal(e * (e + 2.0) + 2.0)
        gate = tl.where(z > 0, 1.0 - 2.0 * share, e * ((e + 2.0) * share))
        g1 = tl.where(z > 40, 0.0, 4.0 * (e * share) * ((e + 1.0) * share))
        rest = reciprocal(1.0 + e)  # 1 − sigmoid(z)
        bend = rest - 2.0 * gate * (1.0 - rest)
        g2 = g1 * bend
        g3 = g2 * bend - g1 * (1.0 - rest) * (rest * (1.0 + 2.0 * gate) + 2.0 * g1)
        return z * gate, gate + z * g1, 2.0 * g1 + z * g2, 3.0 * g2 + z * g3
    elif NAME == "celu":
        t = z * (1.0 / a)
        value = tl.where(z <= 0, a * expm1(t, DTYPE), z)
        slope = tl.where(z <= 0, exp(t, DTYPE), 1.0)
        second = tl.where(z < 0, slope * (1.0 / a), 0.0)
        return value, slope, second, second * (1.0 / a)
    elif NAME == "exp":
        value = precise_exp(z) if DTYPE.is_fp32() else exp(z, DTYPE)
        return value, value, value, value
    elif NAME == "squareplus":
        # It is ReLU and a bump, and in that form nothing cancels.
        half = 0.5 * tl.abs(z)
        root = tl.where(half > 1e18, half, 0.5 * tl.sqrt(z * z + a))  # also halved
        bump = 0.25 * a * reciprocal(half + root)
        slope, inverse = 0.5 * bump * reciprocal(root), tl.rsqrt(z * z + a)
        second = 0.5 * a * inverse * inverse * inverse
        third = -3.0 * (z * inverse) * inverse * second
        return (0.5 * z + half) + bump, tl.where(z < 0, slope, 1.0 - slope), second, third
    else:
        tl.static_assert(NAME == "sine", "an activation has no branch here")
        sine, cosine = sine_and_cosine((z * a).to(pre.dtype))  # rounded as PyTorch rounds it
        return sine, cosine * a, -a * a * sine, -a * a * (cosine * a)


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
        pre = derivatives(pre, NAME, constants, META)[0].to(pre.dtype)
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
        grad = grad * derivatives(pre, NAME, constants, META)[1]
    return grad.to(pre.dtype)
