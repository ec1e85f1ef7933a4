"""Losses on a chain's derivatives run in kernels, and get eager's gradients."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import fusedmlp
from fusedmlp.dispatch.backend import settings
from fusedmlp.kernels.ops.higher_order import HigherOrder
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.program import Program
from fusedmlp.trust import race
from tests.support import DEVICE, assert_equal, assert_same, fused_copy, network, randn

PINN = (2, 12, 1)
slow = pytest.mark.exhaustive


def slope(y, x):
    return grad(y.sum(), x, create_graph=True)[0]


def eikonal(model, x):
    y = model(x).float()
    return y.square().mean() + (slope(y, x).norm(dim=-1) - 1).square().mean()


def burgers(model, x):
    u = model(x).float()
    first = slope(u, x)
    second = slope(first[..., 0], x)
    return (first[..., 1] + u[..., 0] * first[..., 0] - 0.1 * second[..., 0]).square().mean()


def transformed(model, x):
    """Here the upstream gradient and the directions depend on x too."""
    u = model(x.sin()).tanh() * x[:, :1]
    first = slope(u, x)
    return (slope(first[:, 0], x)[:, 0] + slope(first[:, 1], x)[:, 1]).square().mean()


def third_order(model, x):
    return slope(slope(slope(model(x), x)[:, 0], x)[:, 1], x).square().mean()


def meta_learning(model, x):
    inner = grad(eikonal(model, x), list(model.parameters()), create_graph=True)
    return sum(each.square().sum() for each in inner)


def gradients(loss, model, x):
    x = x.detach().requires_grad_()
    learned = [each for each in model.parameters() if each.requires_grad]
    return grad(loss(model, x), [x, *learned])


def assert_as_eager(loss, model, x):
    assert_same(gradients(loss, fused_copy(model), x), gradients(loss, model, x))


@pytest.fixture
def pulls(strict, unchecked, monkeypatch):
    """Each launch of the derivative kernel: its directions, and whether it was for parameters."""
    seen, launch = [], HigherOrder.__call__

    def counted(self, tensors, asked, *rest):
        seen.append((len(tensors) - 2, asked[-1]))
        return launch(self, tensors, asked, *rest)

    monkeypatch.setattr(HigherOrder, "__call__", counted)
    return seen


EIKONAL = [(0, False), (1, True), (0, True)]
BURGERS = [(0, False), (1, False), (2, True), (1, True), (0, True)]


@pytest.mark.parametrize(("loss", "expected"), [(eikonal, EIKONAL), (burgers, BURGERS)])
def test_a_step_is_all_kernels_and_repeats_bit_for_bit(loss, expected, pulls, strict):
    model, x = network(PINN, nn.Tanh), randn(2, 9, 2)
    fused = fused_copy(model)
    first = gradients(loss, fused, x)
    assert_same(first, gradients(loss, model, x))
    assert pulls == expected and strict == ["forward", *["derivative"] * len(expected)]
    assert_equal(gradients(loss, fused, x), first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
@pytest.mark.parametrize(("loss", "most"), [(eikonal, 8), (burgers, 12)])
def test_launches_do_not_grow_with_depth_or_width(loss, most, dtype, launches):
    """On a device that runs nothing: our kernels, and PyTorch's on the flat gradient."""
    computing = {"aten::sum", "aten::add", "aten::add_", "aten::copy_", "aten::mul", "aten::fill_"}

    def counts(sizes, rows=200):
        model = fused_copy(network(sizes, nn.Tanh)).to("cpu", dtype)
        x = torch.randn(rows, 2, dtype=dtype, requires_grad=True)
        with settings.changed(name="triton", cpu=replace(devices.absent(90), multiprocessors=132)):
            launches.clear()
            with profile(record_shapes=True) as seen:
                loss(model, x).backward()
        assert not [event for event in seen.events() if event.name.endswith(("mm", "linear"))]
        flat = [sum(each.numel() for each in model.parameters())]
        operators = [
            event
            for event in seen.events()
            if event.name in computing and getattr(event.cpu_parent, "name", "") not in computing
        ]
        ours = sum(event.input_shapes[0][-1:] == flat for event in operators)
        return len(launches) + ours, len(operators)

    first = counts((2, 20, 1))
    assert first == counts((2, *[20] * 8, 1))
    # Over 64, each layer has launches of its own. A workspace is filled by the fixture.
    wide = counts((2, *[64] * 8, 1))
    assert wide == counts((2, *[64] * 6, 1)) and wide[0] == first[0]
    assert first[0] == most - (dtype == torch.float32)  # which needs no cast
    sums = 2 if loss is eikonal else 3
    assert counts((2, 20, 1), rows=16)[0] == first[0] - sums  # one tile's sums are the gradients


ACTIVATIONS = [
    nn.ReLU,
    lambda: nn.LeakyReLU(0.2),
    lambda: nn.ELU(0.7),
    nn.Tanh,
    nn.Sigmoid,
    lambda: nn.Softplus(3, 4),
    nn.SiLU,
    nn.GELU,
    lambda: nn.GELU("tanh"),
    nn.Mish,
    lambda: fusedmlp.Sine(1.5),
    fusedmlp.Squareplus,
    fusedmlp.Exp,
    lambda: nn.CELU(0.7),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_three_derivatives_of_every_activation(activation, pulls):
    """Element by element, from the tails to exactly 0, where ReLU and ELU have conventions."""
    z = torch.tensor([-90, -30, -9, -3, -1, -0.3, 0, 1e-3, 0.4, 1.2, 2, 5, 19, 25, 100])
    model = nn.Sequential(nn.Linear(1, 1, False), activation()).to(DEVICE)
    nn.init.ones_(model[0].weight).requires_grad_(False)

    def derivatives(model, x):
        found = [model(x.requires_grad_())]
        for order in range(3):
            given = found[-1].sum() + 0 * x.square().square().sum()  # never a constant
            found += grad(given, x, create_graph=order < 2)
        return [each.float() for each in found]

    x = z[model[1](z).isfinite(), None].to(DEVICE)  # exp(100) is not
    got, exact = derivatives(fused_copy(model), x), derivatives(model.double(), x.double())
    exact[3] = exact[3].nan_to_num()  # autograd's own overflows in the tails of GELU's tanh form
    torch.testing.assert_close(got, exact, rtol=2e-6, atol=2e-6)
    assert pulls == [(0, False), (1, False), (2, False)]


def test_transformed_inputs_and_outputs(pulls):
    assert_as_eager(transformed, network(PINN, nn.SiLU), randn(7, 2))
    assert set(pulls) == set(BURGERS) and pulls.count((2, True)) == 2


def tied():
    shared = nn.Linear(2, 2, device=DEVICE)
    return nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), shared)


def partly_frozen():
    model = network((2, 9, 9, 9, 9, 1), nn.Tanh)
    for frozen in (model[0].weight, model[4].weight, model[4].bias, model[6].bias):
        frozen.requires_grad_(False)
    return model


def differing_constants():
    model = network((2, 9, 9, 9, 9, 1), nn.Softplus, nn.Softplus, bias=False)
    for beta, activation in enumerate(model[1::2], 1):
        activation.beta = beta
    return model


@pytest.mark.parametrize(
    "make",
    [
        tied,
        partly_frozen,
        differing_constants,
        pytest.param(lambda: network((70, 60, 60, 60, 9, 67), nn.ELU, nn.Sigmoid), marks=slow),
    ],
)
def test_structures(make, pulls):
    model = make()
    assert_as_eager(eikonal, model, randn(40, model[0].in_features))
    assert pulls == EIKONAL


def test_inputs_in_any_units(pulls):
    model, units = network((3, 40, 1), nn.Tanh), torch.tensor([1e-6, 1, 1e6], device=DEVICE)
    model[0].weight.data /= units

    def loss(model, x):
        return (slope(model(x), x) * units).square().mean() + model[-1].bias.sum()

    x = randn(7, 3) * units
    ours, eager = gradients(loss, fused_copy(model), x), gradients(loss, model, x)
    assert_same([ours[0] * units, ours[1] / units], [eager[0] * units, eager[1] / units])
    assert pulls == EIKONAL[:2]


def test_a_strided_input(pulls):
    assert_as_eager(eikonal, network(PINN, nn.Tanh), randn(5, 19).T[1:, 1::2])
    assert pulls == EIKONAL


def test_a_bias_that_no_derivative_depends_on_gets_no_gradient(pulls):
    model = network(PINN, nn.Tanh)
    fused, x = fused_copy(model), randn(7, 2, requires_grad=True)
    for each in (model, fused):
        slope(each(x), x).square().sum().backward()
    *ours, last = [each.grad for each in fused.parameters()]
    assert last is None and model[-1].bias.grad is None and pulls == EIKONAL[:2]
    assert_same(ours, [each.grad for each in model.parameters()][:-1])


def test_a_first_derivative_alone_computes_no_weight_gradient(strict, unchecked, monkeypatch):
    wanted, backward = [], Program.backward

    def noted(self, *arguments, **options):
        wanted.append(any(self.call.wanted))
        return backward(self, *arguments, **options)

    monkeypatch.setattr(Program, "backward", noted)
    model, x = network(), randn(4, 5, requires_grad=True)
    y = fused_copy(model)(x).sum()
    assert_same(grad(y, x, retain_graph=True), grad(model(x).sum(), x))
    y.backward(inputs=[x], retain_graph=True)
    y.backward()
    assert wanted == [False, False, True]


@pytest.mark.parametrize(
    ("loss", "make"),
    [
        (third_order, lambda: network(PINN, nn.Tanh)),
        (meta_learning, lambda: network(PINN, nn.Tanh)),
        (eikonal, lambda: network((2, 2049, 1), nn.Tanh)),
        (eikonal, lambda: nn.Sequential(*network((2, 8)), nn.LayerNorm(8), *network((8, 1)))),
    ],
)
def test_without_kernels_it_is_exact_and_later_steps_are_eagers(loss, make, launches, unchecked):
    model, x = make().to(DEVICE), randn(7, 2, requires_grad=True)
    fused = fused_copy(model)
    if loss is third_order:
        model[-1].bias.requires_grad_(False), fused[-1].bias.requires_grad_(False)
    with settings.changed(name="auto", racing=False, cpu=devices.INTERPRETER):
        expected = gradients(loss, model, x)
        assert_same(gradients(loss, fused, x), expected)
        assert launches[0].endswith("forward")
        launches.clear()
        assert_equal(gradients(loss, fused, x), expected)
        assert not launches and fusedmlp.explain(fused, x).path == "torch"


@pytest.mark.parametrize(
    "lost_at", [2, pytest.param(1, marks=slow), pytest.param(None, marks=slow)]
)
def test_the_race_is_of_the_whole_step(lost_at, launches, unchecked, monkeypatch):
    raced = []

    def timed(calls, *_):
        """Runs each once. The last is PyTorch's."""
        with profile() as seen:
            calls[0]()
        names = [event.name for event in seen.events()]
        order = names.count("Pulled")
        assert names.count("PulledBackward") >= order and not any("mm" in each for each in names)
        raced.append(order)
        calls[-1]()
        ours = 3.0 if order == lost_at else 1.0
        return [race_time(ours)] * (len(calls) - 1) + [race_time(2.0)]

    def race_time(microseconds):
        return type("Timing", (), {"median_us": microseconds})

    monkeypatch.setattr(race, "time_calls", timed)
    monkeypatch.setenv("FUSEDMLP_RACE_SECONDS", "1e-9")  # one entrant
    model, x = network((2, 8, 1), nn.Tanh), randn(7, 2, requires_grad=True)
    fused = fused_copy(model)
    with settings.changed(name="auto", cpu=devices.INTERPRETER):
        assert_same(gradients(burgers, fused, x), gradients(burgers, model, x))
        assert raced == [0, 1, 2][: (lost_at or 2) + 1]
        launches.clear()
        gradients(burgers, fused, x)
        assert len(launches) == (0 if lost_at else 6)
        said = str(fusedmlp.explain(fused, x))
    if lost_at:
        assert f"order {lost_at} are not fused: PyTorch won the race" in said
    else:
        assert "order 1 are fused" in said and "order 2 are fused" in said


@slow
def test_checkpointing_outlasts_a_change_of_path(launches, unchecked):
    model, x = network((2, 2049, 1), nn.Tanh), randn(7, 2)

    def loss(model, x):
        return eikonal(lambda x: checkpoint(model, x, use_reentrant=False), x)

    with settings.changed(name="auto", racing=False, cpu=devices.INTERPRETER):
        assert_as_eager(loss, model, x)
    assert launches[0].endswith("forward")


def test_dynamo_stays_out_of_the_last_pass(pulls):
    model, x = network(PINN, nn.Tanh), randn(7, 2, requires_grad=True)
    fused, graphs = fused_copy(model), []
    loss = burgers(fused, x)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compile(lambda: loss.backward(), backend=backend)()
    assert_same([each.grad for each in (x, *fused.parameters())], gradients(burgers, model, x))
    assert pulls == BURGERS and not graphs


def test_a_batched_hessian(pulls):
    model, x = network(PINN, nn.Tanh), randn(3, 2)

    def hessian(model):
        return torch.autograd.functional.hessian(lambda x: model(x).sum(), x, vectorize=True)

    assert_same(hessian(fused_copy(model)), hessian(model))
    assert pulls == [(0, False)]


@pytest.mark.parametrize("autocast", [pytest.param(False, marks=slow), True])
def test_half_precision_is_as_precise_as_eager(autocast, pulls):
    stored = torch.float32 if autocast else torch.half
    model, x = network(PINN, nn.Tanh, dtype=stored), randn(60, 2).to(stored)

    def loss(model, x):
        with torch.autocast(DEVICE, torch.half, enabled=autocast):
            return burgers(model, x)

    ours, eager = gradients(loss, fused_copy(model), x), gradients(loss, model, x)
    exact = gradients(burgers, copy.deepcopy(model).float(), x.float())
    assert [each.dtype for each in ours] == [each.dtype for each in eager] and pulls == BURGERS
    ours, eager, exact = (torch.cat([g.flatten() for g in each]) for each in (ours, eager, exact))
    assert (ours - exact).norm() < 2 * (eager - exact).norm()
