from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedmlp.deployment.activations import Activations, activation_module
from fusedmlp.errors import InputError
from fusedmlp.selection.shrinking import refit as refitting
from fusedmlp.selection.shrinking.folding import PlainChain
from fusedmlp.selection.shrinking.original import Original
from fusedmlp.selection.shrinking.plans import (
    Budget,
    Plan,
    plans_meeting,
    plans_within,
    read_budget,
)
from fusedmlp.selection.shrinking.refit import refit
from fusedmlp.shapes.shape import Shape

SHAPE = Shape([40, 1024, 1024, 250])
ORIGINAL = Original(
    None, PlainChain(SHAPE, {}, Activations()), 40, 250, SHAPE.parameters, Activations()
)


@pytest.mark.parametrize(
    ("to", "budget"),
    [
        ("50%", Budget(673_917)),
        (0.5, Budget(673_917)),
        ("0.5x", Budget(673_917)),
        ("700k", Budget(700_000)),
        (700_000, Budget(700_000)),
        (7e5, Budget(700_000)),
        ("1M", Budget(1_000_000)),
        ("2MB", Budget(500_000)),
        ("2 MiB", Budget(524_288)),
        ("200us", Budget(latency_us=200)),
        ("200 µs", Budget(latency_us=200)),
        ("1.5ms", Budget(latency_us=1500)),
    ],
)
def test_budgets(to, budget):
    assert read_budget(to, ORIGINAL, 4) == budget


@pytest.mark.parametrize(
    ("to", "cause"),
    [
        ("half", "write a share"),
        ("0.5", "write a share"),
        ("0us", "write a share"),
        (None, "write a share"),
        ("100%", "already fits"),
        ("6MB", "already fits"),
        (50, "even 40-1-250 has 541"),
    ],
)
def test_budgets_that_cannot_be_met(to, cause):
    with pytest.raises(InputError, match=cause):
        read_budget(to, ORIGINAL, 4)


def test_every_kind_of_cut_is_tried():
    assert {plan.name: str(plan.shape) for plan in plans_within(SHAPE, 673_917)} == {
        "cut hidden 2": "40-1024-495-250",
        "cut hidden 1": "40-391-1024-250",
        "uniform": "40-687-687-250",
        "round widths": "40-672-672-250",
        "one layer fewer": "40-1024-250",
    }


@settings(max_examples=60)
@given(st.lists(st.integers(1, 12), min_size=3, max_size=7), st.booleans(), st.floats(0, 1))
def test_any_budget_has_plans_that_fit_it_and_can_be_refitted(sizes, bias, share):
    shape = Shape(sizes, bias)
    least = Shape([sizes[0], 1, sizes[-1]]).parameters
    if least >= shape.parameters:
        return
    budget = least + int(share * (shape.parameters - 1 - least))
    plans = plans_within(shape, budget)
    assert plans
    starts = refit(Activations().network(shape, "cpu"), torch.randn(8, sizes[0]), plans)
    for plan, weights in zip(plans, starts, strict=True):
        Activations().network(plan.shape, "cpu").load_state_dict(weights)
        assert sum(tensor.numel() for tensor in weights.values()) <= budget
        assert all(tensor.isfinite().all() for tensor in weights.values())


def test_a_latency_gets_the_largest_cuts_that_meet_it():
    def time(shapes):
        return {shape: 10 * shape.depth + shape.parameters / 1000 for shape in shapes}

    timer = SimpleNamespace(shapes=time, beside=lambda shape: time([SHAPE, shape]).values())
    times = time([plan.shape for plan in plans_meeting(ORIGINAL, 500, timer)])
    assert 350 < max(times.values()) <= 500
    assert {shape.depth for shape in times} == {1, 2}
    with pytest.raises(InputError, match=r"already fits 2 ms: a call takes 1\.37 ms"):
        plans_meeting(ORIGINAL, 2000, timer)
    with pytest.raises(InputError, match="nothing fits 5 µs: even 40-1-250"):
        plans_meeting(ORIGINAL, 5, timer)


@pytest.mark.parametrize("name", ["relu", "tanh"])
@torch.no_grad()
def test_a_network_whose_units_are_doubled_is_halved_without_loss(name):
    activations, half = Activations(name, "sigmoid"), Shape([4, 8, 8, 3])
    original = activations.network(Shape([4, 16, 16, 3]), "cpu")
    for linear in original[:4:2]:
        linear.weight[8:], linear.bias[8:] = linear.weight[:8], linear.bias[:8]
    small = activations.network(half, "cpu")
    small.load_state_dict(refit(original, torch.randn(2000, 4), [Plan("", half, (1, 2))])[0])
    x = torch.randn(100, 4)
    assert (small(x) - original(x)).norm() < 0.01 * (original(x) - original(x).mean(dim=0)).norm()


@torch.no_grad()
def test_a_layer_that_is_linear_on_the_data_is_dropped_without_loss():
    original, fewer = Activations().network(Shape([4, 8, 8, 3]), "cpu"), Shape([4, 8, 3])
    original[2].bias += 10
    small = Activations().network(fewer, "cpu")
    small.load_state_dict(refit(original, torch.randn(2000, 4), [Plan("", fewer, (1,))])[0])
    x = torch.randn(100, 4)
    assert (small(x) - original(x)).norm() < 0.01 * (original(x) - original(x).mean(dim=0)).norm()


@torch.no_grad()
def test_a_very_wide_layer_is_refitted_with_no_matrix_of_its_width_squared(monkeypatch):
    monkeypatch.setattr(refitting, "_LEAST_VALUES", 2**18)
    activations, half = Activations("tanh"), Shape([2, 1500, 1])
    original, small = (activations.network(s, "cpu") for s in (Shape([2, 3000, 1]), half))
    largest = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        (start,) = refit(original, torch.randn(2000, 2), [Plan("", half, (1,))])
    assert 2**17 < max(largest) <= 2**18
    small.load_state_dict(start)
    x = torch.randn(100, 2)
    assert (small(x) - original(x)).norm() < 0.03 * (original(x) - original(x).mean()).norm()


def test_activations_with_a_constant():
    assert activation_module("leaky_relu:0.2").negative_slope == 0.2
    assert activation_module("GELU:tanh").approximate == "tanh"
    for text in ("relu:2", "elu:nan", "gelu:1", "softplus:"):
        with pytest.raises(InputError, match="cannot read the activation"):
            activation_module(text)
