"""Properties of layouts that the interpreter cannot show, since its programs run one by one."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from fusedmlp.kernels import layout
from fusedmlp.kernels.chain import uniform_call

runs = st.lists(st.tuples(st.integers(1, 256), st.integers(1, 12)), min_size=1, max_size=4)
chains = st.builds(
    lambda inputs, runs, outputs, dtype: uniform_call(
        (inputs, *[width for width, count in runs for _ in range(count)], outputs),
        dtype,
        training=True,
    ),
    st.integers(1, 1024),
    runs,
    st.integers(1, 1024),
    st.sampled_from([torch.float16, torch.float32]),
)


def test_column_tiles():
    widths = {w: [width for _, width in layout.column_tiles(w, 128)] for w in range(1, 257)}
    assert [widths[w] for w in (1, 64, 65, 96, 100, 192, 256)] == [
        [16], [64], [64, 16], [64, 32], [128], [128, 64], [128, 128],
    ]  # fmt: skip
    assert all(layout.pitch(w) <= sum(tiles) <= layout.padded(w) for w, tiles in widths.items())


@given(chains, st.sampled_from([1, 2]))
def test_forward_stages_visit_each_layer_once(call, per_turn):
    visited = [
        (
            step.inputs,
            step.outputs,
            step.place + turn * stage.place_stride,
            step.saved >= 0 and step.saved + turn * stage.saved_stride,
        )
        for stage in layout.forward_stages(call, 128, 128, per_turn)
        for turn in range(stage.turns)
        for step in stage.steps
    ]
    saved = layout.training_layout(call).saved
    assert visited == [
        (layer.inputs, layer.outputs, 2 * index, saved[index] >= 0 and saved[index])
        for index, layer in enumerate(call.chain.layers)
    ]


@given(chains)
def test_no_program_can_overwrite_anothers_gradient(call):
    """Programs do not wait for each other, so slots that overlap must agree on where a row is."""
    training = layout.training_layout(call)
    slots = []  # (read, written) by each segment in forward order, as (column, pitch)
    for segment in training.segments:
        for turn in range(segment.turns):
            moved, columns = turn * segment.scratch_stride, max(1, training.scratch_columns)
            read = ((segment.reads + moved) % columns, segment.read_pitch)
            written = ((segment.writes + moved) % columns, segment.write_pitch)
            slots.append(
                (None if segment.last else read, None if segment.first else written, segment)
            )
    assert [read for read, *_ in slots[:-1]] == [written for _, written, _ in slots[1:]]
    assert all(read != written for read, written, _ in slots if read)
    distinct = sorted({read for read, *_ in slots if read})
    ends = [column for column, _ in distinct[1:]] + [training.scratch_columns]
    assert all(column + pitch <= end for (column, pitch), end in zip(distinct, ends, strict=False))
    for index, (read, _, segment) in enumerate(slots):
        if read and not segment.on_chip:  # a later kernel reads it, so nothing may reuse it
            assert read not in [written for _, written, _ in slots[: index + 1]]


@given(st.integers(1, 256), st.sampled_from([torch.float16, torch.float32]), st.integers(1, 2))
def test_code_does_not_grow_with_depth(width, dtype, per_turn):
    def steps(depth):
        call = uniform_call((32, *[width] * depth, 4), dtype, training=True)
        stages = layout.forward_stages(call, 128, 128, per_turn)
        return sum(len(each.steps) for each in (*stages, *layout.training_layout(call).segments))

    assert steps(24) == steps(24 + 6 * 30)
