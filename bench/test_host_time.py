"""A fused call with the launch left out, against eager's whole call on the CPU."""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.host_time import CASES, host_variants
from bench.targets import COMPILED_HOST_ONLY, HOST_ONLY
from fusedmlp.latency.cases import Case
from fusedmlp.latency.measure import rotating


@pytest.mark.parametrize("implementation", [HOST_ONLY, COMPILED_HOST_ONLY, "eager"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case.shape).replace("×", "x"))
def test_host_time(benchmark: BenchmarkFixture, case: Case, implementation: str) -> None:
    if case.training and implementation == COMPILED_HOST_ONLY:
        pytest.skip("training is timed through the Sequential")
    benchmark.group = f"host time, {case.shape}"
    with host_variants(case) as variants:
        output = benchmark(rotating(variants[implementation]))
    output = output[0] if case.training else output
    assert output.shape == (case.rows, case.shape.sizes[-1])
