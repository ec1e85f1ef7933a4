"""`freeze`: a copy of a model that does inference and nothing else."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedmlp import compat
from fusedmlp.dispatch import planning
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.reports import recorders
from fusedmlp.kernels.compat import current_stream
from fusedmlp.nn.capturing import Graph
from fusedmlp.nn.chains import is_fused
from fusedmlp.nn.fusing import fuse_quietly, require_module
from fusedmlp.nn.sequential import Schedule
from fusedmlp.shapes.shape import whole_number
from fusedmlp.subclasses import SCHEDULE
from fusedmlp.trust import auditing


def freeze(model: nn.Module, *, rows: int | None = None) -> nn.Module:
    """An inference-only, fused copy whose weights are laid out once and not looked at again.

    With `rows`, CUDA inputs of that many rows replay a CUDA graph. Others run as usual.
    """
    require_module(model)
    if rows is not None:
        rows = whole_number(rows, "rows")
    # The copy outlives an inference_mode block that it may have been made in.
    with torch.inference_mode(False):
        with _ComputedTensorsToo():
            twin = copy.deepcopy(model)
        return Frozen(twin, rows)


class _ComputedTensorsToo(TorchFunctionMode):
    """`deepcopy` refuses a tensor with a history, such as a pruned or weight-normed weight."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


class Frozen(compat.AwareOfMoves):
    def __init__(self, model: nn.Module, rows: int | None) -> None:
        super().__init__()
        self.model, self.rows = model, rows
        self.eval()
        self.register_load_state_dict_post_hook(_pack_again)
        self.moved()

    def moved(self) -> None:
        self._graphs: dict[object, Graph] = {}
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
        if type(arguments) is not tuple:
            return _traced_at_the_root(self.model, arguments, options)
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
        # A replay cannot be compared with float64, so now and then an ordinary call stands in.
        graph = self._graphs.get(key)
        if graph and auditing.is_due(graph.replays + 1) and auditing.switches(self.model, x):
            self._graphs, graph = {}, None
        if graph is None:
            graph = self._graphs[key] = Graph(self.model, x)
        return graph.replay(x)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript takes no `*arguments`. It also puts the result into a parent, for good."""
        if len(inspect.signature(self.model.forward).parameters) != 1:
            raise TypeError("this frozen model takes several arguments: script its `.model`")
        twin = object.__new__(_Scriptable)
        twin.__dict__ = self.__dict__
        return twin


class _Scriptable(Frozen):
    def forward(self, input):  # type: ignore[no-untyped-def]
        if not torch.jit.is_scripting():
            return Frozen.forward(self, input)
        return self.model(input)


def _traced_at_the_root(model: nn.Module, arguments: Any, options: Any) -> Any:
    """torch.fx stands one proxy in for all of `*arguments`, and one for `**options`."""
    parameters = inspect.signature(model.forward).parameters.values()
    count = sum(
        each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters
    )
    compat.assert_in_graph(
        (arguments[count:] == ()) & (options == {}),
        f"this traced model takes {count} positional argument(s) and no others",
    )
    return model(*[arguments[index] for index in range(count)])


def _pack_again(frozen: Frozen, incompatible_keys: object) -> None:
    frozen.moved()
