"""A fused model takes any call that the same model takes unfused."""

import copy

import pytest
import torch
from torch import nn

import fusedmlp
from tests.support import (
    DEEP,
    DEVICE,
    SMALL,
    assert_equal,
    assert_same,
    fused_copy,
    integer_network,
    integers,
    needs_gpu,
    network,
    randn,
    results,
)


def test_row_counts_and_dimensions_share_one_program(strict, untrusted):
    model = network()
    fused = fused_copy(model)
    for shape in [(1,), (127,), (129,), (257,), (), (2, 3, 4)]:
        x = randn(*shape, 5)
        assert_same(results(fused, x), results(model, x))
    assert strict == ["forward", "backward"] * 6
    assert [len(each.tried) for each in untrusted.values()] == [1]


def test_no_rows(strict):
    model, x = network((27, 64, 64)), randn(0, 27)
    y, dx, *gradients = results(fused_copy(model), x)
    assert (y.shape, dx.shape) == ((0, 64), (0, 27))
    assert_equal(gradients, [torch.zeros_like(each) for each in model.parameters()])


LAYOUTS = {
    "transposed": lambda t: t.t().contiguous().t(),
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_input_weights_and_gradient(layout, strict):
    model, x, dy = network(DEEP), randn(8, 5), randn(8, 3)
    fused, change = fused_copy(model), LAYOUTS[layout]
    with torch.no_grad():
        fused(x), fused(x)  # the usual layout has been seen
        assert_same(fused(change(x)), model(x))
        for parameter in fused.parameters():
            parameter.data = change(parameter.data)
        assert_same([fused(x), fused(x)], [model(x)] * 2)
    assert_same(results(fused, change(x), change(dy)), results(model, x, dy))
    assert strict == ["forward"] * 6 + ["backward"]


def test_the_gradient_of_a_sum_has_stride_zero(strict):
    model, x = network(), randn(8, 5, requires_grad=True)
    assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (fused_copy(model), model)))
    assert strict == ["forward", "backward"]


def test_the_output_is_its_own(strict):
    model, x = network(), randn(2, 4, 5, requires_grad=True)
    gradients = []
    for each in (fused_copy(model), model):
        y = each(x)
        y.view(-1)[0] = 0
        gradients.append(torch.autograd.grad(y.mul_(2).relu_().sum(), x))
    assert_same(*gradients)
    assert strict == ["forward", "backward"]


@pytest.mark.parametrize("why", ["autocast", "frozen first layer"])
def test_the_input_may_be_overwritten_where_eager_allows_it(why, strict):
    model, gradients = integer_network((5, 16, 5)), []
    model[0].requires_grad_(why == "autocast")
    x = integers(8, 5)
    for each in (fused_copy(model), model):
        h = x.clone()
        with torch.autocast(DEVICE, torch.half, enabled=why == "autocast"):
            h += each(h)
        gradients.append(torch.autograd.grad(h.sum(), each[2].weight))
    assert_equal(*gradients)
    assert strict == ["forward", "backward"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype, strict, bfloat16):
    model, x = integer_network(DEEP), integers(9, 5)
    fused = fused_copy(model)
    with torch.no_grad():
        assert fused(x).dtype == torch.float32
    with torch.autocast(DEVICE, dtype):
        with torch.no_grad():
            assert_equal(fused(x), model(x))
        ours, eagers = results(fused, x), results(model, x)
    assert_equal(ours, eagers)
    assert [each.dtype for each in ours[:3]] == [dtype, torch.float32, torch.float32]
    assert strict == ["forward"] * 3 + ["backward"]


def test_softplus_at_the_end_has_autocasts_dtype(strict):
    model, x = integer_network(SMALL).append(nn.Softplus()), integers(9, 5)
    with torch.no_grad(), torch.autocast(DEVICE, torch.half):
        assert_equal(fused_copy(model)(x), model(x))
    assert strict == ["forward"]


def test_float64_takes_pytorchs_path(kernels):
    model, x = network(dtype=torch.double), randn(9, 5, dtype=torch.double)
    assert_equal(results(fused_copy(model), x), results(model, x))
    assert "float64" in str(fusedmlp.explain(fused_copy(model), x))
    assert not kernels


@pytest.mark.skipif(DEVICE == "cuda", reason="about the interpreter")
def test_the_interpreter_is_not_given_bfloat16(kernels):
    model, x = network(dtype=torch.bfloat16), randn(9, 5, dtype=torch.bfloat16)
    assert_equal(results(fused_copy(model), x), results(model, x))
    assert not kernels


@pytest.mark.parametrize(
    "switch",
    [
        lambda on: setattr(torch.backends.cuda.matmul, "allow_tf32", on),
        lambda on: torch.set_float32_matmul_precision("high" if on else "highest"),
        lambda on: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if on else "none"),
        lambda on: setattr(torch.backends, "fp32_precision", "tf32" if on else "none"),
    ],
    ids=["allow_tf32", "set_float32_matmul_precision", "fp32_precision", "global fp32_precision"],
)
@torch.no_grad()
def test_the_tf32_setting_is_followed(switch, strict):
    model, x = network(), randn(64, 5)
    fused, exact = fused_copy(model), copy.deepcopy(model).double()(x.double())
    errors = []
    try:
        for on in (False, True, False):
            switch(on)
            errors.append(float((fused(x) - exact).norm() / exact.norm()))
    finally:
        switch(False)
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert errors[0] == errors[2] < 2e-6 and 5e-5 < errors[1] < 2e-3
    assert strict == ["forward"] * 3


def test_nan_stays_in_its_row_and_passes_the_gradient(strict):
    model, x = network(), randn(9, 5)
    x[4, 2] = torch.nan
    y, dx, *_ = ours = results(fused_copy(model), x)
    assert_same(ours, results(model, x))
    assert y.isnan().all(1).nonzero().tolist() == [[4]] and dx.isfinite().all()
    assert strict == ["forward", "backward"]


def test_relu_blocks_the_gradient_at_zero(strict):
    _, dx, *_ = results(fused_copy(network(bias=False)), torch.zeros(2, 5, device=DEVICE))
    assert not dx.any()
    assert strict == ["forward", "backward"]


@pytest.mark.parametrize("sizes", [(3, 17, 17, 17, 17, 65, 2), (3, 300, 2)], ids=str)
@pytest.mark.parametrize("where", ["input", "gradient"])
def test_padding_does_not_turn_inf_into_nan(sizes, where, strict, unchecked):
    model, x, dy = network(sizes), randn(5, 3).abs(), randn(5, 2).abs()
    for parameter in model.parameters():
        parameter.data.abs_().add_(0.01)
    (x if where == "input" else dy)[2, 1] = torch.inf
    ours = results(fused_copy(model), x, dy)
    assert_same(ours, results(model, x, dy))
    assert ours[where == "gradient"][2].isposinf().all()
    assert len(strict) > 1


def test_offsets_are_widened_before_they_are_multiplied(strict, monkeypatch):
    """The last tile of a buffer of 2^33 elements, at an address that is real."""
    if DEVICE == "cuda":
        pytest.skip("the next test does it with real buffers")
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from fusedmlp.kernels.launch import Launch

    model, x = network((16, 16, 16)), randn(7, 16)
    fused = fused_copy(model).requires_grad_(False)
    fused(x)
    launch, program_id = Launch.__call__, InterpreterBuilder.create_get_program_id
    (route,) = fused._fusedmlp_schedule.steps[0]._site._routes
    skipped = 2**29
    tile, shift = skipped // route.direct.configuration.forward.rows, skipped * 16 * 4

    def far_away(self, *arguments):
        *grid, x_address, y_address = arguments[:6]
        *others, rows = arguments[6:]
        launch(self, *grid, x_address - shift, y_address - shift, *others, rows + skipped)

    def last_tile(self, axis):
        handle = program_id(self, axis)
        return TensorHandle(handle.data + tile, handle.dtype)

    monkeypatch.setattr(Launch, "__call__", far_away)
    monkeypatch.setattr(InterpreterBuilder, "create_get_program_id", last_tile)
    assert_same(fused(x), model(x))
    assert strict == ["forward"] * 2


@needs_gpu
def test_more_than_two_to_the_31_elements(strict):
    if torch.cuda.mem_get_info()[0] < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    model = integer_network((64, *[64] * 5, 64), dtype=torch.half)
    tail = integers(300, 64, dtype=torch.half)
    x = torch.zeros(2**25 + 300, 64, dtype=torch.half, device=DEVICE)
    x[-300:] = tail
    dy = torch.zeros_like(x)
    dy[-300:] = 1
    y, dx, *gradients = results(fused_copy(model), x, dy)
    assert_equal([y[-300:], dx[-300:], *gradients], results(model, tail))
    assert strict == ["forward", "backward"]


@needs_gpu
def test_a_side_stream(strict):
    model, x = network(DEEP), randn(300, 5)
    fused, expected = fused_copy(model), results(model, x)
    results(fused, x)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        late = torch.zeros_like(x)
        for _ in range(20):  # keeps this stream busy, so that a launch on another comes too early
            torch.ones(4096, 4096, device=DEVICE).matrix_power(2)
        ours = results(fused, late.copy_(x))
    side.synchronize()
    assert_same(ours, expected)
    assert strict == ["forward", "backward"] * 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(strict):
    model, x = network(DEEP).to("cuda:1"), randn(300, 5).to("cuda:1")
    assert_same(results(fused_copy(model), x), results(model, x))
    assert strict == ["forward", "backward"] and torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: randn(4, 6),
        lambda: randn(5, 4),
        lambda: randn(()),
        lambda: randn(4, 0),
        lambda: randn(4, 5).half(),
        lambda: randn(4, 5).long(),
        lambda: [1.0] * 5,
        pytest.param(lambda: randn(4, 5).cpu(), marks=needs_gpu),
    ],
)
@torch.no_grad()
def test_a_wrong_input_gets_eagers_error(wrong, kernels):
    model = network()
    fused = fused_copy(model)
    fused(randn(4, 5))
    with pytest.raises((RuntimeError, TypeError)) as eagers:
        model(wrong())
    with pytest.raises(eagers.type) as ours:
        fused(wrong())
    assert str(ours.value) == str(eagers.value)
    assert kernels == ["forward"]


CHANGES = {
    "data.copy_": lambda model, new: [
        p.data.copy_(q) for p, q in zip(model.parameters(), new.parameters(), strict=True)
    ],
    "data =": lambda model, new: [
        setattr(p, "data", q.data.clone())
        for p, q in zip(model.parameters(), new.parameters(), strict=True)
    ],
    "assign": lambda model, new: model.load_state_dict(
        copy.deepcopy(new.state_dict()), assign=True
    ),
    "there and back": lambda model, new: model.half().float(),
    "transposed in place": lambda model, new: setattr(
        model[4].weight, "data", model[4].weight.data.t()
    ),
    "new parameter": lambda model, new: setattr(model[6], "weight", copy.deepcopy(new[6].weight)),
    "bias removed": lambda model, new: setattr(model[6], "bias", None),
    "weight made a tensor": lambda model, new: (
        delattr(model[6], "weight"),
        setattr(model[6], "weight", new[6].weight.data),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_weights_change_behind_our_back(change, kernels):
    model, new, x = network(DEEP), network(DEEP), randn(4, 5)
    fused = fused_copy(model)
    before = [fused(x), fused(x)]
    for each in (model, fused):
        CHANGES[change](each, new)
    assert_same([fused(x), fused(x)], [model(x)] * 2)
    assert not torch.equal(fused(x), before[1])
    assert len(kernels) >= 5


def test_fused_adam(strict):
    model, x = network(), randn(8, 5)
    fused = fused_copy(model)
    for each in (model, fused):
        optimizer = torch.optim.Adam(each.parameters(), 0.01, eps=1e-3, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
    assert_same(list(fused.parameters()), list(model.parameters()))
    assert strict == ["forward", "backward"] * 3


def test_a_default_device_does_not_stop_the_kernels(strict):
    model, x = network(), randn(4, 5)
    with torch.device("meta"):
        assert_same(results(fused_copy(model), x), results(model, x))
    assert strict == ["forward", "backward"]


def test_inference_mode_first_and_training_after(strict, untrusted):
    model, x = network(DEEP), randn(4, 5)
    fused, state = fused_copy(model), torch.get_rng_state()
    with torch.inference_mode():
        assert_same(fused(x), model(x))
    assert_same(results(fused, x), results(model, x))
    assert torch.equal(torch.get_rng_state(), state)
    assert strict == ["forward", "forward", "backward"]


FRONT_ENDS = {
    "fuse": fused_copy,
    "freeze": fusedmlp.freeze,
    "functional": lambda model: (
        lambda x: fusedmlp.functional.mlp(
            x, [each.weight for each in model[::2]], [each.bias for each in model[::2]]
        )
    ),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("front_end", FRONT_ENDS)
@torch.no_grad()
def test_a_nested_tensor_after_an_ordinary_call(front_end, layout, kernels):
    model, x = network(), randn(6, 5)
    fused = FRONT_ENDS[front_end](model)
    fused(x), fused(x)
    nested = torch.nested.nested_tensor([x, x[:2]], layout=layout)
    assert_same(fused(nested).unbind(), [model(x), model(x[:2])])
    assert kernels == ["forward"] * 2


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_a_nested_or_sparse_weight_after_an_ordinary_call(kernels):
    model, x = network(), randn(6, 5)
    fused, weight = fused_copy(model), model[0].weight.detach()
    fused(x), fused(x)
    for odd in (weight.to_sparse(), torch.nested.nested_tensor([weight, weight])):
        fused[0].weight = model[0].weight = nn.Parameter(odd)
        with pytest.raises(RuntimeError) as eagers:
            model(x)
        with pytest.raises(eagers.type):
            fused(x)
    assert kernels == ["forward"] * 2


@torch.no_grad()
def test_layers_that_change_their_sizes_or_gain_a_bias_stay_fused(strict):
    fused, x = fused_copy(network((5, 16, 3), bias=False)), randn(4, 5)
    fused(x)
    fused[0].weight.data, fused[2].weight.data = randn(9, 5), randn(3, 9)
    assert_same(fused(x), nn.Sequential(*fused)(x))
    fused[2].bias = nn.Parameter(randn(3))
    assert_same(fused(x), nn.Sequential(*fused)(x))
    assert strict == ["forward"] * 3
