"""The training of examples/digits.py, through the compiled kernels."""

import copy

import pytest
import torch

import fusedmlp
from tests.emulator.project import emulated

digits = pytest.importorskip("examples.digits")  # it needs scikit-learn
STEPS = 120
slow = pytest.mark.exhaustive


def gradients(model, x, y, autocast):
    """One flat tensor for each layer."""
    found = torch.autograd.grad(digits.loss(model, x, y, autocast), list(model.parameters()))
    return [torch.cat([w.flatten(), b]) for w, b in zip(found[::2], found[1::2], strict=True)]


def assert_gradients_are_within_tolerance(model, x, y, autocast):
    plain = fusedmlp.unfuse(copy.deepcopy(model))
    ours, eager = gradients(model, x, y, autocast), gradients(plain, x, y, autocast)
    exact = gradients(plain.double(), x.double(), y, False)
    eps = torch.finfo(torch.bfloat16 if autocast else torch.float32).eps
    for got, theirs, truth in zip(ours, eager, exact, strict=True):
        assert (got - truth).norm() <= 2 * (2 * (theirs - truth).norm() + eps * truth.norm())


def eager_accuracy(seed, training, test, autocast):
    model = digits.classifier(seed)
    digits.train(model, *training, STEPS, autocast)
    return digits.accuracy(model, *test)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("architecture", "autocast"),
    [
        (90, True),
        pytest.param(90, False, marks=slow),
        pytest.param(89, True, marks=slow),
        pytest.param(89, False, marks=slow),
        pytest.param(120, False, marks=slow),
    ],
)
@pytest.mark.newest_only
def test_it_learns_as_eager_does(architecture, autocast):
    training, test = digits.digits("cpu")
    batch = [each[: digits.BATCH] for each in training]
    spread = [eager_accuracy(seed, training, test, autocast) for seed in range(8)]
    with emulated(architecture) as (_, gpu):
        model = fusedmlp.fuse(digits.classifier(seed=0))
        assert_gradients_are_within_tolerance(model, *batch, autocast)
        gpu.records.clear()
        digits.train(model, *training, STEPS, autocast)
        compared = 0 if autocast else 6  # with float64: the calls 2, 4, and so on to 64
        for kernel, launches in (("forward", STEPS + compared), ("backward", STEPS)):
            own = [record for record in gpu.records if kernel in record.kernel]
            assert len(own) == launches
            assert all(record.counters["multiply_adds"] for record in own)  # on tensor cores
        assert_gradients_are_within_tolerance(model, *batch, autocast)
    reached = digits.accuracy(fusedmlp.unfuse(model), *test)
    assert 0.9 < min(spread) <= reached <= max(spread)
