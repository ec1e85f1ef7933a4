"""`functional.mlp`, `explain`, `backend`, and the paths that need no kernel."""

import copy
import threading

import pytest
import torch
from torch import nn

import fusedmlp
from bench import tuning
from fusedmlp.execution import team
from tests.support import (
    DEVICE,
    KERNEL_PATH,
    assert_equal,
    assert_same,
    fused_copy,
    network,
    randn,
    results,
    run_python,
)


class Listed(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.layers, self.options = model[::2], options

    def forward(self, x):
        weights, biases = zip(*[(each.weight, each.bias) for each in self.layers], strict=True)
        biases = None if biases[0] is None else biases
        return fusedmlp.functional.mlp(x, weights, biases, **self.options)


@pytest.mark.parametrize(
    ("built", "options", "forwards"),
    [
        ({}, {}, 1),
        ({"bias": False}, {}, 1),
        ({"activation": lambda: nn.Softplus(9)}, {"activation": nn.Softplus(9)}, 1),
        ({"last": nn.Sigmoid}, {"output_activation": "sigmoid"}, 1),
        ({"last": nn.Softsign}, {"output_activation": nn.Softsign()}, 1),
        ({"activation": nn.Softsign}, {"activation": nn.Softsign()}, 0),
    ],
)
def test_functional(built, options, forwards, kernels):
    model, x = network(**built), randn(4, 5)
    assert_same(results(Listed(model, **options), x), results(model, x))
    assert kernels.count("forward") == forwards


def test_functional_on_computed_weights(strict):
    model, x = network((5, *[16] * 5, 3), bias=False), randn(4, 5)
    scale = torch.tensor(1.0, device=DEVICE, requires_grad=True)
    y = fusedmlp.functional.mlp(x, [each.weight * scale for each in model[::2]])
    assert_same(torch.autograd.grad(y.sum(), scale), [6 * model(x).sum()])
    assert strict == ["forward", "backward"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (([],), ValueError),
        (([torch.ones(3, 5)], [None, None]), ValueError),
        (([torch.ones(3, 5), torch.ones(3, 5)],), RuntimeError),
        (([torch.ones(3, 5)], [torch.ones(4)]), RuntimeError),
        (([None],), TypeError),
    ],
)
def test_functional_with_bad_arguments(arguments, error, kernels):
    with pytest.raises(error):
        fusedmlp.functional.mlp(torch.ones(2, 5), *arguments)
    assert not kernels


def test_explain_names_each_chain_its_path_and_the_reason(strict):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = fused_copy(network((5, 2049, 2049, 8, 16, 3)))
            self.head = network((3, 4, 2))

        def forward(self, x):
            return self.head(self.trunk(x))

    explanation = fusedmlp.explain(Model(), randn(4, 5))
    assert [(each.sizes, each.path) for each in explanation.chains] == [
        ((5, 2049, 2049), "torch"),
        ((2049, 8), KERNEL_PATH),
        ((8, 16, 3), KERNEL_PATH),
        ((3, 4, 2), "torch"),
    ]
    count, wide, by_layer, fused, unfused = str(explanation).splitlines()
    assert count == "3 of 7 layers fused"
    assert (
        wide.startswith("5-2049-2049 (layers trunk.0 to trunk.2): torch") and "up to 2048" in wide
    )
    assert "passed its check" in by_layer
    assert "passed its check" in fused and "call fusedmlp.fuse" in unfused
    assert explanation.path == f"torch+{KERNEL_PATH}" and "forward" in strict


def test_explain_leaves_no_trace():
    model = nn.Sequential(nn.ReLU(inplace=True), network(), nn.BatchNorm1d(3), nn.Dropout())
    model, x = fused_copy(model.to(DEVICE)), randn(4, 5)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    with fusedmlp.backend("torch"):
        assert (
            str(fusedmlp.explain(model, x))
            == "0 of 3 layers fused\n5-16-16-3 (layers 1.0 to 1.4): torch, the backend is 'torch'"
        )
    assert_equal((model.state_dict(), x, torch.get_rng_state()), before)


@torch.no_grad()
def test_the_backend_nests_and_holds_in_every_thread(launches):
    model, x = fused_copy(network()), randn(4, 5)
    with fusedmlp.backend("triton"):
        with pytest.raises(KeyError), fusedmlp.backend("torch"):
            model(x)
            raise KeyError
        assert not launches
        thread = threading.Thread(target=model, args=[x])
        thread.start()
        thread.join()
    assert launches == ["forward"]


def test_bad_backends():
    with pytest.raises(ValueError, match="auto, triton, torch"):
        fusedmlp.backend("cuda")
    with pytest.raises(ValueError, match="strict"):
        fusedmlp.backend("auto", strict=True)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: network((5, 2049, 2049, 3)), "up to 2048"),
        (lambda: network(dtype=torch.double), "float64"),
        (lambda: nn.Sequential(nn.Sequential(nn.LazyLinear(3)), nn.Linear(3, 3)), "lazy"),
    ],
)
def test_strict_gives_the_reason(model, reason, strict):
    fused = fusedmlp.fuse(model().to(DEVICE))
    with pytest.raises(RuntimeError, match=reason):
        fused(randn(4, 5).to(next(fused.parameters()).dtype))


def test_the_environment_sets_the_backend_and_triton_loads_on_first_need():
    script = """if True:
        import sys, fusedmlp
        assert "torch" not in sys.modules
        import torch
        model = fusedmlp.FusedMLP([5, 8, 3])
        print(fusedmlp.explain(model, torch.ones(5)))
        with fusedmlp.backend("auto"):
            model(torch.ones(5)).sum().backward()
        assert "triton" not in sys.modules
    """
    assert "the backend is 'torch'" in run_python("-c", script, FUSEDMLP_BACKEND="torch")


@pytest.mark.parametrize(("shape", "count"), [((10_003, 5), 1), ((3, 3_001, 5), 2)])
def test_large_batches_on_a_cpu_go_in_blocks(shape, count, launches):
    model = network((5, 64, 64, 3), last=nn.Tanh).cpu()
    fused, x = fused_copy(model), torch.randn(shape)[..., :]
    threads = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        assert fusedmlp.explain(fused, x).path == "torch"  # it needs gradients
        with torch.inference_mode():
            assert_same(fused(x), model(x))
        with torch.no_grad():
            assert fusedmlp.explain(fused, x).path == "cpu-blocked"
            assert_same(fused(x), model(x))
            assert fusedmlp.explain(fused, x[..., :9, :]).path == "torch"
            with torch.autocast("cpu"):
                assert_equal(fused(x), model(x))
    finally:
        torch.set_num_threads(threads)
    assert not launches


@pytest.mark.parametrize(("rows", "threads", "count"), [(8192, 2, 6), (9900, 3, 9), (3277, 1, 3)])
def test_threads_get_equal_shares_of_equal_blocks(rows, threads, count, monkeypatch):
    sizes = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(team, "is_available", lambda: True)
    monkeypatch.setattr(team, "share_out", lambda _, pairs: sizes.extend(len(x) for x, _ in pairs))
    with torch.no_grad():
        fusedmlp.FusedMLP([2, 80, 80, 1])(torch.ones(rows, 2))
    assert len(sizes) == count and sum(sizes) == rows and max(sizes) - min(sizes) < count


def test_blocks_run_side_by_side_without_gradients_and_pass_on_errors():
    both, seen = threading.Barrier(2, timeout=60), []

    def task(fails):
        both.wait()
        seen.append((threading.get_ident(), torch.is_grad_enabled()))
        if fails:
            raise MemoryError

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        if not team.is_available():
            pytest.skip("PyTorch was built without OpenMP")
        with pytest.raises(MemoryError):
            team.share_out(task, [(False,), (True,)])
    finally:
        torch.set_num_threads(threads)
    assert len(set(seen)) == 2 and not any(enabled for _, enabled in seen)


def test_every_configuration_on_offer_can_be_pinned(strict):
    model, x = network(dtype=torch.half), randn(4, 5, dtype=torch.half)
    fused = fused_copy(model)
    with torch.no_grad():
        offered = tuning.configurations(fused, x)
        for configuration in offered:
            with tuning.pinned(configuration):
                assert fusedmlp.explain(fused, x).chains[0].tiles == str(configuration)
    assert len(strict) == len(offered) == 3


def test_explain_between_the_passes_and_a_buffer_that_is_rebound():
    class Counting(nn.BatchNorm1d):
        def forward(self, x):
            self.num_batches_tracked = self.num_batches_tracked + 1
            return super().forward(x)

    model, x = fused_copy(nn.Sequential(network(), Counting(3)).to(DEVICE)), randn(4, 5)
    y, before = model(x), copy.deepcopy(model.state_dict())
    fusedmlp.explain(model, x)
    y.sum().backward()
    assert_equal(model.state_dict(), before)


@pytest.mark.exhaustive
def test_first_use_after_the_main_thread_has_ended():
    script = """if True:
        import threading, torch, fusedmlp, fusedmlp.kernels.program
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model, explain = fusedmlp.FusedMLP([5, 8, 3], device=device), fusedmlp.explain
        def serve():
            threading.main_thread().join()
            with fusedmlp.backend("triton"), torch.no_grad():
                print(explain(model, torch.ones(5, device=device)).path)
        threading.Thread(target=serve).start()
    """
    assert run_python("-c", script).strip() == KERNEL_PATH
