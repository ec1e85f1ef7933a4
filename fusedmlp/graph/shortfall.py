"""Noticing, from what is traced, that most of a compiled model would stay unfused on a GPU."""

import contextlib
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from torch import fx, nn

from fusedmlp.dispatch.cutting import fused_layers
from fusedmlp.dispatch.reports import recorders
from fusedmlp.graph import spellings
from fusedmlp.graph.matching import Match, dense_layers
from fusedmlp.graph.nodes import value
from fusedmlp.kernels.chain import Activation

_counting: list["Tally"] = []  # the one whose function is being traced, under Dynamo's lock


class Tally:
    """The layers that the traces of one `compile` have met, each by its largest parameter."""

    def __init__(self, model: object = None) -> None:
        linears = model.modules() if isinstance(model, nn.Module) else ()
        self._least_total = sum(isinstance(each, nn.Linear) for each in linears)
        self.met, self.fused = set[Hashable](), set[Hashable]()
        self.has_news, self._said = False, set[str]()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        _counting.append(self)
        try:
            yield
        finally:
            self.has_news = True
            _counting.pop()

    def note_stop(self, code: CodeType, owner: object) -> None:
        """The layers that such a function calls by itself may never be traced."""
        children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
        named = [children[name] for name in code.co_names if name in children]
        named += [inner for each in named if isinstance(each, nn.ModuleList) for inner in each]
        if not any(isinstance(each, nn.modules.lazy.LazyModuleMixin) for each in named):
            self.met |= {_key(each.parameters()) for each in named if isinstance(each, nn.Linear)}

    def judge(self) -> None:
        """After a call. A method may use a small part of its model, so all of that counts."""
        self.has_news = bool(recorders)  # `explain` says it anyway
        unfused, total = len(self.met - self.fused), max(len(self.met), self._least_total)
        if 2 * unfused > total and not recorders and not self._said:
            self.warn_once(
                f"Under fusedmlp.compile, {unfused} of {total} layers stay unfused on a GPU. "
                'fusedmlp.explain(model, x, gpu="sm_90") says what stops each layer.'
            )

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=5)


def count(graph: fx.Graph, inputs: Sequence[Any], matches: Sequence[Match]) -> None:
    """Before the graph is rewritten."""
    if not _counting:
        return
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))

    def key(layer: fx.Node) -> Hashable:
        product = spellings.any_product(layer)
        sources = [product.weight] if product else []
        for node in sources:
            sources += [each for each in node.all_input_nodes if each not in sources]
        return _key(given.get(each) for each in sources) or (id(graph), layer.name)

    _counting[-1].met.update(map(key, dense_layers(graph)))
    for match in matches:
        rows = match.rows
        sizes = [(row[0].product.sizes[0], sum(e.product.sizes[1] for e in row)) for row in rows]
        layers = [row[0].layer(Activation(row[0].activation.name)) for row in rows]
        if all(isinstance(size, int) for pair in sizes for size in pair):
            for index in fused_layers(layers, sizes, value(rows[0][0].product.weight).dtype):
                _counting[-1].fused.update(key(each.nodes[0]) for each in rows[index])


def _key(tensors: Iterable[Any]) -> int:
    own = [each for each in tensors if isinstance(each, nn.Parameter) and each.dim() > 1]
    return id(max(own, key=lambda each: each.numel())) if own else 0
