"""The second and third derivative of each activation, in fp32, as PyTorch's autograd gives them."""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.elementary import reciprocal, sigmoid_and_slope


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
