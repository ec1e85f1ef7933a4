import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedmlp import Shape
from fusedmlp.errors import InputError
from fusedmlp.shapes.parsing import parse_count, parse_counts, parse_shape, parse_target


@pytest.mark.parametrize(
    "text",
    [
        "40-1024-1024-250",
        "40,1024,1024,250",
        "[40, 1024, 1024, 250]",
        "(40, 1024, 1024, 250,)",
        "40 1024 1024 250",
        " 40 -> 1024 -> 1024 -> 250\n",
        "40 → 1,024 → 1,024 → 250",
        "40–1024–1024–250",
        "40 - 1024 - 1024 - 250",
        "40-1024x2-250",
        "40-1024×2-250",
        "40, 1024 X 2, 250",
    ],
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text).sizes == (40, 1024, 1024, 250)


@given(st.lists(st.sampled_from([1, 4, 64, 250, 1024]), min_size=2, max_size=12))
def test_a_printed_shape_reads_back(sizes):
    assert parse_shape(str(Shape(sizes))) == Shape(sizes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("16x64", "ambiguous"),
        ("784x128x10", "ambiguous.*dashes"),
        ("40,1,024,250", "ambiguous"),
        ("40-1.024-250", "ambiguous"),
        ("40-4k-250", "plain digits"),
        ("40-0-250", "zero"),
        ("2-64x0-1", "zero"),
        ("40,-5,250", "negative"),
        ("-40-5", "negative"),
        ("40-10.5-2", "whole number"),
        ("2-64x1000000000-1", "limit of 10,000"),
        ("2-" + "9" * 5000 + "-1", "limits"),
        ("64x2-10", "only hidden layers"),
        ("40", "at least the inputs"),
        ("40-", "missing"),
        ("", "missing"),
        ("wide", "not a number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_shape_names_the_cause_and_a_valid_form(text, cause):
    with pytest.raises(InputError, match=f"{cause}.*such as"):
        parse_shape(text)


@pytest.mark.parametrize(
    "text", ["20000", "20,000", "20_000", "20 000", "20k", "20 K", "2e4", "0.02M", "20000.0"]
)
def test_budgets_as_people_type_them(text):
    assert parse_count(text) == 20_000


@pytest.mark.parametrize(
    ("text", "value"),
    [("1.35M", 1_350_000), ("8.03B", 8_030_000_000), ("2^18", 2**18), ("2¹⁸", 2**18)],
)
def test_budgets_are_exact(text, value):
    assert parse_count(text) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0", "zero"),
        ("-5k", "negative"),
        ("20.000", "ambiguous"),
        ("1,35M", "not a number"),
        ("1.5", "whole"),
        ("1e16", "limit"),
        ("1e999999999", "limits"),
        ("nan", "not a number"),
    ],
)
def test_a_bad_budget_names_the_cause_and_a_valid_form(text, cause):
    with pytest.raises(InputError, match=f"{cause}.*such as"):
        parse_count(text)


@pytest.mark.parametrize(
    ("text", "budget"), [("50%", 500), ("33.3 %", 333), ("0.5x", 500), ("2×", 2002), ("7k", 7000)]
)
def test_targets_round_down(text, budget):
    assert parse_target(text, 1001) == budget


@pytest.mark.parametrize("text", ["0%", "-50%", "0.5", "half", "%", "1e30%"])
def test_bad_targets(text):
    with pytest.raises(InputError, match="such as 50%"):
        parse_target(text, 1001)


def test_lists():
    assert parse_counts("[4, 1 2^4,1k]", "depths") == [4, 1, 16, 1000]
    for text in ("", "1,024", "1,0"):
        with pytest.raises(InputError, match="depths"):
            parse_counts(text, "depths")


@given(st.text("0123456789-,. x×>[]ek%^_²", max_size=14))
def test_any_text_gives_a_positive_result_or_an_input_error(text):
    with contextlib.suppress(InputError):
        assert min(parse_shape(text).sizes) > 0
    with contextlib.suppress(InputError):
        assert parse_target(text, 1000) > 0
