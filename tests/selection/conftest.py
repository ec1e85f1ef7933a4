"""Injected latencies, so that no test depends on a timing, and a small problem to train on."""

import numpy as np
import pytest

from fusedmlp.selection import objective
from fusedmlp.selection.scoring import baselines, costs, serving
from fusedmlp.timing import summarise


@pytest.fixture(autouse=True)
def measured(monkeypatch):
    return inject_latencies(monkeypatch)


def inject_latencies(monkeypatch):
    """A call takes 10 µs a layer and 1 µs per 100 multiply-adds. Lists the shapes measured."""
    shapes = []

    def measure(cases, device, builders, seconds):
        for case in cases:
            shapes.append(case.shape)
            median = 10 * len(case.shape.layers) + case.shape.macs / 100
            yield case.result("fused", path="injected", median_us=median, p99_us=2 * median)

    monkeypatch.setattr(costs, "measure_cases", measure)
    monkeypatch.setattr(serving, "time_calls", _five_milliseconds)
    return shapes


def _five_milliseconds(calls, device, seconds):
    for call in calls:
        call()
    return [summarise([0.005])] * len(calls)


@pytest.fixture(autouse=True)
def _constant_baseline_only(request, monkeypatch):
    """The others take longer than a test's own training. `all_baselines` brings them back."""

    def constant(problem, seed, deadline, notes):
        return baselines.constant_answers(problem)

    if "all_baselines" not in request.fixturenames:
        monkeypatch.setattr(objective, "baseline_answers", constant)


@pytest.fixture
def all_baselines():
    pass


@pytest.fixture
def xy():
    x = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    return x, np.sin(2 * x[:, 0]) + x[:, 1]


@pytest.fixture
def quick():
    """Two candidates, 2-18-18-1 and 2-16-16-1, trained briefly."""
    return {"params": 420, "depths": [2], "steps": 60, "seeds": 2, "device": "cpu"}


@pytest.fixture
def single():
    """One candidate, two layers of 18, for tests of what happens around the search."""
    return {"params": 455, "depths": [2], "min_width": 18, "steps": 50, "seeds": 1, "device": "cpu"}


@pytest.fixture
def brief(single):
    """The same, where the model need not have learnt anything."""
    return {**single, "steps": 2}
