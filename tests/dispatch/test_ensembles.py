"""Ensembles through `functional.mlp`, and through a fused Sequential under vmap."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import func, nn

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.functional import mlp
from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.derivative_program import program_of
from fusedmlp.trust import race
from fusedmlp.trust.checking import check
from fusedmlp.trust.programs import offered
from tests.support import DEVICE, SMALL, assert_same, fused_copy, kernel_device, network, randn


def stack(sizes=SMALL, members=3):
    pairs = list(pairwise(sizes))
    weights = [nn.Parameter(randn(members, n, k) / k**0.5) for k, n in pairs]
    return weights, [nn.Parameter(randn(members, n)) for _, n in pairs]


def one_by_one(x, weights, biases, **options):
    inputs = [x] * len(weights[0]) if x.dim() == 2 else x
    own = zip(inputs, zip(*weights, strict=True), zip(*biases, strict=True), strict=True)
    with fusedmlp.backend("torch"):
        return torch.stack([mlp(*each, **options) for each in own])


def with_gradients(function, x, leaves, order=0):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = function(x)
    loss = (y + 0.3).square().sum()
    for _ in range(order):
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return [y.detach(), *torch.autograd.grad(loss, [x, *leaves])]


def assert_as_one_by_one(x, weights, biases, order=0, run=mlp, **options):
    runs = (partial(each, weights=weights, biases=biases, **options) for each in (run, one_by_one))
    assert_same(*(with_gradients(each, x, weights + biases, order) for each in runs))


@pytest.mark.parametrize("rows", [(70,), (3, 70), (3, 2, 5), (3, 1)], ids=str)
def test_one_launch_each_way(rows, strict):
    assert_as_one_by_one(randn(*rows, 5), *stack())
    assert strict == ["forward", "backward"]


def test_the_short_way_of_inference_serves_every_member(strict, unchecked):
    weights, biases = stack()
    with torch.no_grad():
        for x in randn(3, 3, 9, 5):
            assert_same(mlp(x, weights, biases), one_by_one(x, weights, biases))
    assert strict == ["forward"] * 3


def test_a_loss_on_derivatives_is_exact(kernels):
    assert_as_one_by_one(randn(3, 4, 5), *stack(), order=1)
    assert kernels == ["forward", "backward"]


def test_under_torch_compile(strict):
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
    assert_as_one_by_one(randn(4, 5), *stack(), run=compiled)
    assert strict == ["forward", "backward"]


@pytest.mark.parametrize(
    ("sizes", "members", "why"), [((5, 2049, 3), 2, "up to 2048"), (SMALL, 129, "128 members")]
)
def test_what_the_kernels_do_not_take(sizes, members, why, kernels):
    x, parameters = randn(4, 5), stack(sizes, members)
    assert_as_one_by_one(x, *parameters)
    assert not kernels and why in str(fusedmlp.explain(mlp, x, *parameters))


def test_without_kernels():
    weights, biases = stack()
    assert_as_one_by_one(randn(3, 2, 4, 5), weights, biases, activation=nn.Softsign())
    assert mlp(randn(0, 5), weights, biases).shape == (3, 0, 3)
    with torch.no_grad():  # so many rows that a plain chain would run in blocks
        x = randn(3, 2**15, 5)
        assert_same(mlp(x, weights, biases), one_by_one(x, weights, biases))


def test_shapes_that_make_no_ensemble():
    weights, biases = stack()
    for given in (
        (randn(6, 4, 5), weights, biases),
        (randn(5), weights, biases),
        (randn(4, 5), [weights[0], weights[1][:2]]),
        (randn(4, 5), weights, [each[0] for each in biases]),
        (randn(4, 5), [weights[0][:0]]),
    ):
        with pytest.raises(InputError, match="an ensemble"):
            mlp(*given)


def test_the_check_notices_one_wrong_member_and_the_race_takes_any_rows(monkeypatch):
    call = uniform_call(SMALL, torch.float32).of_members(3, transposed=True)
    program = program_of(call, offered(call, kernel_device(), 1)[0], kernel_device())
    program.load()
    assert check(program) is None
    assert max(race.times(4, [program]).latencies) < float("inf")
    forward = program.forward

    def mixed_up(x, parameters, **options):
        return forward(x, [*parameters[:-1], parameters[-1][[0, 1, 1]]], **options)

    monkeypatch.setattr(program, "forward", mixed_up)
    assert "the output" in check(program).message


@pytest.mark.audited
def test_the_audit_looks_at_every_member(kernels, unchecked):
    (weights, biases), x = stack(), randn(3, 8, 5)
    assert "plain fp32" not in str(fusedmlp.explain(mlp, x, weights, biases))
    weights, biases = stack()
    with torch.no_grad():  # in the last member, nothing reads a unit that drowns the others
        biases[0][2, 0], weights[1][2, :, 0] = 1e12, 1e-30
    with pytest.warns(UserWarning, match="plain fp32"):
        assert_same(mlp(x, weights, biases), one_by_one(x, weights, biases))


def under_vmap(model, parameters, x, in_dims=(0, None), **options):
    return func.vmap(partial(func.functional_call, model), in_dims, **options)(parameters, x)


def assert_as_eager_under_vmap(make, x, *, through=under_vmap, **options):
    model, (parameters, _) = make(), func.stack_module_state([make() for _ in range(3)])
    with torch.no_grad():
        for each in parameters.values():
            each += 0.1 * torch.randn_like(each)
    runs = (partial(through, each, parameters, **options) for each in (fused_copy(model), model))
    assert_same(*(with_gradients(each, x, list(parameters.values())) for each in runs))


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 5), None), ((3, 4, 5), 0), ((4, 3, 5), 1), ((5,), None), ((3, 5), 0)]
)
def test_vmap_over_stacked_parameters(shape, axis, strict):
    assert_as_eager_under_vmap(network, randn(*shape), in_dims=(0, axis))
    assert strict == ["forward", "backward"]


@pytest.mark.exhaustive
def test_wide_critics_as_td_mpc2_has_them(strict, unchecked):
    def critic():
        first = nn.Linear(5, 260), nn.Dropout(0.01), nn.LayerNorm(260), nn.Mish()
        return nn.Sequential(*first, *network((260, 20, 20, 3), nn.Mish)).to(DEVICE)

    assert_as_eager_under_vmap(critic, randn(6, 5), randomness="different")
    assert strict.count("layer_weight_gradient") == 2  # and the narrow layers are one kernel
    assert (strict.count("forward"), strict.count("backward")) == (1, 1)


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_vmap_with_dropout_and_norms(randomness, strict, unchecked):
    def critic():
        hidden = nn.Linear(5, 16), nn.Dropout(0.3), nn.LayerNorm(16), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(16, 1)).to(DEVICE)

    assert_as_eager_under_vmap(critic, randn(6, 5), randomness=randomness)
    assert strict == ["forward", "backward"]


def test_vmap_with_a_layer_that_the_members_share(strict):
    def partly(model, parameters, x):
        shared = {name: each[0] for name, each in parameters.items() if name[0] == "2"}
        axes = {name: None if name in shared else 0 for name in parameters}
        return under_vmap(model, parameters | shared, x, (axes, None))

    assert_as_eager_under_vmap(network, randn(4, 5), through=partly)
    assert strict == ["forward", "backward"]


def nested(model, parameters, x):
    return func.vmap(partial(under_vmap, model, parameters))(x)


def with_jvp(model, parameters, x):
    return func.jvp(partial(under_vmap, model, parameters), (x,), (x,))[1] + sum(
        each.sum() for each in parameters.values()
    )


def with_autocast(model, parameters, x):
    with torch.autocast(DEVICE, torch.float16):
        return under_vmap(model, parameters, x)


@pytest.mark.parametrize("through", [nested, with_jvp, with_autocast])
def test_other_uses_of_torch_func_keep_pytorchs_path(through, kernels):
    assert_as_eager_under_vmap(network, randn(4, 5), through=through)
    assert not kernels


def test_explain_under_vmap():
    parameters, _ = func.stack_module_state([network().cpu() for _ in range(3)])
    run = partial(under_vmap, fused_copy(network().cpu()), parameters)
    explained = fusedmlp.explain(run, torch.randn(4, 5), gpu="sm_90")
    assert (explained.fused_layers, explained.total_layers) == (3, 3)
    assert explained.chains[0].sizes == SMALL
