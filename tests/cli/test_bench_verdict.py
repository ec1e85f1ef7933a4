"""What the command says about made-up timings."""

from dataclasses import replace

import pytest

from fusedmlp.latency.cases import Case
from fusedmlp.latency.sweeps import uniform
from fusedmlp.reports.bench_verdict import verdict
from fusedmlp.wording import duration


def result(width, depth, median, implementation="fused", sweep="parameters", rows=1):
    spread = {"p25_us": 0.95 * median, "p75_us": 1.05 * median, "p99_us": 2 * median}
    case = Case(uniform(2, width, depth, 1), rows, sweep=sweep)
    return case.result(implementation, median_us=median, **spread)


def test_the_winner_is_named_for_each_row_count_fused_and_eager():
    results = [
        *(result(500, 1, 20), result(20, 4, 10)),
        *(result(500, 1, 10, "eager"), result(20, 4, 80, "eager")),
        *(result(500, 1, 100, rows=64), result(20, 4, 103, rows=64)),
        Case(uniform(2, 9, 9, 1), 1, sweep="parameters").result("fused", error="out of memory"),
    ]
    assert list(verdict(results)) == [
        "Equal parameters:",
        "  1 row, fused: 2-20×4-1 is fastest at 10 µs; 2-500-1 takes 2.00× that.",
        "  1 row, eager: 2-500-1 is fastest at 10 µs; 2-20×4-1 takes 8.00× that.",
        "  64 rows, fused: 2-500-1 is fastest at 100 µs, level with 2-20×4-1.",
        "Fused runs at 2.00× the speed of eager (geometric mean).",
        "  Best: 8.00×, for 2-20×4-1 at 1 row.",
        "  Worst: 0.50×, for 2-500-1 at 1 row.",
    ]


@pytest.mark.parametrize(
    ("median", "standing"),
    [
        (40, "ranks 3 of 3 at 40 µs; 2-500-1 would save 30 µs (75%)"),
        (10.2, "ranks 2 of 3 at 10.2 µs, level with the fastest; 2-500-1 would save nothing clear"),
        (8, "ranks 1 of 3 at 8 µs; no other shape would save time"),
    ],
)
def test_the_given_shape_is_ranked_among_those_that_do_its_job(median, standing):
    own = result(30, 2, median, sweep="shapes")
    other_job = replace(own, sizes=(3, 30, 1))
    family = [result(500, 1, 10), result(30, 2, 1), result(20, 4, 20), result(500, 1, 1, rows=9)]
    lines = list(verdict([own, other_job, *family]))
    assert lines[-2:] == ["Your 2-30-30-1, among those shapes:", f"  1 row, fused: {standing}."]


@pytest.mark.parametrize(
    ("power", "word"), [(0, "flat"), (0.5, "sublinear"), (1, "linear"), (2, "superlinear")]
)
def test_growth_is_read_from_the_larger_sizes(power, word):
    latency = {size: max(size, 16) ** power for size in (2, 4, 8, 16, 32, 64)}
    by_depth = [result(64, size, value, sweep="depth") for size, value in latency.items()]
    by_width = [result(size, 4, value, sweep="width") for size, value in latency.items()]
    assert list(verdict(by_depth + by_width))[1::2] == [
        f"  1 row, fused: latency is {word} in {size} from 16 to 64 (power {power:.2f})."
        for size in ("depth", "width")
    ]


def test_with_baselines_fused_is_also_held_against_the_fastest_opponent():
    medians = {"fused": 10, "frozen": 2, "eager": 40, "compile": 20, "eager-graph": 5}
    assert list(verdict([result(64, 4, us, name) for name, us in medians.items()])) == [
        "Fused runs at 4.00× the speed of eager.",
        "Fused runs at 0.50× the speed of the fastest opponent.",
    ]


def test_one_size_shows_no_growth():
    assert not list(verdict([result(64, 4, 10, sweep="depth")]))


def test_durations_keep_three_digits_across_units():
    found = [duration(value) for value in (0.5, 9.996, 999.4, 999.6, 12_345, 2.5e6)]
    assert found == ["0.5 µs", "10 µs", "999 µs", "1 ms", "12.3 ms", "2.5 s"]


@pytest.mark.parametrize(
    ("path", "median", "said"),
    [("torch", 8, "without the Python"), ("cpu-blocked", 8, "cache"), ("torch", 10, None)],
)
def test_a_gain_without_a_kernel_is_explained(path, median, said):
    fused, eager = result(20, 4, median), result(20, 4, 10, "eager")
    _, *reasons = verdict([replace(fused, path=path), replace(eager, path="torch")])
    assert [said in reason for reason in reasons] == [True] * bool(said)
