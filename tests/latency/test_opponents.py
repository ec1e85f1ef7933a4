import gc
import itertools
import sys
import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from fusedmlp.latency.cases import Case
from fusedmlp.latency.measure import measure_cases
from fusedmlp.latency.opponents import BUILDERS, builders_for
from fusedmlp.latency.records import MODES
from fusedmlp.latency.variants import Variant, in_graph
from fusedmlp.latency.workload import build_workload
from fusedmlp.shapes.shape import Shape

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CASE = Case(Shape([5, 32, 32, 3]), 40, "float16")


def test_each_device_and_mode_gets_the_opponents_that_exist_for_it():
    def names(device, mode="inference", baselines=True):
        return set(builders_for(replace(CASE, mode=mode), device, baselines=baselines))

    assert names(GPU, baselines=False) == {"fused", "eager"}
    assert names(CPU) == {"fused", "frozen", "eager", "compile", "compile-autotune"}
    assert names(GPU) - names(CPU) - {"tiny-cuda-nn"} == {"fused-graph", "eager-graph"}
    assert names(GPU) - names(GPU, "training") == {"frozen"}


def test_every_case_is_compiled_however_many_came_before(monkeypatch):
    """Past its limit of recompiles Dynamo would raise, or run eager under compile's name."""
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def without_inductor(function, mode, **options):
        return real_compile(function, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", without_inductor)
    cases = [Case(Shape([2, 3]), rows) for rows in range(1, 11)]
    results = measure_cases(cases, CPU, {"compile": BUILDERS["compile"]}, 1e-4)
    assert [result.error for result in results] == [None] * 10
    assert len(graphs) == 10


@pytest.mark.exhaustive
def test_the_real_compilers_run_and_agree(device):
    builders = {name: BUILDERS[name] for name in ("compile", "compile-autotune")}
    results = measure_cases([Case(Shape([2, 3]), 4)], device, builders, 1e-4)
    assert [(result.path, result.error) for result in results] == [("inductor", None)] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_graphs_give_eagers_results(mode, autocast):
    case = replace(CASE, mode=mode, autocast=autocast)
    builders = builders_for(case, GPU, baselines=True)
    builders = {name: build for name, build in builders.items() if "compile" not in name}
    results = measure_cases([case], GPU, builders, 1e-3)
    assert {r.implementation: r.error for r in results} == dict.fromkeys(builders)


def test_a_graph_is_captured_warm_and_keeps_its_weights_alive(monkeypatch):
    log = []

    class Graph:
        def replay(self):
            log.append("replay")

    def capture(*arguments, **options):
        log.append("capture")
        return nullcontext()

    # autospec holds these calls to the signatures of the installed PyTorch.
    monkeypatch.setattr(
        torch.cuda, "graph", mock.create_autospec(torch.cuda.graph, side_effect=capture)
    )
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for name in ("Stream", "current_stream", "stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    models = weakref.WeakSet()

    def build(workload):
        model = workload.copy_of_model()
        model.register_forward_hook(lambda *_: log.append("run"))
        models.add(model)
        return Variant("torch", workload.steps(model, ()))

    workload = build_workload(CASE, CPU)
    with torch.no_grad():
        variant = in_graph(build)(workload)
        gc.collect()
        for step, x in zip(variant.steps, workload.inputs, strict=True):
            assert torch.equal(step(), workload.model(x))
    buffers = len(workload.inputs)
    assert log == ["run"] * 3 * buffers + ["capture", "run"] * buffers + ["replay"] * buffers
    assert len(models) == 1


@pytest.mark.compiles
def test_inductor_cannot_move_tritons_cache_or_change_its_ptxas(monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    knobs = pytest.importorskip("triton").knobs
    for name in ("TRITON_CACHE_DIR", "TRITON_PTXAS_PATH", "TRITON_INTERPRET"):
        monkeypatch.setenv(name, "")  # so that it is put back
        monkeypatch.delenv(name)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    before = knobs.cache.dir, knobs.nvidia.ptxas.path
    BUILDERS["compile"](replace(build_workload(CASE, CPU), device=GPU))
    _set_triton_ptxas_path()
    assert (triton_cache_dir(0), knobs.nvidia.ptxas.path) == before


class FlatNetwork(nn.Module):
    """tiny-cuda-nn's layout as its maintainer describes it: no biases, the ends padded to 16."""

    def __init__(self, inputs, outputs, config):
        super().__init__()
        hidden = [config["n_neurons"]] * config["n_hidden_layers"]
        self.sizes, self.outputs = [-(-inputs // 16) * 16, *hidden, -(-outputs // 16) * 16], outputs
        self.counts = [a * b for a, b in itertools.pairwise(self.sizes)]
        self.params = nn.Parameter(torch.randn(sum(self.counts)))

    def forward(self, x):
        x = nn.functional.pad(x, [0, self.sizes[0] - x.shape[1]], value=1).half()
        for index, weight in enumerate(self.params.half().split(self.counts)):
            x = (x.relu() if index else x) @ weight.view(-1, self.sizes[index]).T
        return x[:, : self.outputs]


@pytest.mark.parametrize(
    ("case", "error"),
    [
        (CASE, None),
        (replace(CASE, mode="training"), None),
        (replace(CASE, dtype="float32"), "not applicable: it computes in float16 only"),
        (replace(CASE, shape=Shape([5, 35, 3])), "not applicable: its fused network needs"),
        (replace(CASE, activation="elu"), "not applicable: it lacks"),
    ],
)
def test_tiny_cuda_nn_gets_the_same_weights_or_says_why_not(monkeypatch, case, error):
    monkeypatch.setitem(sys.modules, "tinycudann", SimpleNamespace(Network=FlatNetwork))
    (result,) = measure_cases([case], CPU, {"tiny-cuda-nn": BUILDERS["tiny-cuda-nn"]}, 1e-4)
    assert result.error.startswith(error) if error else result.error is None
