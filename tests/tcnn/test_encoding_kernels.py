"""The encodings' kernels against PyTorch, interpreted and compiled."""

import math

import pytest
import torch

import fusedmlp
from fusedmlp.kernels import hazards
from fusedmlp.kernels.encodings import Task
from fusedmlp.tcnn.configs import describe
from tests.support import KERNEL_PATH, assert_same
from tests.tcnn.support import GRID, NETWORK, SMOOTH, by_torch, derivatives, module, points

TILED = GRID | {"otype": "TiledGrid", "base_resolution": 3, "n_features_per_level": 1}
# Padding of every kind, a table that starts at an odd place, and an input that is left over.
MIXED = {
    "otype": "Composite",
    "nested": [
        {"otype": "SphericalHarmonics", "degree": 3, "n_dims_to_encode": 3},
        TILED | {"n_features_per_level": 2, "n_dims_to_encode": 2},
        {"otype": "OneBlob", "n_bins": 3, "n_dims_to_encode": 1},
        SMOOTH | {"n_features_per_level": 4, "n_levels": 2, "n_dims_to_encode": 2},
    ],
}
ENCODINGS = {
    "hash": (3, GRID),
    "smooth": (3, SMOOTH),
    "mixed": (9, MIXED),
    "tiled": (2, TILED),
    "4 inputs, 8 features": (4, SMOOTH | {"n_features_per_level": 8, "n_levels": 2}),
    "nearest": (2, GRID | {"interpolation": "Nearest"}),
    "harmonics": (3, {"otype": "SphericalHarmonics", "degree": 7}),
    "frequency": (3, {"otype": "Frequency", "n_frequencies": 5}),
    "triangle": (5, {"otype": "TriangleWave", "n_frequencies": 3}),
    "many blobs": (5, {"otype": "OneBlob", "n_bins": 64}),
    "identity": (300, {"otype": "Identity", "scale": 2, "offset": -1}),
}


def compare(name, dtype=torch.float32):
    inputs, config = ENCODINGS[name]
    model, x = module(config, inputs=inputs, dtype=dtype), points(37, inputs) * 1.5 - 0.25
    for order in (1, 2):
        got, expected = derivatives(model, x, order), by_torch(derivatives, model, x, order)
        if dtype == torch.float32:
            assert_same(got, expected)
        else:  # a feature may round the other way
            for ours, theirs in zip(got, expected, strict=True):
                assert (ours - theirs).float().norm() <= 1e-3 * theirs.float().norm()


def far_off():
    model, x = module(SMOOTH), points(8)
    x[:7, 1] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, 3e8, -77.7])
    got, expected = derivatives(model, x), by_torch(derivatives, model, x)
    assert got[0][:3].isnan().all() and got[0][3:].isfinite().all()
    assert_same([got[0], got[1][3:], got[2]], [expected[0], expected[1][3:], expected[2]])


@pytest.mark.parametrize("name", ENCODINGS)
def test_two_orders_of_derivatives(name, strict):
    compare(name)
    assert len(strict) >= 3


@pytest.mark.parametrize(
    ("inputs", "config"),
    [(3, {"otype": "SphericalHarmonics", "degree": 1}), (1, {"otype": "OneBlob", "n_bins": 512})],
)
def test_the_check_passes_a_constant_and_narrow_bins(inputs, config, strict):
    model, x = module(config, inputs=inputs), points(5, inputs)
    assert_same(derivatives(model, x), by_torch(derivatives, model, x))
    assert len(strict) == 2


def test_points_far_off(strict):
    far_off()
    assert strict == ["grid"] * 3


def test_an_eikonal_step_launches_only_what_it_needs(strict):
    derivatives(module(), points(), 2)
    assert strict == ["grid"] * (1 + 1 + 3 + 2)


@pytest.mark.exhaustive
def test_padding_and_an_odd_width_before_the_table(kernels):
    model = module(MIXED, NETWORK | {"n_neurons": 7, "n_hidden_layers": 2}, inputs=9)
    assert_same(derivatives(model, x := points(9, 9)), by_torch(derivatives, model, x))
    assert kernels.count("grid") == 6


def test_a_wrong_kernel_is_dropped(kernels, untrusted, monkeypatch):
    from fusedmlp.kernels.encoder import Encoder

    def slightly_wrong(self, tensors, out, factor=1.0):
        run(self, tensors, out, factor * 1.001)

    run, model, x = Encoder.__call__, module(), points()
    monkeypatch.setattr(Encoder, "__call__", slightly_wrong)
    with pytest.warns(UserWarning, match="dropped the kernel for a grid encoding's gradient of"):
        assert_same(derivatives(model, x), by_torch(derivatives, model, x))
    assert kernels == ["grid"] * 2
    report = fusedmlp.explain(model, x)
    assert report.path == KERNEL_PATH and "needs PyTorch: its error is" in str(report)


def compiled(name, architecture, dtype):
    from tests.emulator.project import emulated

    with emulated(architecture) as (_, gpu):
        compare(name, dtype) if name else far_off()
    assert len(gpu.records) >= 3


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [89, 90])
def test_compiled_grid(architecture):
    compiled("smooth", architecture, torch.float32)
    compiled(None, architecture, None)  # the emulator stops at any access out of bounds


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mixed", "frequency", "triangle", "identity"])
def test_compiled_others(name):
    compiled(name, 90, torch.float16)


def executed(code):
    """On a dense level and on a hashed one, which are the two sides of the only branch."""
    code = [each for each in code if each.name != "NOP"][:-1]  # the last loops on itself
    start, middle = (index for index, each in enumerate(code) if each.name == "BRA")
    end = next(i for i, each in enumerate(code) if each.address == code[middle].target)
    return sorted([len(code) - (middle - start), len(code) - (end - middle - 1)], reverse=True)


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "result", "most"),
    [(90, "features", 90), (89, "features", 90), (90, "table", 100), (89, "table", 160)],
)
def test_instructions_for_a_row_of_nerfactos_grid(architecture, result, most):
    from fusedmlp.kernels.encoder import Encoder
    from fusedmlp.kernels.planning.devices import absent
    from fusedmlp.kernels.precompile import compile_for

    layout, _ = describe(3, None, {"otype": "HashGrid", "per_level_scale": 1.3819129}, None)
    (part,), task = layout.parts, Task(layout.parts[0], 3, 32, torch.float16, result)
    (launch,) = Encoder(task, absent(architecture)).launches
    kernel = compile_for(launch, architecture)
    code = hazards.parse(hazards.listing(kernel))
    assert not kernel.metadata.shared and not any(x.name[:3] in ("LDL", "STL") for x in code)
    by_kind = executed(code)
    count = sum(by_kind[level.hashed] for level in part.levels) * launch.warps
    assert count / launch.constants[0].rows <= most
