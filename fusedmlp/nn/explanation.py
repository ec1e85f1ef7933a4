"""`explain`: which path each chain of a model takes for an input, and why."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.reports import Note
from fusedmlp.kernels import compat
from fusedmlp.nn import chains
from fusedmlp.nn.fusing import require_module
from fusedmlp.nn.sequential import SCHEDULE
from fusedmlp.shapes.shape import Shape


@dataclass(frozen=True)
class ChainReport:
    layers: tuple[str, ...]  # the names of its Linear layers, where the model has names for them
    sizes: tuple[int, ...]
    path: str  # "triton", "interpreter", "cpu-blocked" or "torch"
    reason: str

    def __str__(self) -> str:
        shape = str(Shape(self.sizes)) if min(self.sizes) > 0 else "-".join(map(str, self.sizes))
        ends = " to ".join(dict.fromkeys(self.layers[:1] + self.layers[-1:]))
        where = f" (layer{'s' * (len(self.layers) > 1)} {ends})" if ends else ""
        return f"{shape}{where}: {self.path}, {self.reason}"


@dataclass(frozen=True, repr=False)
class Explanation:
    chains: tuple[ChainReport, ...]

    @property
    def path(self) -> str:
        """Every path that was taken, joined by "+"."""
        return "+".join(dict.fromkeys(chain.path for chain in self.chains)) or "torch"

    def __repr__(self) -> str:
        nothing = "No chain ran. Layers that your own code calls can use fusedmlp.functional.mlp."
        return "\n".join(map(str, self.chains)) or nothing


def explain(model: nn.Module, x: Any) -> Explanation:
    """Run `model(x)` once, in the present grad mode, autocast state and backend, and report.

    The model's buffers, the input and the random state are left as they were.
    """
    require_module(model)
    notes: list[Note] = []
    earlier, settings.recorder = settings.recorder, notes
    try:
        with _restored(model, x), _uncompiled():
            model(x)
    finally:
        settings.recorder = earlier

    # By address as well, since a frozen model runs on aliases of its parameters.
    names: dict[object, str] = {}
    for name, module in model.named_modules():
        names[module] = name
        for key, parameter in module.named_parameters(recurse=False):
            names.setdefault(
                _identity(parameter), name if key == "weight" else f"{name}.{key}".lstrip(".")
            )
    reports: list[ChainReport] = []
    for report in (_report(note, names) for note in notes + _not_fused(model)):
        if not any(_repeats(report, earlier) for earlier in reports):
            reports.append(report)
    return Explanation(tuple(reports))


def _uncompiled() -> Any:
    if compat.dynamo_is_loaded():
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


def _repeats(report: ChainReport, earlier: ChainReport) -> bool:
    """A chain may be called twice, and an inner Sequential reports what the outer one has."""
    inside = bool(report.layers) and set(report.layers) <= set(earlier.layers)
    return report == earlier or (inside and report.reason == earlier.reason)


def _identity(layer: Any) -> object:
    if isinstance(layer, nn.Module):
        return layer
    return (
        ("address", layer.data_ptr()) if compat.is_plain(layer) and not layer.is_meta else id(layer)
    )


def _report(note: Note, names: dict[object, str]) -> ChainReport:
    shapes = [
        (each.out_features, each.in_features) if isinstance(each, nn.Linear) else tuple(each.shape)
        for each in note.layers
    ]
    layers = tuple(names[key] for key in map(_identity, note.layers) if key in names)
    sizes = (shapes[0][-1], *(shape[0] for shape in shapes))
    return ChainReport(layers, sizes, note.path, note.reason)


def _not_fused(model: nn.Module) -> list[Note]:
    notes, covered = [], set[nn.Module]()
    for module in model.modules():  # outer ones first
        if not isinstance(module, nn.Sequential):
            continue
        own_forward = type(module).forward is not nn.Sequential.forward
        reason = "it is not fused: call fusedmlp.fuse"
        if own_forward and not getattr(type(module).forward, chains.FUSED, False):
            reason = f"{type(module).__name__} has its own forward: see fuse's trust="
        fused = chains.is_fused(module) or SCHEDULE in module.__dict__
        for step in chains.find_steps(compat.children(module)):
            if isinstance(step, chains.Run) and not covered.issuperset(step.linears):
                covered.update(step.linears)
                notes += [] if fused else [Note(step.linears, "torch", reason)]
    return notes


@contextlib.contextmanager
def _restored(model: nn.Module, x: Any) -> Iterator[None]:
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    tensors = [each for each in (x, *model.buffers()) if compat.is_plain(each) and not each.is_meta]
    copies = [each.detach().clone() for each in tensors]
    places = {each.device for each in itertools.chain(tensors, model.parameters())}
    try:
        with torch.random.fork_rng([place.index for place in places if place.type == "cuda"]):
            yield
    finally:
        for module, name, buffer in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        # Through .data, or a backward pass that is still to come would take this for a change.
        for tensor, before in zip(tensors, copies, strict=True):
            with torch.inference_mode(tensor.is_inference()):
                if tensor.shape != before.shape:  # a quantisation observer's, at first use
                    tensor.data = before
                elif not ((tensor == before) | (before != before)).all():
                    tensor.data.copy_(before)
