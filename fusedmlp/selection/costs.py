"""What each shape costs where it will be deployed, measured here or read from a profile."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusedmlp.errors import InputError
from fusedmlp.latency.cases import DEFAULT_SECONDS, Case, case_of, element_bytes
from fusedmlp.latency.environment import (
    describe_environment,
    dtype_name,
    resolve_device,
    resolve_dtype,
)
from fusedmlp.latency.measure import measure_shapes
from fusedmlp.latency.records import Environment, Result, read_run
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.settings import DEFAULT_ROWS, Limits, count, optional
from fusedmlp.selection.units import show_bytes, show_latency
from fusedmlp.shapes.shape import Shape

_P99_SECONDS = 1.0  # a tail needs more samples than a median
_LEAST_SECONDS = 0.01
_GROUP = 16
_HURRIED_GROUP = 3
_SECONDS_FOR_A_GROUP = 120  # on a GPU each shape may have to compile first


@dataclass(frozen=True)
class Cost:
    """One call at the deployed row count, or the `failure` that kept it from being measured."""

    median_us: float | None = None
    p99_us: float | None = None
    memory_bytes: int | None = None
    path: str | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Miss:
    """A limit that a shape breaks; `factor` is its value over the limit."""

    factor: float
    reason: str


@dataclass(frozen=True)
class Deployment:
    """`device` is where this process works; `environment` is where the latencies hold."""

    rows: int
    dtype: str
    device: torch.device
    environment: Environment
    profile: str | None = None
    recorded: Mapping[Shape, Cost] | None = None


def read_deployment(rows: Any, dtype: Any, device: Any, profile: Any) -> Deployment:
    rows = optional(count, rows, "--rows")
    dtype = None if dtype is None else dtype_name(resolve_dtype(dtype))
    device = resolve_device(device)
    if profile is None:
        return Deployment(
            rows or DEFAULT_ROWS, dtype or "float32", device, describe_environment(device)
        )
    run = read_run(profile)
    # The network that is shipped: fused inference, ReLU, no autocast, the kernels' own choice.
    results = [
        result
        for result in run.results
        if result.implementation == "fused"
        and result.configuration is None
        and case_of(result)
        == Case(result.shape, result.rows, result.dtype, source=result.source, sweep=result.sweep)
    ]
    if not results:
        raise InputError(f"the profile {profile} holds no fused inference of a ReLU network")
    dtype = _recorded([r.dtype for r in results], dtype, "float32", "--dtype", profile)
    results = [result for result in results if result.dtype == dtype]
    rows = _recorded([r.rows for r in results], rows, DEFAULT_ROWS, "--rows", profile)
    recorded = {result.shape: _cost(result) for result in results if result.rows == rows}
    return Deployment(rows, dtype, device, run.environment, os.fspath(profile), recorded)


def _recorded(values: Sequence[Any], asked: Any, default: Any, flag: str, profile: Any) -> Any:
    have = sorted(set(values))
    value = asked or (have[0] if len(have) == 1 else default)
    if value not in have:
        raise InputError(
            f"the profile {profile} has no latencies for {flag} {value}; "
            f"it has {flag} {' or '.join(map(str, have))}"
        )
    return value


def measure_costs(
    shapes: Sequence[Shape], deployment: Deployment, limits: Limits, deadline: Deadline
) -> Iterator[tuple[Shape, Cost]]:
    """In the order given, until the deadline. The first group is measured whatever the time."""
    if deployment.recorded is not None:
        absent = Cost(failure="the profile has no latency for it")
        yield from ((shape, deployment.recorded.get(shape, absent)) for shape in shapes)
        return
    start = 0
    while start < len(shapes) and not (start and deadline.passed):
        # A group is timed in turns, so that drift is fair, but it cannot be stopped half way.
        size = _GROUP if deadline.left > _SECONDS_FOR_A_GROUP else _HURRIED_GROUP if start else 1
        usual = DEFAULT_SECONDS if limits.p99_us is None else _P99_SECONDS
        seconds = max(min(usual, deadline.left / (3 * (len(shapes) - start))), _LEAST_SECONDS)
        for result in measure_shapes(
            shapes[start : start + size],
            deployment.rows,
            dtype=deployment.dtype,
            device=deployment.device,
            seconds=seconds,
        ):
            yield result.shape, _cost(result)
        start += size


def _cost(result: Result) -> Cost:
    if result.error is not None:
        return Cost(path=result.path, failure=result.error)
    size, sizes = element_bytes(result.dtype), result.sizes
    working = result.peak_bytes
    if working is None:
        # Not measured on a CPU. At most two activations are alive at once, on any path.
        working = 2 * result.rows * max(sizes[1:]) * size
    memory = (result.parameters + result.rows * sizes[0]) * size + working
    return Cost(result.median_us, result.p99_us, memory, result.path)


def worst_miss(cost: Cost, limits: Limits) -> Miss | None:
    checks: list[tuple[str, Any, Any, Any]] = [
        ("median latency", cost.median_us, limits.median_us, show_latency),
        ("p99 latency", cost.p99_us, limits.p99_us, show_latency),
        ("memory", cost.memory_bytes, limits.memory_bytes, show_bytes),
    ]
    misses = [
        Miss(value / max(limit, 1e-9), f"{what} {show(value)} is over the limit of {show(limit)}")
        for what, value, limit, show in checks
        if limit is not None and value is not None and value > limit
    ]
    return max(misses, key=lambda miss: miss.factor, default=None)


def fits(cost: Cost | None, limits: Limits) -> bool:
    return cost is not None and cost.failure is None and worst_miss(cost, limits) is None
