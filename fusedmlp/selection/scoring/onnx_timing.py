"""Latency in ONNX Runtime, of the graph that `fusedmlp export` would write."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from fusedmlp.deployment.activations import Activations
from fusedmlp.deployment.exporting import onnx_bytes, onnx_session
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.latency.memory import require_host_memory
from fusedmlp.latency.records import OUT_OF_MEMORY, Result
from fusedmlp.shapes.shape import Shape
from fusedmlp.timing import Call, time_calls

_CPU = torch.device("cpu")
_PATH = "onnxruntime"


def measure_onnx(
    shapes: Sequence[Shape], rows: int, dtype: str, activations: Activations, seconds: float
) -> Iterator[Result]:
    calls: dict[Case, Call] = {}
    for case in (Case(shape, rows, dtype) for shape in shapes):
        try:
            require_host_memory(case, _CPU)
        except MemoryError as error:
            yield case.result(_PATH, path=_PATH, error=f"{OUT_OF_MEMORY}: {error}")
            continue
        with torch.random.fork_rng(devices=[]):
            network = activations.network(case.shape, _CPU).to(resolve_dtype(dtype))
            x = torch.randn(max(rows, 2), case.shape.sizes[0], dtype=resolve_dtype(dtype))
        session = onnx_session(onnx_bytes(network, x[:2], {}))
        calls[case] = partial(session.run, None, {"inputs": x[:rows].numpy()})
    for case, timing in zip(calls, time_calls(list(calls.values()), _CPU, seconds), strict=True):
        yield case.result(_PATH, path=_PATH, **vars(timing))
