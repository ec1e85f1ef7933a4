"""One network with its input and its loss, and what the networks share."""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

N = 24  # rows of a test input: few, for the interpreter
ZOO: dict[str, Callable[[], "Case"]] = {}


@dataclass
class Case:
    model: nn.Module
    args: tuple
    linears: int  # dense layers that one call runs; an ensemble's layer counts once
    order: int = 0  # how often the authors' loss differentiates the output by the input
    inplace: bool = False  # its layers run outside its own methods

    def call(self, model, *args):
        return model(*args)

    def step(self, model, order=0):
        """The outputs and the parameters' gradients, for a loss on derivatives of that order."""
        torch.manual_seed(1)
        x, *more = (each.to(next(self.model.parameters()).device) for each in self.args)
        x = x.clone().requires_grad_(order > 0)
        outputs = self.call(model, x, *more)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        loss, y = sum((each - 0.3).square().mean() for each in outputs), outputs[0]
        for _ in range(order):
            y = torch.autograd.grad(y[..., 0].sum(), x, create_graph=True)[0]
            loss = loss + (y.square().sum(-1) - 1).square().mean()
        return [*outputs, *torch.autograd.grad(loss, list(self.model.parameters()))]


def entry(make):
    def seeded():
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # the old weight_norm, as they use it
            return make()

    ZOO[make.__name__] = seeded
    return make


def rand(*shape):
    return torch.randn(*shape)


def pairs(sizes):
    return list(itertools.pairwise(sizes))


def stack(sizes, act, last=None):
    layers = [m for a, b in pairs(sizes) for m in (nn.Linear(a, b), act())][:-1]
    return layers + ([last()] if last else [])
