import json
import math
import random
from pathlib import Path

import pytest
import torch

from fusedmlp.cli import transformer_training
from fusedmlp.selection.study import language
from fusedmlp.shapes import Transformer, equal_size_transformers
from fusedmlp.shapes.transformer import equal_total_transformers

SMALL = "--params 3k --vocab 32 --multiple 4 --depths 1,4 --context 4 --train text.txt"


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    """Each of 8 random words is followed by its own second one, so no loss can be under ½·ln 8."""
    monkeypatch.chdir(tmp_path)
    pairs = random.Random(0).choices(range(8), k=2000)
    Path("text.txt").write_text(" ".join(f"Première{n} seconde{n}" for n in pairs), "utf-8")
    return lambda line: cli("transformer", *line.split())


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr(transformer_training, "draw", lambda document: b"")


def test_each_shape_learns_the_text_and_is_compared_both_ways(train):
    outcome = train(f"{SMALL} --steps 50 --json")
    document = json.loads(outcome.out)
    assert document["trained"]["frequency_loss"] == pytest.approx(math.log(16), abs=0.02)
    assert (document["trained"]["head_width"], document["trained"]["complete"]) == (8, True)
    assert [(s["layers"], s["width"]) for s in document["shapes"]] == [(1, 16), (4, 8)]
    assert [(s["layers"], s["width"]) for s in document["equal_total"]] == [(1, 16), (4, 8)]
    for shape in document["shapes"] + document["equal_total"]:
        first, second = shape["losses"]
        assert math.log(8) / 2 < shape["held_out_loss"] == (first + second) / 2 < math.log(16)
        assert shape["loss_spread"] == abs(first - second) > 0
    assert "Training steps" in outcome.err
    assert json.loads(next(Path("results").glob("*.json")).read_text()) == document
    assert next(Path("results").glob("*.png")).read_bytes().startswith(b"\x89PNG")


def test_equal_totals_take_width_from_the_shapes_with_large_embeddings():
    listed = equal_size_transformers(50_000, Transformer(1, 1, 1024, 32), multiple=8)
    assert [model.width for model in listed] == [64, 48, 32, 24, 16]
    assert [model.width for model in equal_total_transformers(listed, 8)] == [48, 40, 32, 24, 16]


def test_the_vocabulary_comes_from_the_training_part_alone(tmp_path):
    (file := tmp_path / "text").write_text("It's a, a " * 225 + "new " * 100)
    text = language.read_text(file, 3, 9)
    assert text.train[:4].tolist() == [2, 1, 0, 1] and len(text.train) == 900
    assert text.held_out.tolist() == [[0] * 10] * 11
    assert text.frequency_loss == pytest.approx(-math.log(226 / 903))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_reads_alike_however_it_was_saved(train, encoding):
    clean = language.read_text(Path("text.txt"), 32, 4)
    Path("saved.txt").write_text(Path("text.txt").read_text("utf-8").replace(" ", "\r\n"), encoding)
    assert torch.equal(language.read_text(Path("saved.txt"), 32, 4).train, clean.train)


def test_ctrl_c_keeps_the_finished_runs(train, no_plot, monkeypatch):
    runs = iter([None])

    def interrupted(*arguments):
        if next(runs, True):
            raise KeyboardInterrupt

    monkeypatch.setattr(language, "_train", interrupted)
    outcome = train(SMALL)
    assert outcome.status == 130
    assert "cut short" in outcome.out and "No model beats guessing by frequency" in outcome.out
    document = json.loads(next(Path("results").glob("*.json")).read_text())
    assert [len(shape["losses"]) for shape in document["shapes"]] == [1, 0]
    assert not document["trained"]["complete"]


def test_one_model_of_another_design_trains_too(train, no_plot):
    model = "--family llama --layers 1 --width 8 --heads 4 --kv-heads 2 --vocab 9"
    document = json.loads(train(f"{model} --train text.txt --steps 2 --json").out)
    assert document["trained"]["head_width"] == 2
    assert 0 < document["held_out_loss"] < math.log(9) + 0.1
    assert (
        document["parameters"]
        == Transformer.of_family(
            "llama", layers=1, width=8, heads=4, kv_heads=2, vocabulary=9, positions=32
        ).parameters
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{SMALL} --context 500", "too short: it has 4,000 tokens"),
        (f"{SMALL} --train empty", "too short: it has 0 tokens"),
        (f"{SMALL} --train binary", "not plain text"),
        (f"{SMALL} --train absent", "No such file"),
        (f"{SMALL} --steps 0", "is zero"),
        (f"{SMALL} --vocab 1", "2 or more"),
        (f"{SMALL} --out text.txt", "it is a file"),
        (f"{SMALL} --dtype float16", "runs in float32"),
        ("llama3.1-405b --train text.txt", "--train needs about"),
        ("--train text.txt", "needs a model or a budget"),
        ("gpt2 --steps 5", "go with --train"),
    ],
)
def test_bad_input_gets_one_line(train, line, cause):
    Path("empty").touch()
    Path("binary").write_bytes(random.Random(0).randbytes(5000))
    outcome = train(line)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err
    assert not list(Path().rglob("*.json"))
