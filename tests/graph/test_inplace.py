"""`compile(model, inplace=True)`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fusedmlp
from tests.graph.test_compile import Field
from tests.support import DEVICE, assert_equal, assert_same, network, randn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critics = Field(), nn.ModuleList(network((5, 8, 1)) for _ in "ab")
        self.spread = nn.Parameter(torch.tensor(-1.0, device=DEVICE))

    def forward(self, x):
        return self.actor(x) * self.spread


def loss(policy, x):
    return policy(x).sum() + policy.actor.act(x).sum() + policy.critics[1](x).sum()


USED = ["5-16-16-3", "5-16-16-3", "5-8-1"]


def test_aliases_submodules_and_an_earlier_optimizer(chains):
    plain, x = Policy(), randn(4, 5)
    policy = copy.deepcopy(plain)
    actor, optimizers = (
        policy.actor,
        [torch.optim.SGD(m.parameters(), 0.1) for m in (policy, plain)],
    )
    assert fusedmlp.compile(policy, inplace=True) is policy and policy.actor is actor
    for model, optimizer in zip((policy, plain), optimizers, strict=True):
        loss(model, x).backward()
        optimizer.step()
    assert chains == USED and list(policy.state_dict()) == list(plain.state_dict())
    assert_same(list(policy.parameters()), list(plain.parameters()))
    assert repr(policy) == repr(plain) and type(policy.actor.layers[0]) is nn.Linear


def test_a_copy_stays_fused_and_uses_its_own_weights(chains):
    plain, x = Policy(), randn(4, 5)
    policy = fusedmlp.compile(copy.deepcopy(plain), inplace=True)
    target = copy.deepcopy(policy)
    nn.init.zeros_(policy.actor.layers[0].weight)
    assert_same(loss(target, x), loss(plain, x))
    assert chains == USED


def test_a_pickle_needs_no_fusedmlp(chains):
    policy, file = fusedmlp.compile(Policy(), inplace=True), io.BytesIO()
    loss(policy, randn(4, 5))
    assert b"fusedmlp" not in pickle.dumps(policy)
    torch.save(policy, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert (type(loaded), type(loaded.actor)) == (Policy, Field)
    assert_equal(loaded.state_dict(), policy.state_dict())


@pytest.mark.parametrize("before", [lambda m: m, fusedmlp.fuse, fusedmlp.compile])
@pytest.mark.filterwarnings("ignore:.*stay unfused")
def test_unfuse_undoes_it(before, chains):
    policy, x = Policy(), randn(4, 5)
    kinds, names = [type(each) for each in policy.modules()], set(vars(policy.critics[1]))
    expected = loss(policy, x)
    for _ in "ab":
        fusedmlp.compile(before(policy), inplace=True)
    assert_same(loss(policy, x), expected)
    assert fusedmlp.unfuse(policy) is policy
    assert_equal(loss(policy, x), expected)
    assert [type(each) for each in policy.modules()] == kinds and chains == USED
    assert set(vars(policy.critics[1])) == names


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("through_original", [False, True])
def test_a_parametrization_that_comes_and_goes(inplace, through_original, chains):
    plain, x = Policy(), randn(4, 5)
    original = copy.deepcopy(plain)
    policy = fusedmlp.compile(original, inplace=inplace)
    policy(x)
    changed = (original if through_original else policy, plain)
    for each in changed:
        parametrize.register_parametrization(each, "spread", nn.Softplus())
    assert_same(policy(x), plain(x))
    assert_equal(policy.spread, plain.spread)
    for each in changed:
        parametrize.remove_parametrizations(each, "spread", leave_parametrized=False)
    assert_same(policy(x), plain(x))
    assert chains == ["5-16-16-3"] * 3


def test_only_a_module_can_change_in_place():
    with pytest.raises(TypeError, match=r"takes an nn\.Module, not method"):
        fusedmlp.compile(Field().act, inplace=True)


@pytest.mark.parametrize("wrap", [fusedmlp.fuse, lambda m: fusedmlp.compile(m, inplace=True)])
def test_state_on_the_class_is_still_shared(wrap):
    class Counted(nn.Sequential):
        count = 0

    for model in [wrap(Counted(*network())) for _ in "ab"]:
        assert type(model) is not Counted
        type(model).count += 1
    assert Counted.count == 2
    del type(model).count
    assert not hasattr(Counted, "count")
