"""Small MLPs as single Triton kernels. docs/reference/api.md lists what is public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import fusedmlp.functional as functional
    import fusedmlp.tcnn as tcnn
    from fusedmlp.counting.modules import count
    from fusedmlp.deployment.saved import load
    from fusedmlp.dispatch.backend import backend
    from fusedmlp.explanation.explaining import explain
    from fusedmlp.graph.compiling import compile
    from fusedmlp.kernels.activations import Exp, Sine, Squareplus
    from fusedmlp.nn.freezing import freeze
    from fusedmlp.nn.fusing import fuse, unfuse
    from fusedmlp.nn.module import FusedMLP
    from fusedmlp.selection.api import select
    from fusedmlp.selection.shrinking.api import shrink
    from fusedmlp.shapes.shape import Shape

__version__ = "0.2.0"
__all__ = [
    "Exp",
    "FusedMLP",
    "Shape",
    "Sine",
    "Squareplus",
    "backend",
    "compile",
    "count",
    "explain",
    "freeze",
    "functional",
    "fuse",
    "load",
    "select",
    "shrink",
    "tcnn",
    "unfuse",
]

# Names load on first use, so that `import fusedmlp` and the counting commands skip torch.
_HOMES = {
    "Exp": "kernels.activations",
    "FusedMLP": "nn.module",
    "Shape": "shapes.shape",
    "Sine": "kernels.activations",
    "Squareplus": "kernels.activations",
    "backend": "dispatch.backend",
    "compile": "graph.compiling",
    "count": "counting.modules",
    "explain": "explanation.explaining",
    "freeze": "nn.freezing",
    "fuse": "nn.fusing",
    "load": "deployment.saved",
    "select": "selection.api",
    "shrink": "selection.shrinking.api",
    "unfuse": "nn.fusing",
}


def __getattr__(name: str) -> Any:
    if name in ("functional", "tcnn"):
        return importlib.import_module(f"fusedmlp.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fusedmlp' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fusedmlp.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
