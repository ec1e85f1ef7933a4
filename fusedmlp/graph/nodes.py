"""What a node of a traced graph is: its operation, its value, and what it may change."""

import builtins
import math
import operator
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from fusedmlp.dispatch.compat import is_batched, unbatched
from fusedmlp.graph import compat

VALUE = "example_value"  # where Dynamo keeps a node's result, as a tensor without data

_NAMESPACES = (torch, F, Tensor, operator, builtins, math, *compat.BOUND_NAMESPACES)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ASSIGNMENTS = {f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "truediv")}
CONVERSIONS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous"}
RESHAPES = {"view", "reshape", "flatten"}
_KEEPERS = CONVERSIONS | RESHAPES  # these may return their argument, and leave it as it is
DROPOUTS = {"dropout", "alpha_dropout"}  # the others check the input's dimensions even when idle
_NUMPY_ARITHMETIC = {"sqrt", "exp", "log", "power", "pow", "mul", "truediv", "add", "sub", "neg"}
# These write to an argument, and their names do not say so.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu", "foreach")


def operation(node: fx.Node) -> str:
    """PyTorch's name for it, the same for a function, a method and an operator. "" if unknown."""
    target: Any = node.target
    if node.op == "call_method":
        name = target
    elif node.op != "call_function":
        return ""
    elif target is getattr:
        name = node.args[1]
    elif target in (torch.ops.aten.numpy_T, torch.ops.aten.mT):  # how Dynamo writes .T and .mT
        name = "mT" if target is torch.ops.aten.mT else "T"
    else:
        name = getattr(target, "__name__", "")
        # Dynamo takes a patch of `F.relu` for PyTorch's own, if it was there when Dynamo loaded.
        home = getattr(target, "__globals__", vars(torch)).get("__name__", "").partition(".")[0]
        if home != "torch" or not any(getattr(each, name, None) is target for each in _NAMESPACES):
            return ""
    if name.startswith("__"):
        name = name.strip("_")
    return _ASSIGNMENTS.get(name, name)


def arguments(node: fx.Node, *required: str, **optional: Any) -> dict[str, Any] | None:
    """The node's arguments by name, or None if they do not fit this signature."""
    names = [*required, *optional]
    given = {**optional, **dict(zip(names, node.args, strict=False)), **node.kwargs}
    return given if len(node.args) <= len(names) and set(given) == set(names) else None


def value(node: Any) -> Any:
    return node.meta.get(VALUE) if isinstance(node, fx.Node) else node


def tensor(node: Any) -> Tensor | None:
    """The node's value, if that is an ordinary dense tensor of real numbers, or vmap's of one."""
    found = value(node)
    return found if compat.is_ordinary(unbatched(found)) and found.is_floating_point() else None


def is_mapped(node: Any) -> bool:
    return is_batched(value(node))


def has_gradient(node: fx.Node) -> bool:
    return unbatched(value(node)).requires_grad


def same_sizes(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """For every input that the graph will get, not only for the one that it was traced with."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    first, second = list(first), list(second)
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def returns_its_argument(node: fx.Node) -> bool:
    first = node.args[0] if node.args else node.kwargs.get("input")
    return isinstance(value(node), Tensor) and value(node) is value(first)


def follow_writes(graph: fx.Graph) -> None:
    """After `z.relu_()`, let later readers of `z` read that node, as if it were `z = z.relu_()`."""
    for node in graph.nodes:
        name = operation(node)
        if not (name and node.args and returns_its_argument(node)) or name in _KEEPERS | DROPOUTS:
            continue
        written = node.args[0]
        for reader in [each for each in written.users if each > node]:
            reader.replace_input_with(written, node)
        if compat.changes_shape_in_place(name):
            # Tracing has left the new shape on every node that stands for this tensor.
            for each in graph.nodes:
                if each < node and value(each) is value(node):
                    del each.meta[VALUE]


def fold_numpy_factors(graph: fx.Graph) -> None:
    """Make the factor in `z / np.sqrt(2)` a number again. Dynamo computes it on every call."""
    constants: dict[fx.Node, Tensor] = {}
    for node in graph.nodes:
        known = [each for each in node.all_input_nodes if each in constants]
        if compat.numpy_operation(node) in _NUMPY_ARITHMETIC and known == node.all_input_nodes:
            if getattr(value(node), "shape", None) == ():
                given, options = fx.node.map_arg((node.args, node.kwargs), constants.__getitem__)
                constants[node] = node.target(*given, **options)
        elif known and operation(node).removesuffix("_") in ("mul", "div", "truediv"):
            node.args = tuple(constants[a].item() if a in known else a for a in node.args)
    for node in reversed(constants):
        if not node.users:
            graph.erase_node(node)


class Effects:
    """Decides whether work may be moved past a node."""

    def __init__(self, graph: fx.Graph) -> None:
        # Two inputs that are apart now may overlap on a later call: Dynamo does not look.
        inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        # An idle dropout returns its argument, though a traced one may return a copy.
        dropouts = [node for node in graph.nodes if "dropout" in operation(node)]
        self._shared = _memory(inputs + dropouts + [each.args[0] for each in dropouts if each.args])

    def between(
        self, first: fx.Node, last: fx.Node, operands: Sequence[Any], apart_from: Container[fx.Node]
    ) -> bool:
        """Whether a node that stands between these two disturbs the operands."""
        node = first
        while node is not last and (node := node.next) is not last:
            if node not in apart_from and self._disturbs(node, operands):
                return True
        return False

    def _disturbs(self, node: fx.Node, operands: Iterable[Any]) -> bool:
        """Whether it may write to one of the operands, or change grad mode, autocast or more."""
        if node.op in ("placeholder", "get_attr"):
            return False
        name, result = operation(node), value(node)
        if not name or not isinstance(result, (Tensor, tuple, list, *_NUMBERS)):
            return True
        written = _written(node, name)
        if not all(compat.is_ordinary(unbatched(value(each))) for each in written):
            return True
        return bool(written) and not _memory(written).isdisjoint(self._shared | _memory(operands))


def _written(node: fx.Node, name: str) -> list[fx.Node]:
    if "out" in node.kwargs or any(part in name for part in _HIDDEN_WRITERS):
        return node.all_input_nodes
    if name.endswith("_") or (returns_its_argument(node) and name not in _KEEPERS):
        in_list = node.args and isinstance(node.args[0], (list, tuple))
        return node.all_input_nodes if in_list or not node.args else node.all_input_nodes[:1]
    return []


def _memory(nodes: Iterable[Any]) -> set[int]:
    values = (unbatched(value(node)) for node in nodes)
    return {compat.storage_id(each) for each in values if compat.is_ordinary(each)}
