"""Options of the pytest-benchmark suites: `pytest bench --device cuda --dtype float16`."""

from collections.abc import Callable
from dataclasses import replace

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from fusedmlp.errors import InputError
from fusedmlp.latency.agreement import Reference
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import dtype_name, resolve_device, resolve_dtype
from fusedmlp.latency.measure import rotating
from fusedmlp.latency.opponents import BUILDERS
from fusedmlp.latency.workload import build_workload
from fusedmlp.reports.bench_table import rows_label

_MOST_CPU_ROWS = 8_192


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    parser.addoption("--dtype", default="float32", help="float32, float16 or bfloat16")
    parser.addoption(
        "--all-rows", action="store_true", help=f"on the CPU, do not cap rows at {_MOST_CPU_ROWS}"
    )


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.option.device = resolve_device(config.getoption("--device"))
        config.option.dtype = dtype_name(resolve_dtype(config.getoption("--dtype")))
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    if config.option.device.type == "cuda":
        torch.cuda.set_device(config.option.device)


@pytest.fixture
def run_case(benchmark: BenchmarkFixture, pytestconfig: pytest.Config) -> Callable[..., None]:
    """Check one implementation of a case, as `fusedmlp bench` does, and hand it to the timer."""
    device, all_rows = pytestconfig.option.device, pytestconfig.option.all_rows

    def run(case: Case, implementation: str) -> None:
        on_gpu = device.type == "cuda"
        if not (on_gpu or all_rows):
            case = replace(case, rows=min(case.rows, _MOST_CPU_ROWS))
        workload = build_workload(case, device)
        with torch.set_grad_enabled(case.training):
            variant = BUILDERS[implementation](workload)
            assert Reference(workload, workload.model).disagreement(variant.steps[0]) is None
            call = rotating(variant)
            wait = torch.cuda.current_stream(device).synchronize if on_gpu else lambda: None
            benchmark.group = f"{case.source or case.sweep}, {rows_label(case.rows)}, {case.mode}"
            benchmark.extra_info.update(path=variant.path, parameters=case.parameters)
            benchmark(lambda: (call(), wait()))

    return run
