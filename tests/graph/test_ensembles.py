"""The spellings of an ensemble, through `compile`."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import func, nn
from torch.nn import functional as F

import fusedmlp
from fusedmlp.graph import compat
from tests.graph.support import assert_as_eager, within
from tests.support import DEVICE, network, randn

torch.manual_seed(0)
# Square and as many as the rows, so that a mistaken axis raises nothing.
u, v = (nn.Parameter(randn(4, 4, 4)) for _ in "uv")
p, q = (nn.Parameter(randn(4, 1, 4)) for _ in "pq")
vector, matrix = nn.Parameter(randn(4)), nn.Parameter(randn(4, 4))
LEAVES = [u, v, p, q, vector, matrix]
SHARED, OWN = (4, 4), (4, 4, 4)


def block(x):
    h = (x @ u + p).tanh()
    return (h + F.layer_norm(h @ v + vector, (4,), vector)) @ u.mT * 0.5 + q


FUSED = {
    "@": (OWN, lambda x: (x @ u + p).relu() @ v + q),
    "shared": (SHARED, lambda x: (x @ u + p).relu() @ v + q),
    "one for all": (SHARED, lambda x: (x[None] @ u + p).relu() @ v + q),
    "bmm": (OWN, lambda x: x.bmm(u.transpose(1, 2)).relu().bmm(v.permute(0, 2, 1))),
    "baddbmm": (OWN, lambda x: torch.baddbmm(q, torch.baddbmm(p, x, u.mT).relu(), v)),
    "einsum": (
        SHARED,
        lambda x: torch.einsum("ebi,eoi->ebo", torch.einsum("bi,eio->ebo", x, u).relu(), v) + q,
    ),
    ".T": (OWN, lambda x: (x @ u.T).relu() @ v.transpose(0, 1)),
    "a bias for each row": (OWN, lambda x: (x @ u + matrix).relu() @ v),
    "factors": (OWN, lambda x: ((x @ u).relu() * p + q) @ v),
    "dropout": (SHARED, lambda x: F.dropout((x @ u).relu(), 0.3) @ v),
    "block": (OWN, block),
}
PARTED = {
    "members second": lambda x: torch.einsum(
        "bei,eio->beo", torch.einsum("bei,eio->beo", x, u).relu(), v
    ),
    "a further axis": lambda x: (x.expand(4, 4, 4, 4) @ u).relu() @ v,
    "a shared layer": lambda x: (x @ matrix).relu() @ v,
    "other members": lambda x: (x[:1] @ u[:1]).relu() @ v,
}


@pytest.mark.parametrize("name", FUSED)
def test_spelling(name, strict, unchecked):
    shape, function = FUSED[name]
    assert_as_eager(function, x=randn(*shape), leaves=LEAVES)
    assert strict == ["forward", "backward"]


@pytest.mark.parametrize("name", FUSED)
def test_spelling_without_kernels(name, chains):
    shape, function = FUSED[name]
    with fusedmlp.backend("auto"):
        assert_as_eager(function, x=randn(*shape), leaves=LEAVES, order=1, compare=within(1e-4))
    assert [layers[0].members for layers in chains.layers] == [1]


@pytest.mark.parametrize("name", PARTED)
def test_what_is_no_chain_of_an_ensemble(name, chains):
    assert_as_eager(PARTED[name], x=randn(*OWN), leaves=LEAVES)
    assert not any(layers[0].members for layers in chains.layers)


def test_autocast(strict, unchecked):
    with torch.autocast(DEVICE, torch.float16):
        assert_as_eager(FUSED["baddbmm"][1], x=randn(*OWN), leaves=LEAVES, compare=within(4e-3))
    assert strict == ["forward", "backward"]


def test_explain():
    function = FUSED["shared"][1]
    explained = fusedmlp.explain(function, randn(*SHARED))
    assert explained.total_layers == 2 and "call fusedmlp.compile" in str(explained)
    with fusedmlp.backend("triton"):
        explained = fusedmlp.explain(fusedmlp.compile(function), randn(*SHARED))
    assert (explained.fused_layers, explained.total_layers) == (2, 2)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 16, device=DEVICE), nn.Linear(16, 1, device=DEVICE)

    def forward(self, x):
        return self.last(F.dropout(self.first(x), 0.3).relu_())


@pytest.mark.parametrize("make", [network, Critic])
def test_vmap_within_the_compiled_function(make, strict, unchecked):
    body, (parameters, _) = make(), func.stack_module_state([make() for _ in range(3)])

    def ensemble(x):
        def one(own):
            return func.functional_call(body, own, x)

        return torch.vmap(one, randomness="different")(parameters)

    assert_as_eager(ensemble, leaves=list(parameters.values()))
    assert strict == ["forward", "backward"]


@pytest.mark.parametrize("inplace", [False, True])
def test_vmap_around_the_compiled_module(inplace, strict, unchecked):
    body, (parameters, _) = Critic(), func.stack_module_state([Critic() for _ in range(3)])
    compiled = fusedmlp.compile(copy.deepcopy(body), inplace=inplace)

    def ensemble(model, x):
        one = partial(func.functional_call, model)
        return torch.vmap(one, (0, None), randomness="different")(parameters, x)

    runs = [partial(ensemble, each) for each in (body, compiled)]
    assert_as_eager(*runs, leaves=list(parameters.values()))
    assert strict == ["forward", "backward"]
    assert str(fusedmlp.explain(runs[1], randn(4, 5))).startswith("2 of 2 layers fused")
    assert_as_eager(body, compiled, leaves=[])  # an ordinary call has a graph of its own


def test_vmap_with_inductor_gives_eagers_results(kernels):
    body, (parameters, _) = network(), func.stack_module_state([network() for _ in range(3)])

    def ensemble(x):
        return torch.vmap(lambda own: func.functional_call(body, own, x))(parameters)

    with mock.patch.object(compat, "inductor", torch._dynamo.lookup_backend("aot_eager")):
        compiled = fusedmlp.compile(ensemble, inductor=True)
        assert_as_eager(ensemble, compiled, leaves=list(parameters.values()))
        assert not kernels
        function = FUSED["shared"][1]
        compiled = fusedmlp.compile(function, inductor=True)
        assert_as_eager(function, compiled, x=randn(*SHARED), leaves=LEAVES)
    assert kernels == ["forward", "backward"]
