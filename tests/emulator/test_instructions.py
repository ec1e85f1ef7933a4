"""Single instructions against the PTX manual, from handwritten PTX. Triton has no part in it."""

import math
import operator

import pytest
import torch

from tests.emulator import executor, native
from tests.emulator.allocations import span_of
from tests.emulator.decoding import decode
from tests.emulator.errors import Unsupported
from tests.emulator.targets import TARGETS, Options

pytestmark = pytest.mark.skipif(bool(native.obstacle()), reason=str(native.obstacle()))
halves = pytest.mark.parametrize(
    ("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)]
)

PTX = """
.visible .entry one(.param .u64 data)
.reqntid 32
.maxnreg 128
{
    .reg .b32 a, b, c, d, i;
    .reg .b64 at;
    ld.param.b64 at, [data];
    mad.lo.s32 i, %ctaid.x, 32, %tid.x;
    mad.wide.s32 at, i, 16, at;
    ld.global.v4.b32 {a, b, c, d}, [at];
    TEXT;
    st.global.b32 [at+12], d;
    ret;
}
"""
SPECIAL = [-math.inf, -2.5, -1.0, -0.0, 0.0, 2.0**-20, 1.0, 2.5, math.inf, math.nan]


def run(text, *sources, result=torch.int32, **options):
    """The register d after `text`, where a, b and c hold 32 bits of each source."""
    words = [source.contiguous().view(torch.int32) for source in sources]
    count = len(words[0])
    data = torch.zeros(count + -count % 32, 4, dtype=torch.int32)
    data[:count, : len(words)] = torch.stack(words, 1)
    code, grid = decode(PTX.replace("TEXT", text)), (len(data) // 32, 1, 1)
    spans = [span_of(data)]
    executor.launch(code, grid, [data.data_ptr()], spans, 0, TARGETS[90], Options(**options))
    return data[:, 3].contiguous()[:count].view(result)


def words(*values):
    return torch.tensor(values, dtype=torch.uint32)


def every_pair(dtype):
    return torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).to(dtype).unbind(1)


def assert_same(got, expected):
    """Also in the sign of zero."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() & ~got.isnan(), expected.signbit() & ~expected.isnan())


def comparisons(a, b):
    """An ordered comparison is false at NaN, and an unordered one true."""
    unordered = a.isnan() | b.isnan()
    found = {"nan": unordered, "num": ~unordered}
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        holds = getattr(operator, name)(a, b)
        found |= {name: holds & ~unordered, name + "u": holds | unordered}
    return found.items()


@halves
def test_set_answers_for_each_half(name, dtype):
    a, b = every_pair(dtype)
    for comparison, holds in comparisons(a, b):
        ones = run(f"set.{comparison}.{name}x2.{name}x2 d, a, b", a, b, result=dtype)
        assert_same(ones, holds.to(dtype))
        for integer in ("u32", "s32"):
            masks = run(f"set.{comparison}.{integer}.{name}x2 d, a, b", a, b, result=torch.int16)
            assert_same(masks, -holds.short())


def test_set_on_single_values():
    a, b = every_pair(torch.float32)
    for comparison, holds in comparisons(a, b):
        assert_same(run(f"set.{comparison}.u32.f32 d, a, b", a, b), -holds.int())
        assert_same(run(f"set.{comparison}.f32.f32 d, a, b", a, b, result=a.dtype), holds.float())
    minus_one, one = words(0xFFFFFFFF), words(1)
    assert run("set.lt.u32.s32 d, a, b", minus_one, one).item() == -1
    assert run("set.lt.u32.u32 d, a, b", minus_one, one).item() == 0
    subnormal, zero = one, words(0)
    assert run("set.gt.u32.f32 d, a, b", subnormal, zero).item() == -1
    assert run("set.gt.ftz.u32.f32 d, a, b", subnormal, zero).item() == 0


@halves
def test_packing_conversion_puts_its_first_source_high(name, dtype):
    high, low = (torch.cat([each, 9 * torch.randn(500)]) for each in every_pair(torch.float32))
    both = torch.stack([low, high], 1).flatten()
    assert_same(run(f"cvt.rn.{name}x2.f32 d, a, b", high, low, result=dtype), both.to(dtype))
    clamped = run(f"cvt.rn.relu.{name}x2.f32 d, a, b", high, low, result=dtype)
    assert_same(clamped, torch.where(both <= 0, 0, both).to(dtype))
    assert (clamped[both.isnan()].view(torch.int16) == 0x7FFF).all()


@halves
def test_satfinite_stops_at_the_largest_value_and_keeps_nan(name, dtype):
    most = torch.finfo(dtype).max
    x = torch.tensor([math.inf, -math.inf, 1.003 * most, -1.003 * most, most, 1.5, math.nan, -0.0])
    expected = x.clamp(-most, most).to(dtype)
    pairs = run(f"cvt.rn.satfinite.{name}x2.f32 d, a, b", x[1::2], x[::2], result=dtype)
    assert_same(pairs, expected)
    single = f"{{ .reg .b16 h; cvt.rn.satfinite.{name}.f32 h, a; mov.b32 d, {{h, h}}; }}"
    assert_same(run(single, x, result=dtype)[::2], expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("f32", torch.float32), ("f16x2", torch.float16), ("bf16x2", torch.bfloat16)],
)
def test_extremes_drop_nan_unless_told(name, dtype):
    a, b = every_pair(dtype)
    for text, keeping, dropping in (
        ("max", torch.maximum, torch.fmax),
        ("min", torch.minimum, torch.fmin),
    ):
        for modifier, function in ((".NaN", keeping), ("", dropping)):
            got = run(f"{text}{modifier}.{name} d, a, b", a, b, result=dtype)
            torch.testing.assert_close(got, function(a, b), rtol=0, atol=0, equal_nan=True)
        zeros = torch.tensor([0.0, -0.0], dtype=dtype)
        signs = run(f"{text}.{name} d, a, b", zeros, -zeros, result=dtype).signbit()
        assert signs.tolist() == [text == "min"] * 2


@halves
def test_fma_on_pairs_rounds_once(name, dtype):
    eps = torch.finfo(dtype).eps
    a, b, c = (
        torch.tensor(each, dtype=dtype)
        for each in ([1 + eps, 2, 3, math.inf], [1 - eps, 5, -1, 0], [-1, 1, 1, 1])
    )
    exact = torch.tensor([-eps * eps, 11, -2, math.nan], dtype=dtype)
    assert_same(run(f"fma.rn.{name}x2 d, a, b, c", a, b, c, result=dtype), exact)
    assert_same(run(f"fma.rn.relu.{name}x2 d, a, b, c", a, b, c, result=dtype), exact.relu())


def test_fp32_arithmetic_rounds_as_told():
    a, b = (torch.cat([each, torch.randn(500)]) for each in every_pair(torch.float32))
    for text, exact in (("add", a + b), ("sub", a - b), ("mul", a * b), ("div", a / b)):
        assert_same(run(f"{text}.rn.f32 d, a, b", a, b, result=a.dtype), exact)
    a, b = torch.randn(2, 500)
    lost = run("fma.rn.f32 d, a, b, c", a, b, -(a * b), result=a.dtype)
    assert_same(lost, (a.double() * b.double() - (a * b).double()).float())
    one, tiny = torch.tensor([1.0, -1.0]), torch.tensor([2.0**-80, -(2.0**-80)])
    more = 1 + 2.0**-23
    for rounding, expected in (("rz", [1, -1]), ("rp", [more, -1]), ("rm", [1, -more])):
        assert run(f"add.{rounding}.f32 d, a, b", one, tiny, result=a.dtype).tolist() == expected


@pytest.mark.parametrize("rounding", ["rn", "rz", "rn.ftz"])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "fma"])
def test_each_half_of_an_fp32_pair_is_computed_alone(name, rounding):
    a, b = (torch.cat([each, torch.randn(500)]) for each in every_pair(torch.float32))
    c, count = 2.0**-130 * torch.randn_like(a), 2 + (name == "fma")
    pairs = "mov.b64 p, {a, b}; mov.b64 q, {b, c}; mov.b64 r, {c, a}; "
    text = f"{{ .reg .b64 p, q, r; {pairs}{name}.{rounding}.f32x2 p, {','.join('pqr'[:count])}; "
    for target, sources in (("{d, _}", "abc"), ("{_, d}", "bca")):
        alone = run(f"{name}.{rounding}.f32 d, {','.join(sources[:count])}", a, b, c)
        assert_same(run(f"{text} mov.b64 {target}, p; }}", a, b, c), alone)


@halves
def test_mixed_precision_widens_every_source_but_the_last(name, dtype):
    a, b = (torch.cat([each, torch.randn(500).to(dtype)]) for each in every_pair(dtype))
    c = torch.randn(len(a))
    start = "{ .reg .b16 p, q; mov.b32 {p, q}, a; "
    for text, exact in (
        (f"add.f32.{name} d, p, b", a.float() + c),
        (f"sub.rn.f32.{name} d, p, b", a.float() - c),
        (f"fma.rn.f32.{name} d, p, q, b", (a.double() * b.double() + c).float()),
    ):
        got = run(f"{start}{text}; }}", torch.stack([a, b], 1).flatten(), c, result=c.dtype)
        assert_same(got, exact)


def test_extremes_of_three():
    a, b, c = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 3).unbind(1)
    functions = {"max": torch.fmax, "min": torch.fmin}
    for text, pick in (functions | {"max.NaN": torch.maximum, "min.NaN": torch.minimum}).items():
        got = run(f"{text}.f32 d, a, b, c", a, b, c, result=a.dtype)
        torch.testing.assert_close(got, pick(pick(a, b), c), rtol=0, atol=0, equal_nan=True)


def test_conversion_to_tf32_rounds_ties_away():
    x = torch.tensor([1 + 2.0**-11, -1 - 2.0**-11, 1 + 2.0**-12, math.inf, math.nan])
    expected = torch.tensor([1 + 2.0**-10, -1 - 2.0**-10, 1, math.inf, math.nan])
    assert_same(run("cvt.rna.tf32.f32 d, a", x, result=x.dtype), expected)


def test_lop3_is_its_function_of_three_constants():
    a, b, c = torch.randint(-(2**31), 2**31, (3, 64), dtype=torch.int32)
    for function in (
        lambda a, b, c: a & b & c,
        lambda a, b, c: a & b & ~c,
        lambda a, b, c: (a & b | c) ^ a,
    ):
        table = function(0xF0, 0xCC, 0xAA) & 0xFF
        assert_same(run(f"lop3.b32 d, a, b, c, {table:#x}", a, b, c), function(a, b, c))


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [(0x3210, 0x83221100), (0x5410, 0x55C41100), (0x0167, 0x00116677), (0xBC91, 0xFFFF0011)],
)
def test_prmt_picks_bytes_or_their_signs(selectors, expected):
    a, b = words(0x83221100), words(0x776655C4)
    assert run(f"prmt.b32 d, a, b, {selectors:#x}", a, b, result=a.dtype).item() == expected


@pytest.mark.parametrize(
    ("text", "function", "least", "most", "relative", "absolute"),
    [
        ("tanh.approx", torch.tanh, -4, 4, 2**-11, 0),
        ("sin.approx.ftz", torch.sin, -2 * math.pi, 2 * math.pi, 0, 2**-20.5),
        ("cos.approx.ftz", torch.cos, -2 * math.pi, 2 * math.pi, 0, 2**-20.5),
        ("sin.approx", torch.sin, -100 * math.pi, 100 * math.pi, 0, 2**-14.7),
        ("lg2.approx.ftz", torch.log2, 0.5, 2, 0, 2**-22),
        ("lg2.approx", torch.log2, 2, 1e6, 2**-22, 0),
    ],
)
def test_coarse_approximations_use_the_error_that_the_manual_allows(
    text, function, least, most, relative, absolute
):
    x = torch.linspace(least, most, 2000)
    exact = function(x.double())
    error = (run(f"{text}.f32 d, a", x, result=x.dtype) - exact).abs()
    bound = absolute + (relative + 2**-24) * exact.abs()  # with the result's own rounding
    assert 0.6 < (error / bound).max() <= 1


@pytest.mark.parametrize(
    ("text", "function"), [("rcp", torch.reciprocal), ("rsqrt", torch.rsqrt), ("ex2", torch.exp2)]
)
def test_fine_approximations_are_rounded_or_moved_on_request(text, function):
    x = torch.linspace(0.01, 30, 2000)
    rounded = function(x.double()).float().view(torch.int32)
    assert_same(run(f"{text}.approx.ftz.f32 d, a", x), rounded)
    moved = run(f"{text}.approx.ftz.f32 d, a", x, approximation_ulps=2)
    assert (moved - rounded).unique().tolist() == [-2, -1, 0, 1, 2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tanh.approx", [-1, -0.0, 0, 1]),
        ("sin.approx", [math.nan, -0.0, 0, math.nan]),
        ("cos.approx", [math.nan, 1, 1, math.nan]),
        ("ex2.approx", [0, 1, 1, math.inf]),
        ("lg2.approx", [math.nan, -math.inf, -math.inf, math.inf]),
        ("rcp.approx", [-0.0, -math.inf, math.inf, 0]),
        ("rsqrt.approx", [math.nan, -math.inf, math.inf, 0]),
    ],
)
def test_approximations_at_infinity_zero_and_nan(text, expected):
    x = torch.tensor([-math.inf, -0.0, 0, math.inf, math.nan])
    assert_same(run(f"{text}.f32 d, a", x, result=x.dtype), torch.tensor([*expected, math.nan]))


def test_ftz_flushes_sources_and_results():
    def result(text, x):
        return run(f"{text}.f32 d, a", torch.tensor([x]), result=torch.float32).item()

    assert (result("ex2.approx", -140.0), result("ex2.approx.ftz", -140.0)) == (2.0**-140, 0)
    assert result("rcp.approx", 2.0**-127) == 2.0**127
    assert result("rcp.approx.ftz", 2.0**-127) == math.inf


@pytest.mark.parametrize(
    "text",
    [
        "frobnicate.b32 d, a",
        "add.sat.s32 d, a, 1",
        "mov.u32 d, %clock",
        "prmt.b32.f4e d, a, b, c",
        "set.lt.and.u32.f32 d, a, b, c",
        "add.f32 d, a, 1",
        "ld.local.b32 d, [at]",
        "max.f32x2 at, at, at",
        "max.f16x2 d, a, b, c",
        "max.abs.f32 d, a, b, c",
        "mul.f32.f16 d, a, b",
    ],
)
def test_what_is_not_understood_is_refused_even_if_never_reached(text):
    with pytest.raises(Unsupported):
        run(f"ret; {text}", words(0))
