"""The compile-time records that the kernels are specialised on, and the geometry behind them.

A Linear is the product [M, K] × [K, N]: M rows, K input features, N output features.

The kernels find a chain's parameters in one flat list of *entries*: for each layer the address
of each slot, and then, if its activation has constants, their bits. A layer outside a loop gets
its entries as arguments of the launch. In a loop it reads them from a table of addresses.
"""

import hashlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

from fusedmlp.kernels import activations, chain
from fusedmlp.kernels.chain import OPERANDS, Layer, Norm, Offset, Step

ABSENT = -1
CONSTANTS = "constants"
STEP_ROLES = ("scale", "shift", "mean", "variance", *OPERANDS, CONSTANTS)  # a Boundary's entries
# Triton's cache sees the fields of these records, but not their properties or the tables behind.
_FILES = (__file__, activations.__file__, chain.__file__)
_SOURCE = hashlib.sha256(b"".join(Path(each).read_bytes() for each in _FILES)).hexdigest()[:8]


@dataclass(frozen=True)
class Meta:
    """What every part of one launch shares."""

    block_m: int
    block_k: int  # the most that one product sums over
    dtype: Any  # Triton's dtypes
    parameter_dtype: Any
    operand_dtype: Any
    skip_dtype: Any
    scaled: bool  # fp32 that goes to the tensor cores as fp16 (jit/matmul.py)
    planes: int
    stage_width: int  # of a stage (jit/linear.py), or 0
    num_stages: int  # of the loops over rows, inputs and outputs. Stating it loads any tile ahead
    members: int = 1  # of an ensemble (jit/memory.py)
    chained: bool = False  # split products always feed one another: apart, they would spill
    source: str = _SOURCE


@dataclass(frozen=True)
class Tile:
    start: int  # its first column
    size: int


@dataclass(frozen=True)
class Advance:
    """How far each iteration of a loop moves a spec's offsets. All are 0 outside a loop."""

    entry: int = 0
    saved: int = 0
    scratch: int = 0
    gradient: int = 0
    packed: int = 0
    choices: int = 0  # the iterations, if all their entries are arguments and there is no table


@dataclass(frozen=True)
class Boundary:
    """What lies between two products, or before the first, or after the last.

    buffers.py has a picture of the buffers that the offsets point into.
    """

    width: int
    stride: int  # of its rows in memory
    activation: str = "identity"
    norm: Norm | None = None
    steps: tuple[Step, ...] = ()
    members: int = 1
    # What its steps need.
    whole_rows: bool = False
    in_fp32: bool = False
    heavy: bool = False
    # Its place in the chain and in a launch.
    first: bool = False
    last: bool = False
    index: int = 0  # from 0 at the input. Only the kernel for higher derivatives asks
    tiles: tuple[Tile, ...] = ()
    advance: Advance = Advance()
    # Entries.
    scale: int = ABSENT
    shift: int = ABSENT
    mean: int = ABSENT
    variance: int = ABSENT
    factor: int = ABSENT
    factor2: int = ABSENT
    mask: int = ABSENT
    term: int = ABSENT
    constants: int = ABSENT
    # Columns of the saved buffer.
    saved: int = ABSENT  # the pre-activation
    saved_sum: int = ABSENT  # the value after "add"
    saved_result: int = ABSENT  # the next product's operand
    # Columns of the scratch buffer, for the gradient of the value that is set aside.
    skip_read: int = ABSENT
    skip_write: int = ABSENT
    # And for the gradients of operands, whose rows have no padding.
    dfactor: int = ABSENT
    dfactor2: int = ABSENT
    dterm: int = ABSENT
    # Offsets in a row of partial sums.
    dscale: int = ABSENT
    dshift: int = ABSENT

    @property
    def definition(self) -> activations.Definition:
        return activations.ACTIVATIONS[self.activation]

    @property
    def offset(self) -> float:
        return sum(step.by for step in self.steps if isinstance(step, Offset))

    @property
    def block(self) -> int:
        return self.tiles[0].size

    @property
    def saved_columns(self) -> int:
        stored = (self.saved, self.saved_sum, self.saved_result)
        return self.stride * sum(column != ABSENT for column in stored)

    @property
    def gradient_size(self) -> int:
        return self.members * self.width * ((self.dscale != ABSENT) + (self.dshift != ABSENT))


@dataclass(frozen=True)
class Linear:
    """One product, with the boundary that comes before it."""

    prologue: Boundary
    outputs: int
    weight: int  # entries
    bias: int
    n_tiles: tuple[Tile, ...] = ()
    dweight: int = ABSENT  # offsets in a row of partial sums
    dbias: int = ABSENT
    packed: int = ABSENT  # its offset in the workspace (ops/pack.py)
    outermost: bool = False  # the chain's first or last, whose outer columns may be in any units
    epilogue: Boundary | None = None  # the next boundary, in a kernel that ends a layer with it
    members: int = 1
    transposed: bool = False  # its weight, and so that gradient, is [inputs, outputs]

    @property
    def advance(self) -> Advance:
        return self.prologue.advance

    @property
    def inputs(self) -> int:
        return self.prologue.width

    @property
    def block_k(self) -> int:
        return self.prologue.block

    @property
    def block_n(self) -> int:
        return self.n_tiles[0].size

    @property
    def k_span(self) -> int:
        """Its inputs with their padding."""
        return _span(self.inputs, self.prologue.tiles)

    @property
    def n_span(self) -> int:
        return _span(self.outputs, self.n_tiles)

    @property
    def packed_stride(self) -> int:
        """It holds whole chunks of a staged product."""
        return -(-self.k_span // 64) * 64

    @property
    def packed_plane(self) -> int:
        return self.n_span * self.packed_stride

    def packed_size(self, planes: int) -> int:
        """In halves: the planes, and two fp32 vectors."""
        return planes * self.packed_plane + 4 * self.n_span

    @property
    def blocks(self) -> int:
        return -(-self.inputs // self.block_k) * -(-self.outputs // self.block_n)

    @property
    def entries(self) -> int:
        own = (*(getattr(self.prologue, role) for role in STEP_ROLES), self.bias)
        return 1 + sum(entry != ABSENT for entry in own)

    @property
    def gradient_size(self) -> int:
        columns = self.inputs * (self.dweight != ABSENT) + (self.dbias != ABSENT)
        return self.members * self.outputs * columns

    def before(self, **changes: Any) -> "Linear":
        return replace(self, prologue=replace(self.prologue, **changes))

    def chunked(self, block_k: int, block_n: int) -> "Linear":
        """With one tile per side. A side that is wider is walked in chunks of that tile."""
        tiled = self.before(tiles=chunk(self.inputs, block_k))
        return replace(tiled, n_tiles=chunk(self.outputs, block_n))


@dataclass(frozen=True)
class Loop:
    """Linears, or in backward segments, that run once or repeat."""

    body: tuple[Any, ...]
    iterations: int = 1
    by_quarters: bool = False  # see forward.loop_by_quarters


@dataclass(frozen=True)
class ForwardSpec:
    loops: tuple[Loop, ...]  # of Linears. The first and the last are one Linear each
    output: Boundary
    packed: int = 0  # elements of the workspace that hold weights

    @property
    def first(self) -> Linear:
        return self.loops[0].body[0]

    @property
    def last(self) -> Linear:
        return self.loops[-1].body[-1]


def _span(width: int, tiles: tuple[Tile, ...]) -> int:
    covered = tiles[-1].start + tiles[-1].size
    return -(-width // covered) * covered


def row_stride(width: int) -> int:
    """Stored rows are padded so that every load and store of them is a wide one."""
    return -(-width // 16) * 16


def padded(width: int) -> int:
    """Tile sides are powers of two. Sides under 16 have been miscompiled (Triton #7830, #10629)."""
    return max(16, 1 << (width - 1).bit_length())


def column_tiles(width: int, widest: int) -> tuple[Tile, ...]:
    """Whole tiles, then one or two for the rest: 96 is 64 + 32, and 192 is 128 + 64."""
    sizes = [widest] * (width // widest)
    if rest := width % widest:
        half = padded(rest) // 2
        splits = not sizes and rest > 32 and padded(rest - half) < half
        sizes += [half, padded(rest - half)] if splits else [padded(rest)]
    return tuple(map(Tile, itertools.accumulate([0, *sizes]), sizes))


def chunk(width: int, widest: int) -> tuple[Tile]:
    """The one tile in which a side is walked. 64s cover 192 with less padding than 128s."""
    if width > widest > 64 and 0 < width % widest <= widest // 2:
        return (Tile(0, widest // 2),)
    return (Tile(0, min(padded(width), widest)),)


def entry_roles(layer: Layer) -> list[str]:
    return [*layer.shapes, CONSTANTS] if layer.activation.definition.constants else [*layer.shapes]


def entries_in(layers: Sequence[Layer]) -> list[str]:
    """The role of each."""
    return [role for layer in layers for role in entry_roles(layer)]


def specs_of(layers: Sequence[Layer]) -> tuple[list[Linear], Boundary]:
    """Each Linear, and the boundary after the last: with their entries, but no tiles or offsets."""
    numbers, linears = itertools.count(), []
    boundary = Boundary(layers[0].inputs, layers[0].inputs, first=True)
    for layer in layers:
        entry = {role: next(numbers) for role in entry_roles(layer)}
        own, members = (entry["weight"], entry.get("bias", ABSENT)), layer.members or 1
        linears.append(
            Linear(boundary, layer.outputs, *own, members=members, transposed=layer.transposed)
        )
        boundary = Boundary(
            layer.outputs,
            row_stride(layer.outputs),
            layer.activation.name,
            layer.norm,
            layer.generic.steps,
            members,
            layer.whole_rows,
            layer.in_fp32,
            layer.heavy,
            **{role: entry[role] for role in STEP_ROLES if role in entry},  # type: ignore[arg-type]
        )
    for end in (0, -1):
        linears[end] = replace(linears[end], outermost=True)
    return linears, replace(boundary, last=True)


def find_loops(keys: Sequence[Hashable], periods: Iterable[int]) -> Iterator[tuple[int, int, int]]:
    """Cover `keys` with (start, period, iterations). The first and the last stand alone."""
    start, periods = 0, tuple(periods)
    while start < len(keys):
        best = (1, 1)
        for period in periods if start else ():
            count, body = 1, keys[start : start + period]
            while (end := start + (count + 1) * period) < len(keys):
                if keys[end - period : end] != body:
                    break
                count += 1
            # A longer body must earn its compile time, and two layers are not worth a table.
            if count > 1 and count * period >= max(3, math.prod(best) + period):
                best = (period, count)
        yield start, *best
        start += math.prod(best)


def with_arguments(spec: Any) -> tuple[Any, list[int]]:
    """The entries outside its loops become a launch's arguments, and it is renumbered to suit."""
    entries: list[int] = []

    def renumbered(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(renumbered, part))
        if not is_dataclass(part) or isinstance(part, Step | type):
            return part
        if isinstance(part, Linear | Boundary) and part.advance.entry:
            return part
        changes = {name: renumbered(getattr(part, name)) for name in part.__dataclass_fields__}
        for role in (*STEP_ROLES, "weight", "bias"):
            if changes.get(role, ABSENT) != ABSENT:
                entries.append(changes[role])
                changes[role] = len(entries) - 1
        return replace(part, **changes)

    return renumbered(spec), entries
