from fractions import Fraction

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from fusedmlp import Shape
from fusedmlp.errors import InputError
from fusedmlp.shapes import plan_cut, plan_growth
from fusedmlp.shapes.resizing import MAX_OPTIONS

REFERENCE = Shape([40, 1024, 1024, 250])
shapes = st.builds(Shape, st.lists(st.integers(1, 20), min_size=3, max_size=6), st.booleans())


def with_hidden(shape, hidden):
    return Shape([shape.sizes[0], *hidden, shape.sizes[-1]], shape.bias)


def single_changes(shape, budget):
    """For each hidden width, try every value: (new / old, shape) of the widest that fits."""
    found = []
    for place, old in enumerate(hidden := shape.sizes[1:-1]):
        best, width = None, 1
        while (
            trial := with_hidden(shape, [*hidden[:place], width, *hidden[place + 1 :]])
        ).parameters <= budget:
            best, width = (Fraction(width, old), trial), width + 1
        found += [best] if best else []
    return found


def best_scaling(shape, budget):
    hidden = shape.sizes[1:-1]
    best = None
    for factor in sorted({Fraction(k, w) for w in hidden for k in range(3 * w + 1)}):
        trial = with_hidden(shape, [max(int(width * factor), 1) for width in hidden])
        if trial.parameters > budget:
            return best
        best = trial
    return None


def test_reference_cut():
    plan = plan_cut(REFERENCE, 673_917)
    assert [option.sizes[1:3] for option in plan.options] == [(1024, 495), (391, 1024)]
    assert [option.sizes[1:3] for option in plan.rounded] == [(1024, 512), (1024, 448)]
    assert plan.proportional.shape == Shape([40, 512, 512, 250])
    assert plan.uniform.shape == Shape([40, 687, 687, 250])
    assert plan.bottleneck(plan.options[0]) is None


@given(shapes, st.data())
def test_cuts_equal_brute_force(shape, data):
    smallest = with_hidden(shape, [1] * shape.depth).parameters
    assume(smallest < shape.parameters)
    budget = shape.parameters - data.draw(st.integers(1, shape.parameters - smallest))
    plan, expected = plan_cut(shape, budget), single_changes(shape, budget)
    assert plan.single == bool(expected)
    assert plan.uniform.shape == best_scaling(shape, budget)
    assert all(option.parameters <= budget for option in plan.options)
    if expected:
        kept = {option: ratio for ratio, option in expected}
        assert set(plan.options) == set(kept)
        assert [kept[option] for option in plan.options] == sorted(kept.values(), reverse=True)
    else:
        assert plan.options[0] == plan.uniform.shape


@given(shapes, st.integers(0, 100))
def test_growth_equals_brute_force(shape, extra_percent):
    budget = shape.parameters * (100 + extra_percent) // 100
    plan = plan_growth(shape, budget)
    wider = {option for ratio, option in single_changes(shape, budget) if ratio > 1}
    deeper = with_hidden(shape, [*shape.sizes[1:-1], shape.sizes[-2]])
    assert set(plan.options) == wider | ({deeper} if deeper.parameters <= budget else set())
    if expected := best_scaling(shape, budget):
        assert plan.uniform.shape == expected


def test_only_a_width_that_the_cut_narrows_is_its_bottleneck():
    plan = plan_cut(REFERENCE, 205_434)
    assert plan.options == (Shape([40, 1024, 128, 250]),)
    assert plan.bottleneck(plan.options[0]) == 128
    autoencoder = plan_cut(Shape([100, 400, 8, 100]), 30_000)
    assert autoencoder.bottleneck(autoencoder.options[0]) is None


def test_a_cut_of_several_widths_also_comes_without_a_bottleneck():
    plan = plan_cut(Shape([784, 512, 512, 512, 512, 32, 20]), 120_000)
    assert not plan.single
    assert [plan.bottleneck(option) for option in plan.options] == [6, None]


@pytest.mark.parametrize(
    ("width", "rounded"),
    [(391, [384]), (512, []), (1010, [896]), (5, [8]), (3, []), (20, [16]), (63, [64, 56])],
)
def test_a_round_width_is_the_nearest_that_is_still_a_cut(width, rounded):
    plan = plan_cut(Shape([4, 1024, 1]), Shape([4, width, 1]).parameters)
    assert [option.sizes[1] for option in plan.rounded] == rounded


@pytest.mark.parametrize(("bias", "width"), [(True, 67), (False, 68)])
def test_a_linear_model_grows_a_hidden_layer(bias, width):
    assert plan_growth(Shape([40, 250], bias), 19_750).options == (Shape([40, width, 250], bias),)


def test_the_deepest_shape_gets_a_bounded_answer():
    deepest = Shape([2, *[64] * 10_000, 1])
    assert len(plan_cut(deepest, deepest.parameters - 1).options) == MAX_OPTIONS
    assert plan_growth(deepest, deepest.parameters).deeper is None


@pytest.mark.parametrize(
    ("shape", "budget", "cause"),
    [
        (REFERENCE, 542, "543 or more"),
        (REFERENCE, 2_000_000, "already fits"),
        (Shape([40, 250]), 100, "no hidden width"),
    ],
)
def test_impossible_cuts(shape, budget, cause):
    with pytest.raises(InputError, match=cause):
        plan_cut(shape, budget)
