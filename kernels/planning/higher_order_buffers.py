"""Which calls have kernels for higher derivatives, and how a chain is laid over them.

Each program of ops/higher_order.py has a scratch area of its own, in columns of whole jets:

    | relay 0 | relay 1 | x | pre-activation 1 | ... | pre-activation L |

The relays take turns in carrying jets that are wider than a tile from layer to layer.
"""

import itertools
from dataclasses import dataclass, replace

from fusedmlp.kernels.chain import WIDEST_END, WIDEST_HIDDEN, Call
from fusedmlp.kernels.planning import layerwise
from fusedmlp.kernels.planning.buffers import training_layout
from fusedmlp.kernels.planning.specs import (
    ABSENT,
    Advance,
    Boundary,
    Loop,
    chunk,
    entry_roles,
    row_stride,
    specs_of,
)

HIGHEST_ORDER = 2
_MOST_LAYERS = 128  # a launch takes 4 KB of arguments, and a layer has up to three


@dataclass(frozen=True)
class Sweep:
    loops: tuple[Loop, ...]  # each of one Linear, with its epilogue
    relay_columns: int
    scratch_columns: int
    gradient_size: int
    gradient_stride: int  # of a row of partial sums

    @property
    def input(self) -> Boundary:
        return self.loops[0].body[0].prologue

    @property
    def output(self) -> Boundary:
        return self.loops[-1].body[0].epilogue


def fits_jets(call: Call) -> bool:
    """Otherwise only first derivatives may have kernels, with a launch for each layer."""
    known = all(step.has_jets for layer in call.chain.layers for step in layer.steps)
    return known and not (call.wide or call.streamed)


def obstacle(call: Call) -> str | None:
    """Why derivatives of `call.order` have no kernels, if they have none."""
    if call.order > HIGHEST_ORDER:
        return "third derivatives, and derivatives of a parameter's gradient, have no kernels"
    if call.chain.members:
        return "ensembles have no kernels for higher derivatives"
    if not fits_jets(call) and layerwise.is_offered(call):
        return None
    if not all(step.has_jets for layer in call.chain.layers for step in layer.steps):
        return "norms, skips and operands have no kernels for higher derivatives"
    if call.wide or call.streamed:
        hidden, ends = WIDEST_HIDDEN, WIDEST_END
        if call.order == 1 and layerwise.knows(call):
            hidden, ends = layerwise.WIDEST_HIDDEN, layerwise.WIDEST_END
        limits = f"hidden layers up to {hidden} and ends up to {ends}"
        return f"these derivatives have kernels for {limits}"
    if len(call.chain.layers) > _MOST_LAYERS:
        return f"higher derivatives have kernels for up to {_MOST_LAYERS} layers"
    return None


def _runs(call: Call) -> list[list[int]]:
    """Layers that one loop can take."""
    layers = call.chain.layers
    before = [(), *(layer.generic.steps for layer in layers)]

    def pattern(i: int) -> object:
        return layers[i].shapes, before[i], before[i + 1], call.learned[i], i + 1 == len(layers)

    return [list(run) for _, run in itertools.groupby(range(len(layers)), pattern)]


def _columns(boundary: Boundary) -> int:
    return -(-boundary.width // boundary.block) * boundary.block


def sweep_of(call: Call, block: int) -> Sweep:
    linears, output = specs_of(call.chain.layers)
    boundaries = [
        replace(each, index=index, tiles=chunk(each.width, block))
        for index, each in enumerate((*(linear.prologue for linear in linears), output))
    ]
    relay = max((_columns(each) for each in boundaries if each.width > each.block), default=0)
    *saved, columns = itertools.accumulate(map(_columns, boundaries), initial=2 * relay)
    boundaries = [replace(each, saved=at) for each, at in zip(boundaries, saved, strict=True)]
    offsets, size = {}, 0  # in the order of an ordinary backward pass, so that the two can be added
    for slot, elements in training_layout(call).gradients:
        offsets[slot], size = size, size + elements
    gradients = call.chain.by_layer(offsets.get(slot, ABSENT) for slot in range(len(call.wanted)))

    def looped(run: list[int]) -> Loop:
        i = run[0]
        linear = replace(
            linears[i],
            n_tiles=boundaries[i + 1].tiles,
            dweight=gradients[i]["weight"],
            dbias=gradients[i].get("bias", ABSENT),
        )
        entries = len(entry_roles(call.chain.layers[i]))
        advance = Advance(
            entries, _columns(boundaries[i]), gradient=linear.gradient_size, choices=len(run)
        )
        assert all(
            gradients[i + it][role] == gradients[i][role] + it * advance.gradient
            for it in range(len(run))
            for role in call.learned[i]
        )
        before, after = (replace(each, advance=advance) for each in boundaries[i : i + 2])
        return Loop((replace(linear, prologue=before, epilogue=after),), len(run))

    return Sweep(tuple(map(looped, _runs(call))), relay, columns, size, row_stride(size))
