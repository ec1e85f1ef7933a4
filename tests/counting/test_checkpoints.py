import argparse
import collections
import datetime
import functools
import itertools
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.nn.checkpoints import count_checkpoint
from fusedmlp.shapes.tally import dense_chain

SAVERS = {
    "zip": torch.save,
    "legacy": functools.partial(torch.save, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.bin"  # the content decides the format, not the suffix


def mlp(*sizes):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(sizes)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_file_counts_like_its_module(file, save, dtype):
    layers = {
        "embed_tokens": nn.Embedding(9, 4),
        "time_embed": nn.Linear(4, 4),
        "conv": nn.Conv2d(2, 3, 3),
        "norm": nn.BatchNorm2d(3),
        "block": nn.TransformerEncoderLayer(4, 2, 8),
        "rnn": nn.GRU(2, 3),
        "pruned": prune.random_unstructured(nn.Linear(4, 5), "weight", 0.5),
        "normed": parametrizations.weight_norm(nn.Linear(4, 5)),
        "spectral": parametrizations.spectral_norm(nn.Linear(4, 5)),
        "old_spectral": nn.utils.spectral_norm(nn.Linear(4, 5)),
    }
    model = nn.ModuleDict(layers).to(dtype)
    save(model.state_dict(), file)
    checkpoint = count_checkpoint(file)
    assert checkpoint.count.breakdown == fusedmlp.count(model).breakdown
    assert checkpoint.buffers == sum(buffer.numel() for buffer in model.buffers())
    assert dense_chain(checkpoint.count) is None


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_an_mlps_shape_comes_back_in_order(file, save):
    sizes = range(2, 15)
    save(mlp(*sizes).state_dict(), file)
    assert dense_chain(count_checkpoint(file).count) == fusedmlp.Shape(sizes)


def test_an_autoencoder_starts_with_its_encoder(file):
    save_file(nn.ModuleDict({"encoder": mlp(9, 4, 2), "decoder": mlp(2, 4, 9)}).state_dict(), file)
    assert dense_chain(count_checkpoint(file).count) == fusedmlp.Shape([9, 4, 2, 4, 9])


@pytest.mark.parametrize("format", ["zip", "legacy"])
def test_tied_weights_count_once(file, format):
    model = nn.ModuleDict({"wte": nn.Embedding(9, 4), "head": nn.Linear(4, 9, bias=False)})
    model.head.weight = model.wte.weight
    SAVERS[format](model.state_dict(), file)
    count = count_checkpoint(file).count
    assert count.parameters == count.breakdown["embedding"] == 36


@pytest.mark.parametrize(
    ("keys", "section", "parameters"),
    [(["model", "ema"], "model", 26), (["actor", "critic"], None, 52)],
)
def test_a_training_checkpoint_counts_only_the_model(file, keys, section, parameters):
    moments = {"state": {0: {"exp_avg": torch.zeros(4, 3)}}, "param_groups": []}
    content = {"epoch": 3, "loss": torch.tensor(0.5), "adam": moments}
    torch.save(content | {key: mlp(3, 4, 2).state_dict() for key in keys}, file)
    checkpoint = count_checkpoint(file)
    assert (checkpoint.section, checkpoint.count.parameters) == (section, parameters)


def test_files_that_torch_cannot_load_safely_say_why(file):
    torch.save(mlp(3, 4).state_dict(), file, pickle_protocol=4)
    with pytest.raises(InputError, match="pickle_protocol"):
        count_checkpoint(file)
    with pytest.raises(InputError, match="rename it"):
        count_checkpoint(file.rename(file.with_suffix(".safetensors")))


def test_a_zip_of_stable_baselines3_counts_its_policy_and_no_other_zip_is_called_damaged(file):
    torch.save(mlp(3, 4, 2).state_dict(), inner := file.with_name("inner"))
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(inner, "policy.optimizer.pth")
    with pytest.raises(InputError, match="give a file from it"):
        count_checkpoint(file)
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.write(inner, "policy.pth")
    checkpoint = count_checkpoint(file)
    assert (checkpoint.section, checkpoint.count.parameters) == ("policy.pth", 26)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused_by_name(file):
    torch.jit.save(torch.jit.script(mlp(3, 4)), file)
    with pytest.raises(InputError, match="TorchScript"):
        count_checkpoint(file)


def test_what_flop_counters_and_averaging_leave_is_no_parameter(file):
    model = mlp(3, 4, 2)
    for module in model.modules():
        module.register_buffer("total_ops", torch.zeros(1, dtype=torch.float64))
        module.register_buffer("total_params", torch.zeros(1, dtype=torch.float64))
    torch.save(torch.optim.swa_utils.AveragedModel(model).state_dict(), file)
    assert count_checkpoint(file).count.parameters == 26


def test_a_folder_of_shards(tmp_path):
    state = mlp(3, 4, 2).state_dict()
    homes = {name: f"part-{name[0]}.safetensors" for name in state}
    for home in set(homes.values()):
        save_file({name: state[name] for name in state if homes[name] == home}, tmp_path / home)
    with pytest.raises(InputError, match="holds 2 checkpoints"):
        count_checkpoint(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert count_checkpoint(tmp_path).count.parameters == 26
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"part-1\.safetensors: No such file"):
        count_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (nn.Linear(2, 2), r"pickled torch\.nn\.modules\.linear\.Linear.*state_dict"),
        (torch.zeros(3), "holds a Tensor"),
        ({"epoch": 3}, "no parameters"),
        ({"0.qweight": torch.zeros(2, dtype=torch.int32)}, "quantised and packed"),
        (b"", "empty"),
        (b"x,y\n1,2\n", "neither"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_other_files_are_refused(file, content, cause):
    if isinstance(content, bytes):
        file.write_bytes(content)
    else:
        torch.save(content, file)
    with pytest.raises(InputError, match=cause):
        count_checkpoint(file)


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_an_interrupted_download_is_refused(file, save):
    save(mlp(30, 40).state_dict(), file)
    whole = file.read_bytes()
    for length in (5, 40, len(whole) // 2, len(whole) - 30):
        file.write_bytes(whole[:length])
        with pytest.raises(InputError, match="damaged"):
            count_checkpoint(file)


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize(
    "name", ["bias", "mask", "attn_mask", "causal_mask", "tril", "attnMask", "mask_cache", "causal"]
)
def test_a_mask_is_no_parameter_and_a_linear_named_attn_keeps_its_bias(file, save, name):
    block = nn.ModuleDict({"qkv": nn.Linear(4, 12), "attention": nn.Linear(4, 4)})
    block.register_buffer(name, torch.ones(1, 1, 9, 9).tril())
    block.mask_token = nn.Parameter(torch.zeros(1, 4))
    save(nn.ModuleDict({"attn": block}).state_dict(), file)
    checkpoint = count_checkpoint(file)
    assert (checkpoint.count.parameters, checkpoint.buffers) == (60 + 20 + 4, 81)


def test_gpt2s_mask_under_any_layer_name_and_rotary_tables_are_no_parameters(file):
    model = nn.ModuleDict({"mixer": nn.ModuleDict({"qkv": nn.Linear(4, 12)})})
    model.mixer.register_buffer("bias", torch.ones(1, 1, 9, 9).tril())
    model.register_buffer("freqs_cis", torch.ones(9, 2, dtype=torch.complex64))
    model.bias = nn.Parameter(torch.zeros(1, 1, 1, 1))
    torch.save(model.state_dict(), file)
    assert count_checkpoint(file).count.parameters == 61


class Options(dict):
    """Would leave a trace if it were ever built."""

    built = 0

    def __reduce__(self):
        return build_options, ()


def build_options():
    Options.built += 1


@pytest.mark.parametrize("format", ["zip", "legacy"])
@pytest.mark.parametrize("key", ["model", "actor"])
def test_options_and_scores_are_skipped_and_never_built(file, format, key):
    extras = {
        "args": argparse.Namespace(rate=0.1, folder=Path("runs"), device=torch.device("cpu")),
        "best": np.mean([0.5, 0.6]),
        "history": collections.defaultdict(list, loss=[np.float32(1)], curve=np.arange(3.0)),
        "recent": collections.deque([0.5, np.float32(1)], maxlen=100),
        "started": datetime.datetime(2026, 1, 1),
        "options": Options(),
    }
    if format == "zip":  # the old format stores a module's source, which PyTorch refuses
        extras["criterion"] = nn.CrossEntropyLoss(torch.ones(2))
    SAVERS[format]({key: mlp(3, 4, 2).state_dict(), **extras}, file)
    allowed = torch.serialization.get_safe_globals()
    assert count_checkpoint(file).count.parameters == 26
    assert Options.built == 0
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


class Coded(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "content",
    [
        {"model": mlp(3, 4), "epoch": 3},
        {"actor": mlp(3, 4).state_dict(), "critic": mlp(3, 4)},
        {"0.weight": np.zeros((4, 3)), "0.bias": torch.zeros(4)},
        {"0.weight": torch.zeros(4, 3).as_subclass(Coded), "0.bias": torch.zeros(4)},
    ],
)
def test_weights_are_never_skipped(file, content):
    torch.save(content, file)
    with pytest.raises(InputError, match="holds a pickled"):
        count_checkpoint(file)


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize(
    ("weight", "dtype", "scale", "parameters"),
    [
        ("weight", torch.int8, "SCB", 36),
        ("weight", torch.float8_e4m3fn, "weight_scale_inv", 36),
        ("weight", torch.float32, "scale", 40),  # not quantised, so the scale is learned
        ("weight", torch.uint8, "weight_scale", None),  # NVFP4
        ("weight", torch.uint32, "scales", None),  # MLX
        ("down_proj_blocks", torch.uint8, "down_proj_scales", None),  # MXFP4
    ],
)
def test_quantised_files_are_counted_or_refused(file, save, weight, dtype, scale, parameters):
    state = {weight: torch.zeros(4, 8, dtype=dtype), scale: torch.ones(4), "bias": torch.ones(4)}
    save({f"0.{name}": tensor for name, tensor in state.items()}, file)
    if parameters:
        assert count_checkpoint(file).count.parameters == parameters
    else:
        with pytest.raises(InputError, match=f"0.{weight} is quantised and packed"):
            count_checkpoint(file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_quantised_recurrent_layer_is_refused_as_a_module_and_as_a_file(file, kind):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(kind(4, 8), mlp(8, 2)), {kind})
    with pytest.raises(InputError, match="0 is quantised and packed"):
        fusedmlp.count(model)
    torch.save(model.state_dict(), file)
    with pytest.raises(InputError, match="is quantised and packed"):
        count_checkpoint(file)


@pytest.mark.parametrize(("suffix", "save"), [("safetensors", save_file), ("bin", torch.save)])
def test_numbered_shards_need_no_index(tmp_path, suffix, save):
    state = mlp(3, 4, 5, 2).state_dict()
    shards = [tmp_path / f"model-{n:05}-of-00003.{suffix}" for n in (1, 2, 3)]
    for layer, shard in enumerate(shards):
        save({name: state[name] for name in state if name[0] == str(layer)}, shard)
    assert count_checkpoint(tmp_path).count.parameters == 16 + 25 + 12
    shards[1].write_bytes(shards[0].read_bytes())
    with pytest.raises(InputError, match="in several shards"):
        count_checkpoint(tmp_path)
    for left, shard in ((2, shards[2]), (1, shards[0])):
        shard.unlink()
        with pytest.raises(InputError, match=f"holds {left} of 3 shards"):
            count_checkpoint(tmp_path)


def test_layers_whose_names_sort_out_of_order_still_chain(file):
    layers = {"input": nn.Linear(3, 8), "hidden": nn.Linear(8, 8), "head": nn.Linear(8, 2)}
    save_file(nn.ModuleDict(layers).state_dict(), file)
    assert dense_chain(count_checkpoint(file).count) == fusedmlp.Shape([3, 8, 8, 2])
