"""Candidates, limits and the pick, with scores and latencies that the tests supply."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedmlp
from fusedmlp.deployment.activations import Activations
from fusedmlp.errors import InputError
from fusedmlp.selection.candidates import Space
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.scoring import costs
from fusedmlp.selection.settings import Limits, parse_bytes, parse_latency, parse_seconds
from fusedmlp.shapes.family import DEFAULT_DEPTHS


def select(evaluate=None, **options):
    return fusedmlp.select(evaluate=evaluate, **{"inputs": 2, "outputs": 1, **options})


def by_name(selection):
    return {str(one.shape): one for one in selection.candidates}


def test_candidates_hold_exact_widths_friendly_widths_and_smaller_budgets():
    names = set(by_name(select(lambda shape: 0)))
    exact = {"2-4999-1", "2-138-138-1", "2-80×4-1", "2-52×8-1", "2-35×16-1", "2-24×32-1"}
    assert names >= {*exact, "2-17×64-1", "2-128-128-1", "2-48×8-1", "2-64-64-1", "2-16-1"}


@settings(max_examples=50)
@given(
    budget=st.integers(3_000, 10**6),
    inputs=st.integers(1, 20),
    min_width=st.integers(1, 40),
    depths=st.sets(st.sampled_from(DEFAULT_DEPTHS)),
)
def test_every_candidate_is_within_the_space(budget, inputs, min_width, depths):
    depths = tuple(sorted({1, *depths}))
    space = Space(params=budget, depths=depths, min_width=min_width, ends=(inputs, 3))
    shapes = space.candidates(budget)
    assert len(set(shapes)) == len(shapes) > 0
    for shape in shapes:
        assert shape.parameters <= budget and shape.depth in space.depths
        assert min(shape.sizes[1:-1]) >= min_width


@pytest.mark.parametrize("depth", [1, 8, 64])
def test_the_score_decides_between_shallow_and_deep(depth):
    choice = select(lambda shape: shape.parameters * (shape.depth == depth)).choice
    assert choice.shape.depth == depth and choice.parameters > 19_000


def test_the_fastest_within_the_seed_spread_of_the_best_is_taken():
    scores = {
        "2-17×64-1": [0.90, 0.93, 0.94],  # the best: 0.93, with a spread of 0.04
        "2-80×4-1": [0.92] * 3,
        "2-64-64-1": [0.90] * 3,
        "2-16-1": [0.1, 0.88, 0.99],  # its own wide spread must not let it in
    }
    selection = select(lambda shape: scores.get(str(shape), [0.5] * 3))
    table = by_name(selection)
    assert selection.choice.sizes == (2, 64, 64, 1) and "2-17×64-1" in selection.reason
    assert [table[name].status for name in scores] == ["slower", "slower", "chosen", "worse"]
    assert {name for name, one in table.items() if one.pareto} == set(scores)
    assert select(lambda s: scores.get(str(s), 0.5), min_score=0.91).choice.shape.depth == 4


@pytest.mark.parametrize(
    ("limit", "field", "most", "word"),
    [
        ({"max_latency": "100us"}, "median_us", 100, "median latency"),
        ({"max_p99": 1e-4}, "p99_us", 100, "p99 latency"),
        ({"max_memory": "100kB"}, "memory_bytes", 100_000, "memory"),
    ],
)
def test_only_what_fits_is_scored(limit, field, most, word):
    scored = []
    selection = select(lambda shape: scored.append(shape) or shape.parameters, **limit)
    assert 0 < len(scored) < len(selection.candidates)
    for one in selection.candidates:
        assert (one.shape in scored) == (getattr(one, field) <= most)
        assert one.shape in scored or one.reason.startswith(word)


def test_nothing_fits_names_the_nearest_miss():
    with pytest.raises(InputError, match=r"nearest miss is 2-16-1.*20\.5 µs.*limit of 5 µs"):
        select(max_latency="5us")
    with pytest.raises(InputError, match="nearest miss is 2-16-1"):
        select(lambda shape: 0, max_latency="5us")
    with pytest.raises(InputError, match=r"nearest miss is 2-17×64-1, whose score 64 misses.* 65"):
        select(lambda shape: shape.depth - (shape.sizes[1] == 16), min_score=65)


def test_failing_candidates_are_reported_and_the_rest_go_on():
    def evaluate(shape):
        if shape.depth == 32:
            raise MemoryError("too deep")
        return math.nan if shape.depth == 64 else shape.depth

    selection = select(evaluate)
    assert selection.choice.shape.depth == 16
    assert "diverged" in by_name(selection)["2-17×64-1"].reason
    assert "too deep" in by_name(selection)["2-24×32-1"].reason
    with pytest.raises(ZeroDivisionError):
        select(lambda shape: 1 / 0)
    with pytest.raises(InputError, match="no candidate has a result"):
        select(lambda shape: math.inf)


def test_without_data_it_takes_the_largest_that_fits(tmp_path):
    selection = select(params="20k", max_latency="150us", out=tmp_path)
    fitting = [one for one in selection.candidates if one.median_us <= 150]
    assert selection.choice.parameters == max(one.parameters for one in fitting) < 19_000
    assert "quality was not measured" in selection.reason
    assert selection.model is None and [p.name for p in tmp_path.iterdir()] == ["report.json"]


def test_without_a_budget_the_limits_alone_bound_the_size():
    assert 200_000 < select(max_latency="5ms").choice.parameters < 670_000


def test_a_shape_that_cannot_fit_is_never_built(measured):
    assert select(max_memory="100MB").choice.parameters > 10**7
    assert max(4 * (shape.parameters + 512 * shape.sizes[1]) for shape in measured) <= 10**8


def test_a_large_shape_is_not_timed_when_a_narrower_one_is_too_slow(measured):
    narrow, wide = fusedmlp.Shape([2, 10**4, 1]), fusedmlp.Shape([2, 10**6, 1])
    known = {narrow: costs.Cost(median_us=900, p99_us=900)}
    conditions = costs.read_deployment(*[None] * 4), Limits(median_us=100), Deadline()
    ((_, cost),) = costs.measure_costs([wide], *conditions, Activations(), known)
    assert "2-10000-1 is already too slow" in cost.failure and not measured


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_latency": "200"}, "with its unit"),
        ({"max_latency": 200}, "with its unit"),
        ({"max_latency": "-1ms"}, "--max-latency"),
        ({"max_memory": "lots"}, "--max-memory"),
        ({"time_budget": math.nan}, "--time-budget"),
        ({"params": 10}, "smallest workable budget is 65"),
        ({"params": "1T"}, "at most 100,000,000"),
        ({"depths": []}, "--depths is empty"),
        ({"depths": [0]}, "--depths must be at least 1"),
        ({"shapes": "8-64-32-1"}, "as 2-64-32-1 does"),
        ({"shapes": "2-999-1", "params": 500}, "past the limit of 500"),
        ({"pick": "fastest"}, "needs a quality limit"),
        ({"runtime": "onnx", "dtype": "bf16"}, "takes no --dtype"),
        ({"seeds": 0}, "--seeds"),
        ({"outputs": None}, "both --inputs and --outputs"),
        ({"max_error": 0.1}, "needs data"),
        ({"function": "exp", "min_accuracy": "95%"}, "use --max-error"),
        ({"function": "exp", "outputs": 3}, "--outputs is 3"),
        ({"function": "exp", "ray": "somewhere"}, "--ray must be"),
        ({"evaluate": lambda shape: None}, "must return a score"),
        ({"progress": True}, "progress must be a function"),
        ({"dtype": "int8"}, "int8"),
        ({"data": 5}, "a path, a DataFrame or a pair"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        select(**options)


@pytest.mark.parametrize("text", ["200us", "200 µs", "200μs", "0.2ms", "2e-4s", "200000ns", 2e-4])
def test_latencies_as_people_type_them(text):
    assert parse_latency(text, "--max-latency") == 200


def test_other_quantities():
    assert [parse_seconds(text, "") for text in ("90", "1.5min", "0.025h", 90)] == [90] * 4
    assert [parse_bytes(text, "") for text in ("2MB", "2 MiB", 512)] == [2e6, 2**21, 512]
