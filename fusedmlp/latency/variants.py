"""The ways to run a workload with this package or plain PyTorch, eagerly or in a CUDA graph."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.latency.workload import Step, Workload

# Compiling, tuning and cuBLAS's workspace for a new stream must all be over before a capture.
_WARM_UP_PASSES = 3


@dataclass(frozen=True)
class Variant:
    """One implementation, ready to run."""

    path: str
    steps: tuple[Step, ...]  # one for each input buffer
    own_memory: bool = False  # set aside beforehand, as a graph's is, so that a call shows none
    twin: nn.Sequential | None = None  # what it computes, if that is not the workload's model


Builder = Callable[[Workload], Variant]


class NotApplicable(Exception):
    """An implementation cannot run this case. The message says why."""


def path_of(model: nn.Module, workload: Workload) -> str:
    with workload.autocast():
        path = fusedmlp.explain(model, workload.inputs[0]).path
    if "interpreter" in path:
        raise InputError(
            "the kernels would run in Triton's interpreter, whose time means nothing: "
            "unset TRITON_INTERPRET or FUSEDMLP_BACKEND"
        )
    return path


def eager(workload: Workload) -> Variant:
    return Variant("torch", workload.steps(workload.model, workload.model.parameters()))


def fused_copy(workload: Workload) -> nn.Module:
    fusing = fusedmlp.fuse if workload.case.block == "plain" else fusedmlp.compile
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*layers stay unfused")  # the result's path says so
        return fusing(workload.copy_of_model())


def fused(workload: Workload) -> Variant:
    model = fused_copy(workload)
    return Variant(path_of(model, workload), workload.steps(model, model.parameters()))


def frozen(workload: Workload) -> Variant:
    replayed = workload.device.type == "cuda"
    model = fusedmlp.freeze(workload.model, rows=workload.case.rows if replayed else None)
    return Variant(path_of(model, workload), workload.steps(model, ()), own_memory=replayed)


def in_graph(build: Builder) -> Builder:
    """The same implementation replayed from CUDA graphs.

    Each input buffer gets a graph of its own, so that a call is a replay and copies nothing.
    """

    def build_in_graph(workload: Workload) -> Variant:
        variant = build(workload)
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        replays = []
        # torch.cuda.graph enters the stream too, but does not leave it when a capture fails.
        with torch.cuda.stream(stream):
            for step in variant.steps * _WARM_UP_PASSES:
                step()
            for step in variant.steps:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, stream=stream):
                    outputs = step()
                replays.append(partial(_replay, graph, outputs, step))
        return replace(variant, steps=tuple(replays), own_memory=True)

    return build_in_graph


def _replay(
    graph: torch.cuda.CUDAGraph, outputs: Tensor | tuple[Tensor, ...], captured: Step
) -> Tensor | tuple[Tensor, ...]:
    """A graph holds only addresses, so `captured` is here to keep the weights alive."""
    graph.replay()
    return outputs
