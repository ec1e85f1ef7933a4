"""The product's own launches, built for GPUs that need not be here."""

from dataclasses import replace

import pytest
import torch

from bench.kernel_counts import machine_code_of, resident_warps
from bench.machine_code import Case
from fusedmlp.execution.activations import MODULES
from fusedmlp.kernels.chain import Activation, Chain, uniform_call
from fusedmlp.kernels.planning import buffers, devices
from fusedmlp.kernels.planning.tilings import Configuration, Tiling, candidates, last_resort
from fusedmlp.kernels.precompile import compilers, first_fault
from fusedmlp.trust import qualification
from tests.kernels.blocks import residual_call

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles
exhaustive, newest_only = pytest.mark.exhaustive, pytest.mark.newest_only


@pytest.fixture(scope="module")
def pool():
    with compilers() as pool:
        yield pool


@pytest.fixture
def build(pool):
    """For each configuration, the code of its kernels that multiply. None may have a fault."""

    def build(call, architecture, configurations=None):
        configurations = configurations or offered(call, architecture)[:1]
        builds = [pool.submit(machine_code_of, call, each, architecture) for each in configurations]
        for configuration, each in zip(configurations, builds, strict=True):
            assert not any(code.fault for code in each.result()), configuration
        return [
            [c for c in each.result() if c.tensor_core_instructions or c.loop_instructions]
            for each in builds
        ]

    return build


def equal(width, *rest, **options):
    return Case(f"32-{width}x16-4", *rest, **options).call()


def offered(call, architecture):
    return candidates(call, devices.absent(architecture), few_rows=False)


def only(quick, cases):
    """All cases but the quick ones are exhaustive."""
    return [pytest.param(*case, marks=[] if case in quick else [exhaustive]) for case in cases]


@pytest.mark.parametrize(
    ("architecture", "width"),
    only(
        [(90, 64), (89, 64)],
        [(90, 32), (90, 64), (90, 128), (89, 64), (89, 128), (80, 64), (100, 64), (120, 128)],
    ),
)
def test_half_forward_keeps_activations_in_registers(architecture, width, build):
    ((code,),) = build(equal(width), architecture)
    assert code.tensor_core_instructions and code.loop_instructions
    assert code.loop_spills == 0 and not code.serialised
    # The loop of a resident kernel is the whole chain, whose output leaves through shared memory.
    assert code.loop_shared_stores <= (4 if code.weights == "resident" else 0)
    assert code.wgmma == (architecture == 90)


def test_backward_has_a_barrier_before_each_segment_that_reads_another(build):
    """Threads read gradients that other threads of their program have written to memory."""
    call = Case("32-32x12-4", mode="training").call()
    ((*_, backward),) = build(call, 90)
    readers = len(buffers.training_layout(buffers.segmented(call, devices.absent(90))).segments) - 1
    assert backward.source_barriers >= readers > 0


@exhaustive
@pytest.mark.parametrize("width", [32, 128])
@newest_only
def test_half_training_spills_nothing_on_sm_90(width, build):
    call = equal(width, mode="training")
    for codes in build(call, 90, offered(call, 90)):
        assert len(codes) >= 2 and not any(code.loop_spills for code in codes)


@exhaustive
@pytest.mark.parametrize(
    ("architecture", "width"), [(80, 128), (86, 128), (89, 64), (100, 64), (120, 128)]
)
def test_half_training_fits_everywhere(architecture, width, build):
    (codes,) = build(equal(width, "bfloat16", mode="training"), architecture)
    assert len(codes) >= 2 and all(code.tensor_core_instructions for code in codes)


@pytest.mark.parametrize(
    ("architecture", "width"),
    only([(90, 64)], [(90, 64), (90, 128), (89, 64), (86, 128), (80, 64), (100, 128), (120, 64)]),
)
def test_fp32_forward_has_tensor_cores_and_spills_little(architecture, width, build):
    ((code,),) = build(equal(width, "float32"), architecture)
    assert code.tensor_core_instructions and code.spilled_bytes <= 256


@exhaustive
@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        (86, Case("32-128x16-4", "autocast")),  # 86 has the least shared memory
        (86, Case("1024-64x2-1024", mode="training")),
        (86, Case("63-256x8-4", mode="training")),
        (86, Case("14-256x2-1", "float32")),
        (90, Case("2-4999-1", mode="training")),
        (90, Case("48-128-64-32-12", activation="elu", mode="training")),
        (100, Case("32-256x16-4")),
    ],
    ids=str,
)
@newest_only
def test_other_chains_fit(architecture, case, build):
    (codes,) = build(case.call(), architecture)
    assert codes and all(code.tensor_core_instructions for code in codes)
    assert all(bool(code.tensor_memory) == (architecture == 100) for code in codes)


def test_sm_103_is_offered_what_sm_100_is():
    older, newer = (replace(devices.absent(each), kind="gpu") for each in (100, 103))
    assert newer.shared_memory == older.shared_memory
    assert qualification.cases(newer) == qualification.cases(older)


@exhaustive
@pytest.mark.parametrize(
    ("architecture", "call"),
    [
        (100, residual_call("pre-norm", 128, 3, torch.bfloat16)),
        (103, residual_call("resnet", 256, 3, torch.float16, training=False)),
        (103, uniform_call((20, *[128, 96, 128, 112] * 3, 20), torch.float16)),
        (103, Case("63-256x8-4", "float32").call()),
        pytest.param(100, residual_call("one layer", 256, 3, torch.float32), marks=newest_only),
        pytest.param(103, residual_call("one layer", 128, 3, torch.float32), marks=newest_only),
    ],
)
def test_the_fullest_first_choices_fit_tensor_memory(architecture, call, pool):
    first = offered(call, architecture)[0]
    assert pool.submit(first_fault, call, first, devices.absent(architecture)).result() is None


@exhaustive
def test_too_much_tensor_memory_is_a_fault(pool):
    call = uniform_call((16, *[256] * 4, 4), torch.float16)
    tall = Configuration(Tiling(128, 128, 8, 1))
    assert "does not fit" in pool.submit(first_fault, call, tall, devices.absent(103)).result()


@exhaustive
@newest_only
def test_96_does_not_pay_for_128(build):
    (((narrow,),), ((wide,),)) = (build(equal(width), 80) for width in (96, 128))
    assert narrow.tensor_core_instructions < 0.6 * wide.tensor_core_instructions


@exhaustive
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@newest_only
def test_the_last_resort_has_no_wgmma(dtype, build):
    call = equal(64, dtype, mode="training")
    (codes,) = build(call, 90, [last_resort(call)])
    assert len(codes) >= 2 and not any(code.wgmma for code in codes)


@exhaustive
@newest_only
def test_every_activation_compiles_and_keeps_nan(build):
    """The compiler turns some selections into a maximum, which `build` would object to.

    The cases of `fusedmlp check` have each activation in fp16 and fp32.
    """
    names = [*MODULES, "gelu_tanh"]
    call = uniform_call((16,) * (len(names) + 1), torch.bfloat16, training=True)
    layers = [
        replace(layer, steps=(Activation(name, 0.5, 20.0),))
        for layer, name in zip(call.chain.layers, names, strict=True)
    ]
    (codes,) = build(replace(call, chain=Chain(tuple(layers))), 90)
    assert len(codes) >= 2


@pytest.mark.parametrize(
    ("architecture", "warps", "registers", "kilobytes", "expected"),
    [
        (90, 4, 122, 16, 16),  # by registers
        (90, 8, 134, 64, 8),
        (90, 4, 64, 100, 8),  # by shared memory
        (89, 4, 64, 50, 4),
        (89, 4, 32, 1, 48),  # by warps
        (90, 8, 32, 228, 0),
    ],
)
def test_resident_warps(architecture, warps, registers, kilobytes, expected):
    assert resident_warps(architecture, warps, registers, kilobytes * 1024) == expected
