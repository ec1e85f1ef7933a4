"""Replacing each chain of a graph by one call into dispatch."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from fusedmlp.dispatch import ensembles
from fusedmlp.dispatch.compat import unbatched
from fusedmlp.execution.dropout import mask_of, ones_for
from fusedmlp.graph import compat, nodes, shortfall, spellings
from fusedmlp.graph.heads import run_heads
from fusedmlp.graph.layers import Reading, constant_product
from fusedmlp.graph.matching import Match, find_chains
from fusedmlp.graph.nodes import has_gradient, operation, value
from fusedmlp.graph.operands import Dropout, Given
from fusedmlp.graph.spellings import Factor
from fusedmlp.kernels.chain import Activation, Chain

Runner = Callable[[Tensor, list[Tensor]], Tensor]  # takes the input and the chain's parameters
MakeRunner = Callable[[Chain], Runner]


def rewrite(
    module: fx.GraphModule, inputs: Sequence[Any], make_runner: MakeRunner, *, settle: bool = False
) -> None:
    """With `settle`, each value of an activation's constant gets a graph of its own."""
    graph = module.graph
    matches = [each for each in find_chains(graph) if not each.stays_as_written]
    shortfall.count(graph, inputs, matches)
    builder = _Builder(graph)
    # One chain may read another's result, so nothing is replaced until every call is there.
    results = [builder.call(match, make_runner, settle) for match in matches]
    for match, new in zip(matches, results, strict=True):
        for layer, node in zip(match.rows[-1], new, strict=True):
            layer.result.replace_all_uses_with(node)
    for node in sorted([node for match in matches for node in match.nodes], reverse=True):
        graph.erase_node(node)
    for node in builder.bypassed:
        graph.erase_node(node)
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
    for call, body in compat.checkpoints(module):
        rewrite(body, [given.get(each) for each in call.args[1:]], make_runner, settle=settle)
    module.recompile()


def restore_checkpoints(module: fx.GraphModule) -> None:
    """Dynamo only marks a checkpointed region, and counts on a later stage to recompute it."""
    for node, body in compat.checkpoints(module):
        restore_checkpoints(body)
        node.target = _checkpointed
    module.recompile()


def _checkpointed(body: fx.GraphModule, *arguments: Any, **options: Any) -> Any:
    # The body takes the parameters as arguments, which only this kind of checkpoint allows for.
    options = {**options, **compat.checkpoint_options(body), "use_reentrant": False}
    return checkpoint(body, *arguments, **options)


class _Builder:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._effects = graph, nodes.Effects(graph)
        self._calls: set[fx.Node] = set()
        self._ones: dict[tuple[Any, ...], fx.Node] = {}
        self.bypassed: list[fx.Node] = []  # views that nothing needs any more

    def call(self, match: Match, make_runner: MakeRunner, settle: bool) -> list[fx.Node]:
        """Returns the node of the chain's result, or of each head's."""
        layers = [row[0] for row in match.rows]
        constants = tuple(reading.activation.constants for reading in layers)
        more: tuple[Any, ...] = ()
        if settle or not any(isinstance(each, fx.Node) for own in constants for each in own):
            chain = Chain(tuple(reading.layer(reading.activation.settled()) for reading in layers))
            runner: Callable[..., Tensor] = make_runner(chain)
        else:
            runner, more = _with_constants(layers, make_runner), (constants,)
        assert match.place
        with self._graph.inserting_before(match.place):
            learns = any(has_gradient(each.result) for each in match.readings)
            parameters = []
            for layer in match.layers:
                parameters += self._parameters(layer, learns)
                parameters += [self._taken(each, layer, match, learns) for each in layer.given]
            if match.layers[0].product.channels_first:
                y = self._add(runner, self._add(torch.movedim, match.x, 1, -1), parameters, *more)
                return [self._add(_channels_first, y, value(layers[-1].result).is_contiguous())]
            if not match.heads:
                return [self._add(runner, self._input(match), parameters, *more)]
            by_role = list(zip(*(self._parameters(e, learns) for e in match.heads), strict=True))
            heads = self._add(_with_heads(runner), match.x, parameters, by_role, *more)
            return [self._add(operator.getitem, heads, head) for head in range(len(match.heads))]

    def _add(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        node = self._graph.call_function(function, arguments)
        self._calls.add(node)
        return node

    def _input(self, match: Match) -> fx.Node:
        """An ensemble's has rows for each member."""
        product, shape = match.layers[0].product, value(match.x).shape
        if product.members and not nodes.same_sizes(shape[:-2], [product.members]):
            return self._add(ensembles.for_each_member, match.x, product.members)
        if nodes.is_mapped(product.weight) and not nodes.is_mapped(match.x):
            return self._add(ensembles.batched, match.x)
        return match.x

    def _vector(self, node: fx.Node, layer: Reading, dims: int) -> fx.Node:
        if members := layer.product.members:
            return self._add(_by_member, node, members)
        return self._add(torch.flatten, node) if dims > 1 else node

    def _parameters(self, layer: Reading, learns: bool) -> list[fx.Node]:
        weight, bias, members = layer.product.weight, layer.bias, layer.product.members
        if layer.product.transposed and not layer.product.read_transposed:
            stored = self._behind(weight, spellings.transposed_from(weight))
            weight = stored or self._add(torch.transpose, weight, -2, -1)
        if layer.product.channels_first:
            weight = self._add(torch.flatten, weight, 1)
        if bias is not None and members:
            bias = self._vector(bias, layer, value(bias).dim())
        elif bias is not None and value(bias).dim() > 1:
            source = bias.args[0] if operation(bias) == "unsqueeze" and bias.args else None
            flat = source if source is not None and value(source).dim() == 1 else None
            bias = self._behind(bias, flat) or self._add(torch.flatten, bias)
        # The backward pass recomputes from both. Eager keeps a weight only for the input's
        # gradient and a bias never, so the user is free to overwrite them.
        if learns and not has_gradient(layer.product.x) and _may_change(layer.product.weight):
            weight = self._add(torch.clone, weight)
        # An ensemble has no F.linear, so a parameter that it adds counts as a Linear's bias.
        by_hand = layer.product.bias is None and not (members and _is_parameter(layer.bias))
        if learns and layer.bias and (by_hand or _may_change(layer.bias)):
            bias = self._add(torch.clone, bias)
        parameters = [self._scaled(weight, layer.weight_factors)]
        if bias is not None:
            parameters.append(self._scaled(bias, layer.bias_factors))
        return parameters

    def _taken(self, given: Given | Dropout, layer: Reading, match: Match, learns: bool) -> fx.Node:
        """For a slot of one of the layer's steps."""
        if isinstance(given, Dropout):
            key = match.x, layer.product.sizes[1], value(given.node).dtype, layer.product.kind
            with self._graph.inserting_before(given.node):
                if key not in self._ones or self._ones[key] > given.node:
                    self._ones[key] = self._add(ones_for, self._input(match), *key[1:3])
                dtype = value(layer.nodes[0]).dtype
                return self._add(mask_of, self._ones[key], given.p, given.inplace, dtype)
        node = given.node
        if given.less is not None:
            node = self._add(operator.sub, node, given.less)
        elif learns and not given.kept and self._may_be_overwritten(node, match):
            node = self._add(torch.clone, node)  # the backward pass recomputes from it
        if not given.per_row:
            return self._vector(node, layer, value(given.node).dim())
        if layer.product.channels_first:
            return self._add(_channels_last, node, value(layer.result).dim())
        return node

    def _may_be_overwritten(self, node: fx.Node, match: Match) -> bool:
        if node is match.x and has_gradient(match.layers[0].product.weight):
            return False  # eager keeps it too
        span = match.nodes[-1], self._graph.output_node()
        return _may_change(node) or self._effects.between(*span, [node], self._calls)

    def _behind(self, view: fx.Node, source: Any) -> fx.Node | None:
        """The source of a view that only this layer reads, which saves making the view twice."""
        reader, *others = view.users
        if source is None or others or self._effects.between(view, reader, [source], self._calls):
            return None
        self.bypassed.append(view)
        return source

    def _scaled(self, node: fx.Node, factors: Sequence[Factor]) -> fx.Node:
        number = constant_product([each for each in factors if isinstance(each.by, float)])
        if number != 1:
            node = self._add(operator.mul, node, number)
        for each in factors:
            if isinstance(each.by, fx.Node):
                node = self._add(operator.truediv if each.divides else operator.mul, node, each.by)
        return node


def _by_member(vector: Tensor, members: int) -> Tensor:
    """From [members, 1, width], or from a vector that all share."""
    rows = vector.reshape(-1, vector.size(-1))
    return rows if len(rows) == members else rows.expand(members, -1)


def _channels_last(operand: Tensor, dims: int) -> Tensor:
    return operand[(None,) * (dims - operand.dim())].movedim(1, -1)


def _channels_first(y: Tensor, contiguous: bool) -> Tensor:
    """With eager's strides, on which a later `view` may depend."""
    return y.movedim(-1, 1).contiguous() if contiguous else y.movedim(-1, 1)


def _may_change(node: fx.Node) -> bool:
    """A tensor with no gradient is state, such as a buffer, unless it is a frozen parameter."""
    source = spellings.transposed_from(node) or node
    return not (has_gradient(node) or _is_parameter(source))


def _is_parameter(node: fx.Node | None) -> bool:
    return isinstance(unbatched(value(node)), torch.nn.Parameter)


def _with_constants(readings: Sequence[Reading], make_runner: MakeRunner) -> Callable[..., Tensor]:
    """A runner that also takes each layer's constants. All their values share one kernel."""
    layers = [reading.layer(Activation(reading.activation.name)) for reading in readings]

    @functools.lru_cache(maxsize=8)
    def runner_for(constants: tuple[tuple[float, ...], ...]) -> Runner:
        own = (
            layer.with_step(Activation(layer.activation.name, *map(float, given)))
            for layer, given in zip(layers, constants, strict=True)
        )
        return make_runner(Chain(tuple(own)))

    def fused_chain(x: Tensor, parameters: list[Tensor], constants: Any) -> Tensor:
        return runner_for(constants)(x, parameters)

    return fused_chain


def _with_heads(runner: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    def fused_chain_with_heads(
        x: Tensor, parameters: list[Tensor], by_role: Sequence[Sequence[Tensor]], *more: Any
    ) -> Sequence[Tensor]:
        return run_heads(lambda last: runner(x, parameters + last, *more), by_role)

    return fused_chain_with_heads
