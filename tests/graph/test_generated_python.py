"""Seeded random modules with Python state: several calls in a row, and the state afterwards."""

import collections
import copy
import dataclasses
import functools
import itertools
import math
import os
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import fusedmlp
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*stay unfused")

STATEMENTS = [
    # State
    "self.step += 1; h = h * (-1) ** self.step",
    "self.step += 1; h = h + self.step % 3 - self.step // 2",
    "self.rate *= 0.7; h = h * self.rate",
    "h = h * max(0.2, 1 - self.rate) * math.cos(self.rate)",
    "h = h * round(3 * self.rate) + int(-2.5 * self.rate) + self.rate**0.5",
    "global total; total += 1; h = h / total",
    "Model.shared += 1; h = h + Model.shared",
    "self.flag = not self.flag; h = -h if self.flag else h",
    "h = h + self.last; self.last = h.detach()",
    "self.mean.mul_(0.5).add_(h.detach().mean(0)); h = h - self.mean.clone()",
    "h = h + next(self.counter) + tick()",
    # Numbers that are changed from outside
    "h = h * Model.gain",
    "h = h * self.gain",
    "h = h * type(self).gain + self.__class__.gain",
    "h = h * getattr(Model, 'gain')",
    "h = h * Model.twice()",
    "h = h * Stateful.twice.__func__(Model) + Model.pair[0]",
    "h = h * tick.gain",
    "h = h * scaled()",
    "h = h * settings.gain",
    "h = h * self.point.step",
    "h = h * float(os.environ['GENERATED_GAIN'])",
    # Randomness
    "h = h * random.random()",
    "h = h + random.choice([1, 2, 3]) * random.gauss(0, 1)",
    "random.shuffle(self.order); h = h[self.order]",
    "h = h + self.rng.random() + self.generator.normal()",
    "h = h + torch.as_tensor(np.random.randn(8)).to(h)",
    "h = h + torch.randn_like(h)",
    "h = h.tanh() if np.random.rand() < 0.5 else h",
    # Caches
    "h = h + cached(8)",
    "h = h + self.lazy",
    "h = h + self.memo.setdefault('first', h.detach())",
    # Containers
    "self.log.append(h.detach()); h = h / len(self.log)",
    "self.recent.append(h.detach().sum().item()); h = h + sum(self.recent) / 50",
    "self.memo[len(self.memo)] = h.detach().mean()",
    "self.counts['calls'] += 1; h = h * self.counts['calls']",
    "notes.append(h.detach()); h = h + len(notes)",
    "h = torch.stack([h * each for each in self.order]).mean(0)",
    "for each in range(2): self.step += each; h = h + self.step",
    # Hooks
    "h.register_hook(lambda gradient: gradient * self.rate)",
    "h.register_hook(self.log.append)",
    "h.register_hook(lambda gradient: 0 * gradient).remove()",
    # Constructors
    "h = Point(h, self.step).moved()",
    "h = Named(h).as_subclass(torch.Tensor)",
    "h = Pair(h, 2 * h).second",
    "h = nn.Softplus()(h)",
    "h = torch.distributions.Normal(h, 1.0).rsample()",
]
SOURCE = """
total = 0

@functools.cache
def cached(size):
    return torch.randn(size, device=DEVICE)

def ticking(count=0):
    def tick():
        nonlocal count
        count += 1
        return count
    return tick

tick, settings = ticking(), types.ModuleType("settings")

def scaled(gain=None):
    return gain

def set_gain(model, gain):
    Model.gain = tick.gain = settings.gain = model.point.step = gain
    Model.pair, scaled.__defaults__, os.environ["GENERATED_GAIN"] = (gain, 0), (gain,), str(gain)

class Model(Stateful):
    shared = 0

    def forward(self, h, notes):
        {body}
        return h
"""
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Point:
    place: torch.Tensor
    step: int

    def moved(self):
        self.step += 1
        return self.place + self.step


class Named(torch.Tensor):
    def __new__(cls, values):
        return super().__new__(cls, values)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.inner = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.register_buffer("mean", torch.zeros(8))
        self.step, self.rate, self.flag, self.last = 0, 0.9, False, 0.0
        self.order, self.log, self.memo = [0, 1, 2, 3], [], {}
        self.recent, self.counts = collections.deque(maxlen=2), collections.Counter()
        self.rng, self.generator = random.Random(1), np.random.default_rng(1)
        self.counter, self.point = itertools.count(), Point(None, 0)

    @classmethod
    def twice(cls):
        return 2 * cls.gain

    @functools.cached_property
    def lazy(self):
        return torch.randn(8, device=DEVICE)


def generate(seed):
    """Statement `seed` is among its own, so that a range of seeds tries each."""
    rng = random.Random(seed)
    lines = dict.fromkeys([STATEMENTS[seed % len(STATEMENTS)], *rng.sample(STATEMENTS, 2)])
    lines = rng.sample([*lines, "h = self.inner(h)"], len(lines) + 1)
    lines.insert(rng.randint(0, len(lines)), "h = self.second(self.first(h).tanh())")
    return SOURCE.format(body="\n        ".join(lines))


def history(source, wrap):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    names = {**globals(), "math": math, "os": os, "types": types, "__name__": "generated"}
    exec(source, names)
    model, notes, found = wrap(names["Model"]().to(DEVICE)), [], []
    for gain in (0.5, 1.5, -1.0, 2.5):
        names["set_gain"](model, gain)
        y = model(torch.randn(4, 8, device=DEVICE, requires_grad=True), notes)
        model.rate += 0.25  # between the passes, and from outside
        y.square().mean().backward()
        found.append(y.detach())
    kept = ("step", "rate", "flag", "last", "mean", "order", "log", "recent", "counts")
    state = {name: copy.copy(getattr(model, name)) for name in kept}
    state["memo"] = list(model.memo.values())
    state["others"] = names["total"], names["Model"].shared, names["tick"](), next(model.counter)
    state["draws"] = random.random(), np.random.rand(), torch.rand(1), model.rng.random()
    return [found, notes, [each.grad for each in model.parameters()], state]


@pytest.mark.parametrize(
    "seeds",
    [
        range(0, len(STATEMENTS), 12),
        pytest.param(range(len(STATEMENTS)), marks=pytest.mark.exhaustive),
    ],
)
def test_calls_in_a_row_and_the_state_afterwards(seeds, chains, monkeypatch):
    monkeypatch.setenv("GENERATED_GAIN", "")
    for seed in seeds:
        source, wrap = generate(seed), functools.partial(fusedmlp.compile, inplace=seed % 2 == 1)
        chains.clear()
        try:
            got, expected = history(source, wrap), history(source, lambda model: model)
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
            # Inside a loop, Dynamo cannot go on after a statement. The Sequential is fused anyway.
            layers = sum(each.count("-") for each in chains)
            assert layers == 4 * (2 if "for each in range" in source else 4)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{source}")
            raise
