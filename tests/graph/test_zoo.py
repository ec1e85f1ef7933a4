"""The zoo's networks: how much of each is fused, and that each gives eager's results."""

import pytest

import fusedmlp
from tests.graph.support import within
from tests.support import DEVICE, ROOT
from tests.zoo import ZOO
from tests.zoo.coverage import coverage_of, table

exhaustive = pytest.mark.exhaustive
newest = [exhaustive, pytest.mark.newest_only]
QUICK = ("deepxde_fnn", "e3nn_radial", "sb3_ppo")
MOSTLY_FUSED = [
    *("nerf_pytorch", "siren", "deepxde_fnn", "e3nn_radial", "rsl_rl", "torchrl_mlp", "sb3_ppo"),
    *("sb3_sac", "cleanrl_ppo", "meshgraphnet", "torchdiffeq", "pyg_gin", "dlrm", "bro_actor"),
    *("torchani_2x", "pina_modified_mlp", "pina_piratenet", "fno_channel_mlp", "gaussians_4d"),
    *("zuko_nsf", "physicsnemo_fc", "deepsdf", "rtdl_mlp", "tabm"),
]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=newest) for name in ZOO]
)
def test_results(name, kernels, unchecked):
    case = ZOO[name]()
    expected = {order: case.step(case.model.to(DEVICE), order) for order in sorted({0, case.order})}
    compiled = fusedmlp.compile(case.model, inplace=case.inplace)
    compare = within(1e-4, noise=1e-7 * (name in ("pyg_mlp", "pointnet", "onet_decoder")))
    for order in expected:  # the noise is where BatchNorm cancels a bias
        compare(case.step(compiled, order), expected[order])
    trained = {"forward", "backward"} <= set(kernels) or "layer_weight_gradient" in kernels
    assert name not in MOSTLY_FUSED or trained
    if name in ("deepxde_fnn", "e3nn_radial"):
        assert kernels.count("derivative") == 1 + 2 * case.order


@exhaustive
def test_the_table_in_the_docs():
    coverages = {name: coverage_of(name) for name in sorted(ZOO)}
    for name, coverage in coverages.items():
        assert coverage.layers == ZOO[name]().linears
        assert name not in MOSTLY_FUSED or 3 * coverage.left_to_torch <= coverage.products
    assert table(coverages) in (ROOT / "tests/zoo/coverage.md").read_text()
    totals = map(sum, zip(*(each.cells()[:3] for each in coverages.values()), strict=True))
    sentence = "Of their {} layers, `fuse` fuses {} and `compile` {}.".format(*totals)
    assert sentence in (ROOT / "docs/reference/compile.md").read_text()
