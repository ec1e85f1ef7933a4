"""What training saves, launches and repeats."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.planning.buffers import training_layout
from tests.support import (
    DEEP,
    DEVICE,
    assert_equal,
    assert_same,
    fused_copy,
    needs_gpu,
    network,
    randn,
    results,
)


def saved_bytes(model, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = model(x)
    del y
    return sum(storages.values())


def test_at_most_six_tenths_of_eagers_bytes_are_saved(strict):
    model, x = network((32, *[64] * 16, 4), dtype=torch.half), randn(4096, 32, dtype=torch.half)
    ours, eagers = saved_bytes(fused_copy(model), x), saved_bytes(model, x)
    assert strict == ["resident"]
    assert 0.4 * eagers < ours <= 0.6 * eagers  # the lower bound: nothing bypasses the hooks


@pytest.mark.parametrize(
    ("width", "dtype", "depths"), [(16, torch.float32, (3, 22)), (144, torch.float16, (5, 9))]
)
def test_launches_do_not_grow_with_depth(width, dtype, depths, strict, unchecked):
    counts = []
    for depth in depths:
        model = network((4, *[width] * depth, 2), dtype=dtype)
        results(fused_copy(model), randn(3, 4, dtype=dtype))
        counts.append(len(strict))
        strict.clear()
    assert counts[0] == counts[1] > 1


@pytest.mark.parametrize("rows", [200, pytest.param(100_003, marks=needs_gpu)])
def test_gradients_repeat_bit_for_bit(rows, strict):
    model, x = fused_copy(network(DEEP, dtype=torch.half)), randn(rows, 5, dtype=torch.half)
    first = results(model, x, torch.full((rows, 3), 2**-10, device=DEVICE))
    for _ in range(250 if DEVICE == "cuda" else 1):
        assert_equal(results(model, x, torch.full((rows, 3), 2**-10, device=DEVICE)), first)
    assert strict[:2] == ["forward", "backward"]


@pytest.mark.parametrize("sizes", [DEEP, (5, 70, 70, 70, 3), (5, 300, 3)], ids=str)
@pytest.mark.parametrize("frozen", ["first half", "last half", "weights", "biases", "all"])
def test_frozen_parameters(sizes, frozen, strict, unchecked):
    model, x = network(sizes, nn.Tanh), randn(9, 5)
    parameters = list(model.parameters())
    half = len(parameters) // 2
    chosen = {
        "first half": parameters[:half],
        "last half": parameters[half:],
        "weights": parameters[::2],
        "biases": parameters[1::2],
        "all": parameters,
    }
    for parameter in chosen[frozen]:
        parameter.requires_grad_(False)
    fused = fused_copy(model)
    x.requires_grad_(frozen == "all")
    wanted = [[p for p in (x, *each.parameters()) if p.requires_grad] for each in (fused, model)]
    assert_same(
        torch.autograd.grad(fused(x).square().sum(), wanted[0]),
        torch.autograd.grad(model(x).square().sum(), wanted[1]),
    )
    assert len(strict) > 1
    if frozen == "all":
        assert not {"weight_gradient", "streamed_parameter_gradient"} & set(strict)


def test_layers_below_the_lowest_that_learns_are_left_out():
    call = uniform_call(DEEP, torch.half)
    layout = training_layout(replace(call, wanted=(*call.wanted[:-2], True, False)))
    (segment,) = layout.segments
    assert (len(segment.linears), segment.passes, layout.saved_columns) == (1, False, 16)
    assert layout.gradients == ((24, 48),)


def test_an_overflow_in_rows_past_the_end_does_not_reach_the_gradients(strict):
    model = network((1, 1, 1, 1), dtype=torch.half)
    for linear, weight, bias in zip(model[::2], (-1, 300, 1), (300, 0, 0), strict=True):
        nn.init.constant_(linear.weight, weight)
        nn.init.constant_(linear.bias, bias)
    x = torch.full((3, 1), 299.0, dtype=torch.half, device=DEVICE)  # a row of zeros gives Inf
    dy = torch.full_like(x, 2**-6)
    assert_equal(results(fused_copy(model), x, dy), results(model, x, dy))
    assert strict == ["forward", "backward"]
