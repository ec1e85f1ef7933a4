"""The report is no surer than its data allow."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.linear_model import LinearRegression

import fusedmlp
from fusedmlp.data.loading import load_data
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
