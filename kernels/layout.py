"""How a chain is laid over a kernel: its loops, its tiles and the offsets in its buffers.

Everything here is a compile-time constant of the kernels, so the records hold plain values only.
Buffers of activations are measured in columns: one column is `rows` elements.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from fusedmlp.kernels.chain import IDENTITY, Activation, Call

ABSENT = -1


@dataclass(frozen=True)
class Form:
    """What every part of one launch shares."""

    rows: int  # in a tile
    terms: int  # the most that one product sums over
    dtype: Any  # Triton's dtypes
    parameter_dtype: Any
    precision: str  # of an fp32 product: "ieee", "tf32" or "tf32x3"


@dataclass(frozen=True)
class Step:
    """One Linear, with the activation that comes before it."""

    inputs: int
    outputs: int
    bias: int
    before: Activation
    place: int  # of its weight: among the kernel's arguments or, in a loop, in the table
    pitch: int  # of its input in memory
    saved: int = ABSENT  # the column at which training stores its input
    weight_gradient: int = ABSENT  # offsets in a row of partial gradients
    bias_gradient: int = ABSENT
    input_tiles: tuple[tuple[int, int], ...] = ()  # (first column, width)
    output_tiles: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Stage:
    """Steps that run once, or in a loop whose every turn moves the offsets on by the strides."""

    steps: tuple[Step, ...]
    turns: int = 1
    place_stride: int = 0
    saved_stride: int = 0


@dataclass(frozen=True)
class Segment(Stage):
    """A stage of the backward pass. It starts from a stored input and recomputes the rest."""

    first: bool = False  # its input is the chain's
    last: bool = False  # its output is the chain's
    passes: bool = False  # something before it needs a gradient
    on_chip: bool = True  # else it is one layer, and weight_gradient.py gets its gradients
    gradient_stride: int = 0
    reads: int = 0  # columns in the scratch buffer, which carries gradients between segments
    writes: int = 0
    scratch_stride: int = 0
    read_columns: int = 0
    read_pitch: int = 0
    write_pitch: int = 0


@dataclass(frozen=True)
class Training:
    """The part of a layout that depends on the chain alone, never on the configuration.

    So any forward configuration can be followed by any backward one, and torch.compile knows
    the size of what is saved before one is chosen.
    """

    segments: tuple[Segment, ...]  # in forward order; steps' places index all parameters
    saved: tuple[int, ...]  # per layer, as in Step
    saved_output: int  # the column of what the output activation needs
    saved_columns: int
    scratch_columns: int
    gradients: tuple[tuple[int, int], ...]  # (parameter, elements) in the flat gradient's order


def pitch(width: int) -> int:
    """Stored rows are padded so that every load and store of them is a wide one."""
    return -(-width // 16) * 16


def padded(width: int) -> int:
    """Tile sides are powers of two. Sides under 16 have been miscompiled (Triton #7830, #10629)."""
    return max(16, 1 << (width - 1).bit_length())


def column_tiles(width: int, widest: int) -> tuple[tuple[int, int], ...]:
    """Whole tiles, then one or two for the rest: 96 is 64 + 32, and 192 is 128 + 64."""
    widths = [widest] * (width // widest)
    if rest := width % widest:
        half = padded(rest) // 2
        splits = not widths and rest > 32 and padded(rest - half) < half
        widths += [half, padded(rest - half)] if splits else [padded(rest)]
    return tuple(zip(itertools.accumulate([0, *widths]), widths, strict=False))


def _chunk(width: int, widest: int) -> int:
    """Chunks of 64 cover 192 with less padding than chunks of 128."""
    if width > widest > 64 and 0 < width % widest <= widest // 2:
        return widest // 2
    return min(padded(width), widest)


def steps_of(call: Call) -> list[Step]:
    steps: list[Step] = []
    place, before = 0, IDENTITY
    for layer in call.chain.layers:
        stride = pitch(layer.inputs) if steps else layer.inputs
        steps.append(Step(layer.inputs, layer.outputs, int(layer.bias), before, place, stride))
        place, before = place + 1 + layer.bias, layer.activation
    return steps


def _loops(keys: Sequence[Hashable], periods: Iterable[int]) -> Iterator[tuple[int, int, int]]:
    """Cover `keys` with (start, period, turns). The first and the last stand alone."""
    start, periods = 0, tuple(periods)
    while start < len(keys):
        best = (1, 1)
        for period in periods if start else ():
            turns, block = 1, keys[start : start + period]
            while (end := start + (turns + 1) * period) < len(keys):
                if keys[end - period : end] != block:
                    break
                turns += 1
            # A longer turn must earn its compile time, and two layers are not worth a table.
            if turns > 1 and turns * period >= max(3, math.prod(best) + period):
                best = (period, turns)
        yield start, *best
        start += math.prod(best)


def forward_stages(call: Call, columns: int, terms: int, layers_per_turn: int) -> tuple[Stage, ...]:
    """Layers that repeat become a loop, so that compile time does not grow with depth."""
    steps = steps_of(call)
    if call.streamed:
        return (streamed_stage(Segment(tuple(steps)), columns),)
    saved = training_layout(call).saved if call.training else [ABSENT] * len(steps)
    for index, step in enumerate(steps):
        # The chain's two ends pass through memory, one chunk at a time.
        read = ((0, _chunk(step.inputs, min(terms, 64))),)
        written = ((0, _chunk(step.outputs, columns)),)
        steps[index] = replace(
            step,
            saved=saved[index],
            input_tiles=column_tiles(step.inputs, columns) if index else read,
            output_tiles=column_tiles(step.outputs, columns) if index < len(steps) - 1 else written,
        )
    keys = [replace(step, place=0, saved=min(step.saved, 0)) for step in steps]
    stages = []
    for start, period, turns in _loops(keys, range(layers_per_turn, 5, layers_per_turn)):
        body = tuple(steps[start : start + period])
        stored = sum(step.pitch for step in body if step.saved != ABSENT)
        stages.append(Stage(body, turns, sum(1 + step.bias for step in body), stored))
    return tuple(stages)


def with_single_tiles(segment: Segment, widest_input: int, widest_output: int) -> Segment:
    """Give each step one tile per side. A side that is wider is walked in chunks of that tile."""
    steps = tuple(
        replace(
            step,
            input_tiles=((0, _chunk(step.inputs, widest_input)),),
            output_tiles=((0, _chunk(step.outputs, widest_output)),),
        )
        for step in segment.steps
    )
    return replace(segment, steps=steps)


def streamed_stage(both_layers: Segment, columns: int) -> Segment:
    up, down = both_layers.steps
    hidden = ((0, columns),)
    up = replace(up, input_tiles=((0, padded(up.inputs)),), output_tiles=hidden)
    down = replace(down, input_tiles=hidden, output_tiles=((0, padded(down.outputs)),))
    return replace(both_layers, steps=(up, down))


def with_arguments(stages: Sequence[Stage]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Renumber the steps outside loops to index a kernel's arguments; list whose those are."""
    renumbered, places = [], list[int]()
    for stage in stages:
        steps = list(stage.steps)
        for index, step in enumerate(steps if stage.turns == 1 else ()):
            steps[index] = replace(step, place=len(places))
            places += range(step.place, step.place + 1 + step.bias)
        renumbered.append(replace(stage, steps=tuple(steps)))
    return tuple(renumbered), tuple(places)


def _cut_segments(call: Call) -> list[tuple[range, bool]]:
    """Runs of layers whose weight gradients fit in registers together, and whether they do.

    From the machine code on sm_90: two layers of 64 or one of 128 fit in half precision, three
    spill even at 32 (with Triton 3.6), and fp32 has room for one of 64.
    """
    half = call.dtype.itemsize == 2
    widest, together = (128, 2 * 64 * 64) if half else (64, 64 * 64)
    lowest = 0 if call.input_gradient else [*map(bool, call.learned)].index(True)
    cuts: list[tuple[range, bool]] = []
    held = 0
    for index, layer in list(enumerate(call.chain.layers))[lowest:]:
        fits = max(layer.inputs, layer.outputs) <= widest
        area = padded(layer.inputs) * padded(layer.outputs)
        if cuts and cuts[-1][1] and fits and held + area <= together and len(cuts[-1][0]) < 2:
            cuts[-1], held = (range(cuts[-1][0].start, index + 1), True), held + area
        else:
            cuts.append((range(index, index + 1), fits))
            held = area
    return cuts


@lru_cache(maxsize=256)
def training_layout(call: Call) -> Training:
    steps = steps_of(call)
    cuts = [(range(2), True)] if call.streamed else _cut_segments(call)

    columns = 0
    for start in (layers.start for layers, _ in cuts if layers.start):
        steps[start] = replace(steps[start], saved=columns)
        columns += steps[start].pitch
    has_output_activation = call.chain.layers[-1].activation != IDENTITY
    saved_columns = columns + has_output_activation * pitch(call.chain.sizes[-1])

    # Gradients held on chip share one buffer of partial sums, so they come first.
    gradients, offset = [], 0
    order = [(i, held) for layers, held in sorted(cuts, key=lambda cut: not cut[1]) for i in layers]
    for index, on_chip in order:
        layer, step = call.chain.layers[index], steps[index]
        offset *= on_chip  # every other layer has a buffer of its own
        if "weight" in call.learned[index]:
            step = replace(step, weight_gradient=offset)
            gradients.append((step.place, layer.inputs * layer.outputs))
            offset += layer.inputs * layer.outputs
        if "bias" in call.learned[index]:
            step = replace(step, bias_gradient=offset)
            gradients.append((step.place + 1, layer.outputs))
            offset += layer.outputs
        steps[index] = step

    segments, scratch_columns = _segments(call, steps, cuts, columns)
    return Training(
        segments,
        tuple(step.saved for step in steps),
        columns if has_output_activation else ABSENT,
        saved_columns,
        scratch_columns,
        tuple(gradients),
    )


def _segments(
    call: Call, steps: list[Step], cuts: list[tuple[range, bool]], stored: int
) -> tuple[tuple[Segment, ...], int]:
    # Two slots take turns carrying gradients. Programs advance at their own pace, so both have
    # one pitch: a row must never land on another program's. Where a later kernel needs a
    # layer's gradient, each boundary gets its own slot, laid out like the saved activations.
    own_slots = any(not on_chip for _, on_chip in cuts[1:-1])
    slot = max((steps[layers.start].pitch for layers, _ in cuts[1:]), default=0)
    scratch_columns = stored if own_slots else slot * min(2, len(cuts) - 1)

    keys = [
        (steps[layers.start].before, [(call.chain.layers[i], call.learned[i]) for i in layers])
        for layers, _ in cuts
    ]
    segments = []
    for index, _, turns in _loops(keys, [1]):
        layers, on_chip = cuts[index]
        body = tuple(steps[layers.start : layers.stop])
        last = layers.stop == len(steps)
        head, following = body[0], body[0] if last else steps[layers.stop]
        segments.append(
            Segment(
                body,
                turns,
                place_stride=sum(1 + step.bias for step in body),
                saved_stride=head.pitch,
                first=layers.start == 0,
                last=last,
                passes=index > 0 or call.input_gradient,
                on_chip=on_chip,
                gradient_stride=sum(
                    (
                        step.inputs * (step.weight_gradient != ABSENT)
                        + (step.bias_gradient != ABSENT)
                    )
                    * step.outputs
                    for step in body
                ),
                reads=following.saved if own_slots else (index + 1) * slot,
                writes=head.saved if own_slots else index * slot,
                scratch_stride=head.pitch if own_slots else slot,
                read_columns=call.chain.sizes[-1] if last else following.pitch,
                read_pitch=call.chain.sizes[-1] if last else following.pitch if own_slots else slot,
                write_pitch=head.pitch if own_slots or layers.start == 0 else slot,
            )
        )
    return tuple(segments), scratch_columns
