"""Layers for small functions to use, and the comparison of such a function with eager."""

import torch
from torch import nn

import fusedmlp
from tests.support import DEVICE, assert_same

torch.manual_seed(0)
a, b, c = (nn.Linear(*sizes, device=DEVICE) for sizes in ((5, 16), (16, 16), (16, 3)))
d, e = nn.Linear(16, 16, device=DEVICE), nn.Linear(16, 2, device=DEVICE)
gain = nn.Parameter(torch.tensor(1.5, device=DEVICE))
scale, shift = (nn.Parameter(torch.randn(16, device=DEVICE)) for _ in "ab")
LEAVES = [*nn.ModuleList([a, b, c, d, e]).parameters(), gain, scale, shift]


def outcome(function, x, leaves, order=0):
    """The outputs, and the gradients of a loss on them or on their derivatives."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    outputs = function(x)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    loss = sum((each.to(x.dtype) + 0.3).square().sum() for each in outputs)
    for _ in range(order):
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    if not loss.requires_grad:
        return outputs
    return [*outputs, *torch.autograd.grad(loss, [x, *leaves], allow_unused=True)]


def assert_same_outcome(got, expected, compare=assert_same):
    def kinds(tensors):
        return [None if each is None else (each.dtype, each.requires_grad) for each in tensors]

    assert kinds(got) == kinds(expected)
    compare(*([each for each in side if each is not None] for side in (got, expected)))


def assert_as_eager(function, compiled=None, *, x=None, leaves=LEAVES, order=0, **options):
    x = torch.randn(4, 5, device=DEVICE) if x is None else x
    compiled = compiled or fusedmlp.compile(function)
    got, expected = (outcome(each, x, leaves, order) for each in (compiled, function))
    assert_same_outcome(got, expected, **options)


def within(tolerance, noise=0):
    """Of each tensor's largest element. `noise` is for gradients whose true value is zero."""

    def compare(got, expected):
        for ours, theirs in zip(got, expected, strict=True):
            largest = float(theirs.detach().abs().max())
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * largest + noise)

    return compare
