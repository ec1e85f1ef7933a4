"""Sine and cosine of any fp32 angle, in registers.

tl.sin is ten times the instructions and uses local memory. The GPU's sin.approx has an absolute
error of 2^-20.5, which leaves small results without a right digit, and it grows with the angle.
"""

import triton
import triton.language as tl

from fusedmlp.kernels.jit.elementary import COMPILED, polynomial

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
    """In fp32, and as precise as the angle's own dtype needs."""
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
