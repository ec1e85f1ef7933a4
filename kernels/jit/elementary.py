"""The elementary functions behind the activations, on fp32 tiles.

Each is as cheap as the result's `DTYPE` allows. The GPU's approximate instructions are used within
the PTX manual's error bounds. The interpreter lacks them, and gets exact stand-ins. Polynomials
are minimax fits, lowest power first; tests/kernels/test_activations.py holds them to their errors.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.memory import COMPILED

LOG2_E = tl.constexpr(1.4426950408889634)
# An fp32 reciprocal or power of two is flushed to zero below 2^-126, where bf16 still has
# numbers. Working this many binary places higher keeps them.
_LIFT, _LOWER = tl.constexpr(16.0), tl.constexpr(2.0**-16)


@triton.jit
def polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    DEGREE: tl.constexpr = len(COEFFICIENTS) - 1
    total = x * COEFFICIENTS[DEGREE] + COEFFICIENTS[DEGREE - 1]
    for power in tl.static_range(DEGREE - 2, -1, -1):
        total = total * x + COEFFICIENTS[power]
    return total


@triton.jit
def _instruction(PTX: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Within 1 ulp, for |x| from 2^-126 to 2^126. A division takes five instructions more."""
    if COMPILED:
        return _instruction("rcp.approx.ftz.f32 $0, $1;", x)
    else:
        return 1.0 / x


@triton.jit
def exp(t: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """tl.exp spends three instructions on results below 2^-126, which fp16 cannot hold."""
    if DTYPE.is_fp16():
        return tl.exp2(t * LOG2_E)
    else:
        return tl.exp(t)


@triton.jit
def precise_exp(t: tl.tensor) -> tl.tensor:
    """tl.exp rounds t·log2(e), which costs up to |t| units in the last place."""
    t = tl.clamp(t, -120.0, 100.0, tl.PropagateNan.ALL)
    # t = n·ln(4) + rest. Adding 1.5·2^23 rounds n, and leaves it in the low bits.
    shifted = t * (0.5 * LOG2_E) + 12582912.0
    n = shifted - 12582912.0
    rest = t - n * 1.38629150390625 - n * 2.8572136406188346e-06  # the first product is exact
    power = ((shifted.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    return tl.exp2(rest * LOG2_E) * power * power


@triton.jit
def expm1(t: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """exp(t) − 1 for t ≤ 0. Near zero the subtraction cancels, so a series takes over."""
    far = tl.exp2(t * LOG2_E) - 1.0
    if DTYPE.is_fp32():
        tail = polynomial(t, (1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040, 1 / 40320))
        return tl.where(t > -0.5, t + t * t * tail, far)
    else:
        return tl.where(t > -0.01, t * (1.0 + 0.5 * t), far)


@triton.jit
def log1p(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """log(1 + x) for x from 0 to 1."""
    if DTYPE.is_fp32():
        high = polynomial(x, (-0.15355366, 0.10680502, -0.057663877, 0.020204263, -0.0033183964))
        tail = -0.4999993 + x * (0.33330512 + x * (-0.24958585 + x * (0.19695391 + x * high)))
        return x + x * (x * tail)
    else:
        return x * polynomial(x, (1.0, -0.49777427, 0.30922318, -0.16135992, 0.04310442))


@triton.jit
def tanh(z: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if COMPILED and not DTYPE.is_fp32():
        return _instruction("tanh.approx.f32 $0, $1;", z)  # relative error at most 2^-11
    else:
        square = z * z
        tail = polynomial(square, (-0.3333328, 0.13331442, -0.0537397, 0.020639041, -0.0057049333))
        far = 1.0 - 2.0 * reciprocal(1.0 + tl.exp2(tl.abs(z) * (2 * LOG2_E)))
        return tl.where(square < 0.39, z + z * (square * tail), tl.where(z < 0, -far, far))


@triton.jit
def sigmoid_and_slope(t: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    if DTYPE.is_fp32():
        small = tl.exp(-tl.abs(t))  # neither overflows nor cancels
        large = reciprocal(1.0 + small)
        return tl.where(t < 0, small * large, large), small * large * large
    else:
        if DTYPE.is_fp16():
            value = reciprocal(1.0 + tl.exp2(t * -LOG2_E))
        else:
            value = reciprocal(tl.exp2(t * -LOG2_E - _LIFT) + _LOWER) * _LOWER
        return value, value - value * value


@triton.jit
def normal_cdf(z: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """In half precision from a fit of log2 Φ(−|z|), which falls to −∞ beyond the range fitted."""
    size, step = tl.abs(z), tl.where(z > 0, 1.0, 0.0)
    if DTYPE.is_fp32():
        return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
    elif DTYPE.is_fp16():
        power = polynomial(
            size, (-1.0001204, -1.1491776, -0.4641187, -0.048238385, 0.005827539, -0.00032053134)
        )
        return tl.abs(step - tl.exp2(power))
    else:
        high = polynomial(size, (0.0054810788, -0.00042160513, 1.8009638e-05, -3.240755e-07))
        rest = -1.1430694 + size * (-0.4727512 + size * (-0.04450914 + size * high))
        return tl.abs(step - tl.exp2(size * rest + (_LIFT - 1.000766)) * _LOWER)


# tl.sin is ten times the instructions and uses local memory. The GPU's sin.approx has an absolute
# error of 2^-20.5, which leaves small results without a right digit, and it grows with the angle.

# Below this, three fp32 parts of π reduce an angle. It is above fp16's largest number.
_NEAR = tl.constexpr(65536.0)

# Replaces each of four angles that is finite and not below _NEAR by its equal in [−π, π], after
# Payne and Hanek. Such an angle is m·2^e for a 24-bit m, so its fraction of a turn needs only the
# 64 bits of 1/(2π) that follow the first e. This is PTX because Triton can branch only for a whole
# tile, and a thread with no such angle should pay a comparison for each and no more.
_WRAP = tl.constexpr("""{
.reg .pred far, test; .reg .b32 bits, shift, left; .reg .b64 a, b; .reg .f32 x, size;
.reg .f64 angle;
mov.b32 $0, $4; mov.b32 $1, $5; mov.b32 $2, $6; mov.b32 $3, $7;
abs.f32 size, $0; setp.ge.f32 far, size, 0f47800000;
abs.f32 size, $1; setp.ge.f32 test, size, 0f47800000; or.pred far, far, test;
abs.f32 size, $2; setp.ge.f32 test, size, 0f47800000; or.pred far, far, test;
abs.f32 size, $3; setp.ge.f32 test, size, 0f47800000; or.pred far, far, test;
@!far bra DONE${:uid};
mov.b32 left, 4;
NEXT${:uid}:
.pragma "nounroll";
mov.b32 bits, $0; bfe.u32 shift, bits, 23, 8; sub.u32 shift, shift, 143;
setp.lt.u32 far, shift, 112; setp.ge.u32 test, shift, 64;
selp.b64 a, 0x94fe13abe8fa9a6e, 0x00517cc1b727220a, test;
selp.b64 b, 0xe06db14acc9e21c8, 0x94fe13abe8fa9a6e, test;
and.b32 shift, shift, 63; shl.b64 a, a, shift; sub.u32 shift, 64, shift; shr.u64 b, b, shift;
or.b64 a, a, b;
and.b32 shift, bits, 0x7fffff; or.b32 shift, shift, 0x800000; cvt.u64.u32 b, shift;
mul.lo.u64 a, a, b; cvt.rn.f64.s64 angle, a; mul.rn.f64 angle, angle, 0d3C1921FB54442D18;
cvt.rn.f32.f64 x, angle; mov.b32 shift, x; and.b32 bits, bits, 0x80000000;
xor.b32 bits, bits, shift; selp.b32 bits, bits, $0, far;
mov.b32 $0, $1; mov.b32 $1, $2; mov.b32 $2, $3; mov.b32 $3, bits;
sub.u32 left, left, 1; setp.ne.u32 far, left, 0;
@far bra NEXT${:uid};
DONE${:uid}:
}""")


@triton.jit
def _fma(a: tl.tensor, B: tl.constexpr, c: tl.tensor) -> tl.tensor:
    """With one rounding. The interpreter's own has two."""
    b = tl.full(a.shape, B, tl.float32)
    if COMPILED:
        return tl.fma(a, b, c)
    else:
        return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)


@triton.jit
def sine_and_cosine(angle: tl.tensor) -> tl.tuple:
    """Of any angle: in fp32, and as precise as the angle's own dtype needs."""
    DTYPE: tl.constexpr = angle.dtype
    angle = angle.to(tl.float32)
    if COMPILED and not DTYPE.is_fp16():
        angle = tl.inline_asm_elementwise(
            _WRAP, "=r,=r,=r,=r,r,r,r,r", [angle], tl.float32, is_pure=True, pack=4
        )
    # Adding 1.5·2^23 rounds to a whole number of half turns, and leaves its parity in the last bit.
    shifted = angle * 0.3183098861837907 + 12582912.0
    half_turns = shifted - 12582912.0
    sign = shifted.to(tl.int32, bitcast=True) << 31
    rest = _fma(half_turns, 8.742277657347586e-08, _fma(half_turns, -3.1415927410125732, angle))
    if DTYPE.is_fp32():
        rest = _fma(half_turns, 3.4302490200117637e-15, rest)
    square = rest * rest
    if DTYPE.is_fp32():
        odd = polynomial(square, (-0.1666666, 0.008333058, -0.00019808958, 2.6042776e-06))
        cosine = polynomial(
            square, (1.0, -0.5, 0.041666638, -0.0013888389, 2.4761099e-05, -2.6062617e-07)
        )
        sine = rest + rest * square * odd
    else:
        sine = rest * polynomial(square, (1.0, -0.16611807, 0.0076497393))
        cosine = polynomial(square, (1.0, -0.49993372, 0.041503917, -0.0012746556))
    sine = (sine.to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)
    cosine = (cosine.to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)
    if not COMPILED:
        far = tl.abs(angle) >= _NEAR
        sine, cosine = tl.where(far, tl.sin(angle), sine), tl.where(far, tl.cos(angle), cosine)
    return sine, cosine
