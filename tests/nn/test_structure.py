"""A fused model is still the user's model."""

import copy
import functools
import io
import pickle
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedmlp
from fusedmlp import FusedMLP
from tests.support import (
    DEVICE,
    SMALL,
    assert_equal,
    assert_same,
    fused_copy,
    network,
    randn,
    results,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*weight_norm.*is deprecated", "ignore:fuse found no chain"
)


def test_state_and_parameters_are_untouched(tmp_path, strict):
    model = network()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    optimizer = torch.optim.SGD(parameters, 0.1)
    assert fusedmlp.fuse(model) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    before = model[0].weight.clone()
    model(randn(4, 5)).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before) and list(model.state_dict()) == keys

    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    plain = network()
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    FusedMLP(SMALL).load_state_dict(plain.state_dict())
    assert_equal(plain.state_dict(), model.state_dict())
    assert strict == ["forward", "backward"]


def test_a_seed_gives_sequentials_weights():
    torch.manual_seed(3)
    plain = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 2))
    torch.manual_seed(3)
    assert_equal(FusedMLP([5, 7, 2]).state_dict(), plain.state_dict())


def test_fusedmlps_options():
    model = FusedMLP(
        [2, 3, 4, 5],
        activation=nn.Softplus(beta=100),
        output_activation="Sigmoid",
        bias=False,
        dtype=torch.half,
    )
    assert [type(each) for each in model][1::2] == [nn.Softplus, nn.Softplus, nn.Sigmoid]
    assert model[3].beta == 100 and model[1] is not model[3]
    assert model[0].bias is None and model[0].weight.dtype == torch.half


@pytest.mark.parametrize(
    "options",
    [
        {"sizes": [4]},
        {"sizes": [4, 0]},
        {"activation": "swish?"},
        {"activation": torch.relu},
        {"init": "x"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError):
        FusedMLP(**{"sizes": [4, 4, 4], **options})


@pytest.mark.parametrize(
    "make", [lambda: FusedMLP(SMALL, device=DEVICE), lambda: fused_copy(network())]
)
@torch.no_grad()
def test_sequentials_methods(make, strict):
    model, x = make(), randn(4, 5)
    model(x)
    model.apply(lambda each: isinstance(each, nn.Linear) and nn.init.normal_(each.weight) is None)
    assert type(model[:3]) is type(model)
    assert_same(model[2:](model[:2](x)), nn.Sequential(*model)(x))
    model.append(nn.Tanh())
    assert_same(model(input=x), nn.Sequential(*model)(x))
    model[1] = nn.SiLU()
    assert_same(model(x), nn.Sequential(*model)(x))
    del model[3]
    assert_same(model(x), nn.Sequential(*model)(x))
    assert strict == ["forward"] * 6


class Tagged(nn.Sequential):
    def __init__(self, tag, *modules):
        super().__init__(*modules)
        self.tag = tag


@pytest.mark.parametrize("kind", [nn.Sequential, Tagged, FusedMLP])
@torch.no_grad()
def test_copies_and_pickles(kind, strict):
    made = {nn.Sequential: network, Tagged: lambda: Tagged("a", *network())}
    model = fusedmlp.fuse(made.get(kind, lambda: FusedMLP(SMALL, device=DEVICE))())
    x = randn(4, 5)
    y, twin = model(x), copy.deepcopy(model)
    twin[-1].bias += 1
    assert_same([twin(x), copy.copy(model)(x)], [y + 1, y])
    assert strict == ["forward"] * 3

    stored = pickle.dumps(model, protocol=2)
    assert stored.count(b"cfusedmlp") == stored.count(b"cfusedmlp\nFusedMLP") == (kind is FusedMLP)
    torch.save(model, buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert type(loaded) is kind and getattr(loaded, "tag", "a") == "a"
    assert_same(loaded(x), y)


def test_unfuse(kernels):
    model = nn.ModuleList([Tagged("a", *network()), FusedMLP(SMALL, device=DEVICE)])
    fusedmlp.fuse(fusedmlp.fuse(model))
    assert isinstance(model[0], Tagged) and model[0].tag == "a"
    assert fusedmlp.unfuse(model) is model
    assert [type(each) for each in model] == [Tagged, nn.Sequential]
    assert all(each(randn(4, 5)).shape == (4, 3) for each in model) and not kernels


def linear(inputs=16, outputs=16, **options):
    return nn.Linear(inputs, outputs, device=DEVICE, **options)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Clipped(nn.ReLU):
    def forward(self, x):
        return x.clamp(0, 0.1)


def tied():
    shared, relu = linear(), nn.ReLU(inplace=True)
    return [shared, relu, shared, relu, shared]


# Each with the number of forward launches that it takes.
MODELS = {
    "nested": (
        lambda: [nn.Sequential(linear(), nn.ReLU()), nn.Sequential(nn.Sequential(linear()))],
        1,
    ),
    "tied, one activation": (tied, 1),
    "idle layers": (
        lambda: [linear(), nn.Identity(), nn.Dropout(0), nn.ReLU(), nn.Dropout().eval(), linear()],
        1,
    ),
    "activations at both ends": (lambda: [nn.ReLU(), linear(), nn.ReLU(), linear(), nn.ReLU()], 1),
    "some biases": (lambda: [linear(bias=False), nn.ReLU(), linear()], 1),
    "two activations": (lambda: [linear(), nn.ReLU(), nn.Tanh(), linear()], 2),
    "norms": (
        lambda: [
            linear(),
            nn.ReLU(),
            nn.LayerNorm(16),
            linear(),
            nn.ReLU(),
            nn.BatchNorm1d(16),
            linear(),
        ],
        2,
    ),
    "subclasses": (lambda: [linear(), Clipped(), Doubled(16, 16), linear()], 2),
    "wide": (
        lambda: [
            linear(),
            nn.ReLU(),
            linear(),
            linear(16, 300),
            nn.ReLU(),
            linear(300, 300),
            linear(300),
            linear(),
            linear(),
        ],
        2,
    ),
    "too wide an input": (
        lambda: [linear(16, 1025), nn.ReLU(), linear(1025), nn.ReLU(), linear(), linear()],
        1,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_chains_are_found(name, kernels, unchecked):
    make, count = MODELS[name]
    model, x, dy = nn.Sequential(*make()).to(DEVICE), randn(8, 16), randn(8, 16)
    assert_same(results(fused_copy(model), x, dy), results(model, x, dy))
    assert kernels.count("forward") == kernels.count("backward") == count


@torch.no_grad()
def test_dropout_follows_the_mode(strict):
    model = nn.Sequential(linear(), nn.ReLU(), nn.Dropout(), linear())
    fused, x, counts = fused_copy(model), randn(8, 16), []
    for training in (False, True, False):
        outputs = []
        for each in (fused, model):
            torch.manual_seed(1)
            outputs.append(each.train(training)(x))
        assert_same(*outputs)
        counts.append(len(strict))
    assert counts == [1, 2, 3]


def halve(module, inputs, output):
    return output / 2


LATER = {
    "forward hook": lambda m: m[1][0].register_forward_hook(halve),
    "hook on an activation": lambda m: m[1][1].register_forward_hook(halve),
    "hook on a nested Sequential": lambda m: m[1].register_forward_hook(halve),
    "pre-hook": lambda m: m[1][0].register_forward_pre_hook(lambda _, given: given[0] + 1),
    "backward hook": lambda m: m[1][0].register_full_backward_hook(lambda _, g, __: (g[0] * 3,)),
    "backward pre-hook": lambda m: m[1][0].register_full_backward_pre_hook(
        lambda _, g: (g[0] * 3,)
    ),
    "tensor hook": lambda m: m[1][0].weight.register_hook(lambda g: g * 3),
    "instance forward": lambda m: setattr(m[1][1], "forward", torch.sin),
    "old weight_norm": lambda m: nn.utils.weight_norm(m[1][0]).weight_g.data.mul_(2),
    "parametrization": lambda m: parametrizations.weight_norm(
        m[1][0]
    ).parametrizations.weight.original0.data.mul_(2),
    "pruning": lambda m: prune.l1_unstructured(m[1][0], "weight", 0.5),
    "constant": lambda m: setattr(m[1][1], "negative_slope", 0.5),
    "nested append": lambda m: m[1].append(nn.Tanh()),
}


@pytest.mark.parametrize("change", LATER)
def test_changes_after_fuse_are_honoured(change, kernels):
    model = nn.Sequential(linear(), nn.Sequential(linear(), nn.LeakyReLU()), linear())
    fused, x = fused_copy(model), randn(8, 16)
    before = results(fused, x)
    LATER[change](model), LATER[change](fused)
    for _ in range(2):
        after = results(fused, x)
        assert_same(after, results(model, x))
    assert any(
        a.shape != b.shape or not torch.allclose(a, b, atol=1e-3)
        for a, b in zip(after, before, strict=False)
    )
    assert kernels.count("backward") >= 3


@torch.no_grad()
def test_a_removed_hook_lets_the_chain_fuse_again(kernels):
    model, x = network(), randn(4, 5)
    with model[2].register_forward_hook(halve):
        fusedmlp.fuse(model)(x)
        assert "hooks" in str(fusedmlp.explain(model, x))
        with fusedmlp.backend("triton", strict=True), pytest.raises(RuntimeError, match="hooks"):
            model(x)
    kernels.clear()
    model(x)
    assert kernels == ["forward"]


@torch.no_grad()
def test_global_hooks_see_every_module(kernels):
    model, seen = fused_copy(network()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(randn(4, 5))
    assert seen == [*model, model] and not kernels


@torch.no_grad()
def test_a_lazy_layer_fuses_once_it_has_run(kernels):
    model = fusedmlp.fuse(
        nn.Sequential(nn.LazyLinear(16, device=DEVICE), nn.ReLU(), nn.LazyLinear(16, device=DEVICE))
    )
    x = randn(4, 16)
    first = model(x)
    assert not kernels
    assert_same(model(x), first)
    assert kernels == ["forward"]


@torch.no_grad()
def test_a_model_also_held_in_a_list(strict):
    owner = nn.Module()
    owner.critic = network()
    owner.critics = [owner.critic]
    fusedmlp.fuse(owner).critics[0](randn(4, 5))
    assert strict == ["forward"]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Loop(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


@torch.no_grad()
def test_an_unknown_forward_is_never_overridden(kernels):
    model, x = nn.Sequential(linear(), Residual(linear(), nn.ReLU(), linear())), randn(4, 16)
    fused = fused_copy(model)
    assert type(fused[1]).forward is Residual.forward
    assert_same(fused(x), model(x))
    assert kernels == ["forward"] * 2  # it calls super().forward


@torch.no_grad()
def test_trust(strict):
    model, x = Loop(*network()), randn(4, 5)
    with pytest.warns(UserWarning, match="Loop is a plain loop, pass it as trust="):
        fused_copy(model)
    fused = fused_copy(model, trust=[Loop])
    assert_same(fused(x=x), model(x))
    assert strict == ["forward"] and type(fusedmlp.unfuse(fused)) is Loop
    with pytest.raises(TypeError, match=r"subclasses of nn\.Sequential"):
        fusedmlp.fuse(model, trust=[nn.Linear])


@torch.no_grad()
def test_a_subclass_of_fusedmlp(strict):
    class Scaled(FusedMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    inner, x = Scaled(SMALL, device=DEVICE), randn(4, 5)
    with warnings.catch_warnings(action="error"):
        model = fusedmlp.fuse(nn.Sequential(linear(5, 5), inner))
    y = model(x)
    assert_same(y, fusedmlp.unfuse(model)(x))
    assert_same(y, 2 * nn.Sequential(model[0], *inner)(x))
    assert strict == ["forward"] * 2 and type(inner) is Scaled


def test_a_model_with_no_chain_gets_a_pointer():
    with pytest.warns(UserWarning, match=r"functional\.mlp"):
        fusedmlp.fuse(nn.ModuleList([linear(), linear()]))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        fusedmlp.fuse([linear()])


PATCHES = {
    "Linear.forward": (nn.Linear, "forward"),
    "Linear.__call__": (nn.Linear, "__call__"),
    "ReLU.__call__": (nn.ReLU, "__call__"),
    "F.linear": (nn.functional, "linear"),
    "F.relu": (nn.functional, "relu"),
    "F.dropout": (nn.functional, "dropout"),
    "torch.tanh": (torch, "tanh"),
}


@pytest.mark.parametrize("name", PATCHES)
@torch.no_grad()
def test_patched_code_is_honoured(name, kernels, unchecked, monkeypatch):
    model = nn.Sequential(linear(), nn.ReLU(), nn.Dropout(0), linear(), nn.Tanh())
    fused, x, real = fused_copy(model), randn(4, 16), getattr(*PATCHES[name])
    before = fused(x)
    assert kernels == ["forward"]

    @functools.wraps(real)
    def doubled(*arguments, **options):
        return 2 * real(*arguments, **options)

    monkeypatch.setattr(*PATCHES[name], doubled)
    assert_same([fused(x), fused(x), fused_copy(model)(x)], [model(x)] * 3)
    assert not torch.allclose(model(x), before)
    assert "linear" not in name.lower() or kernels == ["forward"]


def test_quantisations_own_sequentials_keep_their_class():
    pair = torch.ao.nn.intrinsic.LinearReLU(linear(), nn.ReLU())
    assert type(fusedmlp.fuse(nn.Sequential(pair, linear()))[0]) is torch.ao.nn.intrinsic.LinearReLU


@pytest.mark.parametrize("name", ["tied, one activation", "some biases", "nested"])
@torch.no_grad()
def test_a_chain_is_planned_once(name, strict, monkeypatch):
    model, x = nn.Sequential(*MODELS[name][0]()), randn(4, 16)
    fused = fused_copy(model)
    fused(x)
    monkeypatch.setattr("fusedmlp.dispatch.site.make_plan", None)
    assert_same(fused(x), model(x))
    assert strict == ["forward"] * 2
