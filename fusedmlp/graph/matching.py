"""Finding the chains in a graph, and proving that each may run as one step.

A chain runs where its last node stood. That changes nothing if no other node reads a value inside
the chain, and no node on the way writes to its operands or changes a mode.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from fusedmlp.graph import nodes, spellings
from fusedmlp.graph.layers import Reading, extended
from fusedmlp.graph.nodes import operation, tensor, value
from fusedmlp.kernels.activations import ACTIVATIONS

# How weights are made. None of these writes, or draws random numbers.
_MAY_RUN_EARLY = {"t", "T", "mT", "transpose", "permute", "unsqueeze", "view", "to", "item"}
_MAY_RUN_EARLY |= {"mul", "div", "truediv", "_weight_norm"}


@dataclass(frozen=True)
class Match:
    """Layers in a row, and perhaps several heads that all read the last one."""

    layers: tuple[Reading, ...]
    heads: tuple[Reading, ...] = ()

    @property
    def readings(self) -> tuple[Reading, ...]:
        return self.layers + self.heads

    @property
    def rows(self) -> list[tuple[Reading, ...]]:
        """What each layer of the chain is made from. The heads make one."""
        return [*zip(self.layers), *([self.heads] if self.heads else [])]

    @property
    def x(self) -> fx.Node:
        return self.layers[0].product.x

    @property
    def stays_as_written(self) -> bool:
        """For a lone convolution or ensemble layer, a new layout costs more than a kernel saves."""
        return len(self.layers) == 1 and any(self.layers[0].product.kind)

    @property
    def nodes(self) -> list[fx.Node]:
        return sorted(node for layer in self.readings for node in layer.nodes)

    @property
    def operands(self) -> list[fx.Node]:
        return [self.x, *(each for layer in self.readings for each in layer.operands)]

    @property
    def place(self) -> fx.Node | None:
        """The node that it replaces: after all its operands, and before all its readers."""
        own = self.nodes
        readers = [reader for head in self.heads for reader in head.result.users]
        for node in reversed(own):
            if all(each < node for each in self.operands) and all(node < each for each in readers):
                return node
        return None


def find_chains(graph: fx.Graph) -> list[Match]:
    """Every dense layer that the kernels could compute is in one of them, perhaps alone."""
    nodes.fold_numpy_factors(graph)
    nodes.follow_writes(graph)
    return _Matcher(graph).chains()


def dense_layers(graph: fx.Graph) -> list[fx.Node]:
    """The products of data with a weight.

    A matmul may be something else: it may compute a weight, or multiply two activations as
    attention does. Each size of such a "weight" would need a kernel of its own.
    """
    found: list[fx.Node] = []
    data, activations = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        inputs = [each for each in node.all_input_nodes if not _is_size(value(each))]
        is_data = any(each in data for each in inputs) if inputs else _may_be_data(node)
        is_activation = any(each in activations for each in inputs)
        if product := spellings.any_product(node):
            sizes = getattr(value(product.weight), "shape", ())
            if operation(node) == "linear" or (
                product.x in data
                and product.weight not in activations
                and len(sizes) > 1
                and all(isinstance(size, int) for size in sizes)
            ):
                found.append(node)
                is_data = is_activation = True
        if is_data and isinstance(value(node), (torch.Tensor, tuple, list)):
            data.add(node)
            if is_activation:
                activations.add(node)
    return found


def _is_size(given: Any) -> bool:
    """`torch.rand(rows, 2)` makes data, also once `rows` varies."""
    return isinstance(given, torch.SymInt | torch.Size)


def _may_be_data(node: fx.Node) -> bool:
    return not isinstance(value(node), nn.Parameter)


class _Matcher:
    def __init__(self, graph: fx.Graph) -> None:
        self._effects = nodes.Effects(graph)
        products = {node: spellings.product(node) for node in dense_layers(graph)}
        self._products = {node: product for node, product in products.items() if product}
        self._taken: set[fx.Node] = set()

    def chains(self) -> list[Match]:
        starts: dict[fx.Node, Match] = {}
        for node in self._products:
            if node not in self._taken:
                starts[node] = self._chain_from(node)
                self._taken.update(starts[node].nodes)
        for node in list(starts):
            if node in starts and (joined := self._with_heads(starts[node], starts)):
                starts[node] = joined
                for head in joined.heads:
                    del starts[head.nodes[0]]
        return list(starts.values())

    def _chain_from(self, node: fx.Node) -> Match:
        *_, longest = (
            layers
            for layers in self._readings(node)
            # A layer alone gains nothing from a factor in its weight.
            if self._may_end(layers[-1]) and (len(layers) > 1 or not layers[0].weight_factors)
            if len(layers) == 1 or _has_our_layout(layers[-1])
        )
        return Match(longest)

    def _may_end(self, last: Reading) -> bool:
        readers = last.result.users
        heads = len(readers) > 1 and all(self._reads_rows(each, last.result) for each in readers)
        return last.can_be_last and (heads or not last.layer().ends_in_operand)

    def _readings(self, node: fx.Node) -> Iterator[tuple[Reading, ...]]:
        """The layers that start at a product, each time with one more step."""
        product = self._products[node]
        done, last = tuple[Reading, ...](), Reading((node,), product, product.bias)
        operands = [product.x]
        while True:
            yield (*done, last)
            operands += last.operands
            if longer := extended(last):
                added = longer.nodes[len(last.nodes) :]
            elif longer := self._next_layer(last):
                done, added = (*done, replace(last, pending=())), longer.nodes
            else:
                return
            if tensor(longer.result) is None or not self._taken.isdisjoint(added):
                return
            if nodes.is_mapped(longer.result) != nodes.is_mapped(node):
                return
            # A step of several nodes reads its operands before its last one.
            early = longer.operands if len(added) > 1 else []
            if not self._clear([last.result, *added], operands + early):
                return
            last = longer

    def _next_layer(self, last: Reading) -> Reading | None:
        readers = last.readers()
        if len(readers) != 1 or not self._reads_rows(readers[0], last.result):
            return None
        if not last.can_fold or (last.skip and not last.is_narrow):
            return None
        if last.pending and ACTIVATIONS[last.activation.name].overflows:
            return None  # the factor may be what brings the value back into range
        product = self._products[readers[0]]
        if product.kind != last.product.kind:
            return None
        if product.channels_first and not last.is_narrow:
            return None
        return Reading((readers[0],), product, product.bias, last.pending, skip=last.skip)

    def _reads_rows(self, node: fx.Node, z: fx.Node) -> bool:
        product = self._products.get(node)
        return product is not None and product.x is z and z not in (product.weight, product.bias)

    def _clear(self, own: Sequence[fx.Node], operands: Sequence[fx.Node]) -> bool:
        """Whether the nodes that stand among `own` leave the operands and the modes alone."""
        return not self._effects.between(min(own), max(own), operands, apart_from=own)

    def _with_heads(self, trunk: Match, starts: dict[fx.Node, Match]) -> Match | None:
        hidden = trunk.layers[-1].result
        readers = sorted(hidden.users)
        if len(readers) < 2 or not all(
            reader in starts
            and self._reads_rows(reader, hidden)
            and len(starts[reader].layers) == 1
            for reader in readers
        ):
            return None
        heads = tuple(_bare(starts[reader].layers[0]) for reader in readers)
        if any(any(each.product.kind) for each in trunk.layers + heads):
            return None
        kinds = {_kind(head) for head in heads}
        # Without the trunk between them, each head's loss may have a backward pass of its own.
        tied_anyway = value(hidden).requires_grad or not value(heads[0].result).requires_grad
        if len(kinds) > 1 or not (tied_anyway and trunk.layers[-1].is_narrow):
            return None
        joined, first = Match(trunk.layers, heads), readers[0]
        if not self._taken.isdisjoint(joined.operands[1:]):
            return None  # another chain computes a weight, and that one moves too
        # If a head is read before the last one's weight is made, that has to be made earlier.
        early = [] if joined.place else _made_after(first, joined.operands)
        sources = [source for node in early for source in node.all_input_nodes]
        if any(operation(node) not in _MAY_RUN_EARLY for node in early):
            return None
        own = [node for node in joined.nodes if node >= hidden]
        if not (
            self._taken.isdisjoint(early + sources) and self._clear(own, joined.operands + sources)
        ):
            return None
        for node in early:
            first.prepend(node)
        return joined


def _has_our_layout(last: Reading) -> bool:
    """einsum may put the member axis elsewhere in memory, and a later view depend on that."""
    return not last.product.members or value(last.result).is_contiguous()


def _made_after(first: fx.Node, wanted: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes after `first` that those wanted are made from, in order."""
    found, waiting = set(), list(wanted)
    while waiting:
        if (node := waiting.pop()) > first and node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)


def _bare(head: Reading) -> Reading:
    """Its product and bias. Each head has steps of its own, which PyTorch takes."""
    reading = bare = Reading(head.nodes[:1], head.product, head.product.bias)
    while (longer := extended(reading)) and longer.result in head.nodes and not longer.steps:
        reading = longer
        bare = reading if reading.can_be_last else bare
    return bare


def _kind(head: Reading) -> tuple[Any, ...]:
    """Heads can be stacked if they agree in this."""
    given = (head.product.weight, head.bias)
    return tuple(each and (value(each).dtype, value(each).requires_grad) for each in given)
