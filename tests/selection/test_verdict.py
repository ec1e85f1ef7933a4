"""The report is no surer than its data allow."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest, norm
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression
from threadpoolctl import threadpool_limits

import fusedmlp
from fusedmlp.data.loading import load_data
from fusedmlp.errors import InputError
from fusedmlp.selection import deadline
from fusedmlp.selection.scoring.baselines import baseline_answers
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.scoring.sampling import Sample

RANDOM = np.random.default_rng(0)
X, COINS = RANDOM.normal(size=(200, 13)), RANDOM.integers(0, 2, 200)
ONE_LAYER = {"params": 260, "depths": [1], "seeds": 1, "steps": 150, "device": "cpu"}


def test_baselines_are_scored_on_the_same_rows(xy, single, all_baselines):
    report, split = fusedmlp.select(xy, **single).report, load_data(xy).split
    (x, y), scores, test = xy, report["baselines"], report["choice"]["test"]
    line = LinearRegression().fit(x[split.train], y[split.train]).predict(x[split.test])
    for name, answers in (("constant", y[split.train].mean()), ("linear", line)):
        rmse = np.sqrt(np.mean((answers - y[split.test]) ** 2))
        assert scores[name]["error"] == pytest.approx(rmse, rel=0.02)
    assert scores["gradient_boosting"]["error"] < scores["constant"]["error"] / 3
    assert report["beats_constant"] is True and report["useless"] is None
    assert test["interval"][0] < test["error"] < test["interval"][1] < 2 * test["error"]
    assert 0.03 < report["choice"]["noise"] / report["choice"]["error"] < 0.5


def test_copies_of_coin_flips_cannot_be_predicted():
    selection = fusedmlp.select((X.repeat(4, 0), COINS.repeat(4)), **ONE_LAYER)
    low, high = selection.report["choice"]["test"]["accuracy_interval"]
    assert low < 0.5 < high and high - low > 0.3  # 30 rows' worth, not 120
    assert selection.report["beats_constant"] is False
    assert str(selection).startswith("The model is useless")


def test_a_class_that_is_never_predicted_is_named():
    y = np.where(np.arange(200) < 12, "fraud", "fine")
    report = fusedmlp.select((X[:, :2], y), **{**ONE_LAYER, "params": 82}).report
    test = report["choice"]["test"]
    assert test["accuracy"] > 0.9 and test["balanced_accuracy"] == 0.5
    assert [(one["class"], one["recall"]) for one in test["by_class"]] == [
        ("fine", 1),
        ("fraud", 0),
    ]
    assert not report["beats_constant"] and "Never predicted for 'y'" in str(report["notes"])


@pytest.mark.parametrize("wrong", [0, 7, 200])
def test_the_interval_of_an_error_rate_is_wilsons(wrong):
    rows = np.arange(200)
    sample = Sample(Problem.of(load_data((X, COINS))), rows, 1.0 * (rows < wrong))
    assert sample.interval() == pytest.approx(
        binomtest(wrong, 200).proportion_ci(0.95, "wilson"), abs=1e-4
    )


@pytest.mark.parametrize("each", [1, 5])
def test_the_interval_of_an_rmse_covers_the_truth_also_for_groups(each):
    frame = pd.DataFrame({"a": np.arange(60 * each) / 2, "who": np.arange(60).repeat(each)})
    problem = Problem.of(load_data(frame.assign(y=0.5), group="who"))  # so that its unit is 1
    misses = np.random.default_rng(0).normal(size=(100, 60)).repeat(each, axis=1)
    intervals = [Sample(problem, np.arange(60 * each), one**2).interval() for one in misses]
    assert 88 <= sum(low < 1 < high for low, high in intervals) < 100


def rare_class(rows=3000, signal=2):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 2))
    return x, (random.random(rows) < 1 / (1 + np.exp(5 - signal * x[:, 0]))).astype(int)


SMALL = {**ONE_LAYER, "params": 100, "min_width": 16, "steps": 60}


def test_a_model_that_ranks_a_rare_class_is_not_useless():
    report = fusedmlp.select(rare_class(), **SMALL).report
    assert report["metric"] == "error rate" and report["choice"]["test"]["auc"] > 0.85
    assert report["beats_constant"] and "--metric auc" in str(report["notes"])


@pytest.mark.parametrize(
    ("metric", "classes"), [("auc", 2), ("AUC", 3), ("log_loss", 3), ("mae", 0)]
)
def test_the_metric_is_scikit_learns(xy, metric, classes):
    x, y = xy[0], xy[1] + RANDOM.normal(size=300) / 2
    y = np.digitize(y, [0, 0.7][: classes - 1]) if classes else y
    selection = fusedmlp.select((x, y), **SMALL, metric=metric)
    split = load_data((x, y)).split
    for rows, error in (
        (split.test, selection.report["choice"]["test"]["error"]),
        (split.validation, selection.choice.error),
    ):
        outputs = selection.model(torch.tensor(x[rows]).float()).detach().double()
        odds = outputs.softmax(1).numpy()
        if metric == "mae":
            expected = metrics.mean_absolute_error(y[rows], outputs)
        elif metric == "log_loss":
            expected = metrics.log_loss(y[rows], odds)
        else:
            odds = odds[:, 1] if classes == 2 else odds
            expected = 1 - metrics.roc_auc_score(y[rows], odds, multi_class="ovr")
        assert error == pytest.approx(expected, rel=1e-4)
    assert selection.report["beats_constant"] and selection.report["metric"] in selection.reason


def test_the_metric_is_what_a_limit_limits(xy):
    data = xy[0], (xy[1] + RANDOM.normal(size=300) > 0).astype(int)
    assert fusedmlp.select(data, **SMALL, metric="auc", min_score="60%").choice.error < 0.4
    for options, message in (
        ({"metric": "auc", "min_score": 0.999}, r"whose AUC 0\.\d+ misses the limit of 0\.999"),
        ({"metric": "auc", "min_accuracy": 0.9}, "use --min-score"),
        ({"metric": "mae"}, "accuracy or auc or log-loss for classification"),
        ({"metric": "auc", "test": (xy[0][:5] + 9, [1] * 5)}, "two classes among the test rows"),
    ):
        with pytest.raises(InputError, match=message):
            fusedmlp.select(data, **SMALL, **options)


@pytest.mark.parametrize(("positives", "shift"), [(1, 0), (3, 0), (8, 2), (100, 1)])
def test_the_interval_of_an_auc_covers_the_truth(positives, shift):
    rows, random = np.arange(200), np.random.default_rng(0)
    y = (rows >= 200 - positives).astype(int)
    problem = replace(Problem.of(load_data((X, y))), asked="AUC")
    truth, covered = norm.sf(shift / 2**0.5), 0
    for scores in random.normal(size=(200, 200)) + shift * y:
        losses = problem.losses(rows, np.c_[0 * scores, scores])
        low, high = Sample(problem, rows, losses).interval()
        covered += low < truth < high
    assert covered >= 184 and high - low < 1.6 / positives**0.5


def test_boosting_is_scikit_learns_unless_its_time_runs_out(monkeypatch):
    problem, notes = Problem.of(load_data((X[:, :2], COINS))), []
    x, y, split = problem.scaling.inputs(problem.data.x), problem.data.y[:, 0], problem.split
    with threadpool_limits(1):
        usual = HistGradientBoostingClassifier().fit(x[split.train], y[split.train])
        odds = usual.predict_proba(x[split.test])
    whole = baseline_answers(problem, 0, deadline.Deadline(), notes)["gradient_boosting"]
    assert np.exp(whole) == pytest.approx(odds) and not notes
    monkeypatch.setattr(deadline, "monotonic", itertools.count(step=2).__next__)
    assert "gradient_boosting" in baseline_answers(problem, 0, deadline.Deadline(), notes)
    assert "Gradient boosting had time for" in notes[0]


def test_a_baseline_that_wins_is_named(all_baselines):
    x = RANDOM.uniform(size=(600, 2))
    selection = fusedmlp.select((x, np.sin(25 * x[:, 0])), **SMALL)
    assert "gradient-boosting baseline clearly beats the model" in str(selection)
