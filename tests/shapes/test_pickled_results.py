"""What the counting functions returned in a release still loads."""

import pickle
from pathlib import Path

from fusedmlp import shapes


def test_results_that_a_release_pickled():
    stored = pickle.loads((Path(__file__).parent / "samples/results-8959dfd.pickle").read_bytes())
    shape = shapes.parse_shape("4-8-8-2")
    assert stored == [
        shapes.published_model("deepseek-v3").model,
        shapes.published_model("gpt2"),
        shapes.plan_cut(shape, 70),
        shapes.plan_growth(shape, 200),
        shapes.equal_parameter_family(100, 2, 1, [1, 2]),
    ]
