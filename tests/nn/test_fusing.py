"""`fuse` on subclasses of Sequential, and what it says of the layers that it leaves."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import fusedmlp
from tests.support import DEVICE, assert_same, fused_copy, network, randn, results


class Joining(nn.Sequential):
    def forward(self, *parts):
        return super().forward(torch.cat(parts, -1)).unsqueeze(1)


@pytest.mark.parametrize("trust", [(), [Joining]])
def test_a_subclass_that_calls_super_keeps_its_behaviour(trust, strict):
    model, parts = nn.Sequential(Joining(*network()), nn.Flatten(0)), (randn(4, 2), randn(4, 3))
    with warnings.catch_warnings(action="error"):
        fused = fusedmlp.fuse(fused_copy(model, trust=trust))
    x = torch.cat(parts, -1)
    assert_same(results(fused, x), results(model, x))
    with torch.no_grad():
        assert_same(copy.deepcopy(fused)[0](*parts), model[0](*parts))
    assert strict == ["forward", "backward", "forward"]
    assert type(pickle.loads(pickle.dumps(fused))[0]) is Joining
    assert type(fusedmlp.unfuse(fused)[0]) is Joining


def subclass(*lines):
    names = {"nn": nn, "torch": torch}
    exec(
        "\n        ".join([f"class Own(nn.Sequential):\n    def forward{lines[0]}", *lines[1:]]),
        names,
    )
    return names["Own"]


LOOP = "for layer in self: x = layer(x)"
PLAIN = [
    ("(self, x):", "'Documented.'", LOOP, "return x"),
    ("(self, z):", "for layer in self._modules.values(): z = layer(z)", "return z"),
    ("(self, x):", "for i in range(len(self)): x = self[i](x)", "return x"),
    ("(self, x):", "for _, layer in enumerate(self.children()): x = layer(x)", "return x"),
    ("(self, x, depth=None):", "for layer in list(self)[:depth]: x = layer(x)", "return x"),
]
NOT_PLAIN = [
    ("(self, x):", LOOP, "return x.view(-1)"),
    ("(self, x):", LOOP, "return 2 * x"),
    ("(self, x):", LOOP, "return x if self.training else x.tanh()"),
    ("(self, x):", "for layer in self[:-1]: x = layer(x)", "return x"),
    ("(self, x):", "for i in range(5): x = self[i](x)", "return x"),
    ("(self, x):", "with torch.no_grad():", f"  {LOOP}", "return x"),
    ("(self, x):", "for layer in self: self.last = x = layer(x)", "return x"),
    ("(self, x):", LOOP, "try: return x + 1", "except TypeError: return x"),
    ("(self, x):", "return super(type(self), self).forward(x)"),
]


@torch.no_grad()
@pytest.mark.parametrize("lines", PLAIN, ids=range(len(PLAIN)))
def test_a_trusted_plain_loop_is_fused(lines, strict):
    kind = subclass(*lines)
    model, x = kind(*network()), randn(4, 5)
    with warnings.catch_warnings(action="error"):
        fused = fused_copy(model, trust=[kind])
    assert_same(fused(x), model(x))
    assert strict == ["forward"]
    if "depth" in lines[0]:
        assert_same(fused(x, depth=2), model(x, depth=2))


@pytest.mark.parametrize("lines", NOT_PLAIN, ids=range(len(NOT_PLAIN)))
def test_trust_in_any_other_forward_changes_nothing_and_warns(lines):
    kind = subclass(*lines)
    with pytest.warns(UserWarning, match="Own may be more than a plain loop.*compile") as caught:
        assert type(fusedmlp.fuse(kind(*network()), trust=[kind])) is kind
    assert len(caught) == 1


def test_children_skips_a_shared_activation_so_that_loop_is_not_plain():
    kind, shared = subclass(*PLAIN[3]), nn.ReLU()
    with pytest.warns(UserWarning, match="more than a plain loop"):
        assert type(fusedmlp.fuse(kind(*network(activation=lambda: shared)), trust=[kind])) is kind


def test_a_class_that_hides_a_child_from_its_loop_is_not_plain():
    class Headless(subclass(*PLAIN[2])):
        def __len__(self):
            return super().__len__() - 1

        def __getitem__(self, index):
            return list(self.children())[index]

    with pytest.warns(UserWarning, match="more than a plain loop"):
        assert type(fusedmlp.fuse(Headless(*network()), trust=[Headless])) is Headless


def normed(count):
    layers = [(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(count)]
    return nn.Sequential(*(each for pair in layers for each in pair)).to(DEVICE)


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (lambda: normed(3), "3 of 3 Linear layers stay unfused"),
        (lambda: network((5, 2049, 2049, 3)), "3 of 3 Linear layers stay unfused"),
        (lambda: nn.ModuleList([network(), normed(4)]), "^4 of 7 Linear layers stay unfused"),
        (nn.ReLU, "the model has no nn.Linear"),
    ],
)
def test_one_warning_counts_the_layers_that_stay_unfused(model, said):
    with pytest.warns(UserWarning, match=f"{said}.*fusedmlp.compile.*explain") as caught:
        fusedmlp.fuse(model())
    assert len(caught) == 1 and caught[0].filename == __file__


def test_no_warning_if_half_of_them_are_fused_or_will_be():
    with warnings.catch_warnings(action="error"):
        fusedmlp.fuse(nn.ModuleList([network(), normed(3)]))
        fusedmlp.fuse(nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(2)))
        fusedmlp.fuse(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
