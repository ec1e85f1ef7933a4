"""Leaks and rows in order of time are named, and ordinary tables get no such note."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import fusedmlp
from fusedmlp.data.loading import load_data
from fusedmlp.data.options import TableOptions
from fusedmlp.selection.hints import hints

RANDOM = np.random.default_rng(0)
NOISE, OTHER = RANDOM.normal(size=(2, 600))
COINS, RARE, PRICE = RANDOM.integers(0, 2, 600), RANDOM.random(600) < 0.04, np.exp(2 * OTHER)
DAYS = pd.date_range("2020-01-01", periods=600)


def notes(frame, **options):
    return " ".join(hints(load_data(frame, **options), TableOptions(**options)))


@pytest.mark.parametrize(
    ("leak", "y"),
    [
        (np.array(["no", "yes"])[COINS], COINS),
        (COINS ^ (np.arange(600) < 2), COINS),
        ([f"code {2 * (n % 8) + coin}" for n, coin in enumerate(COINS)], COINS),
        (np.where(RARE, 5 + NOISE**2, 0), RARE),
        (np.where(RARE, OTHER, np.nan), RARE),
        (DAYS[RANDOM.permutation(600)].where(COINS == 1), COINS),
        (OTHER, np.digitize(OTHER, [-1, 0, 1])),
        (np.round(1.19 * PRICE, 2), PRICE),
        (-np.log(PRICE) + NOISE / 100, PRICE),
    ],
)
def test_a_column_that_gives_the_target_away_is_named(leak, y):
    frame = pd.DataFrame({"a": NOISE[::-1], "leak": leak, "y": y})
    assert notes(frame).startswith("'leak' alone gives 'y' away")
    assert not notes(frame.assign(b=OTHER[::-1]), ignore="leak")


def test_a_leak_of_a_very_rare_class_is_named():
    y = np.arange(50_000) % 2000 == 0
    assert "'leak'" in notes(
        pd.DataFrame({"a": RANDOM.normal(size=len(y)), "leak": 7.5 * y, "y": y})
    )


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes", "digits"])
def test_good_predictors_are_no_leaks(name):
    assert not notes(getattr(datasets, f"load_{name}")(as_frame=True).frame)


def test_copies_groups_and_sorted_targets_are_no_leaks():
    frame = pd.DataFrame({"a": NOISE, "flag": RARE, "y": np.sort(COINS)})
    assert not notes(frame) and not notes(pd.concat([frame] * 4))
    visits = pd.concat([frame.assign(who=range(600))] * 4).assign(b=RANDOM.normal(size=2400))
    assert not notes(visits, group="who")


@pytest.mark.parametrize(
    ("name", "values", "ordered"),
    [
        ("when", DAYS, True),
        ("when", DAYS[::-1].strftime("%d/%m/%Y"), True),
        ("when", np.tile(DAYS[:100], 6), True),
        ("Year", np.arange(600) // 50 + 2000, True),
        ("when", DAYS[RANDOM.permutation(600)], False),
        ("month", np.arange(600) % 12, False),
        ("size", np.sort(NOISE), False),
    ],
)
def test_rows_in_order_of_time_suggest_a_split_by_time(name, values, ordered):
    frame = pd.DataFrame({name: values, "a": NOISE, "y": OTHER.cumsum()})
    assert (f"--time {name!r}" in notes(frame)) == ordered and "away" not in notes(frame)
    assert not notes(frame, time=name)


def test_the_hints_reach_the_report(brief):
    frame = pd.DataFrame({"when": DAYS, "leak": PRICE, "y": 2 * PRICE})
    report = fusedmlp.select(frame, **{**brief, "params": 600}).report
    assert "--time 'when'" in str(report["notes"]) and "'leak' alone" in str(report["notes"])
