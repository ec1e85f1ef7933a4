"""Naming what stands between two dense layers, in a graph that a Survey wrote down."""

from collections.abc import Callable, Collection, Iterable

from torch import fx, nn

from fusedmlp.graph import nodes, spellings
from fusedmlp.graph.nodes import operation, value
from fusedmlp.kernels.planning.layerwise import WIDEST_HIDDEN

# What these compute depends on the mode, and in eval mode the remedy differs.
_MODAL = ("BatchNorm", "Dropout", "InstanceNorm")
_IN_THE_WAY = "a write in place, or a change of grad mode or autocast"


class Blockers:
    def __init__(self, graph: fx.Graph, layers: Collection[fx.Node]) -> None:
        self._layers = layers
        self._before_a_layer: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            is_layer = node in layers or node.meta.get("kernel")
            if is_layer or not self._before_a_layer.isdisjoint(node.users):
                self._before_a_layer.add(node)

    def neighbours(self, layer: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nearest layers before it, and those after it."""

        def nearest(beside: Callable[[fx.Node], Iterable[fx.Node]]) -> list[fx.Node]:
            found, waiting = dict[fx.Node, None](), list(beside(layer))
            while waiting:
                if (node := waiting.pop()) not in found:
                    found[node] = None
                    waiting += () if node in self._layers else beside(node)
            return [node for node in found if node in self._layers]

        return nearest(lambda node: node.all_input_nodes), nearest(lambda node: node.users)

    def after(self, results: Iterable[fx.Node]) -> str:
        """What keeps a chain with these results from the next layer. Empty if there is none."""
        for z in results:
            while len(readers := _readers(z)) == 1 and _is_minor(readers[0], z):
                z = readers[0]
            if self._before_a_layer.isdisjoint(readers):
                continue
            if len(readers) > 1:
                names = " and ".join(dict.fromkeys(map(self._name, readers)))
                names = "Linears" if names == "a Linear" else names
                return f"{len(readers)} readers of one value ({names})"
            return self._name(readers[0]) if readers[0] not in self._layers else _why(readers[0])
        return ""

    def before(self, x: fx.Node) -> str:
        """The same for the layer before one with this input, as a clause."""
        activations = []
        while x not in self._layers and x.all_input_nodes and len(_readers(x)) == 1:
            source = x.all_input_nodes[0]
            if spellings.activation(x):
                activations.append(x)
            elif not _is_minor(x, source):
                break
            x = source
        if x in self._layers and len(activations) > 1:  # a layer takes only one
            x = activations[-2]
        if x.op == "placeholder":
            return ""
        if len(_readers(x)) > 1:
            return "its input has other readers"
        if x in self._layers:
            return f"it is parted from the layer before by {_why(x)}"
        return f"its input comes from {self._name(x)}"

    def _name(self, node: fx.Node) -> str:
        if node in self._layers:
            return "a Linear"
        if operation(node) in ("layer_norm", "rms_norm") and value(node).shape[-1] > WIDEST_HIDDEN:
            return f"a norm over more than {WIDEST_HIDDEN} features"
        for module in node.meta.get("modules", [])[:1]:
            if not any(module.children()) and not _has_a_matrix(module):
                name = type(module).__name__
                modal = module.training and any(each in name for each in _MODAL)
                return f"{name} in training mode" if modal else name
        name = operation(node).strip("_") or getattr(node.target, "__name__", "an operation")
        trains = node.kwargs.get("training") and ("dropout" in name or "batch_norm" in name)
        return f"{name} in training mode" if trains else name


def _readers(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.users if not each.meta.get("kernel")]


def _is_minor(node: fx.Node, z: fx.Node) -> bool:
    ordinary = nodes.tensor(z) is not None
    return ordinary and (spellings.is_idle(node, z) or spellings.factor(node, z) is not None)


def _why(layer: fx.Node) -> str:
    return _IN_THE_WAY if spellings.product(layer) else "a layer that the kernels cannot take"


def _has_a_matrix(module: nn.Module) -> bool:
    return any(each.dim() == 2 for each in module.parameters() if not nn.parameter.is_lazy(each))
