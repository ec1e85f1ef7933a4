"""Rows that belong together stay on one side of the split."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedmlp.data.loading import load_data
from fusedmlp.errors import InputError

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"a": RANDOM.normal(size=100), "who": np.arange(100) % 10, "y": RANDOM.normal(size=100)}
)


def sides(data):
    return data.split.train, data.split.validation, data.split.test


def assert_apart(values, data):
    for one, other in itertools.combinations(sides(data), 2):
        assert len(one) and len(other) and not set(values[one]) & set(values[other])


@settings(max_examples=20)
@given(counts=st.lists(st.integers(1, 60), min_size=1, max_size=5), seed=st.integers(0, 99))
def test_the_split_is_a_partition_that_keeps_class_proportions(counts, seed):
    y = np.repeat(np.arange(len(counts) + 1), [20, *counts])
    data = load_data((np.arange(len(y)) / 2, y), task="classification", seed=seed)
    assert sorted(np.concatenate(sides(data))) == list(range(len(y)))
    for label, count in enumerate(counts, start=1):
        assert label in y[data.split.train]
        assert abs((y[data.split.test] == label).sum() - 0.15 * count) < 2


@pytest.mark.parametrize("options", [{}, {"group": "site"}, {"time": "site", "ignore": "site"}])
def test_copies_of_a_row_stay_on_one_side(options):
    frame = (
        pd.concat([FRAME, FRAME[:50]])
        .sample(frac=1, random_state=0, ignore_index=True)
        .reset_index(names="id")
    )
    data = load_data(frame.assign(site=frame["id"] // 8) if options else frame, **options)
    assert_apart(data.x[:, 0], data)
    assert any("50 of 150 rows repeat" in note for note in data.notes)


def test_inputs_that_repeat_by_nature_are_split_by_row_and_said():
    data = load_data(FRAME.drop(columns="a"))
    assert set(data.x[data.split.train, 0]) == set(range(10)) and "only 10" in data.notes[-1]


def test_a_group_stays_on_one_side_and_is_no_input():
    data = load_data(FRAME, group="who")
    assert_apart(FRAME["who"].to_numpy(), data)
    assert data.input_names == ("a",) and data.digest() != load_data(FRAME, ignore="who").digest()


def test_time_puts_the_latest_rows_last():
    days = pd.Series(pd.date_range("2023-12-01", periods=50).repeat(2)).sample(
        frac=1, random_state=0
    )
    data = load_data(FRAME.assign(day=days.dt.strftime("%d.%m.%Y").to_numpy()), time="day")
    train, validation, test = (days.iloc[rows] for rows in sides(data))
    assert train.max() < validation.min() and validation.max() < test.min() and len(test) >= 14


def test_a_test_file_is_matched_by_name_and_scored_whole(tmp_path):
    FRAME[70:][["y", "who", "a"]].to_csv(tmp_path / "test.csv", sep=";", decimal=",")
    data = load_data(FRAME[:80], test=tmp_path / "test.csv")
    assert np.array_equal(np.c_[data.x, data.y][data.split.test], FRAME[70:])
    assert_apart(data.x[:, 0], data)
    assert "Left out 10 rows that are copies" in data.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "who", "time": "a"}, "not both"),
        ({"group": "half"}, "too few different values: 2"),
        ({"time": "half"}, "too few different values: 2"),
        ({"time": "when"}, "'when' is not a column"),
        ({"test": FRAME.drop(columns="y")}, "no column 'half', 'y'"),
        ({"test": FRAME, "ignore": "half"}, "all are copies of test rows"),
    ],
)
def test_a_split_that_cannot_be_made(options, message):
    with pytest.raises(InputError, match=message):
        load_data(FRAME.assign(half=FRAME["who"] % 2), **options)
