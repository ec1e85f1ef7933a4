"""The default networks of public projects, which the benchmark also runs."""

import pytest
import torch
from torch import nn

import fusedmlp
from fusedmlp.latency.sweeps import real_cases
from tests.nn.test_structure import Loop
from tests.support import DEVICE, KERNEL_PATH, assert_same, fused_copy, randn, results

CASES = {case.source: case for case in real_cases("float32", "training")}


@pytest.mark.parametrize("source", CASES)
def test_results_and_path(source, kernels, unchecked):
    case = CASES[source]
    options = {"activation": case.activation, "output_activation": case.output_activation}
    layers = [*fusedmlp.FusedMLP(case.shape, init="he", **options)]
    layers += [nn.LayerNorm(case.shape.sizes[-1])] * case.layer_norm
    model = (Loop if source.startswith("rsl_rl") else nn.Sequential)(*layers).to(DEVICE)
    fused, x, dy = (
        fused_copy(model, trust=[Loop]),
        randn(3, case.shape.sizes[0]),
        randn(3, case.shape.sizes[-1]),
    )
    assert_same(results(fused, x, dy), results(model, x, dy))
    if max(case.shape.sizes[1:-1]) > 64:
        assert kernels.count("layer_weight_gradient") == len(case.shape.sizes) - 1
    else:
        assert kernels.count("forward") == kernels.count("backward") == 1
    with torch.no_grad(), torch.autocast(DEVICE, torch.half):
        assert fusedmlp.explain(fused, x).path == KERNEL_PATH
