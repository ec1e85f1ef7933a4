"""The implementations that can be timed: this package's, and its opponents."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.latency.workload import Step, Workload


@dataclass(frozen=True)
class Variant:
    """One implementation, ready to run."""

    path: str
    steps: tuple[Step, ...]  # one for each input buffer
    replayed: bool = False  # a graph's memory is set aside at capture, so a call shows none
    twin: nn.Sequential | None = None  # what it computes, if that is not the workload's model


def path_of(model: nn.Module, workload: Workload) -> str:
    with workload.autocast():
        path = fusedmlp.explain(model, workload.inputs[0]).path
    if "interpreter" in path:
        raise InputError(
            "the kernels would run in Triton's interpreter, whose time means nothing: "
            "unset TRITON_INTERPRET or FUSEDMLP_BACKEND"
        )
    return path


def _eager(workload: Workload) -> Variant:
    return Variant("torch", workload.steps(workload.model))


def _fused(workload: Workload) -> Variant:
    model = fusedmlp.fuse(workload.copy_of_model())
    return Variant(path_of(model, workload), workload.steps(model))


BUILDERS: dict[str, Callable[[Workload], Variant]] = {"fused": _fused, "eager": _eager}
