"""The product's own launches, built for GPUs that need not be here."""

from dataclasses import replace

import pytest
import torch

from fusedmlp.execution.activations import MODULES
from fusedmlp.kernels import devices
from fusedmlp.kernels.chain import Activation, Chain, uniform_call
from fusedmlp.kernels.compiling import compilers, machine_code_of
from fusedmlp.kernels.configurations import candidates, last_resort

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles
ARCHITECTURES = list(devices.SHARED_KB)


@pytest.fixture(scope="module")
def build():
    """The machine code of each configuration's launches. All must fit and keep NaN."""
    with compilers(1) as pool:

        def build(call, architecture, *, only=None):
            device = devices.absent(architecture)
            offered = candidates(call, device, few_rows=False)
            built = []
            for configuration in [only] if only else offered:
                codes = pool.submit(machine_code_of, call, configuration, architecture).result()
                built.append([code for code in codes if code.kernel != "table_kernel"])
                assert all(code.fits(device) for code in codes), configuration
                assert not any(code.drops_nan for code in codes)
            return built

        yield build


def equal(width, dtype=torch.float16, **options):
    return uniform_call((32, *[width] * 16, 4), dtype, **options)


def first(call, architecture):
    return candidates(call, devices.absent(architecture), few_rows=False)[0]


def some(call, architecture):
    """sm_80 and sm_90 get every configuration. The others, which take as long, get the first."""
    return {} if architecture in (80, 90) else {"only": first(call, architecture)}


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_half_forward_keeps_activations_in_registers(architecture, width, build):
    for (code,) in build(equal(width), architecture, **some(equal(width), architecture)):
        assert code.tensor_core_instructions and code.loop_instructions
        assert code.loop_shared_stores == 0
        assert code.spilled <= (0 if architecture == 90 else 64)
        assert code.wgmma == (architecture == 90)


@pytest.mark.parametrize("width", [32, 64, 128])
def test_half_training_spills_nothing_on_sm_90(width, build):
    for codes in build(equal(width, training=True), 90):
        assert [(code.kernel, code.spilled) for code in codes] == [
            ("forward_kernel", 0),
            ("backward_kernel", 0),
        ]


@pytest.mark.parametrize(
    ("architecture", "width"), [(80, 128), (86, 128), (89, 64), (100, 64), (120, 128)]
)
def test_half_training_fits_everywhere(architecture, width, build):
    call = equal(width, torch.bfloat16, training=True)
    (codes,) = build(call, architecture, only=first(call, architecture))
    assert all(code.tensor_core_instructions for code in codes)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fp32_forward_spills_little(architecture, width, build):
    call = equal(width, torch.float32)
    for (code,) in build(call, architecture, **some(call, architecture)):
        assert code.spilled <= 256


@pytest.mark.parametrize(("width", "tf32"), [(64, False), (128, True)])
def test_fp32_training_spills_little_on_sm_90(width, tf32, build):
    for codes in build(equal(width, torch.float32, training=True, tf32=tf32), 90):
        assert all(code.spilled <= 256 for code in codes)


OTHERS = {
    "autocast": replace(equal(128), parameter_dtype=torch.float32, input_dtype=torch.float32),
    "large ends": uniform_call((1024, 64, 64, 1024), torch.float16, training=True),
    "256": uniform_call((63, *[256] * 8, 4), torch.float16, training=True),
    "256 in fp32": uniform_call((14, 256, 256, 1), torch.float32),
    "streamed": uniform_call((2, 4999, 1), torch.float16, training=True),
    "unequal": uniform_call(
        (48, 128, 64, 32, 12), torch.float16, activation=Activation("elu", 1.0), training=True
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_chains_fit(name, build):
    architecture = 90 if name in ("streamed", "unequal") else 86  # 86 has the least shared memory
    (codes,) = build(OTHERS[name], architecture, only=first(OTHERS[name], architecture))
    assert all(code.tensor_core_instructions for code in codes)


def test_96_does_not_pay_for_128(build):
    (narrow,), (wide,) = (build(equal(w), 80, only=first(equal(w), 80))[0] for w in (96, 128))
    assert narrow.tensor_core_instructions < 0.6 * wide.tensor_core_instructions


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_last_resort_has_no_wgmma(dtype, build):
    call = equal(64, dtype, training=True)
    (codes,) = build(call, 90, only=last_resort(call))
    assert len(codes) == 2 and not any(code.wgmma for code in codes)


def test_256_fits_in_sm_100s_tensor_memory(build):
    ((code,),) = build(equal(256), 100)
    assert code.tensor_memory and code.tensor_core_instructions


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_activation_compiles_and_keeps_nan(dtype, build):
    """The compiler turns some selections into a maximum, which `build` would object to."""
    names = [*MODULES, "gelu_tanh"]
    call = uniform_call((16,) * (len(names) + 1), dtype, training=True)
    layers = [
        replace(layer, activation=Activation(name, 0.5, 20.0))
        for layer, name in zip(call.chain.layers, names, strict=True)
    ]
    call = replace(call, chain=Chain(tuple(layers)))
    (codes,) = build(call, 90, only=first(call, 90))
    assert len(codes) == 3
