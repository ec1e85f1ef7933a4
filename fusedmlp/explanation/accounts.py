"""Accounting for each dense layer of a surveyed call: by dispatch's notes, or by the matcher."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import fx, nn

from fusedmlp.dispatch.cutting import SINGLE_LINEAR, TOO_WIDE, fused_layers
from fusedmlp.explanation import KERNEL_PATHS, ChainReport, Explanation
from fusedmlp.explanation.blockers import Blockers
from fusedmlp.explanation.survey import Noted, Survey, Weight
from fusedmlp.graph import spellings, stops
from fusedmlp.graph.matching import Match, dense_layers, find_chains
from fusedmlp.graph.nodes import value
from fusedmlp.kernels.chain import Layer


def explanation_of(
    eager: Survey, graphs: Survey | None, names: Mapping[Hashable, str], first: list[ChainReport]
) -> Explanation:
    """`eager` has watched the whole call uncompiled, and `graphs` its compiled parts."""
    layers, counted, fused = _Layers(eager), set[Hashable](), 0
    noted = [(layers.recognised(each), True) for each in (graphs.noted if graphs else [])]
    noted += [(each, False) for each in eager.noted]
    rest = ((run, False) for run in layers.rest(counted, bool(graphs)))
    found: list[tuple[int, ChainReport]] = []
    for each, compiled in itertools.chain(noted, rest):
        # A chain may be called twice, and an inner Sequential reports what the outer one has.
        if new := {weight.key for weight in each.weights} - counted:
            counted |= new
            fused += len(new) if each.path in KERNEL_PATHS else 0
            own = tuple(filter(None, (names.get(weight.parameter) for weight in each.weights)))
            reason = layers.with_blocker(each, compiled)
            report = ChainReport(own, each.sizes, each.path, reason, each.tiles)
            found.append((layers.time(each), report))
    chains = (report for _, report in sorted(found, key=lambda pair: pair[0]))
    return Explanation((*first, *chains), fused, len(counted))


class _Layers:
    """What the uncompiled call showed."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._matches = survey, find_chains(survey.graph)
        self._weights: dict[fx.Node, list[Weight]] = {}
        for node in dense_layers(survey.graph):
            product = spellings.any_product(node)
            assert product
            shape = tuple(value(product.weight).shape)
            shape = shape[:2] if product.channels_first else shape[-2:]
            shape = shape[::-1] if product.transposed else shape
            self._weights[node] = survey.weights(product.weight, shape)
        self._blockers = Blockers(survey.graph, self._weights)
        sightings = [(node.meta["time"], own) for node, own in self._weights.items()]
        sightings += [(each.time, each.weights) for each in survey.noted]
        self._first: dict[Hashable, tuple[int, Weight]] = {}
        for time, weights in sorted(sightings, key=lambda pair: pair[0]):
            for weight in weights:
                self._first.setdefault(weight.key, (time, weight))
        self._nodes = {own.key: node for node, each in self._weights.items() for own in each}
        self._match_of = {x.nodes[0]: match for match in self._matches for x in match.readings}
        self._recognised: set[Hashable] = set()

    def time(self, noted: Noted) -> int:
        return min(self._first.get(each.key, (0, each))[0] for each in noted.weights)

    def recognised(self, noted: Noted) -> Noted:
        """A weight that was made anew for this run is known only by its shape and its turn."""
        weights = []
        for weight in noted.weights:
            if weight.key not in self._first:
                known = (each for _, each in self._first.values())
                free = [each for each in known if each.key not in self._recognised]
                alike = [each for each in free if each.shape == weight.shape]
                weight = min(alike, key=lambda each: each.parameter is not None, default=weight)
            self._recognised.add(weight.key)
            weights.append(weight)
        return replace(noted, weights=weights)

    def rest(self, counted: set[Hashable], compiled: bool) -> Iterator[Noted]:
        """The layers that never reached dispatch, in the runs that the matcher would join."""
        # Something that watches the call has said why, without naming layers.
        excuses = [each.reason for each in self._survey.noted if not each.weights]
        for match in self._matches:
            weights = [[w for x in row for w in self._weights[x.nodes[0]]] for row in match.rows]
            for done, run in itertools.groupby(weights, lambda own: own[0].key in counted):
                if not done:
                    missed = compiled and not match.stays_as_written
                    why = _why_untraced(match) if missed else _remedy(match)
                    yield Noted.of(list(run), "torch", excuses[0] if excuses else why)
        for node, own in self._weights.items():
            if node not in self._match_of:
                yield Noted.of([own], "torch", _why_unmatched(node))

    def with_blocker(self, noted: Noted, compiled: bool) -> str:
        last = self._nodes.get(noted.weights[-1].key)
        match = self._match_of.get(last) if last else None
        if match is None:
            results = [] if compiled else noted.results
        else:
            ends = match.rows[-1]
            results = [each.result for each in ends] if any(last in e.nodes for e in ends) else []
        blocker = self._blockers.after(results)
        if noted.reason is not SINGLE_LINEAR:
            return f"{noted.reason}; ends at {blocker}" if blocker else noted.reason
        return self._why_alone(match, blocker, compiled) if match else noted.reason

    def _why_alone(self, match: Match, blocker: str, compiled: bool) -> str:
        if self._is_too_wide(match.layers[0].nodes[0]):
            return TOO_WIDE
        beside = (match.x, *match.layers[-1].result.users)
        if len(match.readings) > 1 or any(each.meta.get("kernel") for each in beside):
            if compiled:
                cause = f" at {stop}" if (stop := _stop(match)) else " or a write in place"
                return f"a graph break{cause} parts it from the layer beside it"
            return "fuse cannot join it to the layer beside it: call fusedmlp.compile"
        if blocker:
            return f"it is parted from the next layer by {blocker}"
        if blocker := self._blockers.before(match.x):
            return f"{blocker}, and no layer follows it"
        return SINGLE_LINEAR

    def _is_too_wide(self, layer: fx.Node) -> bool:
        """Whether it would join none of its neighbours, even with nothing between them."""
        before, after = self._blockers.neighbours(layer)
        pairs = [*((each, layer) for each in before), *((layer, each) for each in after)]
        sizes: list[Any] = [[self._weights[node][0].shape[::-1] for node in two] for two in pairs]
        sizes = [pair for pair in sizes if all(len(each) == 2 for each in pair)]
        bare, dtype = [Layer(0, 0)] * 2, value(layer).dtype
        return bool(sizes) and not any(fused_layers(bare, pair, dtype) for pair in sizes)


def _stop(match: Match) -> str:
    meta = match.layers[0].nodes[0].meta
    return stops.nearest(meta["modules"], meta["lines"])


def _why_untraced(match: Match) -> str:
    if stop := _stop(match):
        return f"its function runs as plain Python, because of {stop}"
    return "it is in no compiled graph: it is called outside fusedmlp.compile"


def _remedy(match: Match) -> str:
    if len(match.readings) == 1:
        return SINGLE_LINEAR
    # Each layer's own class, and the forward that called it.
    places = {tuple(type(m).forward for m in x.nodes[0].meta["modules"]) for x in match.readings}
    in_sequential = places == {(nn.Linear.forward, nn.Sequential.forward)}
    return f"it is not fused: call {'fusedmlp.fuse or ' if in_sequential else ''}fusedmlp.compile"


def _why_unmatched(node: fx.Node) -> str:
    product = spellings.any_product(node)
    if product and not product.channels_first and value(product.weight).dim() > 2:
        return "its weight is a stack of matrices, and its input does not have that one axis first"
    return "it runs under torch.func, or on tensors that are not ordinary ones"
