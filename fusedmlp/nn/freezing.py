"""`freeze`: a copy of a model that does inference and nothing else."""

import copy
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp import compat
from fusedmlp.dispatch import planning
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.reports import recorders
from fusedmlp.kernels.compat import current_stream
from fusedmlp.nn.chains import is_fused
from fusedmlp.nn.fusing import fuse_quietly, require_module
from fusedmlp.nn.sequential import SCHEDULE, Schedule
from fusedmlp.shapes.shape import whole_number

_WARM_UP_CALLS = 3  # checks, races and cuBLAS's workspace must all be over before the capture


def freeze(model: nn.Module, *, rows: int | None = None) -> nn.Module:
    """An inference-only, fused copy whose weights are laid out once and not looked at again.

    With `rows`, CUDA inputs of that many rows replay a CUDA graph. Others run as usual.
    """
    require_module(model)
    if rows is not None:
        rows = whole_number(rows, "rows")
    # The copy outlives an inference_mode block that it may have been made in.
    with torch.inference_mode(False):
        return Frozen(copy.deepcopy(model), rows)


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    x: Tensor
    y: Tensor
    lock: threading.Lock


class Frozen(compat.AwareOfMoves):
    def __init__(self, model: nn.Module, rows: int | None) -> None:
        super().__init__()
        self.model, self.rows = model, rows
        self.eval()
        self.register_load_state_dict_post_hook(_pack_again)
        self.moved()

    def moved(self) -> None:
        self._graphs: dict[object, _Graph] = {}
        for parameter in self.model.parameters():
            parameter.requires_grad_(False).grad = None
            in_memory = compat.is_plain(parameter) and not parameter.is_meta
            if in_memory and (not parameter.is_contiguous() or parameter.data_ptr() % 16):
                parameter.data = parameter.clone(memory_format=torch.contiguous_format)
        fuse_quietly(self.model)
        for module in self.model.modules():
            if is_fused(module):
                module.__dict__[SCHEDULE] = Schedule(module, frozen=True)
        self._has_hooks = compat.customised([self.model])

    def train(self, mode: bool = True) -> "Frozen":
        """It stays in eval mode, also inside a model that trains."""
        return super().train(False)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_graphs": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.moved()

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if self.rows and len(arguments) == 1 and not options and self._replays(arguments[0]):
            return self._replay(arguments[0])
        # Looking a child up by name is slow, and so is a second Module.__call__.
        (model,) = compat.children(self)
        return (model if self._has_hooks else model.forward)(*arguments, **options)

    def _replays(self, x: Any) -> bool:
        return (
            not torch.compiler.is_compiling()
            and type(x) is Tensor
            and x.is_cuda
            and not (x.requires_grad and torch.is_grad_enabled())
            and x.shape[:-1].numel() == self.rows
            and not recorders
            and not compat.observer()
            and not torch.cuda.is_current_stream_capturing()
        )

    def _replay(self, x: Tensor) -> Tensor:
        # Each stream has its own graph, since the graph's buffers are used in stream order.
        index = x.get_device()
        state = (settings.now, planning.autocast_dtype("cuda"), compat.matmul_precision())
        key = (x.shape, x.dtype, index, current_stream(index), state)
        if (captured := self._graphs.get(key)) is None:
            captured = self._graphs[key] = self._capture(x)
        with captured.lock:
            captured.x.copy_(x)
            captured.graph.replay()
            return captured.y.clone()  # or the next call would overwrite it

    def _capture(self, x: Tensor) -> _Graph:
        dtype = planning.autocast_dtype("cuda")
        # A cast that autocast has cached would be freed while the graph still reads it.
        uncached = torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False)
        with torch.cuda.device(x.device), torch.inference_mode(False), torch.no_grad(), uncached:
            fixed = x.clone(memory_format=torch.contiguous_format)
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_CALLS):
                    y = self.model(fixed)
            torch.cuda.current_stream().wait_stream(side)
            if not isinstance(y, Tensor):
                raise TypeError(
                    f"rows= needs a model that returns a tensor, not {type(y).__name__}"
                )
            with torch.cuda.graph(graph, stream=side):
                y = self.model(fixed)
        return _Graph(graph, fixed, y, threading.Lock())


def _pack_again(frozen: Frozen, incompatible_keys: object) -> None:
    frozen.moved()
