"""What tiny-cuda-nn's users rely on, apart from the kernels."""

import copy
import json
import math
import pickle
import warnings
from pathlib import Path

import numpy
import pytest
import torch

import fusedmlp
from fusedmlp import tcnn
from fusedmlp.errors import InputError
from tests.support import DEVICE, assert_equal, run_python
from tests.tcnn.support import GRID, NETWORK, module, points

FIGURES = json.loads(Path(__file__).with_name("figures.json").read_text())["cases"]


def assert_agrees(case):
    model = module(case["encoding"], case["network"], case["inputs"], case["outputs"])
    i = torch.arange(case["parameters"])
    model.load_state_dict(
        {"params": ((i * i * 7919 + i * 104729 + 13) % 1000003 % 513 - 256) / 1024}
    )
    with torch.no_grad():
        (y,) = model(torch.tensor([case["x"]], device=DEVICE))
    assert len(y) == model.n_output_dims == case["outputs"]
    assert {at: float(y[int(at)]) for at in case["y"]} == pytest.approx(case["y"], abs=5e-6)


@pytest.mark.parametrize("name", FIGURES)
def test_tiny_cuda_nns_figures_by_torch(name):
    with fusedmlp.backend("torch"):
        assert_agrees(FIGURES[name])


@pytest.mark.parametrize("name", FIGURES)
def test_tiny_cuda_nns_figures_by_kernels(name, strict):
    assert_agrees(FIGURES[name])
    assert {"grid", "harmonics", "by_input"} & set(strict)


def test_attributes_and_state():
    model = tcnn.NetworkWithInputEncoding(3, 5, GRID, NETWORK)
    assert (model.n_input_dims, model.n_output_dims, model.seed) == (3, 5, 1337)
    assert (model.dtype, model.loss_scale) == (torch.float16, 128)
    assert (model.encoding_config, model.network_config) == (GRID, NETWORK)
    model.jit_fusion = tcnn.modules.supports_jit_fusion()
    tcnn.free_temporary_memory()
    assert model.params.dtype == torch.float32 and model.params.device.type == DEVICE
    empty = tcnn.Encoding(3, {"otype": "Frequency"})
    assert {name: x.shape for name, x in empty.state_dict().items()} == {"params": (0,)}
    assert empty.n_output_dims == 72


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_any_input_with_or_without_autocast(dtype):
    model, x = module(GRID, NETWORK, dtype=dtype), points().half()
    expected = model(x.float())
    assert expected.dtype == dtype
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_equal(model(x.double().T.contiguous().T), expected)
    assert model(x[:0]).shape == (0, 2)
    for bad in (x[0], x[:, :2], x[None], x.tolist()):
        with pytest.raises(InputError, match=r"\[rows, 3\]"):
            model(bad)


def test_start_values():
    state = torch.get_rng_state()
    network = {"n_neurons": 64, "n_hidden_layers": 1}
    made = [tcnn.NetworkWithInputEncoding(3, 1, GRID, network, seed).params for seed in (1, 1, 2)]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(made[0], made[1]) and not torch.equal(made[0], made[2])
    siren = tcnn.Network(3, 1, network | {"activation": "Sine"}).params
    parts = [*made[0].detach().split([1024, 1024, 640]), *siren.detach().split(1024)]
    bounds = [math.sqrt(6 / 80)] * 2 + [1e-4, 30 / 16, math.sqrt(6 / 64)]
    for part, bound in zip(parts, bounds, strict=True):
        assert [-float(part.min()), float(part.max())] == pytest.approx([bound] * 2, rel=0.03)


def test_copies():
    config = dict(GRID)
    model, x = module(config, NETWORK), points()
    config["n_levels"] = 5  # as for the caller's next module
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model.share_memory()))):
        assert_equal(twin(x), model(x))
        assert twin.params.data_ptr() != model.params.data_ptr()


def test_a_module_that_tiny_cuda_nn_pickled_whole():
    with pytest.raises(InputError, match="state_dict"):
        tcnn.Network.__new__(tcnn.Network).__setstate__({"n_input_dims": 3})


def test_configurations_as_clients_write_them():
    loose = {"otype": "hashGRID", "n_levels": numpy.float64(3), "log2_hashmap_size": numpy.int64(7)}
    loose |= {"base_resolution": 4.9, "include_xyz": True, "max_resolution": 9, "start_level": 2}
    counted = {"n_features": 6} | {key: GRID[key] for key in GRID if key != "n_levels"}
    x = points()
    with warnings.catch_warnings(action="error"):
        for config in (loose, counted):
            assert_equal(tcnn.Encoding(3, config)(x), tcnn.Encoding(3, GRID)(x))
    with pytest.warns(UserWarning, match="'n_hidden_layer', which is ignored.*'n_hidden_layers'"):
        assert len(tcnn.Network(16, 16, {"n_neurons": 16, "n_hidden_layer": 1}).params) == 6 * 256
    assert tcnn.Encoding(9, {"otype": "NRC"}).n_output_dims == 3 * 12 + 5 * 4 + 1


def composite(*nested, **more):
    return {"otype": "Composite", "nested": list(nested), **more}


@pytest.mark.parametrize(
    ("inputs", "config", "message"),
    [
        (3, {"otype": "Permuto"}, "no otype 'Permuto'"),
        (3, GRID | {"hash": "Rng"}, "no hash 'Rng'"),
        (3, GRID | {"stochastic_interpolation": True}, "stochastic_interpolation"),
        (3, GRID | {"n_features_per_level": 3}, "1, 2, 4 or 8"),
        (3, GRID | {"n_levels": "16"}, "n_levels must be a number"),
        (3, GRID | {"per_level_scale": math.nan}, "per_level_scale"),
        (3, GRID | {"per_level_scale": 1e9}, "per_level_scale"),
        (3, {"otype": "DenseGrid", "base_resolution": 2048}, "too large"),
        (5, GRID, "2 to 4 inputs"),
        (2, {"otype": "SphericalHarmonics"}, "3 inputs"),
        (3, composite(GRID, reduction="Sum"), "no reduction 'Sum'"),
        (3, composite(GRID | {"dims_to_encode_begin": 0}), "dims_to_encode_begin"),
        (3, composite(GRID | {"n_dims_to_encode": 4}), "4 inputs, of 3"),
        (3, composite(GRID, GRID), "only one"),
        (3, json.dumps(GRID), "must be a dictionary"),
    ],
)
def test_refusals(inputs, config, message):
    with pytest.raises(InputError, match=message):
        tcnn.Encoding(inputs, config)


def test_a_table_too_large_for_memory_is_never_made(monkeypatch):
    monkeypatch.setattr("fusedmlp.resources.available_host_bytes", lambda: 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"parameters need 4\.\d\d GB.* 1\.07 GB free"):
        tcnn.Encoding(3, {"otype": "HashGrid", "log2_hashmap_size": 25, "base_resolution": 512})


def test_a_wrong_length_names_both():
    model = module()
    with pytest.raises(RuntimeError, match=r"\[100\].*\[640\]"):
        model.load_state_dict({"params": torch.zeros(100)})
    model.params.data = model.params.data[:100]
    with pytest.raises(InputError, match=r"100 values.*640"):
        model(points())


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_under_its_name():
    script = """if True:
        import sys, torch, fusedmlp.tcnn
        sys.modules["tinycudann"] = fusedmlp.tcnn
        import tinycudann
        from tinycudann.modules import Encoding, free_temporary_memory
        assert Encoding is tinycudann.Encoding is tinycudann.modules.Encoding
        print(tinycudann.Encoding(2, {"otype": "OneBlob"})(torch.rand(1, 2)).sum().item())
    """
    assert float(run_python("-c", script)) == pytest.approx(2, abs=0.01)
