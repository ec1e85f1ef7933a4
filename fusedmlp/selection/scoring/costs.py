"""What each shape costs where it will be deployed, measured here or read from a profile."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import le
from typing import Any

import torch

from fusedmlp.deployment.activations import IDENTITY, Activations
from fusedmlp.deployment.exporting import require_onnx
from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.latency.cases import DEFAULT_SECONDS, Case, case_of, element_bytes
from fusedmlp.latency.environment import (
    describe_environment,
    dtype_name,
    resolve_device,
    resolve_dtype,
)
from fusedmlp.latency.measure import measure_cases
from fusedmlp.latency.opponents import BUILDERS
from fusedmlp.latency.records import Environment, Result, read_run
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.scoring.serving import measure_onnx
from fusedmlp.selection.settings import DEFAULT_ROWS, Limits, count, optional
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import byte_size, duration

_P99_SECONDS = 1.0  # a tail needs more samples than a median
_LEAST_SECONDS = 0.01
_GROUP = 16
_HURRIED_GROUP = 3
_GROUP_BYTES = 2**26  # of weights and activations; the check of each shape holds copies besides
_HOPELESS = 2  # times the latency limit, for a narrower shape of the same depth
RUNTIMES = ("torch", "onnx")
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
class Deployment:
    """`device` is where this process works; `environment` is where the latencies hold."""

    rows: int
    dtype: str
    device: torch.device
    environment: Environment
    runtime: str
    profile: str | None = None
    recorded: Mapping[Shape, Cost] | None = None

    def timing(self) -> str:
        """All that a latency depends on, beyond the shape and the options that a run must keep."""
        return f"{self.runtime} {replace(self.environment, commit=None)!r}"


def read_deployment(
    rows: Any, dtype: Any, device: Any, profile: Any = None, runtime: Any = "torch"
) -> Deployment:
    rows = optional(count, rows, "--rows")
    dtype = None if dtype is None else dtype_name(resolve_dtype(dtype))
    device = resolve_device(device)
    if runtime not in RUNTIMES:
        raise InputError(f"--runtime must be {' or '.join(RUNTIMES)}, not {runtime!r:.40}")
    if runtime == "onnx":
        if profile is not None or dtype == "bfloat16":
            refused = "--dtype bfloat16" if profile is None else "--profile"
            raise InputError(
                f"--runtime onnx is timed on this machine's CPU, and takes no {refused}"
            )
        require_onnx()
    if profile is None:
        environment = describe_environment("cpu" if runtime == "onnx" else device)
        return Deployment(rows or DEFAULT_ROWS, dtype or "float32", device, environment, runtime)
    run = read_run(user_path(profile))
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
    return Deployment(rows, dtype, device, run.environment, runtime, os.fspath(profile), recorded)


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
    shapes: Sequence[Shape],
    deployment: Deployment,
    limits: Limits,
    deadline: Deadline,
    activations: Activations,
    known: Mapping[Shape, Cost],
) -> Iterator[tuple[Shape, Cost]]:
    """In the order given, until the deadline. The first group is measured whatever the time.

    A shape that cannot fit, by its size or by what is `known` of narrower ones, is never built.
    """
    if deployment.recorded is not None:
        absent = Cost(failure="the profile has no latency for it")
        yield from ((shape, deployment.recorded.get(shape, absent)) for shape in shapes)
        return
    left = []
    for shape in shapes:
        if cost := _ruled_out(shape, deployment, limits, known):
            yield shape, cost
        else:
            left.append(shape)
    first = True
    while left and (first or not deadline.passed):
        # A group is timed in turns, so that drift is fair, but it cannot be stopped half way.
        size = _GROUP if deadline.left > _SECONDS_FOR_A_GROUP else 1 if first else _HURRIED_GROUP
        held = itertools.accumulate(_memory(s, deployment.rows, deployment.dtype) for s in left)
        size = max(min(size, sum(total <= _GROUP_BYTES for total in held)), 1)
        usual = DEFAULT_SECONDS if limits.p99_us is None else _P99_SECONDS
        seconds = max(min(usual, deadline.left / (3 * len(left))), _LEAST_SECONDS)
        for result in _measure(left[:size], deployment, activations, seconds):
            yield result.shape, _cost(result)
        left, first = left[size:], False


def _measure(
    shapes: Sequence[Shape], deployment: Deployment, activations: Activations, seconds: float
) -> list[Result]:
    # A constant, such as a slope, does not change the time.
    hidden, output = (text.partition(":")[0] for text in (activations.hidden, activations.output))
    last = None if output == IDENTITY else output
    case = partial(Case, rows=deployment.rows, dtype=deployment.dtype)
    cases = [case(shape, activation=hidden, output_activation=last) for shape in shapes]
    if deployment.runtime == "onnx":
        return list(measure_onnx(cases, activations, seconds))
    return measure_cases(cases, deployment.device, {"fused": BUILDERS["fused"]}, seconds)


def _ruled_out(
    shape: Shape, deployment: Deployment, limits: Limits, known: Mapping[Shape, Cost]
) -> Cost | None:
    on_gpu = deployment.environment.device == "cuda"  # where a kernel may need no activations
    least = _memory(shape, deployment.rows, deployment.dtype, 0 if on_gpu else None)
    if limits.memory_bytes is not None and least > limits.memory_bytes:
        return Cost(memory_bytes=least)
    if least > _GROUP_BYTES:
        for other, cost in known.items():
            narrower = other.depth == shape.depth and all(map(le, other.sizes, shape.sizes))
            if narrower and worst_miss(replace(cost, memory_bytes=None), limits)[0] > _HOPELESS:
                return Cost(failure=f"not timed, since {other} is already too slow")
    return None


def _memory(shape: Shape, rows: int, dtype: str, working: int | None = None) -> int:
    size = element_bytes(dtype)
    if working is None:
        # Not measured on a CPU. At most two activations are alive at once, on any path.
        working = 2 * rows * max(shape.sizes[1:]) * size
    return (shape.parameters + rows * shape.sizes[0]) * size + working


def _cost(result: Result) -> Cost:
    if result.error is not None:
        return Cost(path=result.path, failure=result.error)
    memory = _memory(result.shape, result.rows, result.dtype, result.peak_bytes)
    return Cost(result.median_us, result.p99_us, memory, result.path)


def worst_miss(cost: Cost, limits: Limits) -> tuple[float, str]:
    """By what factor it breaks a limit, and a sentence on that; 0 and none if it breaks none."""
    checks: list[tuple[str, Any, Any, Any]] = [
        ("median latency", cost.median_us, limits.median_us, duration),
        ("p99 latency", cost.p99_us, limits.p99_us, duration),
        ("memory", cost.memory_bytes, limits.memory_bytes, byte_size),
    ]
    misses = [
        (value / max(limit, 1e-9), f"{what} {show(value)} is over the limit of {show(limit)}")
        for what, value, limit, show in checks
        if limit is not None and value is not None and value > limit
    ]
    return max(misses, default=(0, ""))


def fits(cost: Cost | None, limits: Limits) -> bool:
    return cost is not None and cost.failure is None and not worst_miss(cost, limits)[0]
