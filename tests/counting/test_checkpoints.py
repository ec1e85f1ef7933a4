import functools
import itertools
import json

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
