import json

import pytest
import torch
from torch import nn


def test_the_table(cli):
    out = cli("count", "40-1024-1024-250").out
    rows = [line.split() for line in out.splitlines() if line[:1].isdigit() and "×" in line]
    assert [row[4:6] for row in rows] == [
        ["41,984", "3%"],
        ["1,049,600", "78%"],
        ["256,250", "19%"],
    ]
    assert [len(row[6]) for row in rows] == [1, 16, 4]
    assert "Total: 1,347,834" in out
    assert "Dominant product: 1024 × 1024 in layer 2" in out
    assert "1,345,536 MACs, 2,691,072 FLOP" in out
    assert "5.39 MB in float32" in out


@pytest.mark.parametrize(
    "words",
    [
        ["40-1024x2-250"],
        [40, 1024, 1024, 250],
        ["40", "->", "1024x2", "->", "250"],
        ["[40,", "1024,", "1024,", "250]"],
    ],
)
def test_json(cli, words):
    document = json.loads(cli("count", *words, "--json").out)
    assert document["parameters"] == 1_347_834
    assert [layer["parameters"] for layer in document["layers"]] == [41_984, 1_049_600, 256_250]
    assert (document["flops"], document["bytes"]["bfloat16"]) == (2_691_072, 2_695_668)


def test_without_biases(cli):
    assert json.loads(cli("count", "3-4-2", "--no-bias", "--json").out)["parameters"] == 20


def test_deep_shapes_fit_a_screen(cli):
    assert "64 × 64, 9,999 times" in cli("count", "2-64x10000-1").out
    out = cli("count", *range(1, 100)).out
    assert "83 more" in out
    assert len(out.splitlines()) < 30


def test_identical_layers_share_a_row_so_that_a_language_model_hides_nothing(cli, tmp_path):
    blocks = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8) for _ in range(30))
    head = nn.Sequential(*(one for _ in range(5) for one in (nn.Linear(4, 4), nn.ReLU())))
    torch.save(nn.ModuleDict({"h": blocks, "head": head}).state_dict(), file := tmp_path / "lm.pt")
    out = cli("count", file).out
    rows = {line.split()[0]: " ".join(line.split()[1:-2]) for line in out.splitlines() if line}
    assert rows["h.0-29.linear1"] == "dense 8 × 4, 30 times 1,200"
    assert rows["h.0-29.norm1-2"] == "other 4, 60 times 480"
    assert rows["head.0,2..8"] == "dense 4 × 4, 5 times 100"
    assert "more" not in out


def test_a_narrow_terminal_keeps_every_digit(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    assert "1,049,600" in cli("count", "40-1024-1024-250").out


def test_a_checkpoint(cli, tmp_path):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    torch.save({"state_dict": model.state_dict()}, file := tmp_path / "my [best] model.pt")
    out = cli("count", file).out
    assert 'my [best] model.pt, under "state_dict": its dense layers chain as 3-8-2' in out
    assert "Left out: 17 values" in out
    document = json.loads(cli("count", file, "--json").out)
    assert (document["parameters"], document["macs"], document["sizes"]) == (66, 40, [3, 8, 2])
    assert document["breakdown"] == {"dense": 50, "convolution": 0, "embedding": 0, "other": 16}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give a shape"),
        (["16x64"], "ambiguous"),
        (["-4-10"], "negative"),
        (["2-64x1000000000-1"], "limit"),
        (["40", "-", "-"], "in quotes"),
        (["3-4", "--jsno"], "no option --jsno"),
        (["absent.safetensors"], "No such file"),
        (["absent.pt", "--no-bias"], "--no-bias is for a shape"),
    ],
)
def test_bad_input_gets_one_line(cli, words, cause):
    outcome = cli("count", *words)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err
