"""How a chain is laid over the kernels: its loops, and the offsets in the buffers of training.

Backward takes the chain in *segments*: runs of layers whose weight gradients fit in registers.
Here is 32-64-64-64-64-4 in segments of two layers, for R rows and P programs:

    x ─ L0 ─ L1 ─┬─ L2 ─ L3 ─┬─ L4 ─ y
                 a           b

    saved     [ a: R × 64 | b: R × 64 ]      forward writes each segment's pre-activation
    scratch   [ R × 64    | R × 64    ]      backward hands gradients from segment to segment
    partials  P × [ dW0 db0 dW1 db1 … ]      each program's sums in fp32; torch.sum ends them

An offset into saved or scratch is a *column*: that many times R elements.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from fusedmlp.kernels.chain import ADD, OPERANDS, SKIP, WIDEST_HIDDEN, Call
from fusedmlp.kernels.planning import layerwise
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.specs import (
    ABSENT,
    Advance,
    Boundary,
    ForwardSpec,
    Linear,
    Loop,
    Tile,
    chunk,
    column_tiles,
    find_loops,
    padded,
    specs_of,
)

if TYPE_CHECKING:
    from fusedmlp.kernels.planning.tilings import Configuration


@dataclass(frozen=True)
class Segment:
    """It starts from a saved pre-activation and recomputes the rest."""

    linears: tuple[Linear, ...]
    on_chip: bool  # else it is one layer, and weight_gradient.py gets its gradients
    first: bool  # its input is the chain's
    last: bool  # its output is the chain's
    passes: bool  # something before its first Linear needs a gradient
    reads: int  # the scratch column of its output's gradient
    read_columns: int
    read_stride: int
    writes: int  # and of its input's
    write_stride: int

    @property
    def head(self) -> Boundary:
        return self.linears[0].prologue


@dataclass(frozen=True)
class Training:
    """The part of a layout that depends on the call alone, never on the configuration.

    So any forward configuration can be followed by any backward one, and torch.compile knows
    the size of what is saved before one is chosen. With one launch for each layer, only that size
    and the places of gradients apply (`Program.readable`).
    """

    boundaries: tuple[Boundary, ...]  # before each layer and after the last, with what is saved
    loops: tuple[Loop, ...]  # of segments, in forward order
    saved_columns: int
    scratch_columns: int
    held: int  # elements of the flat gradient that the backward kernel sums. They come first
    gradients: tuple[tuple[int, int], ...]  # (slot, elements) in the flat gradient's order
    operands: tuple[tuple[int, int], ...]  # (slot, scratch column) of their gradients

    @property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(segment for loop in self.loops for segment in loop.body)


def saving_specs(call: Call) -> tuple[list[Linear], Boundary]:
    """Each Linear and the output boundary, with the columns at which training saves."""
    linears, output = specs_of(call.chain.layers)
    if not call.training:
        return linears, output
    *prologues, output = training_layout(call).boundaries
    return [replace(x, prologue=p) for x, p in zip(linears, prologues, strict=True)], output


def forward_plan(call: Call, configuration: "Configuration") -> ForwardSpec:
    """Layers that repeat become a loop, so that compile time does not grow with depth."""
    linears, output = saving_specs(call)
    tiling, half = configuration.forward, call.dtype.itemsize == 2
    # The chain's two ends pass through memory, one chunk at a time. A norm needs whole rows.
    tiles = [column_tiles(size, tiling.columns) for size in call.chain.sizes]
    narrow = not half and max(call.chain.sizes[1:]) > 64
    tiles[0] = chunk(call.chain.sizes[0], 16 if narrow else min(tiling.block_k, 64 if half else 32))
    tiles[-1] = tiles[-1] if output.whole_rows else chunk(output.width, min(tiling.columns, 128))
    planes, offsets = 1 + configuration.split_fp32, [0]
    for index, linear in enumerate(linears):
        linear = replace(linear.before(tiles=tiles[index]), n_tiles=tiles[index + 1])
        if tiling.weights == "packed" and (index or half):  # see matmul.input_dot
            linear = replace(linear, packed=offsets[-1])
        linears[index] = linear
        offsets.append(offsets[-1] + linear.packed_size(planes) * (linear.packed != ABSENT))

    keys, loops = [_pattern(linear) for linear in linears], []
    periods = (2, 4) if tiling.unroll == 2 else (1, 2, 3, 4)
    for start, period, iterations in find_loops(keys, periods):
        body, packed = linears[start : start + period], offsets[start + period] - offsets[start]
        whole = not body[0].prologue.heavy and body[0].block_k == body[0].block_n == WIDEST_HIDDEN
        quarters = whole and period == 1 and half and not tiling.staged and not call.chain.skips
        loops.append(Loop(_advancing(body, body, iterations, packed=packed), iterations, quarters))
    return ForwardSpec(tuple(loops), replace(output, tiles=tiles[-1]), offsets[-1])


def resident_spec(call: Call) -> ForwardSpec:
    linears, output = saving_specs(call)
    loops = tuple(Loop((each.chunked(WIDEST_HIDDEN, WIDEST_HIDDEN),)) for each in linears)
    return ForwardSpec(loops, replace(output, tiles=loops[-1].body[0].n_tiles))


def streamed_spec(call: Call, columns: int) -> ForwardSpec:
    """The hidden layer is walked in chunks of `columns`, forward and backward."""
    (up, down), output = saving_specs(call)
    if call.training:
        up, down = training_layout(call).segments[0].linears
    hidden = (Tile(0, columns),)
    up = replace(up.chunked(WIDEST_HIDDEN, columns), n_tiles=hidden)
    down = down.chunked(columns, WIDEST_HIDDEN).before(tiles=hidden)
    return ForwardSpec((Loop((up,)), Loop((down,))), replace(output, tiles=down.n_tiles))


def _pattern(linear: Linear) -> object:
    """What two layers must share to be iterations of one loop: all but where they start."""
    own = linear.prologue
    offsets = (own.scale, own.shift, own.saved, own.saved_sum, own.saved_result, linear.bias)
    present = [
        each != ABSENT
        for each in (*offsets, own.dscale, own.dshift, own.dfactor, own.dfactor2, own.dterm)
    ]
    return own.width, linear.outputs, linear.transposed, own.steps, *present


def _advancing(
    linears: Sequence[Linear], body: Sequence[Linear], iterations: int, **others: int
) -> tuple[Linear, ...]:
    if iterations == 1:
        return tuple(linears)
    saved = sum(each.prologue.saved_columns for each in body)
    advance = Advance(sum(each.entries for each in body), saved, **others)
    return tuple(each.before(advance=advance) for each in linears)


def segmented(call: Call, device: Device) -> Call:
    """With three layers in a segment where they fit, which saves a third of the memory traffic.

    The saved buffer keeps the size that it has for `call`, and the gradients keep their order.
    """
    cheap = all(x.activation.cheap and not x.heavy for x in call.chain.layers)
    narrow = call.dtype.itemsize == 2 and max(call.chain.sizes) <= 64
    if call.training and cheap and narrow and device.architecture == 90:
        longer = replace(call, segment_layers=3)
        if training_layout(longer).saved_columns < training_layout(call).saved_columns:
            return longer
    return call


def _cut_segments(call: Call) -> list[tuple[range, bool]]:
    """Runs of layers whose weight gradients fit in registers together, and whether they do.

    From the machine code on sm_90: two or three layers of 64 or one of 128 fit in half precision,
    and fp32 has room for one of 64. After a norm or a skip, so has half precision.
    """
    half, layers = call.dtype.itemsize == 2, call.chain.layers
    widest, together = (128, call.segment_layers * 64 * 64) if half else (64, 64 * 64)
    most = call.segment_layers
    lowest = 0 if call.input_gradient else [*map(bool, call.learned)].index(True)
    cuts: list[tuple[range, bool]] = []
    held = 0
    for index, layer in list(enumerate(layers))[lowest:]:
        crowded = index and layers[index - 1].heavy
        fits = max(layer.inputs, layer.outputs) <= (64 if crowded else widest)
        area = padded(layer.inputs) * padded(layer.outputs)
        area = together if crowded else area
        if cuts and cuts[-1][1] and fits and held + area <= together and len(cuts[-1][0]) < most:
            cuts[-1], held = (range(cuts[-1][0].start, index + 1), True), held + area
        else:
            cuts.append((range(index, index + 1), fits))
            held = area
    return cuts


def _with_saved(boundaries: list[Boundary], cuts: list[tuple[range, bool]], call: Call) -> int:
    """Give a column to each value that backward cannot recompute, and count the columns."""
    starts = {layers.start: on_chip for layers, on_chip in cuts if layers.start}
    if boundaries[-1].steps:
        starts[len(boundaries) - 1] = True
    columns = 0
    for index, on_chip in starts.items():
        own = boundaries[index]
        before_add = itertools.takewhile(lambda step: step != ADD, own.steps)
        needed = {
            "saved": any(step.reads_input for step in before_add) or ADD not in own.steps,
            "saved_sum": ADD in own.steps,
            # The kernel for large weights sees parts of rows, so it cannot normalise them.
            "saved_result": own.whole_rows and not on_chip and "weight" in call.learned[index],
        }
        for name in filter(needed.get, needed):
            own = replace(own, **{name: columns})  # type: ignore[arg-type]
            columns += own.stride
        boundaries[index] = own
    return columns


def _with_scratch(
    boundaries: list[Boundary], cuts: list[tuple[range, bool]], call: Call
) -> tuple[dict[int, tuple[int, int]], int]:
    """The (column, stride) of the gradient at each segment's start, and the count of columns."""
    starts = [layers.start for layers, _ in cuts]
    outlives = call.chain.skips or any(call.wanted[slot] for slot in call.chain.operands)
    if all(on_chip for _, on_chip in cuts[1:-1]) and not outlives:
        # Two slots take turns, modulo the buffer. Programs advance at their own pace, so both
        # have one stride: a row must never land on another program's.
        slot = max((boundaries[start].stride for start in starts[1:]), default=0)
        slots = {start: (place * slot, slot) for place, start in enumerate(starts)}
        return slots, slot * min(2, len(cuts) - 1)

    # A later kernel needs the gradients, or one outlives its segment: each has its own slot.
    slots, columns, source = {0: (0, 0)}, 0, ABSENT
    for index in range(min(starts, default=0) or 1, len(boundaries)):
        own = boundaries[index]
        if index in starts:
            slots[index], columns = (columns, own.stride), columns + own.stride
        if ADD in own.steps:  # its source is ABSENT if nothing that early needs a gradient
            own = replace(own, skip_write=source)
        if SKIP in own.steps:
            own, source = replace(own, skip_read=columns), columns
            columns += own.stride * (call.skip_dtype.itemsize // call.dtype.itemsize)
        for role in call.learned[index - 1]:
            if role in OPERANDS:
                own = replace(own, **{f"d{role}": columns})  # type: ignore[arg-type]
                columns += own.stride
        boundaries[index] = own
    return slots, columns


class _Sums:
    """Hands out the offsets in one row of partial sums."""

    def __init__(self, call: Call) -> None:
        self._call, self.size = call, 0
        self._slots = call.chain.by_layer(range(len(call.wanted)))
        self.gradients: list[tuple[int, int]] = []

    def offsets(self, layer: int, *roles: str) -> dict[str, int]:
        found = {}
        for role in roles:
            if layer >= 0 and role in self._call.learned[layer]:
                own = self._call.chain.layers[layer]
                size = math.prod(own.shapes[role])
                found[f"d{role}"], self.size = self.size, self.size + size
                self.gradients.append((self._slots[layer][role], size))
        return found


@lru_cache(maxsize=256)
def training_layout(call: Call) -> Training:
    if call.wide:
        return layerwise_layout(call)
    by_layer = layerwise.saved_layout(call)[1] if layerwise.is_offered(call) else 0
    in_segments = _segment_layout(call)
    return replace(in_segments, saved_columns=max(in_segments.saved_columns, by_layer))


def layerwise_layout(call: Call) -> Training:
    """Without segments, the scratch buffer holds only the gradients of skips and operands."""
    linears, output = specs_of(call.chain.layers)
    boundaries, sums = [*(linear.prologue for linear in linears), output], _Sums(call)
    sizes = layerwise.saved_layout(call)[1], _with_scratch(boundaries, [], call)[1], 0
    for index in range(len(linears)):
        sums.offsets(index, "weight", "bias", "scale", "shift")
    return Training(tuple(boundaries), (), *sizes, (*sums.gradients,), _operands(boundaries, call))


def _operands(boundaries: Sequence[Boundary], call: Call) -> tuple[tuple[int, int], ...]:
    return tuple(
        (at, getattr(boundaries[slot.layer + 1], f"d{slot.role}"))
        for at, slot in enumerate(call.chain.parameters)
        if slot.role in OPERANDS and call.wanted[at]
    )


def _segment_layout(call: Call) -> Training:
    linears, output = specs_of(call.chain.layers)
    boundaries = [*(linear.prologue for linear in linears), output]
    cuts = [(range(2), True)] if call.streamed else _cut_segments(call)
    saved_columns = _with_saved(boundaries, cuts, call)
    slots, scratch_columns = _with_scratch(boundaries, cuts, call)

    held, segments = _Sums(call), []
    for place, (layers, on_chip) in enumerate(cuts):
        body = []
        for index in layers:
            prologue = replace(boundaries[index], **held.offsets(index - 1, "scale", "shift"))  # type: ignore[arg-type]
            sums = held if on_chip else _Sums(call)  # a large layer has a buffer of its own
            offsets = sums.offsets(index, "weight", "bias")
            body.append(replace(linears[index], prologue=prologue, **offsets))  # type: ignore[arg-type]
        first, last = layers.start == 0, layers.stop == len(linears)
        (writes, write_stride), end = slots[layers.start], boundaries[layers.stop]
        reads, read_stride = (0, end.width) if last else slots[layers.stop]
        segments.append(
            Segment(
                tuple(body),
                on_chip,
                first,
                last,
                passes=place > 0 or call.input_gradient,
                reads=reads,
                read_columns=end.width if last else end.stride,
                read_stride=read_stride,
                writes=writes,
                write_stride=boundaries[0].stride if first else write_stride,
            )
        )

    loops, later = [], _Sums(call)
    keys = [_segment_pattern(segment) for segment in segments]
    for start, period, iterations in find_loops(keys, [1, 2] if call.chain.skips else [1]):
        loops.append(_segment_loop(segments[start:], period, iterations))
        for place in range(start, start + period):  # as weight_gradient.py's launches write them
            for layers, on_chip in cuts[place : start + period * iterations : period]:
                later.offsets(-1 if on_chip else layers.start, "weight", "bias")
    last_norm = _Sums(call)
    offsets = last_norm.offsets(len(linears) - 1, "scale", "shift")
    boundaries[-1] = replace(boundaries[-1], **offsets)  # type: ignore[arg-type]
    gradients = (*held.gradients, *later.gradients, *last_norm.gradients)
    sizes = saved_columns, scratch_columns, held.size
    return Training(tuple(boundaries), tuple(loops), *sizes, gradients, _operands(boundaries, call))


def _segment_pattern(segment: Segment) -> object:
    head = segment.head
    back = head.skip_write != ABSENT and segment.writes - head.skip_write
    wanted = [(each.dweight != ABSENT, each.dbias != ABSENT) for each in segment.linears]
    return back, *wanted, *map(_pattern, segment.linears)


def _segment_loop(segments: Sequence[Segment], period: int, iterations: int) -> Loop:
    body = segments[:period]
    linears = [linear for segment in body for linear in segment.linears]
    sums = sum(
        linear.prologue.gradient_size + linear.gradient_size * segment.on_chip
        for segment in body
        for linear in segment.linears
    )
    scratch = body[-1].reads - body[0].writes
    advancing = [
        _advancing(each.linears, linears, iterations, scratch=scratch, gradient=sums)
        for each in body
    ]
    return Loop(
        tuple(replace(s, linears=a) for s, a in zip(body, advancing, strict=True)), iterations
    )
