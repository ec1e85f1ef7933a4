"""`explain`: which path each chain of a model takes for an input, and why."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fusedmlp import compat
from fusedmlp.dispatch.reports import Note, recording
from fusedmlp.nn import chains
from fusedmlp.nn.fusing import require_module
from fusedmlp.nn.restoring import left_as_found, uncompiled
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
    with recording() as notes, left_as_found(model, [x]), uncompiled():
        model(x)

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
