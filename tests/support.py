"""Networks and comparisons that the kernel and module tests share."""

import copy
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedmlp
from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.planning import devices
from fusedmlp.trust.samples import integer_sample

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNEL_PATH = "triton" if DEVICE == "cuda" else "interpreter"
SMALL = (5, 16, 16, 3)  # most tests use it, so that they share one first-use check
DEEP = (5, *[16] * 12, 3)  # has a loop over layers in both kernels

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def network(sizes=SMALL, activation=nn.ReLU, last=None, *, bias=True, dtype=None):
    """A plain Sequential. With the default init, a deep one would all but ignore its input."""
    modules = []
    for inputs, outputs in itertools.pairwise(sizes):
        linear = nn.Linear(inputs, outputs, bias)
        nn.init.kaiming_normal_(linear.weight)
        modules += [linear, activation()]
    modules[-1:] = [last()] if last else []
    return nn.Sequential(*modules).to(DEVICE, dtype)


def integer_network(sizes, *, bias=True, dtype=None):
    """On small integers, every value in it is exact."""
    model = network(sizes, bias=bias)
    drawn = integer_sample(
        uniform_call(tuple(sizes), torch.float32), 1, torch.device(DEVICE), seed=1
    )
    with torch.no_grad():
        for parameter, value in zip(model.parameters(), drawn.parameters[:: 2 - bias], strict=True):
            parameter.copy_(value)
    return model.to(dtype)


def fused_copy(model, **options):
    return fusedmlp.fuse(copy.deepcopy(model), **options)


def randn(*shape, **options):
    return torch.randn(*shape, device=DEVICE, **options)


def integers(*shape, dtype=None):
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype or torch.float32)


def results(model, x, dy=None):
    """The output, then the gradients of the input and of each parameter that has one."""
    x = x.detach().requires_grad_()
    y = model(x)
    dy = torch.ones_like(y) if dy is None else dy.to(y.dtype)
    wanted = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, [x, *wanted], dy)]


def assert_same(got, expected):
    """For fp32: within rounding of the largest element, since sums run in another order."""
    got, expected = ([each] if isinstance(each, torch.Tensor) else each for each in (got, expected))
    for ours, theirs in zip(got, expected, strict=True):
        finite = theirs.detach().nan_to_num(0, 0, 0).abs()
        scale = float(finite.max()) if finite.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * scale, equal_nan=True)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def kernel_device():
    """Where the kernels run for tensors on DEVICE."""
    return devices.gpu(torch.cuda.current_device()) if DEVICE == "cuda" else devices.INTERPRETER


def run_python(*arguments, cwd=ROOT, **environment):
    """Standard output of a new interpreter, which must succeed. None unsets a variable."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    variables = {name: str(value) for name, value in variables.items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
