"""The kernels for higher derivatives as compiled code."""

import copy
import re

import pytest

import fusedmlp
from bench.kernel_counts import machine_code_of
from examples import burgers
from tests.emulator import project
from tests.emulator.test_chains import assert_pass

pytestmark = pytest.mark.emulated
slow = pytest.mark.exhaustive
newest = [slow, pytest.mark.newest_only]


@pytest.mark.parametrize(
    ("architecture", "width", "dtype", "activation", "order"),
    [
        (90, 20, "float32", "tanh", 2),
        pytest.param(90, 64, "float32", "softplus", 1, marks=newest),
        pytest.param(90, 64, "bfloat16", "sine", 2, marks=newest),
        pytest.param(89, 32, "float16", "gelu", 1, marks=slow),
        pytest.param(89, 64, "tf32", "mish", 2, marks=newest),
    ],
)
def test_narrow_layers_are_right_and_do_not_spill(architecture, width, dtype, activation, order):
    with project.emulated(architecture) as (device, gpu):
        sizes = (3, width, width, width, 1)
        first = project.cases_of(device, sizes, dtype, activation, order=order)[0]
        assert_pass([first], device, gpu)
    for code in machine_code_of(first.call, first.configuration, architecture):
        assert code.loop_instructions and not code.loop_spills


@slow
@pytest.mark.parametrize(
    ("sizes", "dtype", "order"),
    [((39, 256, 257), "float32", 1), ((2, 128, 128, 2), "float16", 2)],
)
@pytest.mark.newest_only
def test_wide_layers(sizes, dtype, order):
    with project.emulated(90) as (device, gpu):
        assert_pass(project.cases_of(device, sizes, dtype, "silu", order=order)[:1], device, gpu)


@pytest.mark.parametrize(
    "fault",
    [
        (r"(?m)^.*\b(atom|red)\.global.*$", ""),  # no gradient reaches a parameter
        (r"0f40C00000|0fC0C00000", "0f00000000"),  # the 6 in tanh's third derivative
    ],
)
def test_the_check_rejects_a_wrong_kernel(fault):
    def planted(ptx):
        changed, count = re.subn(*fault, ptx)
        assert count
        return changed

    with project.emulated(90, rewrite=planted) as (device, _):
        first = project.cases_of(device, (3, 20, 20, 20, 1), "float32", "tanh", order=2)[0]
        outcome = project.run_case(first, device)
    assert outcome.status == "failed" and " is off by " in outcome.detail


@slow
@pytest.mark.newest_only
def test_the_example_solves_burgers_equation_to_eagers_error():
    points, fused, steps = burgers.draw_points(64, "cpu"), burgers.network("cpu"), 100
    eager, grid = fusedmlp.unfuse(copy.deepcopy(fused)), burgers.grid(21, "cpu")
    before = burgers.relative_error(eager, grid)
    list(burgers.training(eager, points, steps))
    with project.emulated(90) as (_, gpu):
        taken = burgers.training(fused, points, steps)
        next(taken)
        gpu.records.clear()
        list(taken)
    assert sum("derivative" in record.kernel for record in gpu.records) == 5 * (steps - 1)
    ours, theirs = (burgers.relative_error(fusedmlp.unfuse(each), grid) for each in (fused, eager))
    assert theirs < before / 4 and ours == pytest.approx(theirs, rel=0.02)
