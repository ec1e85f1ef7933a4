"""Statements that Dynamo alone would run differently from Python, beside a chain."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fusedmlp
from tests.graph.test_python import Counting, calls, graphs, pair  # noqa: F401
from tests.support import assert_same, network, randn

# Each sets `y` from `h`. A bar is a new line. The errors are the CPU's, as a GPU's would be fatal.
FAIL = "h.cpu()[torch.tensor([9], device='cpu')]"
STATEMENTS = [
    "try:| y = torch.linalg.cholesky(-h[:3].abs())|except RuntimeError:| y = h",
    f"try:| with torch.no_grad():|  y = (lambda: {FAIL})()|except IndexError:| y = h",
    "try:| y = h * (1 / (self.step - 2))|except ZeroDivisionError:| y = h",
    f"with contextlib.suppress(IndexError):| y = h| y = {FAIL}",
    f"with torch.no_grad():| y = {FAIL}",
    f"with torch.autocast('cpu'):| y = {FAIL}",
    "assert (h > 9).all()",
    "y = torch.tensor(-np.sqrt(2)) * h.sum(), torch.as_tensor([self.number])",
    "y = [h * each for each in set(self.order)], list(set(self.order) - {1})",
    "y = h + self.table(3)",
    "y = torch.full((2,), max(self.step, 1.5)), torch.tensor(abs(self.number))",
    "self.log += [1]|y = h * len(self.log)",
]
SOURCE = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.number = network((5, 8, 3)), np.float64(0.1)
        self.order, self.log = [30, 1, 17, 8], []

    @functools.lru_cache
    def table(self, size):
        return randn(size)

    def forward(self, x):
        h = self.layers(x)
        {}
        return y
"""


def history(statement, wrap):
    names = {"contextlib": contextlib, "functools": functools, "np": np, **globals()}
    exec(SOURCE.format(statement.replace("|", "\n" + 8 * " ")), names)
    torch.manual_seed(0)
    model, results, errors = wrap(names["Model"]()), [], []
    for model.step in range(3):
        try:
            results.append(model(randn(4, 5)))
        except Exception as error:
            errors.append((type(error), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
    return results, errors


@pytest.mark.parametrize("statement", STATEMENTS)
def test_results_errors_and_modes_are_eagers(statement, chains):
    with torch.enable_grad():  # a failure here must not reach other tests
        got, errors = history(statement, functools.partial(fusedmlp.compile, inplace=True))
    expected, eagers_errors = history(statement, lambda model: model)
    assert errors == eagers_errors
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert chains == ["5-8-3"] * 3


def test_a_list_that_grows_under_another_name_stops_being_traced(graphs):  # noqa: F811
    class Aliasing(Counting):
        def forward(self, x):
            sizes = self.log.setdefault("sizes", [])
            self.calls += 1
            sizes.append(2 * x)
            return self.b(self.a(x).tanh())

    fast, plain = pair(Aliasing, inplace=True)
    assert_same(calls(fast, count=6), calls(plain, count=6))
    early = len(graphs)
    assert_same(calls(fast, count=3), calls(plain, count=3))
    assert len(graphs) == early
    assert_same(fast.log["sizes"], plain.log["sizes"])


def test_a_method_that_is_replaced_on_the_class():
    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x):
            return self.layers(x)

    model, x = fusedmlp.compile(Small(), inplace=True), randn(4, 5)
    with mock.patch.object(Small, "forward", lambda self, x: x):
        assert model(x) is x
