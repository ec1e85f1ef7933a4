"""`fusedmlp select` from end to end. Latencies are real here, and nothing is asserted of them."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from fusedmlp.data.loading import load_data
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import describe_environment
from fusedmlp.latency.records import Run, write_run
from fusedmlp.reports.bench_plot import label_ticks
from fusedmlp.selection import datasets
from fusedmlp.selection.scoring import baselines, costs, serving
from fusedmlp.shapes.shape import Shape

QUICK = ("--params", 420, "--depths", "1,2", "--steps", 50, "--seeds", 2)
SINGLE = ("--params", 70, "--steps", 20, "--seeds", 1)


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch, tmp_path):
    monkeypatch.setattr(costs, "DEFAULT_SECONDS", 0.001)
    monkeypatch.setattr(serving, "_SECONDS", 0.001)
    monkeypatch.setattr(baselines, "_ROUNDS", 3)
    monkeypatch.setattr(datasets, "_TRAINING_ROWS", 1000)
    monkeypatch.setattr(datasets, "_TEST_ROWS", 400)
    monkeypatch.chdir(tmp_path)


def test_the_default_target_with_table_pick_and_plot(cli, tmp_path):
    result = cli("select", *QUICK, "--out", "result")
    assert result.status == 0, result.err
    report = json.loads((tmp_path / "result/report.json").read_text())
    for part in ("exp(x₁+x₂)", "Smoothness: smooth", "spread", "trained", "latency, log scale"):
        assert part in result.out
    assert f"Pick: {report['reason']}" in result.out and "Test: RMSE" in result.out
    assert all(str(Shape(one["sizes"])) in result.out for one in report["candidates"])
    assert report["format_version"] == 1 and report["environment"]["hardware"] in result.out
    assert (tmp_path / "result/error-against-latency.png").read_bytes().startswith(b"\x89PNG")
    assert "Learning rates" in result.err and "for a DataFrame of 256; the model" in result.out


@pytest.mark.exhaustive
def test_digits_ship_with_95_percent_test_accuracy(cli, tmp_path):
    load_digits(as_frame=True).frame.to_csv("digits.csv", index=False)
    brief = ("--depths", 1, "--steps", 300, "--seeds", 1)
    options = ("--target", "target", "--params", "10k", *brief, "--out", ".", "--json")
    report = json.loads(cli("select", "digits.csv", *options).out)
    assert report["beats_constant"] and report["baselines"]["linear"]["accuracy"] > 0.9
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert (report["data"]["rows"], report["data"]["inputs"]) == (1797, 64)
    weights = load_file("model.safetensors")
    assert sum(w.numel() for w in weights.values()) == report["choice"]["parameters"] <= 10_000
    digits, test = load_digits(), load_data("digits.csv").split.test
    x = torch.tensor(digits.data[test]).float()
    for place in range(0, len(weights), 2):
        x = (x.relu() if place else x) @ weights[f"{place}.weight"].T + weights[f"{place}.bias"]
    accuracy = (np.array(report["classes"])[x.argmax(1)] == digits.target[test]).mean()
    assert report["choice"]["test"]["accuracy"] == pytest.approx(accuracy) and accuracy >= 0.95


def test_names_and_labels_stay_text_in_tables_and_plots(cli, tmp_path):
    name = r"[/bold] $\nope{$ 速度"
    x = np.linspace(0, 1, 60)
    pd.DataFrame({"x": x, name: np.where(x > 0.5, "[red]", "NA")}).to_csv("$a_$.csv", index=False)
    result = cli("select", "$a_$.csv", "--target", name, *SINGLE, "--out", "result")
    assert result.status == 0 and repr(name) in result.out
    assert json.loads((tmp_path / "result/report.json").read_text())["classes"] == ["NA", "[red]"]


def test_nothing_fits(cli):
    result = cli("select", *QUICK, "--max-memory", "1kB", "--json")
    assert result.status != 0 and json.loads(result.out)["choice"] is None
    assert "nearest miss is 2-16-1" in result.err.splitlines()[-1]


@pytest.fixture
def profile(tmp_path):
    """From a machine on which two layers are fastest, with rows that must not be mistaken."""
    wide, deep, odd = Shape([2, 104, 1]), Shape([2, 18, 18, 1]), Shape([2, 21, 1])
    rows = [
        (Case(wide, 64, "float16"), "fused", 90),
        (Case(deep, 64, "float16"), "fused", 10),
        (Case(odd, 64, "float16"), "fused", 70),
        (Case(wide, 64, "float16"), "eager", 1),
        (Case(wide, 64, "float16", mode="training"), "fused", 1),
        (Case(wide, 64, "float16", activation="tanh"), "fused", 1),
        (Case(wide, 1, "float16"), "fused", 1),
    ]
    results = tuple(
        case.result(name, path="triton", median_us=us, p25_us=us, p75_us=us, p99_us=us)
        for case, name, us in rows
    )
    environment = replace(describe_environment("cpu"), device="cuda", hardware="Faraway GPU")
    write_run(tmp_path / "bench.json", Run(environment=environment, results=results))
    return "bench.json"


def test_a_profile_supplies_the_latencies(cli, profile, monkeypatch):
    monkeypatch.setattr(costs, "measure_cases", None)
    options = ("--profile", profile, "--rows", 64, "--max-latency", "50us", "--json")
    report = json.loads(cli("select", *QUICK, *options).out)
    assert report["choice"]["sizes"] == [2, 18, 18, 1] and report["model"]["dtype"] == "float16"
    assert sorted(one["median_us"] for one in report["candidates"] if one["path"]) == [10, 70, 90]
    assert report["latency_environment"]["hardware"] == "Faraway GPU"
    assert report["choice"]["predict_us"] is None


def test_a_profile_that_does_not_match_says_what_to_record(cli, profile):
    assert "it has --rows 1 or 64" in cli("select", "--profile", profile).err
    options = ("select", "--inputs", 5, "--outputs", 1, "--params", 150, "--rows", 64)
    command = cli(*options, "--profile", profile).err.partition("with: fusedmlp ")[2].split()
    records = cli(*command, "--seconds", 0.01, "--json").out
    with open("recorded.json", "w") as file:
        file.write(records)
    report = json.loads(cli(*options, "--profile", "recorded.json", "--json").out)
    assert report["choice"]["sizes"] == [5, 21, 1]
    assert all(one["median_us"] for one in report["candidates"])


def test_the_study_spends_equal_flop_and_scores_on_the_grid(cli, tmp_path):
    result = cli("select", "--study", "--function", "exp,rough", *QUICK, "--out", "study")
    assert result.status == 0 and "grid RMSE" in result.out and "max error" in result.out
    assert sorted(os.listdir("study")) == ["error-against-depth.png", "study.json"]
    targets = json.loads((tmp_path / "study/study.json").read_text())["targets"]
    assert [target["verdict"] for target in targets] == ["smooth", "rough"]
    for wide, deep in (target["shapes"] for target in targets):
        assert wide["training_flop"] == pytest.approx(deep["training_flop"], rel=0.02)
        assert wide["steps"] > deep["steps"] == 50
        assert len(deep["rmse_by_seed"]) == 2 and deep["rmse"] < deep["max_error"]
    assert "--overwrite" in cli("select", "--study", "--out", "study").err


@pytest.mark.exhaustive
def test_a_killed_run_resumes(cli, tmp_path):
    # The process kills itself at its third trial, so that the test has nothing to wait for.
    script = (
        "import os, signal\n"
        "from fusedmlp.selection.trials.training import Trainer\n"
        "from tests.selection.brief_command import run\n"
        "train, calls = Trainer.train, []\n"
        "def fatal(*arguments):\n"
        "    calls.append(1)\n"
        "    if len(calls) == 3:\n"
        "        os.kill(os.getpid(), getattr(signal, 'SIGKILL', signal.SIGTERM))\n"
        "    return train(*arguments)\n"
        "Trainer.train = fatal\n"
        "run()\n"
    )
    np.savez(tmp_path / "data.npz", x=np.eye(30, 2).cumsum(0).cumsum(0), y=np.arange(30) / 4)
    arguments = [
        "select",
        str(tmp_path / "data.npz"),
        *map(str, SINGLE),
        "--out",
        str(tmp_path / "result"),
    ]
    root = costs.__file__.rpartition("fusedmlp")[0]
    killed = subprocess.run([sys.executable, "-c", script, *arguments], cwd=root, timeout=300)
    assert killed.returncode not in (0, 1)  # neither finished nor raised
    assert "its mup changed" in cli(*arguments, "--mup").err
    result = cli(*arguments)
    assert result.status == 0 and "Resumed with 2 saved trials" in result.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.csv"], "cannot read absent.csv"),
        (["--max-latency", "200"], "with its unit"),
        (["--time-budget", "soon"], "--time-budget"),
        (["--params", "10"], "smallest workable budget"),
        (["--device", "cuda:99"], "not available"),
        (["--out", "file"], "it is a file"),
        (["--profile", "file"], "it is empty"),
        (["--inputs", "3"], "both --inputs and --outputs"),
        (["--study", "--max-latency", "1ms"], "takes no --max-latency"),
    ],
)
def test_bad_input_gets_one_line(cli, tmp_path, arguments, cause):
    (tmp_path / "file").touch()
    result = cli("select", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_a_result_is_saved_unasked_and_a_useless_model_is_called_so_first(cli, tmp_path):
    random = np.random.default_rng(0)
    np.savez("data.npz", x=random.normal(size=(100, 9)), y=random.normal(size=100))
    result = cli("select", "data.npz", "--params=180", "--steps=5", "--seeds=1")
    assert result.out.startswith("The model is useless") and "Smoothness" not in result.out
    assert all(name in result.out for name in ("constant", "linear", "gradient boosting", "95%"))
    (folder,) = tmp_path.glob("results/select-*")
    assert folder.name in result.out and len(list(folder.iterdir())) == 4


def test_a_plot_that_cannot_be_written_hides_and_blocks_nothing(cli, tmp_path):
    (tmp_path / "result/error-against-latency.png").mkdir(parents=True)
    (tmp_path / "result/model.onnx").write_text("earlier")
    result = cli("select", "--inputs", 3, "--outputs", 2, "--params", 99, "--out", "result")
    assert result.status == 0 and "Pick:" in result.out and "quality was not measured" in result.out
    assert "cannot write result/error-against-latency.png" in result.err
    assert "model.onnx is not of this result" in result.err


@pytest.mark.parametrize("ends", [(57.15, 57.45), (0.98, 1.3), (3, 4000)])
def test_no_two_ticks_read_the_same(ends):
    axes = Figure().subplots()
    axes.set(yscale="log", ylim=ends)
    label_ticks(axes.yaxis, "{:.3g}".format)
    labels = [float(label.get_text()) for label in axes.get_yticklabels()]
    assert len(set(labels)) == len(labels) > 2 and labels == pytest.approx(axes.get_yticks())
