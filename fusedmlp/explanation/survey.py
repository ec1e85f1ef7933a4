"""Writing down a call as it runs, in a graph that the matcher can read. `explain` uses this."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fusedmlp.compat import HARMLESS_MODES
from fusedmlp.dispatch.compat import unbatched
from fusedmlp.dispatch.reports import Note
from fusedmlp.graph import compat, spellings
from fusedmlp.graph.nodes import VALUE, operation, value


@dataclass(frozen=True)
class Weight:
    key: Hashable  # the same wherever this layer turns up
    shape: tuple[int, ...]  # as nn.Linear would have it
    parameter: Hashable = None  # the identity of the parameter that it comes from


@dataclass
class Noted:
    """What dispatch said of some layers."""

    weights: list[Weight]  # one for each head of a last layer that has several
    sizes: tuple[int, ...]
    path: str
    reason: str
    time: int
    tiles: str = ""
    results: list[fx.Node] = field(default_factory=list)  # what its kernel may have written

    @classmethod
    def of(cls, layers: list[list[Weight]], path: str, reason: str, time: int = 0) -> "Noted":
        sizes = [size for layer in layers[:1] for size in layer[0].shape[-1:]]
        sizes += [sum(size for each in layer for size in each.shape[:1]) for layer in layers]
        return cls([each for layer in layers for each in layer], tuple(sizes), path, reason, time)


@dataclass(frozen=True)
class _Origin:
    key: Hashable
    parameter: Hashable
    rank: tuple[bool, int]  # of several, a weight is named after the largest parameter
    memory: int | None  # set while it is a view of that


class _Unusual(Tensor):
    """Stands for a tensor that the kernels cannot read."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        return super().__torch_function__(*arguments, **options)


def identity(tensor: Tensor) -> Hashable:
    """By address, since a frozen model runs on aliases of its parameters."""
    tensor = unbatched(tensor)
    has_address = compat.is_ordinary(tensor) and not tensor.is_meta and tensor.numel()
    return ("address", tensor.data_ptr()) if has_address else id(tensor)


class Survey(TorchFunctionMode):
    """A node's meta has its "time", its innermost "modules", and whether a "kernel" made it.

    A product's also has the "lines" that led to it.
    """

    def __init__(self, notes: list[Note], on_module: Callable[[nn.Module], None]) -> None:
        super().__init__()
        self.graph, self.noted = fx.Graph(), list[Noted]()
        self._notes, self._read, self._on_module = notes, 0, on_module
        self._nodes, self._origins = WeakTensorKeyDictionary(), dict[fx.Node, _Origin]()
        self._inputs: list[Tensor] = []  # kept, so that no other tensor gets their identity
        self._modes: object = None

    def __enter__(self) -> "Survey":
        self._read = len(self._notes)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._read_notes()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        called = map(compat.called_module, _frames())
        modules = [module for module in called if module is not None]
        if modules:
            self._on_module(modules[-1])
        self._read_notes()
        given = fx.node.map_aggregate((args, kwargs), self._as_argument)
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        made = result if isinstance(result, (tuple, list)) else [result]
        tensors = [each for each in made if isinstance(each, Tensor) and not is_lazy(each)]
        if tensors or name == "__setitem__" or (name == "data_ptr" and self._launching()):
            if name == "__get__":
                function, given = getattr, ((*given[0], function.__self__.__name__), {})
            self._add(function, given, tensors, modules)
        return result

    def weights(self, node: fx.Node, shape: tuple[int, ...]) -> list[Weight]:
        """The layers that a weight stands for: several, if it stacks the weights of heads."""
        if operation(node) == "cat" and len(node.args) == 1 and not node.kwargs:
            parts = node.all_input_nodes
            return [self.weights(part, tuple(value(part).shape))[0] for part in parts]
        origin = self._origins.get(node)
        return [Weight(origin.key, shape, origin.parameter) if origin else Weight(node, shape)]

    def _launching(self) -> bool:
        return bool(self.noted) and self._notes[-1].launching

    def _read_notes(self) -> None:
        for note in self._notes[self._read :]:
            layers = [self._weights_of(each) for each in note.layers]
            self.noted.append(Noted.of(layers, note.path, note.reason, len(self.graph.nodes)))
            self.noted[-1].tiles = note.tiles
        self._read = len(self._notes)

    def _weights_of(self, layer: Any) -> list[Weight]:
        if not isinstance(layer, nn.Module):
            return self.weights(self._node(layer), _shape(layer))
        unit = "features" if isinstance(layer, nn.Linear) else "channels"
        shape = getattr(layer, f"out_{unit}"), getattr(layer, f"in_{unit}")
        own = [each for each in layer.parameters() if not is_lazy(each)]
        if not own:
            return [Weight(layer, shape)]
        return self.weights(self._node(max(own, key=lambda each: each.numel())), shape)

    def _as_argument(self, given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        return None if is_lazy(given) else self._node(given)

    def _node(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            node = self._nodes[tensor] = self.graph.placeholder("given")
            node.meta[VALUE] = _without_data(tensor)
            self._inputs.append(tensor)
            rank = isinstance(tensor, nn.Parameter), value(node).numel()
            self._origins[node] = _Origin(identity(tensor), identity(tensor), rank, _memory(tensor))
        return self._nodes[tensor]

    def _add(self, function: Any, given: Any, tensors: list[Any], modules: list[nn.Module]) -> None:
        modes = torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))
        if modes != self._modes:  # the matcher moves nothing past a node that it does not know
            self._modes = modes
            self.graph.call_function(contextlib.nullcontext)
        in_kernel = self._launching()
        for tensor in tensors or [None]:
            node = self.graph.create_node("call_function", function, given[0], given[1], "step")
            node.meta.update(time=len(self.graph.nodes), modules=modules[:2], kernel=in_kernel)
            if spellings.any_product(node):
                node.meta["lines"] = [(frame.f_code, frame.f_lineno) for frame in _frames()]
            if tensor is None:
                continue
            earlier = self._nodes.get(tensor)
            same = earlier is not None and value(earlier).shape == _shape(tensor)
            node.meta[VALUE] = value(earlier) if same else _without_data(tensor)
            self._nodes[tensor] = node
            if in_kernel:
                self.noted[-1].results.append(node)
            else:
                self._inherit(node, tensor)

    def _inherit(self, node: fx.Node, tensor: Tensor) -> None:
        origins = [self._origins[each] for each in node.all_input_nodes if each in self._origins]
        product = spellings.any_product(node)
        rows = product and self._origins.get(product.x)
        if not origins or (product and not (rows and rows.rank[0])):
            return  # a layer's output does not stand for its weight
        best = max(origins, key=lambda each: each.rank)
        if best.memory is not None and best.memory == _memory(tensor):
            self._origins[node] = _Origin(identity(tensor), best.parameter, best.rank, best.memory)
        else:
            self._origins[node] = _Origin(best.key, best.parameter, best.rank, None)


HARMLESS_MODES.add(Survey)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def _memory(tensor: Tensor) -> int | None:
    return compat.storage_id(tensor) if compat.is_ordinary(tensor) else None


def _without_data(tensor: Tensor) -> Tensor:
    dtype = torch.uint8 if tensor.is_quantized else tensor.dtype
    shape, learns, ordinary = _shape(tensor), tensor.requires_grad, compat.is_ordinary(tensor)
    with compat.outside_torch_func():
        empty = torch.empty(shape, dtype=dtype, device="meta")
        if not ordinary:
            return empty.as_subclass(_Unusual)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(empty, learns)
        return torch.empty_like(empty, requires_grad=learns)
