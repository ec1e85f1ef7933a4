"""The ways to run a workload with this package or plain PyTorch, eagerly or in a CUDA graph."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.latency.grids import module_of
from fusedmlp.latency.workload import Step, Workload
from fusedmlp.nn.fusing import fuse_quietly
from fusedmlp.trust.programs import as_in_a_capture

# Compiling, tuning and cuBLAS's workspace for a new stream must all be over before a capture.
_WARM_UP_PASSES = 3


@dataclass(frozen=True)
class Variant:
    """One implementation, ready to run."""

    path: str
    steps: tuple[Step, ...]  # one for each input buffer
    own_memory: bool = False  # set aside beforehand, as a graph's is, so that a call shows none
    twin: nn.Sequential | None = None  # what it computes, if that is not the workload's model
    chooser: nn.Module | None = None  # a fused model, which may take another path in a graph


Builder = Callable[[Workload], Variant]


def path_of(model: nn.Module, workload: Workload, *, captured: bool = False) -> str:
    """That of the model's next step, or with `captured` of its next capture."""
    x = workload.inputs[0].detach().requires_grad_(workload.case.order > 0)
    with workload.autocast(), as_in_a_capture() if captured else nullcontext():
        path = fusedmlp.explain(model, x).path
    if "interpreter" in path.split("+"):
        raise InputError(
            "the kernels would run in Triton's interpreter, whose time means nothing: "
            "unset TRITON_INTERPRET or FUSEDMLP_BACKEND"
        )
    return path


def eager(workload: Workload) -> Variant:
    return Variant("torch", workload.steps(workload.model, workload.model.parameters()))


def fused_copy(workload: Workload) -> nn.Module:
    if workload.case.grid:
        return module_of(fusedmlp.tcnn, workload.case, workload.model)
    model = workload.copy_of_model()
    if workload.case.block == "residual" or workload.case.members:
        return fusedmlp.compile(model)
    fuse_quietly(model)  # the result's path says what stays unfused
    return model


def fused(workload: Workload) -> Variant:
    model = fused_copy(workload)
    steps = workload.steps(model, model.parameters())
    if workload.case.order:
        steps[0]()  # the first shows which derivatives are taken, and later ones are planned for it
    return Variant(path_of(model, workload), steps, chooser=model)


def frozen(workload: Workload) -> Variant:
    replayed = workload.device.type == "cuda"
    model = fusedmlp.freeze(workload.model, rows=workload.case.rows if replayed else None)
    steps = workload.steps(model, ())
    if replayed:
        steps[0]()  # races, and captures
    return Variant(path_of(model, workload, captured=replayed), steps, own_memory=replayed)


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
        if variant.chooser is not None:
            variant = replace(variant, path=path_of(variant.chooser, workload, captured=True))
        return replace(variant, steps=tuple(replays), own_memory=True)

    return build_in_graph


def _replay(
    graph: torch.cuda.CUDAGraph, outputs: Tensor | tuple[Tensor, ...], captured: Step
) -> Tensor | tuple[Tensor, ...]:
    """A graph holds only addresses, so `captured` is here to keep the weights alive."""
    graph.replay()
    return outputs
