import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fusedmlp import Shape
from fusedmlp.errors import InputError
from fusedmlp.shapes.tally import percent


@pytest.mark.parametrize(
    ("sizes", "parameters"),
    [
        ([40, 1024, 1024, 250], 1_347_834),
        ([40, 1024, 512, 250], 695_034),
        ([40, 1024, 495, 250], 673_359),
        ([40, 391, 1024, 250], 673_689),
        ([40, 512, 1024, 250], 802_554),
        ([40, 512, 512, 250], 411_898),
        ([40, 1024, 1024, 1024, 250], 2_397_434),
        ([40, 1024, 128, 250], 205_434),
    ],
)
def test_reference_counts(sizes, parameters):
    assert Shape(sizes).parameters == parameters


@given(st.lists(st.integers(1, 12), min_size=2, max_size=7), st.booleans())
def test_counts_equal_those_of_a_real_module(sizes, bias):
    model = nn.Sequential(*(nn.Linear(a, b, bias) for a, b in itertools.pairwise(sizes)))
    shape = Shape(sizes, bias)
    per_layer = [sum(p.numel() for p in layer.parameters()) for layer in model]
    assert [layer.parameters for layer in shape.layers] == per_layer
    assert shape.parameters == sum(per_layer)
    assert shape.macs == shape.flops / 2 == sum(layer.weight.numel() for layer in model)
    assert shape.depth == len(model) - 1


def test_numpy_sizes_do_not_overflow():
    assert Shape(np.array([2**20, 2**20], dtype=np.int32), bias=False).parameters == 2**40


@pytest.mark.parametrize(
    "sizes",
    [[], [4], [4, 0], [4, -1], [4, 2.0], [4, True], [4, 10**16], "42", 7, itertools.repeat(1)],
)
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(InputError, match="sizes"):
        Shape(sizes)


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (0, "0%"),
        (1, "<0.1%"),
        (400, "0.4%"),
        (77_900, "78%"),
        (99_700, "99.7%"),
        (99_999, ">99.9%"),
        (100_000, "100%"),
        (100_001, ">100%"),
    ],
)
def test_a_share_reads_as_none_or_all_only_when_it_is(part, text):
    assert percent(part, 100_000) == text
