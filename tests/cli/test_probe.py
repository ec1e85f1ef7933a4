"""`fusedmlp probe`."""

import json

import numpy as np
import pandas as pd
import pytest

from fusedmlp.selection.datasets import BUILT_IN


def test_the_default_target_is_smooth(cli):
    result = cli("probe")
    assert result.status == 0
    for part in ("exp(x₁+x₂)", "tail ratio r_m", "1.4e-04", "Residual decay", "Verdict: smooth"):
        assert part in result.out


def test_json_of_a_file(cli, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, 500)
    pd.DataFrame({"x": x, "[red]drag": np.abs(x)}).to_csv(tmp_path / "a.csv")
    report = json.loads(cli("probe", tmp_path / "a.csv", "--target", "[red]DRAG", "--json").out)
    assert report["verdict"] == "rough" and report["data"]["inputs"] == 1
    (target,) = report["targets"]
    assert target["target"] == "[red]drag"
    assert target["decay"] == target["residuals"][12] / target["residuals"][6]


def test_help_names_every_built_in_target(cli):
    text = cli("probe", "--help").out
    assert all(name in text for name in BUILT_IN)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.csv"], "cannot read absent.csv"),
        (["."], "not a regular file"),
        (["--function", "nope"], "unknown function"),
        (["--target", "y"], "applies to a data file"),
        (["a.csv", "--function", "exp"], "not both"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, cause):
    result = cli("probe", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
