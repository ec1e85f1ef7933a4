"""Seeded random forward functions give eager's values and gradients."""

import itertools
import random

import pytest
import torch
from torch.nn import functional as F

import fusedmlp
from tests.graph.support import assert_same_outcome, outcome, within
from tests.support import DEVICE

WIDTH = 8
# In these, {w} and {b} are a new weight and a new vector, and {k} is a number.
PRODUCTS = [
    "F.linear(h, {w}, {b})",
    "F.linear(h, {w}, {b})",
    "F.linear(h, {w})",
    "h @ {w}.T + {b}",
    "({b} + h.matmul({w}) * {k})",
    "torch.addmm({b}, h, {w}.t())",
    "F.linear(h, {w} * mask, {b})",
]
# For an ensemble, whose {w} is a stack of matrices and whose {m} has a vector for each member.
CONVOLUTIONS = ["F.conv1d(h, {w}[..., None], {b})", "F.conv1d(h, {w}[..., None])"]
STACKED_PRODUCTS = [
    "h @ {w} + {m}",
    "(h @ {w}.mT) * {k} + {b}",
    "torch.matmul(h, {w} * mask)",
    "torch.baddbmm({m}, h.expand(5, 5, 8), {w}.transpose(1, 2))",
    "torch.einsum('ebi,eio->ebo', h.expand(5, 5, 8), {w})",
]
STEPS = [
    "h = h.relu()",
    "h.relu_()",
    "h = F.leaky_relu(h, {k})",
    "h = torch.tanh(h)",
    "h = torch.sin({k} * h)",
    "h = h * torch.sigmoid(h)",
    "h = F.softplus(h, 2)",
    "h = F.elu(h, inplace=True)",
    "h = h * {k}",
    "h /= {k}",
    "h = gain * h",
    "h = h + {b}",
    "h = F.dropout(h, training=False)",
    "h = F.layer_norm(h, (8,), {b}, {b})",
    "h = F.rms_norm(h, (8,))",
    "h = F.dropout(h, 0.2)",
    "h = h * {b}",
    "h = h + code",
    "h = code * h",
    "h = h * code + (1 - h) * {b}",
    "h = F.softplus(h) - {k}",
    "h = F.batch_norm(h, pattern[0], pattern[1] + 1, {b}, {b})",
]
SURPRISES = [
    "out.append(h)",
    "out.append(F.linear(h, {w}, {b}))",
    "alias = h[1:]",
    "out.append(alias * 1)",
    "x.mul_({k})",
    "mask.mul_({k})",
    "code.add_({k})",
    "code = F.linear(x, {w}).cos() * 1",
    "skip = h",
    "skip = h",
    "h = h + skip",
    "h += skip",
    "h = F.dropout(h, 0.3)",
    "with torch.no_grad(): h = h * 1",
    "with torch.no_grad(): h = F.linear(h, {w}).tanh()",
]


def generate(seed, stacked=False, convolving=False):
    """The source of `forward(x)`, and how many weights and vectors it uses."""
    rng, lines, used = random.Random(seed), [], {"w": 0, "b": 0, "m": 0}
    products, steps, surprises = CONVOLUTIONS if convolving else PRODUCTS, STEPS, SURPRISES
    if stacked:
        products, steps = STACKED_PRODUCTS, [*STEPS[:-1], "h = h * {m}"]
        surprises = [each for each in SURPRISES if "F.linear" not in each]

    def some(choices, most):
        return rng.choices(choices, k=rng.randint(0, most))

    def layer():
        after = some(steps, 2) + (some(surprises, 2) if rng.random() < 0.4 else [])
        return [f"h = {rng.choice(products)}", *rng.sample(after, len(after))]

    for _ in range(rng.randint(2, 4)):
        lines += layer()
        if rng.random() < 0.25:
            block = itertools.chain(*(layer() for _ in range(rng.randint(1, 2))))
            add = rng.choice(["h = skip + h", "h += skip", "skip += h; h = skip"])
            lines += ["skip = h", *some(steps, 1), *block, add, *some(steps, 1)]
    lines += [f"out.append({rng.choice(products)})" for _ in range(rng.choice([0, 0, 2]))] or [
        "out.append(h)"
    ]

    class Fresh(dict):
        def __missing__(self, key):
            if key == "k":
                return rng.choice([0.5, -2, 3.0])
            used[key] += 1
            return f"{key}[{used[key] - 1}]"

    start = ["x, mask, out = x * 1, pattern * 1, []", "h = skip = alias = x", "code = x * gain"]
    body = [*start, *(line.format_map(Fresh()) for line in lines), "return out"]
    return "\n    ".join(["def forward(x):", *body]), used


def compare_with_eager(seed, dtype, tolerance, stacked=False, convolving=False):
    source, used = generate(seed, stacked, convolving)
    torch.manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, device=DEVICE, dtype=dtype)

    w = [torch.nn.Parameter(draw(*[5] * stacked, WIDTH, WIDTH) / 3) for _ in range(used["w"])]
    b = [torch.nn.Parameter(draw(WIDTH)) for _ in range(used["b"])]
    m = [torch.nn.Parameter(draw(5, 1, WIDTH)) for _ in range(used["m"])]
    gain, pattern = torch.nn.Parameter(draw() + 2), draw(WIDTH, WIDTH).sign().relu()
    names = {"torch": torch, "F": F, "w": w, "b": b, "m": m, "gain": gain, "pattern": pattern}
    exec(source, names)
    forward, x, leaves = names["forward"], draw(5, *[WIDTH] * (1 + convolving)), [*w, *b, *m, gain]
    for order, grad_mode in ((seed % 2, True), (0, True), (0, False)):
        with torch.set_grad_enabled(grad_mode):
            try:
                expected = outcome(forward, x, leaves, order)
            except RuntimeError:  # it overwrites what backward needs, or has no such derivative
                continue
            got = outcome(fusedmlp.compile(forward), x, leaves, order)
        try:
            return assert_same_outcome(got, expected, within(tolerance, noise=1e-12))
        except AssertionError as error:
            error.add_note(f"seed {seed}, order {order}:\n{source}")
            raise
    raise AssertionError("eager cannot run it")


@pytest.mark.parametrize(
    "seeds",
    [
        range(20),
        pytest.param(range(20, 120), marks=[pytest.mark.exhaustive, pytest.mark.newest_only]),
    ],
)
def test_the_rewritten_graph_in_float64(seeds, chains):
    for seed in seeds:
        compare_with_eager(seed, torch.float64, 1e-9)
    assert sum(each.count("-") > 1 for each in chains) > len(seeds) / 2


@pytest.mark.parametrize(
    "seeds", [range(0, 6, 2), pytest.param(range(6, 60, 2), marks=pytest.mark.exhaustive)]
)
def test_through_the_kernels(seeds, kernels, unchecked):
    for seed in seeds:
        compare_with_eager(seed, torch.float32, 1e-4)
    assert kernels.count("forward") >= len(seeds) and "backward" in kernels


@pytest.mark.parametrize(
    "seeds",
    [range(4), pytest.param(range(4, 24), marks=[pytest.mark.exhaustive, pytest.mark.newest_only])],
)
def test_ensembles(seeds, kernels, unchecked):
    for seed in seeds:
        compare_with_eager(seed, torch.float32, 1e-4, stacked=True)
    assert kernels.count("forward") >= len(seeds) / 2 and "backward" in kernels


@pytest.mark.exhaustive
def test_convolutions(chains):
    """There are as many places as channels, so a step along the wrong axis would still fit."""
    for seed in range(30):
        compare_with_eager(seed, torch.float64, 1e-9, convolving=True)
    assert sum(each.count("-") > 1 for each in chains) >= 5
