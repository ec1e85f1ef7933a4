"""Modules and comparisons that the tests of fusedmlp.tcnn share."""

import torch

import fusedmlp
from fusedmlp import tcnn
from tests.support import DEVICE

# One dense level and two hashed ones. Most tests use these, so that they share first-use checks.
GRID = {"otype": "HashGrid", "n_levels": 3, "log2_hashmap_size": 7, "base_resolution": 4}
SMOOTH = GRID | {"interpolation": "Smoothstep"}
NETWORK = {"n_neurons": 16, "n_hidden_layers": 1, "activation": "Softplus"}


def module(encoding=GRID, network=None, inputs=3, outputs=2, dtype=torch.float32):
    """Its table is as large as a trained one."""
    if network is None:
        made = tcnn.Encoding(inputs, encoding, dtype=dtype)
    elif encoding is None:
        made = tcnn.Network(inputs, outputs, network, dtype=dtype)
    else:
        made = tcnn.NetworkWithInputEncoding(inputs, outputs, encoding, network, dtype=dtype)
    made.params.data.uniform_(-0.5, 0.5)
    return made


def points(rows=40, inputs=3):
    return torch.rand(rows, inputs, device=DEVICE)


def derivatives(model, x, order=1):
    """The output, and the gradients of a loss on it and on its derivatives below `order`."""
    x = x.detach().requires_grad_()
    y = value = model(x)
    loss = _uneven(y)
    for _ in range(order - 1):
        (value,) = torch.autograd.grad(_uneven(value), x, create_graph=True)
        loss = loss + _uneven(value := value / 16)
    wanted = [x, *model.parameters()]
    return [y.detach(), *torch.autograd.grad(loss, wanted, materialize_grads=True)]


def _uneven(values):
    """With equal weights, the terms of sines and cosines would cancel."""
    weights = torch.arange(values.shape[1], device=values.device).cos()
    return (values * weights).square().sum() / 2


def by_torch(function, *arguments):
    with fusedmlp.backend("torch"):
        return function(*arguments)


def error(got, expected):
    return float((got.double() - expected).norm().detach() / expected.detach().double().norm())
