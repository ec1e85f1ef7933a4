"""Each way of running a forward pass, and fp32 as scaled fp16, in the interpreter and compiled."""

import contextlib
import copy

import pytest
import torch

from fusedmlp.dispatch import backend
from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import candidates
from fusedmlp.trust.checking import check
from tests.kernels.blocks import BLOCKS, residual_call
from tests.support import DEVICE, assert_same, fused_copy, network, randn, results

HERE = devices.gpu(0) if DEVICE == "cuda" else devices.INTERPRETER
HALF, FLOAT = torch.float16, torch.float32


def assert_passes(call, configuration):
    from fusedmlp.kernels.derivative_program import program_of

    program = program_of(call, configuration, HERE)
    program.load()
    assert check(program, rows=configuration.forward.rows + 3) is None


@pytest.mark.skipif(HERE.architecture != 90, reason="these are Hopper's configurations")
@pytest.mark.parametrize(
    ("sizes", "dtype", "expected"),
    [
        ((5, *[24] * 7, 3), HALF, "resident forward"),
        ((5, *[72] * 5, 3), HALF, "forward pack"),
        ((5, *[250] * 4, 3), HALF, "forward pack"),
        ((5, *[35] * 4, 3), FLOAT, "forward pack"),
        ((5, 72, 130, 3), FLOAT, "forward pack"),
    ],
    ids=["resident", "packed", "by quarters", "split", "staged"],
)
def test_the_designs_for_many_rows(sizes, dtype, expected, launches):
    call = uniform_call(sizes, dtype, training=sizes[1] < 64)
    assert_passes(call, candidates(call, HERE, few_rows=False)[0])
    assert set(launches) & set(expected.split()) and ("pack" in launches) == ("pack" in expected)


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
@pytest.mark.parametrize("width", [20, 64, 100, 256])
def test_few_rows_take_one_launch(width, dtype):
    call = uniform_call((5, *[width] * 8, 3), dtype)
    for architecture in devices.SHARED_KB:
        offered = candidates(call, devices.absent(architecture), few_rows=True)
        assert {each.forward.weights for each in offered} == {"in place"}


@pytest.mark.parametrize("block", BLOCKS)
def test_blocks(block, launches):
    index = list(BLOCKS).index(block)
    call = residual_call(
        block,
        (20, 70)[index % 3 == 2],
        4 - index % 3,
        (HALF, FLOAT)[index % 2],
        activation=("relu", "silu", "leaky_relu")[index % 3],
        head=(3, 0)[index % 4 > 1],
    )
    assert_passes(call, candidates(call, HERE, few_rows=True)[0])
    pair = ("steps", "steps_backward") if "layer" in launches else ("forward", "backward")
    assert launches.count(pair[0]) == launches.count(pair[1]) > 0


def beyond_fp16(case, sizes):
    """A model in fp32, and an input, that plain fp16 would get wrong."""
    model, x = network(sizes), randn(9, 6)
    first, second, third, *_ = model[::2]
    with torch.no_grad():
        if case == "units":  # of the input's columns
            units = torch.logspace(-12, 12, 6, device=DEVICE)
            x *= units
            first.weight /= units
        elif case == "layers":
            second.weight *= 1e20
            second.bias *= 1e20
            third.weight *= 1e-20
        elif case == "one weight":
            third.weight[1, 2] = 3e5
        elif case == "rows":
            x *= torch.logspace(-30, 30, 9, device=DEVICE)[:, None]
            for linear in model[::2]:
                linear.bias.zero_()
        else:
            for linear in model[::2]:
                linear.weight.abs_()
            model[-1].weight[0] *= -1
            (x if case == "inf input" else third.weight)[2, 1] = torch.inf
    return model, x


SEGMENTS, ROWS_OUTSIDE = (6, 24, 24, 24, 3), (6, 40, 40, 40, 40, 3)


def assert_as_in_fp32(case, device, few_rows, sizes=SEGMENTS):
    model, x = beyond_fp16(case, sizes)
    call = uniform_call(sizes, FLOAT, training=True)
    configuration = candidates(call, device, few_rows=few_rows)[0]
    assert configuration.split_fp32
    assert configuration.backward.rows_outside == (sizes == ROWS_OUTSIDE)
    with backend.settings.changed(pinned=configuration):
        y, dx, *rest = results(fused_copy(model), x)
    exact_y, exact_dx, *exact_rest = results(copy.deepcopy(model).double(), x.double())
    compared = [(y, exact_y, 1)]
    if "inf" in case:
        assert exact_y.isinf().any()
    if case != "inf weight":
        compared += [(dx, exact_dx, 0 if case == "units" else 1)]
    if "inf" not in case:  # the first weight's columns are in the input's units
        compared += [
            (got, exact, 0 if got is rest[0] else None)
            for got, exact in zip(rest, exact_rest, strict=True)
        ]
    for got, exact, along in compared:
        finite = exact.nan_to_num(0, 0, 0).abs()
        size = (finite.max() if along is None else finite.amax(along, keepdim=True)) + 1e-300
        torch.testing.assert_close(
            got.double() / size, exact / size, rtol=0, atol=1e-5, equal_nan=True
        )


BEYOND = ["units", "layers", "one weight", "rows", "inf input", "inf weight"]


@pytest.mark.parametrize("few_rows", [True, False])
@pytest.mark.parametrize("case", BEYOND)
def test_split_products_have_fp32s_range(case, few_rows, strict):
    assert_as_in_fp32(case, HERE, few_rows)
    assert "backward" in strict and ("pack" in strict) != few_rows


@pytest.mark.skipif(HERE.has_tensor_memory, reason="the design is not offered there")
@pytest.mark.parametrize("case", BEYOND)
def test_the_rows_outside_keep_that_range(case, strict, unchecked):
    assert_as_in_fp32(case, HERE, False, ROWS_OUTSIDE)
    assert strict == ["pack", "forward", "pack", "backward"]


@pytest.mark.parametrize("sizes", [(6, 24, 24, 3), (6, 72, 3), (6, 300, 3)], ids=str)
def test_the_outputs_gradients_may_be_in_any_units(sizes, strict):
    """As when a loss weighs its heads very differently."""
    model, x = network(sizes), randn(9, 6)
    dy = randn(9, 3) * torch.logspace(-12, 12, 3, device=DEVICE)
    got = results(fused_copy(model), x, dy)[-2]
    exact = results(copy.deepcopy(model).double(), x.double(), dy.double())[-2]
    size = exact.abs().amax(1, keepdim=True)
    torch.testing.assert_close(got / size, exact / size, rtol=0, atol=1e-5)
    assert len(strict) >= 2


def test_a_large_gradient_meets_a_tile_of_zeros(strict):
    model, x, dy = network((4, 8, 8, 1)), randn(5, 4), randn(5, 1) * 1e9
    model[0].bias.data.fill_(-100)
    model[2].bias.data.fill_(1)
    assert_same(results(fused_copy(model), x, dy), results(model, x, dy))
    assert "backward" in strict


@contextlib.contextmanager
def compiled(architecture):
    from tests.emulator import project

    with project.emulated(architecture) as (device, gpu):
        yield device
        assert gpu.records


def assert_passes_compiled(call, device, *, few_rows=False):
    from tests.emulator import project

    case = project.Case(call, candidates(call, device, few_rows=few_rows)[0])
    outcome = project.run_case(case, device)
    assert outcome.status == "passed", project.describe(outcome)


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.skipif(DEVICE == "cuda", reason="the test above runs compiled code here")
@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [(90, SEGMENTS), pytest.param(89, ROWS_OUTSIDE, marks=pytest.mark.newest_only)],
)
def test_compiled_split_products_have_fp32s_range(architecture, sizes):
    with compiled(architecture) as device:
        for case in BEYOND:
            assert_as_in_fp32(case, device, False, sizes)


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize(("architecture", "width"), [(90, 64), (89, 32), (80, 128)])
@pytest.mark.newest_only
def test_split_products_stay_precise_at_depth(architecture, width):
    """Tensor cores truncate, and only the emulator does so too."""
    with compiled(architecture) as device:
        call = uniform_call((32, *[width] * 64, 4), FLOAT, training=width < 128)
        assert_passes_compiled(call, device)


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "block", "width", "options"),
    [(90, "pre-norm", 128, {}), (89, "bro", 40, {"autocast": True, "head": 0})],
)
@pytest.mark.newest_only
def test_compiled_blocks(architecture, block, width, options):
    with compiled(architecture) as device:
        assert_passes_compiled(residual_call(block, width, 3, torch.bfloat16, **options), device)
