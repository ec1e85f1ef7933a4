"""`predict` on one raw row of a dozen columns, against the model's own call on its inputs."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import fusedmlp
from fusedmlp.deployment.saved import Saved
from fusedmlp.timing import time_calls

TABLES = ("numbers", "mixed")


def trained(kind: str) -> tuple[Saved, pd.DataFrame]:
    """A mixed table has seven columns of numbers, four of categories, one of dates, and labels."""
    random, rows = np.random.default_rng(0), 400
    frame = pd.DataFrame(random.normal(size=(rows, 12)), columns=list("abcdefghijkl"))
    y = frame["a"] + frame["b"]
    if kind == "mixed":
        days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 500, rows), "D")
        words = {name: random.choice(["red", "green", "blue"], rows) for name in "hijk"}
        frame, y = frame.assign(**words, l=days.astype(str)), np.where(y > 0, "yes", "no")
    selection = fusedmlp.select(
        frame.assign(y=y), params=1000, depths=[1], steps=10, seeds=1, rows=1, device="cpu"
    )
    return selection._saved, frame


@pytest.mark.parametrize("kind", TABLES)
def test_predict_one_row(benchmark: BenchmarkFixture, kind: str) -> None:
    saved, frame = trained(kind)
    record, array = frame.iloc[0].to_dict(), frame.to_numpy()[0]
    calls = [partial(saved.model, saved.encode(record))]
    calls += [partial(saved.predict, row) for row in (record, array)]
    with torch.no_grad():
        model, *whole = (one.median_us for one in time_calls(calls, torch.device("cpu"), 0.1))
    ratios = dict(zip(("dictionary", "array"), (round(us / model, 2) for us in whole), strict=True))
    print(f"\n{kind}: the model takes {model:.1f} µs, and predict this many times that: {ratios}")
    benchmark.group = "predict, one raw row"
    benchmark.extra_info.update(model_us=model, **ratios)
    assert benchmark(saved.predict, record) == saved.predict(frame[:1])
