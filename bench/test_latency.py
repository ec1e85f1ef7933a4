"""Fused against eager: wide and deep at equal parameters, depth, width, and real networks."""

from collections.abc import Callable

import pytest

from bench.targets import default_cases
from fusedmlp.latency.cases import Case
from fusedmlp.latency.records import FIRST_ORDER_MODES
from fusedmlp.latency.sweeps import DEFAULT_ROWS, real_cases

pytestmark = [
    pytest.mark.benchmark(max_time=0.2),
    pytest.mark.parametrize("implementation", ["fused", "eager"]),
]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """The cases depend on --device and --dtype."""
    device, dtype = metafunc.config.option.device, metafunc.config.option.dtype
    if metafunc.function is test_real_networks:
        cases = [case for mode in FIRST_ORDER_MODES for case in real_cases(dtype, mode)]
    else:
        cases = default_cases(dtype, DEFAULT_ROWS[device.type])
    names = [f"{case.source or case.sweep}-{case.shape}-{case.rows}-{case.mode}" for case in cases]
    metafunc.parametrize("case", cases, ids=[n.replace("×", "x").replace(" ", "_") for n in names])


def test_sweeps(run_case: Callable[..., None], case: Case, implementation: str) -> None:
    run_case(case, implementation)


def test_real_networks(run_case: Callable[..., None], case: Case, implementation: str) -> None:
    run_case(case, implementation)
