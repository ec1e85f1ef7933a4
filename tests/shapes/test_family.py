import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedmlp import Shape
from fusedmlp.errors import InputError
from fusedmlp.shapes.family import equal_parameter_family, widest


def test_reference_family():
    family = equal_parameter_family(20_000, 2, 1)
    assert [shape.sizes[1] for shape in family.shapes] == [4999, 138, 80, 52, 35, 24, 17]
    assert [shape.depth for shape in family.shapes] == [1, 2, 4, 8, 16, 32, 64]
    assert family.rejected == ()


@given(st.integers(1, 1500), st.integers(1, 20), st.integers(1, 20), st.integers(1, 9))
def test_widest_equals_brute_force(budget, inputs, outputs, depth):
    width = 0
    while Shape([inputs, *[width + 1] * depth, outputs]).parameters <= budget:
        width += 1
    assert widest(budget, inputs, outputs, depth) == width


def test_widest_is_exact_where_floats_are_not():
    exact = Shape([2, 30_000_001, 30_000_001, 1]).parameters
    assert widest(exact, 2, 1, 2) == 30_000_001
    assert widest(exact - 1, 2, 1, 2) == 30_000_000


def test_rejections_give_their_reason():
    family = equal_parameter_family(20_000, 2, 1, [10_000, 128, 32, 2], multiple=32)
    assert family.shapes == (Shape([2, 128, 128, 1]),)
    assert [(rejected.depth, rejected.reason) for rejected in family.rejected] == [
        (32, "width 24 rounds down to 0 as a multiple of 32, under the minimum of 16"),
        (128, "width 12 is under the minimum of 16"),
        (10_000, "even a width of 1 is over the budget"),
    ]


def test_too_small_a_budget_names_the_smallest_that_works():
    with pytest.raises(InputError, match="smallest workable budget is 65 "):
        equal_parameter_family(64, 2, 1)
    assert equal_parameter_family(65, 2, 1).shapes == (Shape([2, 16, 1]),)
