"""Every way of differentiating gets eager's result."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedmlp
from tests.support import DEVICE, assert_equal, assert_same, fused_copy, network, randn, results


def penalty_gradients(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
    loss = (slope.norm(dim=-1) - 1).square().mean() + y.mean()
    return torch.autograd.grad(loss, [x, *model.parameters()])


def tied():
    shared = nn.Linear(5, 5, device=DEVICE)
    return nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), shared)


@pytest.mark.parametrize("make", [network, lambda: network(activation=nn.Tanh), tied])
def test_second_derivatives(make, strict):
    model, x = make(), randn(8, 5)
    assert_same(penalty_gradients(fused_copy(model), x), penalty_gradients(model, x))
    assert strict == ["forward", *["derivative"] * 3]


def test_create_graph_recomputes_under_the_forwards_autocast(strict):
    model, x, slopes = network(activation=nn.Tanh), randn(8, 5, requires_grad=True), []
    for each in (fused_copy(model), model):
        with torch.autocast(DEVICE, torch.half):
            y = each(x)
        (slope,) = torch.autograd.grad(y.sum(), each[2].weight, create_graph=True)
        slopes.append([slope, *torch.autograd.grad(slope.square().sum(), each[0].weight)])
    assert_equal(*slopes)
    assert strict == ["forward"]


def test_backward_inside_autocast_keeps_an_fp32_forwards_precision(strict):
    model, x = network(), randn(8, 5, requires_grad=True)
    y = fused_copy(model)(x)
    with torch.autocast(DEVICE, torch.half):
        ours = torch.autograd.grad(y.sum(), x)
    assert_same(ours, torch.autograd.grad(model(x).sum(), x))
    assert strict == ["forward", "backward"]


def batched_gradients(model, x):
    x = x.detach().requires_grad_()
    dy = torch.arange(24.0, device=DEVICE).view(2, 4, 3)
    return torch.autograd.grad(model(x), [x, model[0].weight], dy, is_grads_batched=True)


def vmapped_backward(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return func.vmap(lambda dy: torch.autograd.grad(y, x, dy))(torch.ones(2, 4, 3, device=DEVICE))


@pytest.mark.parametrize(
    "way",
    [
        batched_gradients,
        vmapped_backward,
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    ],
)
def test_batched_gradients(way, strict):
    model, x = network(), randn(4, 5)
    assert_same(way(fused_copy(model), x), way(model, x))
    assert strict == ["forward"]


def dual(model, x):
    with forward_ad.dual_level():
        return list(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x + 1))))


def per_row_gradients(model, x):
    def loss(parameters, row):
        return func.functional_call(model, parameters, row).sum()

    return list(func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x).values())


TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(x),
    "grad": lambda model, x: func.grad(lambda x: model(x).sum())(x),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jvp": lambda model, x: func.jvp(model, (x,), (x + 1,)),
    "hessian": lambda model, x: func.hessian(lambda x: model(x).square().sum())(x[0]),
    "functionalize": lambda model, x: func.functionalize(model)(x),
    "functional_call": per_row_gradients,
    "dual": dual,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_take_pytorchs_path(name, kernels):
    model, x = network(), randn(4, 5)
    fused = fused_copy(model)
    fused(x)
    assert_equal(TRANSFORMS[name](fused, x), TRANSFORMS[name](model, x))
    assert kernels == ["forward"]


def test_functional_call_alone_uses_the_kernels_on_the_given_weights(strict):
    fused, other, x = fused_copy(network()), network(), randn(4, 5)
    fused(x)
    y = func.functional_call(fused, dict(other.named_parameters()), x)
    assert_same([y, *torch.autograd.grad(y.sum(), other[0].weight)], results(other, x)[:3:2])
    assert strict == ["forward", "forward", "backward"]


def test_the_flop_counter_sees_every_product(kernels):
    model, x, counts = network(), randn(4, 5), []
    for each in (fused_copy(model), model):
        with FlopCounterMode(display=False) as counter:
            each(x).sum().backward()
        y = each(x)
        with FlopCounterMode(display=False) as backward_alone:
            y.sum().backward()
        counts.append(counter.get_total_flops())
        assert backward_alone.get_total_flops() > 0
    assert counts[0] == counts[1] > 0 and kernels == ["forward"]


def test_tensor_subclasses_and_function_modes_see_every_call(kernels):
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **(options or {}))

    class Marked(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, options)

    fused, x = fused_copy(network()), randn(4, 5)
    with Watching():
        fused(x)
    assert seen.count(nn.functional.linear) == 3
    assert type(fused(x.as_subclass(Marked))) is Marked and not kernels
    assert seen.count(nn.functional.linear) == 6


def test_retain_graph(strict):
    model, x = network((5, *[16] * 7, 3)), randn(4, 5)
    fused = fused_copy(model)
    for each in (fused, model):
        y = each(x).sum()
        y.backward(retain_graph=True)
        y.backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (fused, model)))
    assert strict == ["forward", "backward", "backward"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_the_first_use_inside(reentrant, strict, untrusted):
    model, x = network(), randn(4, 5, requires_grad=True)
    fused = fused_copy(model)
    for each in (fused, model):
        checkpoint(each, x, use_reentrant=reentrant).square().sum().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (fused, model)))
    assert strict == ["forward", "forward", "backward"]


def test_the_gradient_scaler_skips_an_overflow(strict):
    model, x = fused_copy(network()), randn(4, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**17, backoff_factor=2**-12)
    moved = []
    for _ in range(2):
        before = copy.deepcopy(model[0].weight)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.half):
            loss = model(x).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(model[0].weight, before))
    assert moved == [False, True] and scaler.get_scale() == 2**5
    assert strict == ["forward", "backward"] * 2


def test_a_weight_changed_between_the_passes_is_an_error(strict):
    model = fused_copy(network())
    y = model(randn(4, 5))
    with torch.no_grad():
        model[2].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_replaced_between_the_passes_is_not_read_by_the_kernel(strict):
    model = fused_copy(network())
    model(randn(4, 5)).sum().backward()  # later passes take a quicker test of the weights
    y = model(randn(4, 5))
    model[2].weight.data = randn(2, 2)
    with pytest.raises(RuntimeError):
        y.sum().backward()
    assert strict == ["forward", "backward", "forward"]


@pytest.mark.parametrize("input_gradient", [False, True])
def test_an_input_replaced_between_the_passes_is_not_read_by_the_kernel(input_gradient, strict):
    model, x = fused_copy(network()), randn(4, 5, requires_grad=input_gradient)
    model(x).sum().backward()
    y = model(x)
    x.data = randn(9, 5)
    with pytest.raises(RuntimeError):
        y.sum().backward()
    assert strict == ["forward", "backward", "forward"]


def test_a_lazily_negated_gradient_after_ordinary_ones(strict):
    model, x, dy = network(), randn(4, 5), randn(4, 3)
    fused = fused_copy(model)
    fused(x).backward(dy)
    negated = torch.complex(dy, -dy).conj().imag  # its bytes are those of -dy
    got = torch.autograd.grad(fused(x), fused[-1].weight, negated)
    assert_same(got, torch.autograd.grad(model(x), model[-1].weight, dy))
    assert strict == ["forward", "backward", "forward"]


def test_backward_does_not_depend_on_the_backend_at_the_time(launches):
    model, x = network(), randn(4, 5, requires_grad=True)
    with fusedmlp.backend("triton"):
        y = fused_copy(model)(x)
    with fusedmlp.backend("torch"):
        assert_same(torch.autograd.grad(y.sum(), x), results(model, x)[1:2])
    assert launches == ["forward", "backward"]


def test_an_undefined_gradient_stays_undefined(strict):
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, dy: None)

    model = fused_copy(network())
    Blocked.apply(model(randn(4, 5))).sum().backward()
    assert model[0].weight.grad is None and strict == ["forward"]


@pytest.mark.parametrize("input_gradient", [False, True])
def test_changing_one_gradient_in_place_leaves_the_others_usable(input_gradient, strict):
    model, scale = fused_copy(network()), randn((), requires_grad=True)
    y = model(randn(4, 5, requires_grad=input_gradient))
    first, *others = torch.autograd.grad(y.sum(), list(model.parameters()))
    loss = sum((scale * each).sum() for each in others)
    first.mul_(2)
    assert_same(torch.autograd.grad(loss, scale), [sum(each.sum() for each in others)])
    assert strict == ["forward", "backward"]
