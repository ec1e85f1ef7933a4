import json

import pytest

TASK = ("shapes", "--inputs", 2, "--outputs", 1)


def test_the_table(cli):
    out = cli(*TASK, "--params", "20k").out
    rows = [line.split() for line in out.splitlines() if line.startswith("2-")]
    assert len(rows) == 7
    assert rows[2] == ["2-80×4-1", "80", "4", "20", "19,761", "98.8%"]
    assert "*" not in out


def test_json_with_options(cli):
    options = ("--depths", "2,8,32", "--min-width", 32, "--multiple", 16, "--json")
    document = json.loads(cli(*TASK, "--params", "2e4", *options).out)
    assert [(shape["sizes"], shape["parameters"]) for shape in document["shapes"]] == [
        ([2, 128, 128, 1], 17_025),
        ([2, *[48] * 8, 1], 16_657),
    ]
    assert [rejected["depth"] for rejected in document["rejected"]] == [32]


def test_narrow_shapes_get_a_note_or_a_reason(cli):
    out = cli("shapes", "--inputs", 40, "--outputs", 1, "--params", "10k").out
    marked = [line.split()[1] for line in out.splitlines() if line.endswith("*")]
    assert marked == ["34", "23", "16"]
    assert "Under a width of 41" in out
    assert "Depth 64 is rejected: width 11 is under the minimum of 16" in out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "--params"),
        (["--params", "10"], "smallest workable budget is 65"),
        (["--params", "20k", "--depths", "0"], "zero"),
        (["--params", "20k", "--depths", "1e9"], "at most 10,000"),
    ],
)
def test_budgets_and_depths_that_cannot_work(cli, words, cause):
    outcome = cli(*TASK, *words)
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
