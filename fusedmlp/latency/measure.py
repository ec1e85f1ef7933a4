"""From cases to results: build each implementation, check it, then time them in turns."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict

import torch

from fusedmlp.errors import InputError
from fusedmlp.latency.agreement import Reference
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import dtype_name, resolve_device, resolve_dtype
from fusedmlp.latency.memory import is_out_of_memory, peak_bytes, require_host_memory
from fusedmlp.latency.records import Result
from fusedmlp.latency.timing import DEFAULT_SECONDS, Call, time_calls
from fusedmlp.latency.variants import BUILDERS, Variant
from fusedmlp.latency.workload import Workload, build_workload
from fusedmlp.shapes.shape import Shape, whole_number

Builders = Mapping[str, Callable[[Workload], Variant]]


def measure_shapes(
    shapes: Iterable[Shape],
    rows: int,
    *,
    dtype: str | torch.dtype = "float32",
    device: str | torch.device | None = None,
    implementations: Sequence[str] = ("fused",),
    seconds: float = DEFAULT_SECONDS,
) -> Iterator[Result]:
    """Yield the inference latency of ReLU networks, a result for each shape and implementation."""
    rows, name = whole_number(rows, "rows"), dtype_name(resolve_dtype(dtype))
    device = resolve_device(device)
    builders = {implementation: BUILDERS[implementation] for implementation in implementations}
    for shape in shapes:
        yield from measure_case(Case(shape, rows, name), device, builders, seconds)


def measure_case(
    case: Case, device: torch.device, builders: Builders, seconds: float = DEFAULT_SECONDS
) -> list[Result]:
    """A result for each builder. One that fails gets its `error`, and the others go on."""
    on_gpu = device.type == "cuda"
    with (
        torch.cuda.device(device) if on_gpu else nullcontext(),
        torch.inference_mode(False),
        torch.set_grad_enabled(case.training),
    ):
        try:
            results = _measure(case, device, builders, seconds)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            results = {name: case.result(name, error=_describe(error)) for name in builders}
        if on_gpu:
            torch.cuda.empty_cache()  # or the blocks of one case could starve the next one's graphs
    return [results[name] for name in builders]


def _measure(
    case: Case, device: torch.device, builders: Builders, seconds: float
) -> dict[str, Result]:
    require_host_memory(case, device)
    workload = build_workload(case, device)
    reference = Reference(workload, workload.model)
    results: dict[str, Result] = {}
    ready: dict[str, Variant] = {}
    for name, build in builders.items():
        path = None
        try:
            variant = build(workload)
            path, problem = variant.path, _disagreement(variant, workload, reference)
        except InputError:
            raise
        except Exception as error:  # a compiler or another library can raise anything
            problem = _describe(error)
        if problem is None:
            ready[name] = variant
        else:
            results[name] = case.result(name, path=path, error=problem)
    timings = time_calls([_rotating(variant) for variant in ready.values()], device, seconds)
    for (name, variant), timing in zip(ready.items(), timings, strict=True):
        # On the CPU it takes a profiler run, which is worth its cost only for training.
        countable = not variant.replayed and (case.training or device.type == "cuda")
        peak = peak_bytes(variant.steps[0], device) if countable else None
        results[name] = case.result(name, path=variant.path, peak_bytes=peak, **asdict(timing))
    return results


def _disagreement(variant: Variant, workload: Workload, reference: Reference) -> str | None:
    if variant.twin is None:
        return reference.disagreement(variant.steps[0])
    return Reference(workload, variant.twin).disagreement(variant.steps[0], gradients=False)


def _rotating(variant: Variant) -> Call:
    steps = itertools.cycle(variant.steps)
    return lambda: next(steps)()


def _describe(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")[:200]
    if isinstance(error, MemoryError) and first_line:
        return f"out of memory: {first_line}"
    return "out of memory" if is_out_of_memory(error) else f"{type(error).__name__}: {first_line}"
