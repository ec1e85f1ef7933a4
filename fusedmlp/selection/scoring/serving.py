"""The time of a call as it will be served: in ONNX Runtime, or from raw rows by `predict`."""

import warnings
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from fusedmlp.data.encoding import Category, Date, Feature
from fusedmlp.deployment.activations import Activations
from fusedmlp.deployment.exporting import onnx_bytes, onnx_session
from fusedmlp.deployment.saved import Saved
from fusedmlp.errors import InputError
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.latency.memory import require_host_memory
from fusedmlp.latency.records import OUT_OF_MEMORY, Result
from fusedmlp.timing import Call, time_calls

_CPU = torch.device("cpu")
_ONNX = "onnxruntime"
_SECONDS = 0.05
_MOST_VALUES = 2**20  # of a batch's inputs; timing a larger one would take many seconds


def measure_onnx(cases: Sequence[Case], kind: Activations, seconds: float) -> Iterator[Result]:
    """Of the graph that `fusedmlp export` would write."""
    calls: dict[Case, Call] = {}
    for case in cases:
        try:
            require_host_memory(case, _CPU)
        except MemoryError as error:
            yield case.result(_ONNX, path=_ONNX, error=f"{OUT_OF_MEMORY}: {error}")
            continue
        with torch.random.fork_rng(devices=[]):
            network = kind.network(case.shape, _CPU).to(dtype := resolve_dtype(case.dtype))
            x = torch.randn(max(case.rows, 2), case.shape.sizes[0], dtype=dtype)
        session = onnx_session(onnx_bytes(network, x[:2], {}))
        calls[case] = partial(session.run, None, {"inputs": x[: case.rows].numpy()})
    for case, timing in zip(calls, time_calls(list(calls.values()), _CPU, seconds), strict=True):
        yield case.result(_ONNX, path=_ONNX, **vars(timing))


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
            timings = time_calls(calls, _CPU, _SECONDS)  # it waits for a GPU itself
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
