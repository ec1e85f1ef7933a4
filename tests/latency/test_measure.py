from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import fusedmlp
from bench.targets import default_cases
from fusedmlp.dispatch.backend import standing_in
from fusedmlp.errors import InputError
from fusedmlp.kernels.planning import devices
from fusedmlp.latency import measure, memory
from fusedmlp.latency.agreement import Reference
from fusedmlp.latency.cases import Case, case_of
from fusedmlp.latency.measure import heats, measure_cases
from fusedmlp.latency.memory import peak_bytes
from fusedmlp.latency.records import DERIVATIVE_MODES, MODES
from fusedmlp.latency.sweeps import real_cases
from fusedmlp.latency.variants import Variant, eager, fused
from fusedmlp.latency.workload import build_workload
from fusedmlp.shapes.shape import Shape

CASE = Case(Shape([5, 32, 32, 32, 3]), 300)
BRIEF = 1e-4


def test_shapes_are_measured_without_touching_the_callers_state(device):
    shapes = [Shape([3, 16, 2]), Shape([3, 16, 16, 2], bias=False)]
    before = torch.get_rng_state()
    results = measure_cases([Case(shape, 7) for shape in shapes], device, {"fused": fused}, BRIEF)
    assert [(r.shape, r.parameters, r.rows) for r in results] == [
        (shape, shape.parameters, 7) for shape in shapes
    ]
    for result in results:
        assert 0 < result.p25_us <= result.median_us <= result.p75_us <= result.p99_us
        assert (result.device_us is not None) == (device.type == "cuda")
        assert result.path in ("torch", "cpu-blocked", "triton")
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.is_grad_enabled()


def altered(change):
    """An implementation whose copy of the model is changed before it runs."""

    @torch.no_grad()
    def build(workload):
        model = workload.copy_of_model()
        change(model)
        return Variant("torch", workload.steps(model, model.parameters()))

    return build


def on_output(hook):
    return altered(lambda model: model.register_forward_hook(lambda _, x, y: hook(x[0], y)))


def put(value, row):
    return on_output(lambda x, y: y.index_fill(0, torch.tensor([row], device=y.device), value))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_wrong_output_is_reported_and_never_timed(device, dtype):
    wrong = {
        "no bias": altered(lambda model: model[2].bias.zero_()),
        "no activation": altered(lambda model: model.__setitem__(3, nn.Identity())),
        "rows reversed": on_output(lambda x, y: y.flip(0)),
        "one row short": on_output(lambda x, y: y[:-1]),
        "last row unwritten": put(9.0, CASE.rows - 1),
        "NaN outside the sample": put(torch.nan, 6),
    }
    right, *results = measure_cases(
        [replace(CASE, dtype=dtype)], device, {"fused": fused, **wrong}, BRIEF
    )
    assert right.error is None
    for result in results:
        assert result.error.startswith("wrong output"), result.implementation
        assert result.median_us is None


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_wrong_gradient_is_reported_and_never_timed(device, dtype):
    doubled = altered(lambda model: model[2].weight.register_hook(lambda gradient: 2 * gradient))
    case = replace(CASE, dtype=dtype, mode="training")
    right, wrong = measure_cases([case], device, {"fused": fused, "doubled": doubled}, BRIEF)
    assert right.error is None
    assert wrong.error.startswith("wrong gradients")


def test_the_losses_on_derivatives_are_the_eikonal_and_burgers_residuals(device):
    """For u = a·x²·t at (x, t) = (1, 2), whose derivatives are known."""
    x, weights = torch.tensor([[1.0, 2.0]], device=device), torch.ones(1, 1, device=device)
    a = torch.tensor(0.5, device=device, requires_grad=True)
    residuals = {"eikonal": a * 17**0.5 - 1, "pinn": a + (2 * a) * (4 * a) - 0.1 * (4 * a)}
    for mode, residual in residuals.items():
        workload = build_workload(replace(CASE, mode=mode), device)
        step = workload.step(lambda p: a * p[:, :1] ** 2 * p[:, 1:], [a], x, weights)
        expected = (a * 2).reshape(1, 1), *torch.autograd.grad(2 * a + residual**2, a)
        torch.testing.assert_close(step(), expected)


@pytest.mark.parametrize("mode", DERIVATIVE_MODES)
def test_a_wrong_higher_derivative_is_reported_and_never_timed(device, mode):
    class Straightened(nn.Module):
        """tanh, with its highest derivative that the step needs taken for zero."""

        def forward(self, z):
            y, offset = z.detach().tanh(), z - z.detach()
            return y + (1 - y * y) * offset * (1 - y * offset * (mode == "pinn"))

    case = replace(CASE, mode=mode, activation="tanh")
    builders = {"fused": fused, "wrong": altered(lambda m: m.__setitem__(1, Straightened()))}
    right, wrong = measure_cases([case], device, builders, BRIEF)
    assert right.error is None
    assert wrong.error.startswith("wrong gradients")


def test_the_timed_gradient_is_dense_again_after_the_check(device):
    workloads = []

    def build(workload):
        workloads.append(workload)
        return eager(workload)

    measure_cases([replace(CASE, mode="training")], device, {"eager": build}, BRIEF)
    assert workloads[0].output_gradient.count_nonzero() == CASE.rows * 3


def test_a_shape_that_cannot_fit_leaves_the_others(device):
    cases = [CASE, replace(CASE, rows=10**14), replace(CASE, shape=Shape([5, 10**7, 10**7, 3]))]
    results = measure_cases(cases, device, {"eager": eager}, BRIEF)
    assert [result.out_of_memory for result in results] == [False, True, True]
    assert [case_of(result) for result in results] == cases


def test_the_allocators_own_refusal_is_out_of_memory_too(device, monkeypatch):
    monkeypatch.setattr(memory, "available_host_bytes", lambda: None)
    (result,) = measure_cases([replace(CASE, rows=10**15)], device, {"eager": eager}, BRIEF)
    assert result.error == "out of memory"


def test_one_implementation_that_fails_leaves_the_others(device):
    def failing(error, workload):
        raise error

    builders = {
        "hungry": partial(failing, torch.OutOfMemoryError("CUDA out of memory")),
        "broken": partial(failing, ImportError("no compiler\nand a long story")),
        "eager": eager,
    }
    results = measure_cases([CASE], device, builders, BRIEF)
    assert [r.error for r in results] == ["out of memory", "failed: ImportError: no compiler", None]


def test_cases_that_do_not_fit_together_are_timed_apart(device, monkeypatch):
    def cramped(calls, *arguments):
        if len(calls) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return time_calls(calls, *arguments)

    time_calls = measure.time_calls
    monkeypatch.setattr(measure, "time_calls", cramped)
    results = measure_cases([CASE, replace(CASE, rows=2)], device, {"eager": eager}, BRIEF)
    assert [(result.rows, result.error) for result in results] == [(300, None), (2, None)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
def test_the_interpreter_is_never_timed():
    with fusedmlp.backend("triton"), pytest.raises(InputError, match="interpreter"):
        measure_cases([Case(CASE.shape, 4)], torch.device("cpu"), {"fused": fused})


@pytest.mark.parametrize("block", ["plain", "residual"])
def test_the_path_of_a_loss_on_derivatives_is_that_of_the_timed_step(block, launches):
    """The kernels have no derivatives through a norm, so later steps do without them."""
    case = replace(CASE, mode="eikonal", activation="tanh", block=block, rows=2)
    case = replace(case, shape=Shape([5, *[32] * 3, 3]))
    with standing_in(devices.absent(90)):
        variant = fused(build_workload(case, torch.device("cpu")))
        launches.clear()
        variant.steps[0]()
    assert ("triton" in variant.path) == bool(launches) == (block == "plain")


def test_peak_memory_counts_what_is_held_at_once(device):
    def call():
        held = torch.empty(2**18, dtype=torch.uint8, device=device)
        for _ in range(3):
            torch.empty(2**19, dtype=torch.uint8, device=device)
        return held

    assert peak_bytes(call, device) == 2**18 + 2**19


def test_the_check_of_a_very_wide_network_stays_small(device):
    workload = build_workload(Case(Shape([2, 2**18, 1]), 1), device)
    assert peak_bytes(partial(Reference, workload, workload.model), device) < 100e6


def test_training_reports_at_least_the_activations_that_eager_keeps(device):
    (result,) = measure_cases([replace(CASE, mode="training")], device, {"eager": eager}, BRIEF)
    kept = CASE.rows * 3 * 32 * 4
    assert kept < result.peak_bytes < 4 * kept + 2**22 * (device.type == "cuda")


@pytest.mark.parametrize("mode", MODES)
def test_every_real_network_is_built_as_described_and_agrees_with_eager(mode):
    cpu = torch.device("cpu")
    for case in real_cases("bfloat16" if mode == "inference" else "float32", mode, rows=[3]):
        model = build_workload(case, cpu).model
        assert sum(parameter.numel() for parameter in model.parameters()) == case.parameters
        assert type(model[1]).__name__.lower() == case.activation
        assert (model[0].weight.dtype == torch.float32) == (case.autocast or case.training)
        (result,) = measure_cases([case], cpu, {"fused": fused}, BRIEF)
        assert result.error is None, case


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_a_residual_network_is_built_as_described_and_its_skips_are_checked(device, mode):
    case = replace(CASE, shape=Shape([5, *[32] * 5, 3]), mode=mode, block="residual")
    model = build_workload(case, device).model
    assert sum(parameter.numel() for parameter in model.parameters()) == case.parameters
    assert sum(isinstance(module, nn.LayerNorm) for module in model.modules()) == 2
    no_skip = altered(lambda model: model[2].register_forward_hook(lambda _, x, y: y - x[0]))
    right, wrong = measure_cases([case], device, {"fused": fused, "no skip": no_skip}, BRIEF)
    assert right.error is None and wrong.error.startswith("wrong output")


def test_dropout_follows_each_hidden_layer_and_its_masks_are_checked(device):
    case = replace(CASE, mode="training", dropout=0.1)
    model = build_workload(case, device).model
    assert [at for at, each in enumerate(model) if isinstance(each, nn.Dropout)] == [2, 5, 8]
    one_less = altered(lambda model: model[5].eval())
    right, wrong = measure_cases([case], device, {"fused": fused, "one less": one_less}, BRIEF)
    assert right.error is None and wrong.error.startswith("wrong output")


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_every_member_of_an_ensemble_is_checked(mode, device):
    case = replace(CASE, mode=mode, members=3)
    assert (
        sum(p.numel() for p in build_workload(case, device).model.parameters()) == case.parameters
    )
    last_one = altered(lambda model: model[0].weight.data[-1].zero_())
    right, wrong = measure_cases([case], device, {"fused": fused, "last one": last_one}, BRIEF)
    assert right.error is None and wrong.error.startswith("wrong output")


def test_shapes_that_compete_are_timed_together():
    cases = default_cases("float32", [1, 64])
    found = list(heats(cases))
    assert sorted(map(cases.index, (case for heat in found for case in heat))) == list(
        range(len(cases))
    )
    assert [
        ({case.sweep for case in heat}, {case.rows for case in heat}) for heat in found[:2]
    ] == [
        ({"parameters", "rounded"}, {1}),
        ({"parameters", "rounded"}, {64}),
    ]
