"""Properties of layouts that the interpreter cannot show, since its programs run one by one."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.planning import buffers, specs
from fusedmlp.kernels.planning.devices import absent
from fusedmlp.kernels.planning.tilings import Configuration, Tiling
from tests.kernels.blocks import BLOCKS, residual_call

dtypes = st.sampled_from([torch.float16, torch.float32])
runs = st.lists(st.tuples(st.integers(1, 256), st.integers(1, 12)), min_size=1, max_size=4)
calls = st.builds(
    lambda inputs, runs, outputs, dtype: uniform_call(
        (inputs, *[width for width, count in runs for _ in range(count)], outputs),
        dtype,
        training=True,
    ),
    st.integers(1, 1024),
    runs,
    st.integers(1, 1024),
    dtypes,
) | st.builds(
    residual_call, st.sampled_from(list(BLOCKS)), st.integers(1, 256), st.integers(1, 7), dtypes
)
calls |= calls.map(lambda call: buffers.segmented(call, absent(90)))


def test_column_tiles():
    widths = {w: [tile.size for tile in specs.column_tiles(w, 128)] for w in range(1, 257)}
    assert [widths[w] for w in (1, 64, 65, 96, 100, 192, 256)] == [
        [16], [64], [64, 16], [64, 32], [128], [128, 64], [128, 128],
    ]  # fmt: skip
    assert all(specs.row_stride(w) <= sum(tiles) <= specs.padded(w) for w, tiles in widths.items())


def forward_loops(call, unroll):
    return buffers.forward_plan(call, Configuration(Tiling(64, 128, 4, unroll=unroll))).loops


def unrolled(loops):
    return [(each, it) for loop in loops for it in range(loop.iterations) for each in loop.body]


def offsets(linear, it=0):
    """Where a Linear finds its entries and its saved values, in one iteration of its loop."""
    own = linear.prologue
    entries = linear.weight, linear.bias, own.scale, own.shift, own.constants
    saved = own.saved, own.saved_sum, own.saved_result
    return (
        [each + it * own.advance.entry for each in entries if each >= 0],
        [each + it * own.advance.saved for each in saved if each >= 0],
    )


@given(calls, st.sampled_from([1, 2]))
def test_both_passes_visit_each_layer_once(call, unroll):
    expected = [offsets(linear) for linear in buffers.saving_specs(call)[0]]
    loops = forward_loops(call, unroll)
    assert [offsets(linear, it) for linear, it in unrolled(loops)] == expected
    segments = unrolled(buffers.training_layout(call).loops)
    assert [offsets(x, it) for segment, it in segments for x in segment.linears] == expected


@given(calls)
def test_no_program_can_overwrite_anothers_gradient(call):
    """Programs do not wait for each other, so slots that overlap must agree on where a row is."""
    training = buffers.training_layout(call)
    slots, skips = [], []  # (read, written) by each segment in forward order, as (column, stride)
    for segment, it in unrolled(training.loops):
        head, columns = segment.head, max(1, training.scratch_columns)
        moved = it * head.advance.scratch
        read = ((segment.reads + moved) % columns, segment.read_stride)
        written = ((segment.writes + moved) % columns, segment.write_stride)
        slots.append((None if segment.last else read, None if segment.first else written, segment))
        skips += [(x + moved, head.stride) for x in (head.skip_write, head.skip_read) if x >= 0]
    assert [read for read, *_ in slots[:-1]] == [written for _, written, _ in slots[1:]]
    assert all(read != written for read, written, _ in slots if read)
    assert skips[::2] == skips[1::2] and len(set(skips)) == len(call.chain.skips)
    distinct = sorted([*{read for read, *_ in slots if read}, *skips[::2]])
    ends = [column for column, _ in distinct[1:]] + [training.scratch_columns]
    assert all(start + stride <= end for (start, stride), end in zip(distinct, ends, strict=False))
    for index, (read, _, segment) in enumerate(slots):
        if read and not segment.on_chip:  # a later kernel reads it, so nothing may reuse it
            assert read not in [written for _, written, _ in slots[: index + 1]]


@given(calls)
def test_the_partial_sums_are_laid_out_as_the_flat_gradient(call):
    training, found = buffers.training_layout(call), []
    for segment, it in unrolled(training.loops):
        for linear in segment.linears:
            own = [linear.prologue.dscale, linear.prologue.dshift]
            own += [linear.dweight, linear.dbias] * segment.on_chip
            found += [each + it * segment.head.advance.gradient for each in own if each >= 0]
    starts = list(itertools.accumulate([0, *(size for _, size in training.gradients)]))
    assert [*found, training.held] == starts[: len(found) + 1]
    assert sorted(slot for slot, _ in training.gradients) == list(range(len(call.wanted)))


@settings(max_examples=25)
@given(st.sampled_from([None, *BLOCKS]), st.integers(1, 256), dtypes, st.integers(1, 2))
def test_code_does_not_grow_with_depth(block, width, dtype, unroll):
    def linears(depth):
        call = uniform_call((32, *[width] * depth, 4), dtype, training=True)
        call = residual_call(block, width, depth, dtype) if block else call
        forward = sum(len(loop.body) for loop in forward_loops(call, unroll))
        return forward + sum(len(each.linears) for each in buffers.training_layout(call).segments)

    assert linears(24) == linears(24 + 12 * 4) < 30
