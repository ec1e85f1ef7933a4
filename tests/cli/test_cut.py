import json

import pytest
import torch
from torch import nn

SHAPE = "40-1024-1024-250"


def test_the_answer_and_why_the_others_lose(cli):
    out = cli("cut", SHAPE, "--to", "50%").out
    for fact in (
        "Best: cut hidden width 2 from 1024 to 495",
        "512 gives 51.6% (695,034), just over",
        "40 and 250, belong to the task",
        "must fall to 38%, not 48%: the first layer holds only 3%",
        "Halving every width overshoots to 31%",
        "0.671: 40-687-687-250",
    ):
        assert fact in out
    assert "bottleneck" not in out


def test_json_lists_the_best_first(cli):
    document = json.loads(cli("cut", SHAPE, "--to", "50%", "--json").out)
    assert document["target"] == 673_917
    assert [(option["sizes"], option["parameters"]) for option in document["options"]] == [
        ([40, 1024, 495, 250], 673_359),
        ([40, 391, 1024, 250], 673_689),
    ]
    assert [option["fits"] for option in document["rounded"]] == [False, True]


def test_a_bottleneck_is_warned_of(cli):
    out = cli("cut", SHAPE, "--to", "205,434").out
    assert "40-1024-128-250 has a bottleneck: 128 units before 250 outputs." in out
    assert "Hidden width 1 leaves 19.2% even at 1 unit" in out
    document = json.loads(cli("cut", SHAPE, "--to", "205,434", "--json").out)
    assert document["options"][0]["bottleneck"]


def test_when_no_single_cut_is_enough(cli):
    out = cli("cut", "32-64x16-4", "--to", "50%").out
    assert "No single cut is enough" in out
    assert "32-44×16-4" in out
    document = json.loads(cli("cut", "32-64x16-4", "--to", "50%", "--json").out)
    assert (document["single"], document["options"][0]["parameters"]) == (False, 31_332)


@pytest.mark.parametrize(
    ("target", "verdict"), [("200%", "within"), ("1.5M", "over"), ("100%", "over")]
)
def test_a_higher_target_prices_growth(cli, target, verdict):
    out = cli("cut", SHAPE, "--to", target).out
    assert f"adds 1,049,600, for 2,397,434 in all: {verdict} the target" in out
    assert "One more unit in hidden width 2 adds 1,275" in out
    document = json.loads(cli("cut", SHAPE, "--to", target, "--json").out)
    assert (document["direction"], document["deeper"]["fits"]) == ("grow", verdict == "within")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([SHAPE], "--to"),
        ([SHAPE, "--to", "-50%"], "negative"),
        ([SHAPE, "--to", "50"], "543 or more"),
        (["40-250", "--to", "50%"], "no hidden width"),
    ],
)
def test_impossible_requests(cli, words, cause):
    outcome = cli("cut", *words)
    assert outcome.status == 2
    assert cause in outcome.err


def test_a_checkpoint_stands_for_its_shape(cli, tmp_path):
    file = tmp_path / "model.pt"
    layers = [nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)]
    torch.save(nn.Sequential(*layers).state_dict(), file)
    assert cli("cut", file, "--to", "50%") == cli("cut", "4-32-32-2", "--to", "50%")
    torch.save(nn.Sequential(*layers, nn.LayerNorm(2)).state_dict(), file)
    assert "1,286 parameters, but is read as the plain MLP" in cli("cut", file, "--to", "50%").err
    torch.save(nn.Sequential(*layers, nn.Conv1d(2, 2, 1)).state_dict(), file)
    assert "is not an MLP" in cli("cut", file, "--to", "50%").err


def test_a_warning_counts_only_the_cuts_in_the_table(cli):
    out = cli("cut", "40-1024-1024-250", "--to", "10%").out
    assert out.count(" → ") == 1
    assert "has a bottleneck: " in out
