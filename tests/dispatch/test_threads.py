"""Blocks and `explain` calls of two threads, where the first to begin is the first to end."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fusedmlp
from fusedmlp.dispatch.backend import repeatable, settings
from fusedmlp.dispatch.reports import recorders
from tests.support import DEVICE, assert_equal, fused_copy, network, randn


def overlapping(first, second):
    """Each is given a function to call while it is inside its block."""
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def earlier():
        try:
            return first(lambda: first_in.set() or second_in.wait(60))
        finally:
            first_in.set(), first_out.set()

    def later():
        first_in.wait(60)
        return second(lambda: second_in.set() or first_out.wait(60))

    with ThreadPoolExecutor(2) as pool:
        return [each.result() for each in [pool.submit(earlier), pool.submit(later)]]


@pytest.mark.parametrize("block", [lambda: fusedmlp.backend("triton", strict=True), repeatable])
def test_blocks(block):
    def first(pause):
        with block():
            pause()

    def second(pause):
        with fusedmlp.backend("torch"):
            pause()
            return settings.now

    before = settings.now
    assert overlapping(first, second)[1] == before._replace(name="torch")
    assert settings.now == before


def test_explain():
    class Pausing(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlps = fused_copy(nn.ModuleList([network(), network((5, 8, 3))]))
            self.norm, self.pauses = nn.BatchNorm1d(3, device=DEVICE), []

        def forward(self, x):
            pause, mlp = self.pauses[-1], self.mlps[len(self.pauses) - 1]
            self.norm(torch.rand(4, 3, device=DEVICE))
            pause()
            return mlp(x)

    def explain(pause):
        model.pauses.append(pause)
        return [chain.sizes for chain in fusedmlp.explain(model, x).chains]

    graphs, model, x = [], Pausing(), randn(4, 5)
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(1) or graph)
    before = [each.clone() for each in (*model.buffers(), torch.get_rng_state())]
    first, second = overlapping(explain, explain)
    assert first[0] == (5, 16, 16, 3) and second[0] == (5, 8, 3)
    assert_equal([*model.buffers(), torch.get_rng_state()], before)
    doubled(x)
    assert graphs and not recorders
