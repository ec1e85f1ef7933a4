"""What `predict` takes from raw rows to answers, which is more than the model's own call."""

import warnings
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from fusedmlp.data.encoding import Category, Date, Feature
from fusedmlp.deployment.saved import Saved
from fusedmlp.errors import InputError
from fusedmlp.timing import time_calls

_SECONDS = 0.05
_MOST_VALUES = 2**20  # of a batch's inputs; timing a larger one would take many seconds


def time_predict(saved: Saved, rows: int) -> dict[str, float]:
    """Median microseconds for one dictionary, and for a call of `rows` rows, as in the report."""
    features = saved.encoder.features
    row = {feature.name: _cells(feature, 1)[0] for feature in features}
    given: dict[str, Any] = {"predict_row_us": row}
    if 1 < rows <= _MOST_VALUES / len(saved.encoder.input_names):
        given["predict_us"] = pd.DataFrame({one.name: _cells(one, rows) for one in features})
    calls = [partial(saved.predict, one) for one in given.values()]
    try:
        with warnings.catch_warnings(action="ignore"):
            timings = time_calls(calls, torch.device("cpu"), _SECONDS)  # it waits for a GPU itself
    except InputError:  # two columns of one name, or a model that overflows
        return {}
    times = {name: timing.median_us for name, timing in zip(given, timings, strict=True)}
    return times | {"predict_us": times["predict_row_us"]} if rows == 1 else times


def _cells(feature: Feature, rows: int) -> list[Any]:
    """Made up within the training range, since a dataset keeps no raw rows."""
    if isinstance(feature, Category):
        return [feature.levels[row % len(feature.levels)] for row in range(rows)]
    values: list[float] = np.linspace(feature.fill or 0, feature.high or 0, rows).tolist()
    if not isinstance(feature, Date):
        return values
    epoch = datetime(1970, 1, 1, tzinfo=UTC if feature.zone else None)
    return [epoch + timedelta(seconds=int(days * 86_400)) for days in values]
