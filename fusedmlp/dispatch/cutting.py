"""Which layers of a call go to one kernel, and which stay with PyTorch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fusedmlp.errors import Refusal
from fusedmlp.kernels.chain import (
    IDENTITY,
    WIDEST_END,
    WIDEST_HIDDEN,
    Activation,
    Call,
    Chain,
    Layer,
)
from fusedmlp.kernels.planning import layerwise

# In "auto", a chain is cut so that a configuration compiles in under 10 s
# (docs/contributing/kernels.md).
_MOST_UNROLLED = 12
SINGLE_LINEAR = "a single Linear has nothing to be fused with"


def _limits(hidden: int, end: int) -> str:
    return f"the kernels take hidden layers up to {hidden} and ends up to {end}"


TOO_WIDE = _limits(layerwise.WIDEST_HIDDEN, layerwise.WIDEST_END)


@dataclass(frozen=True)
class Piece:
    """Layers `start` to `stop`: a call for the kernels, or the reason that there is none."""

    start: int
    stop: int
    call: Call | Refusal
    after: Activation = IDENTITY  # an output activation that is left to PyTorch


def cut(call: Call, *, autocast: bool, for_speed: bool) -> list[Piece]:
    """Cover a chain with pieces. `for_speed` also leaves out what is legal but cannot pay."""
    layers, sizes, count = call.chain.layers, call.chain.sizes, len(call.chain.layers)
    hidden, end = WIDEST_HIDDEN, WIDEST_END
    if layerwise.knows(call):
        hidden, end = layerwise.WIDEST_HIDDEN, layerwise.WIDEST_END
    too_wide = [] if call.streamed else [i for i in range(1, count) if sizes[i] > hidden]
    runs = []
    for start, stop in itertools.pairwise([0, *too_wide, count]):
        widest = hidden if layers[stop - 1].whole_rows else end
        ends = _ends(call.chain, start + (sizes[start] > end), stop - (sizes[stop] > widest))
        if len(ends) < 2:
            continue
        start, stop = ends[0], ends[-1]
        if stop - start > 1 or layers[start].heavy or (count == 1 and not for_speed):
            for run in _by_width(call, ends):
                unrolls = for_speed and not call.part(*run).wide
                runs += _quick_to_compile(call, *run) if unrolls else [run]

    if sizes[-1] > hidden and layers[-1].whole_rows:
        refusal = Refusal(f"the kernels take norms and skips up to a width of {hidden}")
    elif too_wide or max(sizes[0], sizes[-1]) > end:
        refusal = Refusal(_limits(hidden, end))
    else:
        refusal = Refusal(SINGLE_LINEAR)
    pieces, done = [], 0
    for start, stop in runs:
        if start > done:
            pieces.append(Piece(done, start, refusal))
        pieces.append(_kernel_piece(call, start, stop, autocast))
        done = stop
    return pieces + [Piece(done, count, refusal)] * (done < count)


def fused_layers(
    layers: Sequence[Layer], sizes: Sequence[tuple[int, int]], dtype: torch.dtype
) -> list[int]:
    """The indices of those that a GPU's kernels take, given each one's inputs and outputs."""
    sized = (replace(each, inputs=a, outputs=b) for each, (a, b) in zip(layers, sizes, strict=True))
    chain = Chain(tuple(sized))
    call = Call(chain, dtype, dtype, dtype, False, False, (False,) * len(chain.parameters))
    pieces = cut(call, autocast=False, for_speed=True)
    return [i for p in pieces if not isinstance(p.call, Refusal) for i in range(p.start, p.stop)]


def _ends(chain: Chain, least: int, most: int) -> list[int]:
    """Where a piece may start or stop: not between a skip and its addition."""
    inside = {index for source, total in chain.skips for index in range(source + 1, total + 1)}
    return [index for index in range(least, most + 1) if index not in inside]


def _by_width(call: Call, ends: list[int]) -> list[tuple[int, int]]:
    """Wide runs, which take a launch for each layer, and the narrow ones that are one kernel."""
    first, last, sizes = ends[0], ends[-1], call.chain.sizes
    if not call.part(first, last).wide:
        return [(first, last)]

    def is_wide(block: tuple[int, int]) -> bool:
        hidden = [sizes[i] for i in block if first < i < last]
        return max(hidden, default=0) > WIDEST_HIDDEN or call.part(*block).wide

    cuts = {first, last}
    for wide, group in itertools.groupby(itertools.pairwise(ends), is_wide):
        blocks = list(group)
        start, stop = blocks[0][0], blocks[-1][1]
        part = call.part(start, stop)
        if not wide and stop - start > 1 and not (part.training and layerwise.is_offered(part)):
            cuts |= {start, stop}
    return list(itertools.pairwise(sorted(cuts)))


def _kernel_piece(call: Call, start: int, stop: int, autocast: bool) -> Piece:
    part, after = call.part(start, stop), IDENTITY
    if part.training:
        # The input is cast first, as autocast does, and backward reads the copy.
        part = replace(part, input_dtype=part.dtype)
    *layers, last = part.chain.layers
    final = stop == len(call.chain.layers)
    if autocast and final and last.activation.definition.widened and not last.in_fp32:
        part = replace(part, chain=Chain((*layers, replace(last, steps=()))))
        after = last.activation
    return Piece(start, stop, part, after)


def _quick_to_compile(call: Call, start: int, stop: int) -> list[tuple[int, int]]:
    """Layers that do not repeat are unrolled, so a long run of them is halved."""
    costs = _unrolled(call, start, stop)
    equal_widths = len(costs) <= 3  # the first layer, a loop and the last
    if equal_widths or sum(costs) * (2 if call.training else 1) <= _MOST_UNROLLED:
        return [(start, stop)]
    third = (stop - start + 2) // 3
    if not (middles := _ends(call.chain, start + third, stop - third)):
        return [(start, stop)]
    middle = min(reversed(middles), key=lambda index: abs(2 * index - start - stop))
    return _quick_to_compile(call, start, middle) + _quick_to_compile(call, middle, stop)


def _unrolled(call: Call, start: int, stop: int) -> list[int]:
    """The compiler's work for each loop, and for each layer that is in none."""
    kinds = list(zip(call.generic.chain.layers, call.learned, strict=True))[start:stop]
    costs = []
    while kinds:
        layer, length = kinds[0][0], 1
        while kinds[length : length + 1] == kinds[:1]:
            length += 1
        if length == 1 and any(each.heavy for each, _ in kinds[:2]):  # blocks of two layers
            blocks = 1
            while kinds[2 * blocks : 2 * blocks + 2] == kinds[:2]:
                blocks += 1
            length = 2 * blocks if blocks > 1 else 1
        costs.append(min(length, 2) * (2 if max(layer.inputs, layer.outputs) > 128 else 1))
        kinds = kinds[length:]
    return costs
