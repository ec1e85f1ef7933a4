"""From a chain to calls, with nothing run."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusedmlp.dispatch import cutting, encoding, planning
from fusedmlp.kernels.chain import ADD, SKIP, Activation, Call, Chain, Layer, Norm, uniform_call
from tests.kernels.blocks import BLOCKS, residual_call


def pieces(call, *, for_speed=True):
    cut = cutting.cut(call, autocast=False, for_speed=for_speed)
    return [(piece.start, piece.stop, isinstance(piece.call, Call)) for piece in cut]


def test_auto_leaves_out_what_cannot_pay_and_bounds_compile_time():
    single, ragged = (uniform_call(each, torch.half) for each in [(8, 8), tuple(range(10, 51))])
    assert pieces(single, for_speed=False) == [(0, 1, True)]
    assert pieces(single) == [(0, 1, False)]
    assert pieces(ragged, for_speed=False) == [(0, 40, True)]
    assert pieces(ragged) == [(i, i + 10, True) for i in range(0, 40, 10)]
    assert pieces(uniform_call((63, *[256] * 99, 4), torch.half, training=True)) == [(0, 100, True)]


@pytest.mark.parametrize("block", BLOCKS)
def test_a_residual_network_is_one_kernel_at_any_depth(block):
    for width, blocks in [(64, 1), (128, 8), (256, 2), (256, 50)]:
        call = residual_call(block, width, blocks, torch.half)
        assert pieces(call) == [(0, len(call.chain.layers), True)]
        assert encoding.decode(encoding.encode(call)) == call


def called(layers):
    chain = Chain(tuple(layers))
    return Call(chain, *[torch.half] * 3, False, True, (True,) * len(chain.parameters))


NORM = Norm("layer", 1e-5)


def normed(inputs, outputs, *steps):
    return Layer(inputs, outputs, steps=steps)


def test_layers_with_norms():
    assert pieces(called([normed(8, 8, NORM)])) == [(0, 1, True)]
    assert pieces(called([Layer(8, 8), normed(8, 8, NORM)] * 20)) == [(0, 40, True)]
    too_wide = [Layer(8, 8), Layer(8, 8), normed(8, 2049, NORM)]
    assert pieces(called(too_wide)) == [(0, 2, True), (2, 3, False)]


@given(
    st.lists(st.tuples(st.sampled_from([8, 9, 300, 3000]), st.integers(0, 2)), min_size=1),
    st.booleans(),
)
def test_pieces_cover_the_chain_and_part_no_skip(blocks, for_speed):
    layers = [Layer(8, 8)]
    for width, length in blocks:  # without a length, two plain layers
        inner = [Layer(8, width), Layer(width, 8)] if length != 1 else [Layer(8, 8)]
        if length:
            layers[-1] = replace(layers[-1], steps=(*layers[-1].steps, SKIP))
            inner[-1] = replace(inner[-1], steps=(ADD,))
        layers += inner
    call = called(layers)
    cut = pieces(call, for_speed=for_speed)
    assert [start for start, _, _ in cut] + [len(layers)] == [0] + [stop for _, stop, _ in cut]
    for start, stop, fused in cut:
        assert not any(source < start <= total for source, total in call.chain.skips)
        assert not fused or max(call.chain.sizes[start + 1 : stop], default=0) <= 2048


SOFTPLUS = Activation("softplus", 1.0, 20.0)


@pytest.mark.parametrize(
    ("layers", "on_cuda"),
    [
        ([normed(8, 8, NORM)], True),
        ([normed(8, 8, NORM), Layer(8, 8)], False),
        ([normed(8, 8, NORM, SKIP), Layer(8, 8, steps=(ADD,))], True),
        ([normed(8, 8, SKIP, NORM), Layer(8, 8, steps=(ADD,))], False),
        (
            [
                normed(8, 8, SKIP, NORM),
                Layer(8, 8, steps=(ADD, SOFTPLUS)),
            ],
            True,
        ),
    ],
)
def test_autocast_on_cuda_ends_in_fp32_after_a_layer_norm(layers, on_cuda):
    chain = Chain(tuple(layers))
    for place, expected in [("cuda", on_cuda), ("cpu", False)]:
        x, *parameters = (
            planning.Facts(shape, torch.float32, torch.device(place), False)
            for shape in [(8,), *(slot.shape for slot in chain.parameters)]
        )
        call = planning.describe(chain, planning.CallFacts(x, parameters, torch.half, False))
        assert call.fp32_output == expected
