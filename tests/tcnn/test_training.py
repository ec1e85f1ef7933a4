"""The modules in a training step: gradients, their precision and memory, and who else is there."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedmlp
from fusedmlp.trust.programs import as_in_a_capture
from tests.support import DEVICE, KERNEL_PATH, assert_equal, assert_same, needs_gpu
from tests.tcnn.support import GRID, NETWORK, SMOOTH, by_torch, derivatives, error, module, points


@pytest.mark.parametrize("order", [1, 2, 3])
def test_derivatives_through_the_network(order, kernels):
    model, x = module(SMOOTH, NETWORK), points(9)
    assert_same(derivatives(model, x, order), by_torch(derivatives, model, x, order))
    assert kernels.count("grid") >= 3 and "forward" in kernels


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_empty_params_get_the_gradient_that_ddp_waits_for(compiled, kernels):
    def gradient():
        return torch.autograd.grad(run(points(3)).sum(), model.params)[0]

    run = model = module({"otype": "SphericalHarmonics", "degree": 7})
    if compiled:
        torch.compiler.reset()
        run = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert gradient().shape == by_torch(gradient).shape == (0,)
    assert kernels == ["harmonics"]


def twins(encoding=GRID):
    half = module(encoding, NETWORK, dtype=torch.float16)
    exact = module(encoding, NETWORK)
    exact.load_state_dict(half.state_dict())
    return half, exact


def mean_over_many_rows(model, x, create_graph=False):
    """Each row sends what it would in a batch of 2^18. That much is exact in fp16."""
    x = x.detach().requires_grad_()
    loss = model(x).float()[:, 0].sum() * 2.0**-20
    return torch.autograd.grad(loss, [x, model.params], create_graph=create_graph)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("encoding", [GRID, None])
def test_small_gradients_survive_fp16(encoding, create_graph, kernels):
    (half, exact), x = twins(encoding), points()
    expected = by_torch(mean_over_many_rows, exact, x)
    assert max(map(error, mean_over_many_rows(half, x, create_graph), expected)) < 0.005
    assert "forward" in kernels
    half.loss_scale = 1
    assert error(mean_over_many_rows(half, x, create_graph)[0], expected[0]) > 0.05


def eikonal(model, x):
    x = x.detach().requires_grad_()
    (normal,) = torch.autograd.grad(model(x)[:, 0].float().sum(), x, create_graph=True)
    loss = (normal.norm(dim=1) - 1).square().sum() * 2.0**-23
    return torch.autograd.grad(loss, [x, model.params])


def test_small_second_derivatives_survive_fp16(kernels):
    (half, exact), x = twins(), points()
    expected = by_torch(eikonal, exact, x)
    assert max(map(error, eikonal(half, x), expected)) < 0.01
    half.loss_scale = 1
    assert max(map(error, eikonal(half, x), expected)) > 0.05


@pytest.mark.exhaustive
def test_the_loss_scale_cancels_at_every_order(kernels):
    (half, exact), x = twins(SMOOTH), points(9)
    half.loss_scale = 4
    for order in (2, 3):
        assert max(map(error, derivatives(half, x, order), derivatives(exact, x, order))) < 0.02


def test_a_step_makes_one_tensor_of_the_tables_size(kernels):
    def step():
        model.zero_grad()
        (normal,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (normal.square().sum() + model(x / 2).sum()).backward()
        return model.params.grad

    config = GRID | {"base_resolution": 64, "log2_hashmap_size": 17}
    model, x = module(config, NETWORK), points(9).requires_grad_()
    assert_same(step(), by_torch(step))
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        step()
    made = [max(x.self_cpu_memory_usage, x.self_device_memory_usage) for x in profile.events()]
    assert sum(size > 3 * len(model.params) for size in made) == 1


def test_several_passes_over_one_graph_and_steps_that_overlap(kernels):
    def gradients():
        found = []
        first, second = model(x).sum(), model(x / 2).square().sum()
        for loss in (first, second, first + second):
            found += torch.autograd.grad(loss, model.params, retain_graph=True)
        for reentrant in (False, True):
            model.zero_grad()
            inner = checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant)
            (inner.sum() + model(x / 3).sum()).backward()
            found.append(model.params.grad)
        return found

    model, x = module(GRID, NETWORK), points(9)
    assert_same(gradients(), by_torch(gradients))
    stale = model(x).sum()
    with torch.no_grad():
        model.params.mul_(2)
    assert_same(gradients(), by_torch(gradients))
    with pytest.raises(RuntimeError, match=r"modified .*inplace"):
        stale.backward()


def test_two_calls_under_compiled_autograd(kernels):
    def loss():
        return model(x).square().sum() + model(1 - x).sum()

    model, x = module(GRID), points(3)
    total = loss()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        total.backward()
    assert_same([model.params.grad], by_torch(lambda: torch.autograd.grad(loss(), model.params)))
    assert kernels.count("grid") == 4


def test_the_output_may_be_changed_in_place(kernels):
    model = module(GRID, NETWORK, dtype=torch.float16)
    once, twice = (
        torch.autograd.grad(model(points(1) * 0).mul_(factor).sum(), model.params)[0]
        for factor in (1, 2)
    )
    assert error(twice, 2 * once) < 1e-3


def test_torch_func(kernels):
    model, x = module(GRID, NETWORK), points(3)
    expected = torch.autograd.functional.jacobian(model, x)
    assert_same(torch.func.jacfwd(model)(x), expected)
    assert_same(torch.autograd.functional.jacobian(model, x, vectorize=True), expected)


def test_deterministic_algorithms(strict):
    model, x = module(), points()
    expected = derivatives(model, x)
    torch.use_deterministic_algorithms(True)
    try:
        strict.clear()
        assert_same(derivatives(model, x), expected)
        assert strict == ["grid"] * 2
        assert "atomics are not deterministic" in str(fusedmlp.explain(model, x))
    finally:
        torch.use_deterministic_algorithms(False)


def test_explain_and_strict(kernels):
    model, x = module(GRID, NETWORK), points()
    report = fusedmlp.explain(model, x)
    assert [(x.sizes, x.path) for x in report.chains] == [
        ((3, 16), KERNEL_PATH),
        ((16, 16, 2), KERNEL_PATH),
    ]
    assert (report.fused_layers, report.total_layers) == (2, 2) and "grid encoding" in str(report)
    assert "grid encoding: the backend is 'torch'" in str(by_torch(fusedmlp.explain, model, x))
    assert fusedmlp.explain(module().cpu(), x.cpu(), gpu="sm_89").path == "triton"
    with fusedmlp.backend("triton", strict=True), pytest.raises(RuntimeError, match="strict=True"):
        torch.func.jacfwd(module())(x)


def test_a_capture_takes_only_what_is_warm(kernels, untrusted):
    model, x = module(), points()
    with torch.no_grad():
        model(x)
    with as_in_a_capture():
        assert_same(derivatives(model, x), by_torch(derivatives, model, x))
    assert kernels == ["grid"] * 2
    derivatives(model, x)
    assert kernels == ["grid"] * 5


def test_a_cold_capture_copies_nothing_from_the_host(monkeypatch):
    model, x = module(), points()
    expected = by_torch(model, x)
    monkeypatch.setattr("fusedmlp.execution.encodings._kept_facts", kept := {})
    monkeypatch.setattr("fusedmlp.execution.encodings._capturing", lambda device: True)
    monkeypatch.delattr(torch, "tensor")
    assert torch.equal(by_torch(model, x), expected)
    assert not kept  # they have no values until a replay


@needs_gpu
def test_a_step_in_a_cuda_graph():
    model, x, stream = module(GRID, NETWORK), points(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        derivatives(model, x, 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = derivatives(model, x, 2)
    x.copy_(points())
    graph.replay()
    assert_same(captured, derivatives(model, x, 2))


class Field(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.base = module(GRID, NETWORK, dtype=dtype)
        self.up, self.down = nn.Linear(2, 16, device=DEVICE), nn.Linear(16, 1, device=DEVICE)

    def forward(self, x):
        return self.down(self.up(self.base(x * 0.5).float()).tanh())


@pytest.mark.exhaustive
@pytest.mark.parametrize("inplace", [False, True])
def test_under_compile(inplace, strict):
    torch.compiler.reset()
    model, x = Field(), points(9)
    expected = by_torch(derivatives, model, x, 2)
    compiled = fusedmlp.compile(model, inplace=inplace)
    assert_same(derivatives(compiled, x, 2), expected)
    assert strict.count("grid") == 7 and strict.count("forward") == 2
    assert fusedmlp.explain(compiled, x).fused_layers == 4
    assert_equal(fusedmlp.compile(model.base)(x), model.base(x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_under_torch_compile(dtype, strict):
    torch.compiler.reset()
    model = module(GRID, NETWORK, dtype=dtype)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for x in (points(9), points(20)):
        expected = mean_over_many_rows(model, x)
        strict.clear()
        assert_same(mean_over_many_rows(compiled, x), expected)
        assert strict.count("grid") == 3 and "backward" in strict
    assert max(map(error, by_torch(mean_over_many_rows, compiled, x), expected)) < 0.01


@pytest.mark.exhaustive
def test_strict_mode_lets_torch_compile_be_deterministic(strict):
    torch.compiler.reset()
    model, x = module(), points()
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.compile(model, fullgraph=True, backend="eager")(x).requires_grad
        assert not strict
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.exhaustive
def test_an_export_is_plain(kernels):
    model, x = module(GRID, NETWORK), points()
    exported = torch.export.export(model, (x,))
    assert "fusedmlp" not in str(exported.graph)
    assert_same(exported.module()(x), model(x))
