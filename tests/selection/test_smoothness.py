"""The probe's reference values, and the cases where it must say that it cannot tell."""

import numpy as np
import pytest

from fusedmlp.data.loading import load_data
from fusedmlp.errors import InputError
from fusedmlp.selection.datasets import BUILT_IN, sample_function
from fusedmlp.selection.study.smoothness import probe_smoothness

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (2000, 2))
EXP = np.exp(X.sum(axis=1))


def probe(x, y):
    return probe_smoothness(load_data((x, y), task="regression"))


def test_reference_values_for_the_exponential():
    (result,) = probe(X, EXP).targets
    assert result.verdict == "smooth"
    assert result.tail_ratios[6] == pytest.approx(1.4e-4, rel=0.1)
    assert result.residuals[12] == pytest.approx(8e-11, rel=0.2)
    assert result.decay == pytest.approx(6e-7, rel=0.2)


def test_residuals_match_a_direct_least_squares_fit():
    y = np.abs(X[:, 0])
    powers = np.stack([X[:, 0] ** a * X[:, 1] ** b for a in range(5) for b in range(5 - a)], 1)
    squares = np.linalg.lstsq(powers, y, rcond=None)[1][0]
    expected = np.sqrt(squares / (2000 - 15)) / y.std(ddof=1)
    assert probe(X, y).targets[0].residuals[4] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("y", "verdict"),
    [
        (np.sin(8 * X[:, 0]) * np.cos(8 * X[:, 1]), "unresolved"),
        (EXP + 0.01 * EXP.std() * RANDOM.normal(size=2000), "noise floor"),
        (np.abs(X[:, 0]), "rough"),
        (X[:, 0] > 0.2, "rough"),
    ],
)
def test_verdicts(y, verdict):
    assert probe(X, y).verdict == verdict


def test_units_offsets_and_a_constant_column_change_no_residual():
    y = np.abs(X[:, 0])
    moved = probe(np.c_[X * 50 + 1e5, np.ones(2000)], 3 * y + 100)
    assert moved.targets[0].residuals == pytest.approx(probe(X, y).targets[0].residuals)


@pytest.mark.parametrize(
    ("x", "why"),
    [
        (X[:200], "200 samples are too few"),
        (X[:25], "25 samples are too few"),
        (RANDOM.normal(size=(2000, 2)), "Gaussian"),
        (RANDOM.uniform(-1, 1, (2000, 5)), "too many to fit"),
        (RANDOM.uniform(-1, 1, (2000, 8)), "8 inputs are too many"),
        (np.c_[X[:, 0], np.round(X[:, 1])], "few distinct values"),
        (np.ones((100, 2)), "constant"),
    ],
)
def test_it_says_when_it_cannot_tell(x, why):
    result = probe(x, np.abs(x[:, 0]))
    assert result.verdict == "cannot tell" and why in result.reason


def test_labels_and_constants_have_no_smoothness():
    assert "class labels" in probe_smoothness(load_data((X, X[:, 0] > 0))).reason
    assert probe(X, np.ones(2000)).verdict == probe(X, EXP * 1e-200).verdict == "cannot tell"


def test_one_rough_target_makes_the_whole_rough():
    result = probe(X, np.c_[EXP, np.abs(X[:, 0])])
    assert [one.verdict for one in result.targets] == ["smooth", "rough"]
    assert result.verdict == "rough" and "'y1'" in result.reason


def test_the_built_in_targets_are_what_they_claim():
    verdicts = [probe_smoothness(sample_function(name)).verdict for name in BUILT_IN]
    assert verdicts == ["smooth"] * 4 + ["unresolved", "rough"]


@pytest.mark.parametrize(("name", "factor"), [("poisson-2d", -2 * np.pi**2), ("laplace-3d", 0)])
def test_the_pde_solutions_solve_their_equations(name, factor):
    target, step = BUILT_IN[name], 1e-4
    x = np.random.default_rng(1).uniform(-1, 1, (50, target.inputs))
    u = target.compute(*x.T)
    laplacian = sum(
        target.compute(*(x + shift).T) - 2 * u + target.compute(*(x - shift).T)
        for shift in step * np.eye(target.inputs)
    )
    assert laplacian / step**2 == pytest.approx(factor * u, abs=1e-5)


def test_a_function_is_tested_on_a_grid_over_its_domain():
    data = sample_function(lambda x: x[:, 0] * x[:, 1], 2, domain=[(0, 1), (5, 7)])
    grid = data.x[data.split.test]
    assert np.unique(grid[:, 1]) == pytest.approx(np.linspace(5, 7, 100))
    assert np.array_equal(data.y[:, 0], data.x.prod(axis=1))


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        ("expo", None, "use one of exp, sin-exp"),
        (np.sin, None, "how many inputs"),
        (np.sum, 2, "must return real numbers of shape"),
        (lambda x: np.where(x > 0, np.inf, 0), 1, "not finite at"),
        (lambda x: x * 1e300, 1, "too large at"),
    ],
)
def test_unusable_functions(function, inputs, message):
    with pytest.raises(InputError, match=message):
        sample_function(function, inputs)
