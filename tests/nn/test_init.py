"""Starting weights: what each scheme promises, and that the deepest network learns."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.nn.init import SCHEMES, initialise


def chain(sizes, scheme, **options):
    linears = [nn.Linear(a, b, **options) for a, b in itertools.pairwise(sizes)]
    initialise(linears, scheme)
    return nn.Sequential(*[part for linear in linears for part in (linear, nn.ReLU())][:-1])


def test_default_keeps_what_linear_drew():
    linear = nn.Linear(3, 4)
    before, state = linear.weight.clone(), torch.get_rng_state()
    initialise([linear], "default")
    assert torch.equal(linear.weight, before) and torch.equal(torch.get_rng_state(), state)


def test_he_has_variance_two_over_fan_in_and_no_bias():
    model = chain([400, 300, 200], "he")
    assert model[0].weight.var().item() == pytest.approx(2 / 400, rel=0.03)
    assert model[2].weight.var().item() == pytest.approx(1 / 300, rel=0.03)
    assert not model[0].bias.any() and not model[2].bias.any()


@settings(max_examples=40)
@given(
    hidden=st.lists(st.integers(2, 20), min_size=1, max_size=8),
    inputs=st.integers(1, 9),
    bias=st.booleans(),
)
def test_looks_linear_starts_as_an_affine_map(hidden, inputs, bias):
    model = chain([inputs, *hidden, 3], "looks_linear", bias=bias, dtype=torch.float64)
    a, b = torch.randn(2, 16, inputs, dtype=torch.float64)
    torch.testing.assert_close(model(a) + model(b), 2 * model((a + b) / 2))
    assert not torch.equal(model(a), model(b))


@pytest.mark.parametrize("width", [16, 17])
def test_looks_linear_keeps_the_signal_through_64_layers(width):
    model, x = chain([2, *[width] * 64, 1], "looks_linear"), torch.rand(64, 2) * 2 - 1
    first, last = (model[:end](x)[:, :16].norm(dim=1) for end in (2, -1))
    torch.testing.assert_close(last, first, rtol=1e-4, atol=0)


def test_default_loses_the_signal_at_depth_32():
    x = torch.rand(64, 2) * 2 - 1
    assert chain([2, *[24] * 32, 1], "default")(x).std() < 1e-6


@pytest.mark.parametrize("scheme", ["he", "looks_linear"])
@pytest.mark.parametrize("sizes", [[3, 2], [3, 1, 1, 2], [1, 1, 8, 3, 1], [500, 7, 64, 5]])
def test_one_seed_gives_one_network_in_every_dtype(scheme, sizes):
    def weights(dtype):
        linears = [nn.Linear(a, b, dtype=dtype) for a, b in itertools.pairwise(sizes)]
        torch.manual_seed(1)
        initialise(linears, scheme)
        return torch.cat([p.flatten() for linear in linears for p in linear.parameters()])

    single = weights(torch.float32)
    assert single.isfinite().all() and torch.equal(weights(torch.bfloat16), single.bfloat16())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_meta_device_needs_no_values(scheme):
    model = fusedmlp.FusedMLP([2, 8, 8, 1], activation="sine", init=scheme, device="meta")
    assert model[0].weight.is_meta


def test_siren_draws_the_papers_ranges_and_keeps_the_signal():
    model = fusedmlp.FusedMLP([3, *[256] * 6, 64], activation=fusedmlp.Sine(30), init="siren")
    bounds = [1 / 3, *[math.sqrt(6 / 256) / 30] * 6]
    assert [layer.weight.abs().max().item() for layer in model[::2]] == pytest.approx(bounds, 0.01)
    with torch.no_grad():
        angles = 30 * model[:-2](torch.rand(512, 3) * 2 - 1)
    assert 0.1 < angles.var(0).mean() < 2


@pytest.mark.parametrize("activation", ["relu", None, fusedmlp.Sine(0)])
def test_siren_needs_a_sine(activation):
    with pytest.raises(InputError, match=r"fusedmlp\.Sine\(30\)"):
        fusedmlp.FusedMLP([2, 8, 1], activation=activation, init="siren")


@pytest.mark.parametrize("frequency", ["30", None, math.nan, torch.tensor(30.0)])
def test_a_frequency_is_a_finite_number(frequency):
    with pytest.raises(InputError, match="must be a finite number"):
        fusedmlp.Sine(frequency)


def test_an_unknown_scheme_lists_the_known_ones():
    with pytest.raises(InputError, match="default, he, looks_linear"):
        fusedmlp.FusedMLP([2, 8, 1], init="xavier")


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_64_narrow_layers_fit_the_exponential_in_1500_steps():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = fusedmlp.FusedMLP([2, *[17] * 64, 1], init="looks_linear", device=device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(1500):
        rate = 0.1 / 64 * min((step + 1) / 75, (1 + math.cos(math.pi * step / 1500)) / 2)
        optimizer.param_groups[0]["lr"] = rate
        x = (torch.rand(128, 2) * 2 - 1).to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).exp()).backward()
        optimizer.step()
    side = torch.linspace(-1, 1, 101, device=device)
    grid = torch.cartesian_prod(side, side)
    with torch.no_grad():
        assert (model(grid)[:, 0] - grid.sum(1).exp()).square().mean().sqrt() < 0.02
