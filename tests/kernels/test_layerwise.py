"""One launch for each layer: wide chains, and fp32 training beyond width 64."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedmlp
from fusedmlp.dispatch.cutting import cut
from fusedmlp.errors import Refusal
from fusedmlp.kernels.chain import (
    ADD,
    MASK,
    PLUS,
    RELU,
    SKIP,
    TIMES,
    TIMES_AGAIN,
    Activation,
    Affine,
    Call,
    Chain,
    Gain,
    Layer,
    Norm,
    Offset,
    Step,
    call_with_steps,
    uniform_call,
)
from fusedmlp.kernels.planning import devices, layerwise
from fusedmlp.kernels.planning.layerwise_passes import Planner
from fusedmlp.kernels.planning.tilings import by_layer
from fusedmlp.trust.checking import check
from fusedmlp.trust.programs import offered
from tests.kernels.blocks import residual_call
from tests.support import (
    DEVICE,
    assert_equal,
    assert_same,
    fused_copy,
    integer_network,
    integers,
    kernel_device,
    network,
    randn,
    results,
)

pytest.importorskip("triton")
HALF, FLOAT = torch.float16, torch.float32
SOFTPLUS, TANH = Activation("softplus", 100.0, 20.0), Activation("tanh")
NORM = Norm("layer", 1e-5, shift=True)
exhaustive, newest_only = pytest.mark.exhaustive, pytest.mark.newest_only


def training(sizes, dtype=FLOAT, **options):
    return uniform_call(sizes, dtype, training=True, **options)


def program_for(call, device=None, choice=0):
    from fusedmlp.kernels.derivative_program import program_of

    device = device or kernel_device()
    program = program_of(call, offered(call, device, 2**20)[choice], device)
    program.load()
    return program


def exact_results(model, x, dy=None):
    return [each.to(x.dtype) for each in results(copy.deepcopy(model).double(), x.double(), dy)]


@pytest.mark.filterwarnings("ignore:fuse found no chain")
@pytest.mark.parametrize(
    ("sizes", "dtype", "rows"),
    [
        ((9, 300, 130, 3), FLOAT, 131),
        ((32, 384, 256, 16), HALF, 35),
        ((5, 257, 258, 140), torch.bfloat16, 3),
        ((1025, 20), FLOAT, 3),
        pytest.param((4096, 24, 2048, 24, 4096), HALF, 2, marks=[exhaustive, newest_only]),
    ],
    ids=str,
)
def test_integers_are_exact(sizes, dtype, rows, strict, unchecked, bfloat16):
    model, x = integer_network(sizes, dtype=dtype), integers(rows, sizes[0], dtype=dtype)
    fused, dy = fused_copy(model), integers(rows, sizes[-1])
    expected = exact_results(model, x, dy)
    with torch.no_grad():
        assert_equal(fused(x), expected[0])
    assert strict == ["split_weights"] + ["layer"] * (len(sizes) - 1)
    assert_equal(results(fused, x, dy), expected)
    assert strict.count("layer_weight_gradient") == len(sizes) - 1
    assert expected[0].any() and expected[1].any()


CHECKED = {
    "activations": training((9, 130, 70, 40), activation=TANH, output_activation=SOFTPLUS),
    "tf32": training((9, 70, 70, 3), tf32=True, output_activation=RELU),
    "autocast without biases": replace(
        training((9, 260, 70, 3), HALF, activation=TANH, bias=False),
        parameter_dtype=FLOAT,
        input_gradient=False,
    ),
    "frozen below": replace(
        training((9, 70, 70, 3)), input_gradient=False, wanted=(0, 0, 0, 1, 1, 0)
    ),
    "pre-norm": residual_call("pre-norm", 260, 2, HALF),
    "bro": residual_call("bro", 70, 1, FLOAT, activation="silu", head=0),
    "resnet": residual_call("resnet", 70, 2, FLOAT),
    "operands": call_with_steps(
        260, FLOAT, [(TIMES, PLUS, TANH, Offset(0.5)), (Affine(eps=1e-5), RELU, MASK, Gain(0.5))]
    ),
    "two factors": call_with_steps(260, FLOAT, [(TIMES, PLUS, RELU, MASK, TIMES_AGAIN)] * 2),
    "offset": call_with_steps(260, HALF, [(TANH, Offset(-0.7))] * 2),
    "narrow operands": call_with_steps(70, FLOAT, [(TIMES, SKIP), (RELU, MASK), (PLUS, ADD, TANH)]),
    "dropout": replace(
        call_with_steps(272, HALF, [(RELU, MASK), (SOFTPLUS, MASK)]), parameter_dtype=FLOAT
    ),
    "ensemble": training((20, 70, 70, 3)).of_members(2, transposed=True),
    "ensemble with norms": call_with_steps(260, HALF, [(MASK, NORM, TANH)] * 2).of_members(2),
    "eikonal": replace(training((9, 130, 70, 3), activation=SOFTPLUS), order=1),
    "eikonal with dropout": replace(
        call_with_steps(70, FLOAT, [(SOFTPLUS, MASK), (RELU, MASK)]), order=1
    ),
    "penalty": replace(training((9, 70, 70, 1), HALF, output_activation=TANH), order=1),
}
QUICK = ("activations", "frozen below", "bro", "narrow operands", "ensemble")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=exhaustive) for name in CHECKED]
)
def test_the_check_passes(name, launches):
    assert check(program_for(CHECKED[name]), rows=35) is None
    assert "layer" in launches and not {"forward", "backward", "derivative"} & set(launches)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("architecture", devices.SHARED_KB)
def test_fp32_training_is_staged_only_as_the_last_resort(architecture, tf32):
    ends_in_norm = call_with_steps(70, FLOAT, [(NORM,)]).part(0, 1)
    for call in (CHECKED["narrow operands"], CHECKED["ensemble"], CHECKED["bro"], ends_in_norm):
        for rows in (1, 2**20):
            first, last = offered(replace(call, tf32=tf32), devices.absent(architecture), rows)
            assert first.forward.layerwise and last.forward.staged and not last.split_fp32


@exhaustive
@pytest.mark.parametrize(("rows", "sums"), [(256, 1), (257, 4)])
def test_few_rows_need_no_sums_of_shares(rows, sums, monkeypatch):
    """But for the last bias, whose gradient is the sum of the output's."""
    program, calls, add = program_for(training((5, 70, 3)).of_members(2)), [], torch.sum
    monkeypatch.setattr(program, "device", replace(program.device, multiprocessors=8))
    monkeypatch.setattr(torch, "sum", lambda *x, **y: calls.append(add(*x, **y)))
    assert check(program, rows=2 * rows) is None
    assert len(calls) == 2 * sums  # on integers, and on random data


def test_dropout_takes_no_launch_of_its_own(strict, unchecked):
    model, x = network((5, 70, 70, 2)), randn(5, 5)
    model = nn.Sequential(*model[:2], nn.Dropout(), *model[2:4], nn.Dropout(), model[4])
    found = []
    for each in (fused_copy(model), model):
        torch.manual_seed(0)
        found.append(results(each, x))
    assert_same(*found)
    assert set(strict) == {"split_weights", "layer", "layer_weight_gradient"}


def test_the_last_resort_is_plain_fp32_at_any_width(launches):
    program = program_for(training((9, 260, 20, 3)), choice=-1)
    assert not program.configuration.split_fp32
    assert check(program, rows=35) is None and "layer" in launches


@pytest.mark.emulated
@exhaustive
@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        (90, "bro"),
        (89, "eikonal with dropout"),
        pytest.param(120, "autocast without biases", marks=newest_only),
    ],
)
def test_compiled_code_is_right_and_has_no_race(architecture, name):
    from tests.emulator import project

    with project.emulated(architecture) as (device, gpu):
        case = project.Case(CHECKED[name], by_layer(CHECKED[name], device))
        outcome = project.run_case(case, device)
    assert outcome.status == "passed", project.describe(outcome)
    assert any("layer" in record.kernel for record in gpu.records)


def test_kernels_do_not_multiply_with_depth_or_width():
    def recipes(*sizes):
        return {each.recipe for each in program_for(training(sizes), devices.absent(90)).launches}

    assert recipes(259, *[512] * 20, 1) == recipes(63, 256, 1024, 128, 4)
    assert len(recipes(63, 256, 256, 4)) == 9


@pytest.mark.parametrize(
    ("sizes", "dtype", "expected"),
    [
        ((259, *[512] * 8, 1), HALF, [(0, 9)]),
        ((235, 512, 256, 128, 12), HALF, [(0, 2), (2, 4)]),
        ((235, 512, 256, 128, 12), FLOAT, [(0, 4)]),  # its narrow run would be no one kernel
        ((9, 64, 64, 512, 64, 64, 3), FLOAT, [(0, 2), (2, 4), (4, 6)]),
        ((9, 512, 64, 64, 512, 3), HALF, [(0, 5)]),
        ((4096, 64, 64, 3), HALF, [(0, 1), (1, 3)]),
        ((9, 2048, 2048, 4096), HALF, [(0, 3)]),
        ((9, 512, 2049, 512, 3), HALF, [(0, 2), (2, 4)]),
        ((4097, 512, 512, 3), HALF, [(1, 3)]),
    ],
    ids=str,
)
def test_narrow_runs_stay_one_kernel(sizes, dtype, expected):
    pieces = cut(training(sizes, dtype), autocast=False, for_speed=True)
    assert [(x.start, x.stop) for x in pieces if not isinstance(x.call, Refusal)] == expected


@dataclass(frozen=True)
class Novel(Step):
    kind = "novel"


@dataclass(frozen=True)
class CallWithFeature(Call):
    feature: int = 0


def test_what_they_do_not_know_is_refused():
    known = uniform_call((9, 512, 512, 3), FLOAT)
    first, *rest = known.chain.layers
    fields = [getattr(known, name) for name in known.__dataclass_fields__]
    assert layerwise.supports(CallWithFeature(*fields))
    for call in (
        replace(known, chain=Chain((Layer(first.inputs, first.outputs, steps=(Novel(),)), *rest))),
        CallWithFeature(*fields, feature=1),
        replace(known.of_members(2), order=1),
    ):
        assert all(isinstance(x.call, Refusal) for x in cut(call, autocast=False, for_speed=False))
        with pytest.raises(ValueError, match="do not know"):
            Planner(call, by_layer(call, devices.INTERPRETER), devices.INTERPRETER)


def test_a_tiny_value_keeps_its_relu_open(strict, unchecked):
    """Beside the row's largest, both of its planes are zero."""
    model, x = network((2, 70, 1), bias=False), torch.tensor([[1.0, 1e-20]], device=DEVICE)
    model[0].weight.detach().copy_(torch.eye(2).repeat(35, 1))
    assert_same(results(fused_copy(model), x)[1], exact_results(model, x)[1])
    assert "layer" in strict


def test_columns_at_both_ends_may_be_in_any_units(strict, unchecked):
    model = network((20, 70, 70, 20), nn.Tanh, bias=False)
    units = torch.logspace(-15, 15, 20, device=DEVICE)
    model[0].weight.detach().div_(units)
    model[4].weight.detach().div_(units[:, None])
    x, dy = randn(9, 20) * units, randn(9, 20) * units
    found = results(fused_copy(model), x, dy), exact_results(model, x, dy)
    assert_same(*(
        [y * units, dx * units, first / units, last / units[:, None]]
        for y, dx, first, _, last in found
    ))  # fmt: skip
    assert "layer" in strict


@pytest.mark.parametrize("bias", [0.0, -0.0, -3.0])
def test_relu_is_shut_at_exactly_zero(bias, strict, unchecked):
    model, x = network((2, 70, 70, 1)), torch.tensor([[-bias, 1.0]], device=DEVICE)
    model[0].weight.detach().copy_(torch.eye(2).repeat(35, 1))
    model[2].weight.detach().copy_(torch.eye(70))
    model[0].bias.detach()[::2], model[2].bias.detach()[::2] = bias, 0.0
    got = results(fused_copy(model), x)
    assert_same(got, exact_results(model, x))
    assert got[1][0, 0] == 0 != got[1][0, 1] and "layer" in strict


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_row_that_is_not_finite_spares_the_others(value, strict, unchecked):
    model, x, dy = network((6, 70, 70, 3)), randn(9, 6), randn(9, 3)
    x[2, 1] = dy[4, 0] = value
    rows = [0, 1, 3, 5, 6, 7, 8]
    got, exact = results(fused_copy(model), x, dy), exact_results(model, x, dy)
    assert_same([each[rows] for each in got[:2]], [each[rows] for each in exact[:2]])
    for ours, theirs in zip(got, exact, strict=True):
        assert not ours[~theirs.isfinite()].isfinite().any()
    assert "layer" in strict


def test_either_program_can_follow_the_others_forward_pass(launches):
    """They save different things, and a compiled graph may switch between its two passes."""
    model, x, dy = network((5, 70, 70, 3), nn.Tanh), randn(5, 5), randn(5, 3)
    call, parameters = training((5, 70, 70, 3), activation=TANH), list(model.parameters())
    split, plain = program_for(call), program_for(call, choice=-1)
    for first, second, again in [(split, plain, 1), (plain, split, 1), (split, split, 0)]:
        saved = first.forward(x, parameters)[1]
        launches.clear()
        dx, _ = second.backward(x, parameters, saved, dy)
        assert_same(dx, results(model, x, dy)[1])
        assert launches.count("forward") + launches.count("split_weights") == again + (
            second is split
        )


def eikonal(model, x, *, value=True, passes=1):
    y = model(x)
    loss = y.square().sum() if value else 0
    for index in range(passes):
        upstream = y.cos() if index else torch.ones_like(y)  # the second has a gradient itself
        (normal,) = torch.autograd.grad(y, x, upstream, create_graph=True)
        loss = loss + (normal.norm(dim=1) - 1).square().sum()
    return loss


def laplacian(model, x):
    (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return second.square().sum() + first.square().sum()


def offloaded(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return eikonal(model, x)


LOSSES = {
    "eikonal": eikonal,
    "no value": lambda model, x: eikonal(model, x, value=False),
    "two passes": lambda model, x: eikonal(model, x, passes=2),
    "laplacian": laplacian,
    "offloaded": offloaded,
    "checkpoint": lambda model, x: eikonal(lambda x: checkpoint(model, x, use_reentrant=False), x),
}


def gradients_of(loss, model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(model, x), [x, *model.parameters()], allow_unused=True)


@pytest.mark.parametrize(
    ("loss", "activation"),
    [*((loss, nn.Tanh) for loss in LOSSES), ("no value", nn.ReLU), ("two passes", nn.ReLU)],
)
def test_losses_on_first_derivatives(loss, activation, strict, unchecked):
    model, x = network((3, 70, 70, 2), activation), randn(5, 3)
    got, expected = (gradients_of(LOSSES[loss], each, x) for each in (fused_copy(model), model))
    assert (got[-1] is None) == (expected[-1] is None)
    present = [at for at, each in enumerate(expected) if each is not None]
    assert_same([got[at] for at in present], [expected[at] for at in present])
    assert ("derivative" in strict) == (loss == "laplacian")
    if loss == "eikonal":  # six products for each of the three layers
        assert (strict.count("layer"), strict.count("layer_weight_gradient")) == (4 * 3, 2 * 3)


class Distances(nn.Module):
    """As NeuS, IGR and DeepSDF write theirs: weight norm, and the input joins again halfway."""

    def __init__(self, activation, dropout):
        super().__init__()
        shapes = [(3, 70), (70, 67), (70, 70), (70, 1)]
        weight_norm = nn.utils.parametrizations.weight_norm
        self.layers = nn.ModuleList(weight_norm(nn.Linear(*each)) for each in shapes)
        self.activation, self.dropout = activation, nn.Dropout(dropout)

    def forward(self, x):
        h = x
        for index, layer in enumerate(self.layers):
            h = layer(torch.cat([h, x], 1) / 2**0.5 if index == 2 else h)
            if index < 3:
                h = self.dropout(self.activation(h))
        return h


@pytest.mark.parametrize(
    ("activation", "dropout", "loss"),
    [
        pytest.param(nn.Softplus(100), 0, eikonal, marks=exhaustive),
        pytest.param(nn.ReLU(), 0.2, eikonal, marks=exhaustive),
        pytest.param(nn.Tanh(), 0.2, laplacian, marks=exhaustive),
        (nn.Softplus(), 0.2, eikonal),
    ],
)
def test_distance_fields_take_six_products(activation, dropout, loss, strict, unchecked):
    model, x, found = Distances(activation, dropout).to(DEVICE), randn(5, 3), []
    for each in (fusedmlp.compile(model), model):
        torch.manual_seed(0)
        found.append([one for one in gradients_of(loss, each, x) if one is not None])
    assert_same(*found)
    assert set(strict) == {"split_weights", "layer", "layer_weight_gradient"}
    if loss is eikonal:  # and two launches for the slope of the first chain's last activation
        assert (strict.count("layer"), strict.count("layer_weight_gradient")) == (4 * 4 + 2, 2 * 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.head = nn.Linear(5, 260), nn.Linear(260, 260), nn.Linear(260, 2)
        self.norm = nn.LayerNorm(260)

    def forward(self, x):
        h = self.stem(x)
        return self.head(h + self.inner(self.norm(h)).tanh())


@exhaustive
def test_through_compile_and_torch_compile(strict, unchecked):
    model, x = Block().to(DEVICE), randn(5, 5)
    compiled = fusedmlp.compile(copy.deepcopy(model))
    assert_same(results(compiled, x), results(model, x))
    assert {"layer", "steps", "steps_backward"} <= set(strict)
    assert "layerwise" in fusedmlp.explain(compiled, x).chains[0].tiles

    model = network((5, 260, 260, 2), nn.SiLU)
    graph = torch.compile(fused_copy(model), backend="aot_eager", fullgraph=True, dynamic=True)
    strict.clear()
    assert_same(results(graph, x), results(model, x))
    assert strict.count("layer") == 2 * 3  # so backward has read what forward saved
