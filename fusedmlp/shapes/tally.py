"""Where a model's parameters are, whether it was read from a module, a file or a shape."""

import itertools
from dataclasses import dataclass
from typing import Literal, get_args

from fusedmlp.shapes.shape import MAX_DEPTH, Shape

Kind = Literal["dense", "convolution", "embedding", "other"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Part:
    """One layer. Parameters that it shares with a layer already counted are in `tied`."""

    name: str
    kind: Kind
    parameters: int
    weight: tuple[int, ...] = ()  # its weight's dimensions, in PyTorch's order
    tied: int = 0


@dataclass(frozen=True, repr=False)
class Count:
    """A model's parameters, with tied weights counted once."""

    layers: tuple[Part, ...]

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def breakdown(self) -> dict[Kind, int]:
        """Parameters by kind: dense, convolution, embedding and other."""
        totals = dict.fromkeys(KINDS, 0)
        for layer in self.layers:
            totals[layer.kind] += layer.parameters
        return totals

    def __repr__(self) -> str:
        kinds = ", ".join(f"{kind}={number}" for kind, number in self.breakdown.items())
        return f"Count(parameters={self.parameters}, {kinds})"

    def __str__(self) -> str:
        total = self.parameters
        digits = len(f"{total:,}")
        lines = [
            f"{kind:<12}{number:>{digits},}  {percent(number, total):>6}"
            for kind, number in self.breakdown.items()
        ]
        return "\n".join([*lines, f"{'parameters':<12}{total:,}"])


def tally_shape(shape: Shape) -> Count:
    return Count(
        tuple(
            Part(str(number), "dense", layer.parameters, (layer.outputs, layer.inputs))
            for number, layer in enumerate(shape.layers, start=1)
        )
    )


def dense_chain(count: Count) -> Shape | None:
    """The MLP that a model's matrices form, if it has no others and each feeds the next."""
    if not (matrices := chained_layers(count)):
        return None
    bias = any(m.parameters + m.tied > m.weight[0] * m.weight[1] for m in matrices)
    return Shape([matrices[0].weight[1], *(m.weight[0] for m in matrices)], bias)


def chained_layers(count: Count) -> list[Part]:
    """Those matrices from first to last, or none."""
    matrices = [layer for layer in count.layers if len(layer.weight) > 1]
    if len(matrices) > MAX_DEPTH + 1:
        return []
    if any(m.kind != "dense" or len(m.weight) != 2 or 0 in m.weight for m in matrices):
        return []
    # Sorted by name, `hidden` comes before `input`; but nothing feeds the first layer, and the
    # last feeds nothing.
    outputs, inputs = ({m.weight[side] for m in matrices} for side in (0, 1))
    by_ends = sorted(matrices, key=lambda m: (m.weight[1] in outputs, m.weight[0] not in inputs))
    for order in (matrices, by_ends):
        if all(a.weight[0] == b.weight[1] for a, b in itertools.pairwise(order)):
            return order
    return []


def percent(part: int, whole: int, decimals: int = 0) -> str:
    """A share that never rounds to 0% or 100% unless it is exactly that."""
    if not part:
        return "0%"
    for places in (decimals, decimals + 1):
        text = f"{100 * part / whole:,.{places}f}"
        if part == whole or float(text.replace(",", "")) not in (0, 100):
            return text + "%"
    step = 10.0**-places
    if 2 * part < whole:
        return f"<{step:.{places}f}%"
    return f">{100 - step:.{places}f}%" if part < whole else ">100%"
