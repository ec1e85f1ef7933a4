"""What the kernels' machine code costs, against the targets and against bench/baseline.json."""

import pytest
import torch

from bench import baseline
from bench.kernel_counts import machine_code_of
from bench.machine_code import NEUS, TABLE, Case, count
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import candidates
from fusedmlp.kernels.precompile import compilers
from tests.kernels.blocks import residual_call

pytest.importorskip("triton")
pytestmark = [pytest.mark.compiles, pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def pool():
    with compilers() as pool:
        yield pool


def kernel_of(case, pool, name=""):
    """The first that multiplies, in the first configuration for many rows on sm_90."""
    return next(k for k in count([case], 90, pool) if k["wgmma"] and name in k["name"])


@pytest.mark.newest_only
def test_no_count_is_a_tenth_worse_than_its_record(pool):
    version, records = baseline.triton_version(), baseline.recorded()
    if version not in records:
        pytest.skip(f"there are records only for Triton {' and '.join(records)}")
    assert not list(baseline.regressions(records[version], baseline.measure(pool)))


@pytest.mark.parametrize(
    ("case", "most"),
    [
        (Case("32-64x16-4"), 5.5),
        (Case("32-64x16-4", "autocast"), 5.5),
        (Case("32-64x16-4", activation="tanh"), 12),
        (Case("32-64x16-4", activation="silu"), 20),
        (Case("32-64x16-4", activation="gelu"), 28),
        (Case("32-64x16-4", "float32"), 26),
        *[(Case(shape), 6.5) for shape in ("2-52x8-1", "2-35x16-1")],
        (Case("2-17x64-1"), 4),
        (Case("32-64x16-4", mode="training"), 14),
    ],
    ids=str,
)
def test_instructions_per_row_and_layer(case, most, pool):
    kernel = kernel_of(case, pool, "backward" * (case.mode == "training"))
    assert kernel["instructions_per_row_layer"] <= most and not kernel["loop_spills"]


@pytest.mark.newest_only
def test_narrow_forward_passes_on_sm_89(pool):
    for mode, most in ("inference", 5.5), ("training", 7):
        forward = next(count([Case("32-64x16-4", mode=mode)], 89, pool))
        assert forward["whole_instructions_per_row_layer"] <= most and not forward["spilled_bytes"]


@pytest.mark.newest_only
def test_an_fp32_step_at_width_64_moves_under_650_bytes_for_each_row_and_layer(pool):
    kernels = list(count([Case("32-64x16-4", "float32", mode="training")], 90, pool))
    assert sum(each["dram_bytes_per_row"] for each in kernels) <= 650 * 16
    assert not any(each["loop_spills"] for each in kernels)


@pytest.mark.newest_only
def test_a_whole_step_of_neus(pool):
    kernels = list(count([NEUS], 90, pool))
    assert not [kernel for kernel in kernels if kernel["serialised"] or kernel["fault"]]
    assert sum(each["launches"] for each in kernels if each["wgmma"]) == 6 * 9
    # The busiest loops are part of the whole.
    looped = sum(each["instructions_per_row_layer"] or 0 for each in kernels)
    assert looped < sum(each["whole_instructions_per_row_layer"] for each in kernels) <= 2500


def test_weights_are_resident_or_loaded_ahead(pool):
    for dtype in ("float16", "autocast"):
        assert kernel_of(Case("32-64x16-4", dtype), pool)["weight_bytes_per_row"] < 100
    for dtype in ("float16", "tf32", "float32"):
        assert kernel_of(Case("63-256x8-4", dtype), pool)["weights"] == "ahead"
    kernel = kernel_of(Case("32-128x8-4"), pool)
    assert kernel["weights"] == "ahead" and kernel["resident_warps"] >= 16


@pytest.mark.parametrize(
    ("block", "width", "autocast"),
    [("pre-norm", 64, False), ("pre-norm", 128, False), ("bro", 128, True)],
)
@pytest.mark.newest_only
def test_blocks_do_not_spill(block, width, autocast, pool):
    call = residual_call(block, width, 8, torch.bfloat16, autocast=autocast)
    configuration = candidates(call, devices.absent(90), few_rows=False)[0]
    codes = pool.submit(machine_code_of, call, configuration, 90).result()
    assert sum(code.wgmma for code in codes) >= 2 and not any(code.loop_spills for code in codes)


@pytest.mark.newest_only
def test_no_configuration_that_races_has_serialised_wgmma(pool):
    kernels = list(count(baseline.CASES[90], 90, pool, every=True))
    assert sum(kernel["wgmma"] for kernel in kernels) > len(TABLE)
    assert not [kernel for kernel in kernels if kernel["serialised"] or kernel["fault"]]
