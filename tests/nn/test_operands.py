"""Active dropout, BatchNorm in eval mode and convolutions of size 1, in a fused Sequential."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedmlp
from tests.support import DEVICE, assert_same, fused_copy, randn, results


def seeded(model, x):
    torch.manual_seed(1)
    return [*results(model, x), torch.rand(3, device=DEVICE)]


def with_dropout():
    layers = [nn.Linear(5, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 16)]
    layers += [nn.Dropout(0.5, inplace=True), nn.Tanh(), nn.Linear(16, 3), nn.Dropout(0.1)]
    return nn.Sequential(*layers).to(DEVICE)


def with_batch_norm():
    layers = [nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh()]
    model = nn.Sequential(*layers, nn.BatchNorm1d(16, affine=False), nn.Linear(16, 3)).to(DEVICE)
    for _ in range(3):
        model(randn(8, 5) * 3 + 1)
    return model.eval()


def test_a_seed_gives_eagers_dropout(strict):
    model, x = with_dropout(), randn(2, 4, 5)
    fused = fused_copy(model)
    for p in (0.3, 1.0):
        model[2].p = fused[2].p = p
        assert_same(seeded(fused, x), seeded(model, x))
    assert strict == ["forward", "backward"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_masks_again(reentrant, strict, unchecked):
    model, found = with_dropout(), []
    for each in (fused_copy(model), model):
        torch.manual_seed(1)
        x = randn(4, 5, requires_grad=True)
        checkpoint(each, x, use_reentrant=reentrant).square().sum().backward()
        found.append([x.grad, *(parameter.grad for parameter in each.parameters())])
    assert_same(*found)
    assert strict == ["forward", "forward", "backward"]


def test_batch_norm_joins_the_chain_only_in_eval_mode(strict):
    model, x = with_batch_norm(), randn(8, 5)
    fused = fused_copy(model)
    for training, chains in ((False, 1), (True, 3), (False, 1)):  # the statistics move meanwhile
        strict.clear()
        with torch.set_grad_enabled(not training):
            found = [
                m.train(training)(x) if training else results(m.eval(), x) for m in (fused, model)
            ]
        assert_same(*found)
        assert strict.count("forward") == chains


@torch.no_grad()
def test_batch_norm_over_another_axis_is_called(kernels):
    model, x = with_batch_norm(), randn(2, 16, 5)
    assert_same(fused_copy(model)(x), model(x))
    assert not kernels and "axis 1" in str(fusedmlp.explain(fused_copy(model), x))


def with_convolutions():
    layers = [nn.Conv2d(5, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 3, 1)]
    layers += [nn.Conv2d(3, 3, 1, stride=2), nn.Conv2d(3, 3, 1)]  # PyTorch's
    layers[1].running_mean.normal_()
    return nn.Sequential(*layers).to(DEVICE).eval()


@pytest.mark.filterwarnings("ignore:fuse found no chain")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_of_size_one(layout, strict, unchecked):
    model, x = with_convolutions()[:4], randn(2, 5, 3, 4).to(memory_format=layout)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same(results(fused_copy(model), x), results(model, x))
    assert strict == ["forward", "backward"] and fused_copy(model)(x).stride() == model(x).stride()
    fusedmlp.fuse(model.train()).eval()(x)
    assert strict[3:] == ["forward"]
    with fusedmlp.backend("torch"):
        assert str(fusedmlp.explain(fused_copy(model), x)).startswith("0 of 2 layers fused\n5-16-3")


@pytest.mark.parametrize(
    ("make", "shape"),
    [(with_dropout, (5,)), (with_batch_norm, (5,)), (with_convolutions, (5, 2, 5))],
)
def test_under_torch_compile(make, shape, strict, unchecked):
    model = make()
    compiled = torch.compile(fused_copy(model), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (4, 7):
        x = randn(rows, *shape)
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert_same(seeded(compiled, x), seeded(model, x))
    assert strict == ["forward", "backward"] * 2
