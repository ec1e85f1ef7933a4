"""fp32 on the tensor cores gives way to plain fp32 where a model or its data need the range."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedmlp
from fusedmlp import functional
from fusedmlp.dispatch.backend import from_environment, settings
from fusedmlp.errors import InputError, Refusal
from fusedmlp.kernels.planning.tilings import last_resort
from fusedmlp.nn import freezing
from fusedmlp.trust import auditing, checking_calls
from fusedmlp.trust.programs import Policy, Programs
from tests.support import DEVICE, assert_same, fused_copy, kernel_device, network, randn, results

pytestmark = [pytest.mark.audited, pytest.mark.filterwarnings("error:fusedmlp now runs")]
SWITCH = r"now runs 5-16-16-3 in plain fp32.*column 0 of "


def towers(leak=1e-20):
    """The first output depends on the first two inputs, and all but ignores the rest."""
    model = network()
    for linear in model[::2]:
        outputs, inputs = linear.weight.shape
        linear.weight.data[: outputs // 2, inputs // 2 :] *= leak
        linear.weight.data[outputs // 2 :, : inputs // 2] *= leak
    return model


def with_timestamp(rows=9):
    x = randn(rows, 5)
    x[:, -1] = 1.7e12 + 1e10 * x[:, -1]
    return x


def assert_right(run, model, x):
    assert_same(run(x)[:, 0], model(x)[:, 0])


def as_function(model):
    weights, biases = [x.weight for x in model[::2]], [x.bias for x in model[::2]]
    return lambda x: functional.mlp(x, weights, biases)


FRONT_ENDS = {
    "fuse": fusedmlp.fuse,
    "compile": fusedmlp.compile,
    "functional": as_function,
    "freeze": fusedmlp.freeze,
    "operators": lambda model: torch.compile(fusedmlp.fuse(model), backend="aot_eager"),
}


@pytest.fixture
def compared(monkeypatch):
    """The number of each call that is compared, where all pass."""
    numbers = []
    monkeypatch.setattr(
        checking_calls, "imprecision", lambda *given: numbers.append(given[-1]) or ""
    )
    return numbers


@pytest.fixture
def split(monkeypatch, strict):
    """For each forward or backward pass of the user's, whether its products were split."""
    from fusedmlp.kernels.program import Program

    found = []

    def noted(method):
        def call(program, *arguments, **options):
            before = len(strict)
            result = method(program, *arguments, **options)
            if len(strict) > before:
                found.append(program.configuration.split_fp32 or program.call.tf32)
            return result

        return call

    for name in ("infer", "forward", "backward"):
        monkeypatch.setattr(Program, name, noted(getattr(Program, name)))
    return found


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_the_first_call_is_right_and_only_that_model_pays(front_end, training, split):
    model, dense, x = towers(), network(), with_timestamp().requires_grad_(training)
    ours, other = (FRONT_ENDS[front_end](copy.deepcopy(each)) for each in (model, dense))
    with torch.set_grad_enabled(training):
        other(x)
        with pytest.warns(UserWarning, match=SWITCH + "the output had"):
            assert_right(ours, model, x)
        if training:
            dy = torch.tensor([1, 1e12, 1e12], device=DEVICE).expand(9, 3)
            got, expected = (torch.autograd.grad(each(x), x, dy)[0] for each in (ours, model))
            assert_same(got[:, :2], expected[:, :2])
        else:
            assert_right(ours, model, x)
        other(x)
    assert split == [True, *[False] * (2 + training), True]


@torch.no_grad()
def test_a_warm_up_on_dummy_data_only_delays_it(split):
    model, x = towers(), with_timestamp(1)
    fused = fused_copy(model)
    for _ in range(3):
        fused(torch.zeros_like(x))
    with pytest.warns(UserWarning, match=SWITCH):
        assert_right(fused, model, x)
    assert "column 0 of the output" in str(fusedmlp.explain(fused, x))
    assert split == [True] * 3 + [False] * 2


@torch.no_grad()
def test_one_row_with_a_huge_value_is_among_those_compared(strict):
    model, x = towers(), randn(200, 5)
    x[77, -1] = 1e12
    with pytest.warns(UserWarning, match=SWITCH):
        assert_right(fused_copy(model), model, x)


def test_gradients_in_mixed_units_are_foreseen(split):
    model, x = towers(), randn(9, 5)
    dy = torch.tensor([1, 1e12, 1e12], device=DEVICE).expand(9, 3)
    with pytest.warns(UserWarning, match="of the input's gradient"):
        dx = results(fused_copy(model), x, dy)[1]
    assert_same(dx[:, :2], results(model, x, dy)[1][:, :2])
    assert split == [False, False]


@torch.no_grad()
def test_tf32_is_held_to_its_own_precision(split, tf32):
    model, x = towers(), with_timestamp()
    x[:, -1] *= 1e3
    fused_copy(network())(x)
    with pytest.warns(UserWarning, match=SWITCH):
        got = fused_copy(model)(x)
    assert_same(got[:, 0], model.double()(x.double())[:, 0].float())
    assert split == [True, False]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_a_dense_model_keeps_its_split_products(activation, split):
    x = with_timestamp(12)
    x[1], x[2], x[3, 0], x[4, 0], x[5:8] = 0, 1e-35, torch.nan, torch.inf, randn(3, 5)
    results(fused_copy(network(activation=activation)), x)
    assert split == [True, True]


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.GELU("tanh")], ids=str)
def test_a_saturated_output_is_no_reason_to_switch(last, split, unchecked):
    model = nn.Sequential(*network(), last)
    model[-2].bias.data[:] = 45 if isinstance(last, nn.Sigmoid) else -8
    results(fused_copy(model), 0.1 * randn(4, 5))
    assert split == [True, True]


@torch.no_grad()
def test_masked_weights_are_plain_from_the_start_and_while_they_last(split):
    model, x = towers(leak=0), with_timestamp()
    fused = fused_copy(model)
    assert "the weight of Linear 1 is masked or pruned" in str(fusedmlp.explain(fused, x))
    fused.load_state_dict(network().state_dict())
    fused(x)
    assert split == [False, True]


@torch.no_grad()
def test_a_layer_of_zeros_and_an_unread_input_are_no_mask(split, compared):
    model = network()
    model[0].weight[:, 2:] = model[-1].weight[:] = model[2].weight[3, 4] = 0
    fused_copy(model)(randn(2, 5))
    assert split == [True]


@torch.no_grad()
def test_intervals_grow_and_a_new_model_starts_anew(strict, compared):
    for calls in (9, 3):
        run = as_function(network())
        for _ in range(calls):
            run(randn(2, 5))
    assert compared == [1, 2, 4, 8, 1, 2]
    assert auditing.is_due(3 * 2**16) and not auditing.is_due(3 * 2**15)


@torch.no_grad()
def test_models_that_end_in_the_same_operand_are_each_compared(strict, unchecked, compared):
    blocks, x = [network((5, 16, 5)) for _ in range(3)], randn(2, 5)
    fusedmlp.compile(lambda x: [F.layer_norm(x + block(x), [5]) for block in blocks])(x)
    assert compared == [1, 1, 1]


@torch.no_grad()
def test_a_model_that_ends_in_batch_norm_is_found_by_its_parameters(strict, unchecked, compared):
    model = nn.Sequential(*network(), nn.BatchNorm1d(3, device=DEVICE))
    frozen, x = fusedmlp.freeze(model), randn(2, 5)
    frozen(x), frozen(x)
    auditing.switches(frozen.model, x)
    assert compared == [1, 2, 1]


@torch.no_grad()
def test_an_audit_ends_with_its_weights(strict, compared):
    fused = fused_copy(network())
    fused(randn(2, 5))
    address = fused[-1].bias.data_ptr()
    assert address in auditing._audits
    del fused
    gc.collect()
    assert address not in auditing._audits


@torch.no_grad()
def test_weights_that_are_computed_for_each_call(untrusted, unchecked, split, monkeypatch):
    def run(x):
        return functional.mlp(x, [1 * each.weight for each in model[::2]])

    monkeypatch.setattr(auditing, "_MOST_NEWCOMERS", 2)
    model, seeds, real = towers(), [], checking_calls.imprecision
    monkeypatch.setattr(checking_calls, "imprecision", lambda *x: seeds.append(x[-1]) or real(*x))
    for _ in range(4):
        run(randn(2, 5))
    with pytest.warns(UserWarning, match=SWITCH):
        run(with_timestamp())
    run(with_timestamp())
    assert seeds == [1, 1, 2, 4] and split == [True] * 4 + [False] * 2


@torch.no_grad()
def test_a_capture_compares_nothing_and_keeps_what_was_found(split, monkeypatch):
    dense, failed, cold = (fused_copy(each) for each in (network(), towers(), network()))
    x = with_timestamp()
    dense(x)
    with pytest.warns(UserWarning, match=SWITCH):
        failed(x)
    monkeypatch.setattr(Programs, "capturing", lambda self: True)
    monkeypatch.setattr(auditing.Auditor, "_examine", None)
    for model in (dense, failed, cold):
        model(x), model(x[None])
    assert split[2:] == [True, True, False, False, False, False]


def test_a_frozen_graph_is_dropped_when_later_inputs_fail(strict, monkeypatch):
    class Graph:
        def __init__(self, model, x):
            self.replays, self.y = 0, model(x)

        def replay(self, x):
            self.replays += 1
            return self.y

    monkeypatch.setattr(freezing, "Graph", Graph)
    monkeypatch.setattr(freezing, "current_stream", lambda index: 0)
    monkeypatch.setattr(freezing.Frozen, "_replays", lambda self, x: True)
    model, x = towers(), with_timestamp()
    frozen = fusedmlp.freeze(model, rows=9)
    assert frozen(torch.zeros_like(x)) is frozen(torch.zeros_like(x))
    frozen(torch.zeros_like(x))
    with pytest.warns(UserWarning, match=SWITCH):
        assert_right(frozen, model, x)


def test_a_switch_between_a_checkpoints_two_passes(launches, monkeypatch):
    """Also where PyTorch beats the plain kernel, both passes must save the same tensors."""
    get, verdicts = Programs.get, iter(["", "column 0 of it"])

    def pytorch_wins(self, call, rows, policy):
        if call.full_range and policy.racing:
            return Refusal("PyTorch won the race")
        return get(self, call, rows, policy._replace(racing=False))

    monkeypatch.setattr(Programs, "get", pytorch_wins)
    monkeypatch.setattr(checking_calls, "imprecision", lambda *given: next(verdicts))
    model, x = network(), randn(4, 5).requires_grad_()
    fused = fused_copy(model)
    with settings.changed(name="auto", cpu=kernel_device()), pytest.warns(match=SWITCH):
        (dx,) = torch.autograd.grad(checkpoint(fused, x, use_reentrant=False).sum(), x)
    assert_same(dx, results(model, x)[1])
    assert launches == ["forward", "forward", "backward"]
    with settings.changed(name="auto", cpu=kernel_device()):
        assert "PyTorch won" in str(fusedmlp.explain(fused, x))


def test_the_comparison_leaves_no_trace(strict):
    with torch.inference_mode():
        fused, x = fused_copy(network()), randn(4, 5)
        state = torch.get_rng_state()
        fused(x)
    assert torch.equal(state, torch.get_rng_state()) and strict == ["forward"]


def test_losses_on_derivatives_follow_the_switch(strict, unchecked):
    fused, x = fused_copy(network((5, 40, 3), nn.Tanh)), randn(4, 5).requires_grad_()
    fused[2].weight.data[:, ::2] = 0
    torch.autograd.grad(fused(x).sum(), x, create_graph=True)
    tiles = fusedmlp.explain(fused, x).chains[0].tiles
    assert "order 1:" in tiles and "split" not in tiles


def test_derivatives_are_not_split_where_nothing_is_compared(strict, unchecked, monkeypatch):
    get = Programs.get

    def plain_wins(self, call, rows, policy):
        ordinary = any(call.wanted) and not call.order
        return get(self, call, rows, Policy(pinned=last_resort(call)) if ordinary else policy)

    monkeypatch.setattr(Programs, "get", plain_wins)
    fused, x = fused_copy(network((5, 40, 3), nn.Tanh)), randn(4, 5).requires_grad_()
    torch.autograd.grad(fused(x).sum(), x, create_graph=True)
    tiles = fusedmlp.explain(fused, x).chains[0].tiles
    assert "order 1:" in tiles and "split" not in tiles


@torch.no_grad()
@pytest.mark.parametrize("front_end", ["fuse", "operators"])
def test_plain_fp32_on_request(front_end, split, compared, tf32):
    with settings.changed(plain_fp32=True):
        FRONT_ENDS[front_end](network())(randn(2, 5))
    assert split == [False] and not compared


def test_the_variable_is_read(monkeypatch):
    monkeypatch.setenv("FUSEDMLP_FP32", "plain")
    assert from_environment().plain_fp32
    monkeypatch.setenv("FUSEDMLP_FP32", "exact")
    with pytest.raises(InputError, match="FUSEDMLP_FP32 must be one of auto, plain, not 'exact'"):
        from_environment()
