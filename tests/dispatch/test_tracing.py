"""torch.compile keeps the kernels, and every export gets the plain chain."""

import io
from types import SimpleNamespace

import pytest
import torch
from torch import func, nn

import fusedmlp
from fusedmlp.dispatch import encoding, ops
from fusedmlp.kernels.chain import uniform_call
from tests.support import (
    DEEP,
    DEVICE,
    KERNEL_PATH,
    SMALL,
    assert_equal,
    assert_same,
    fused_copy,
    integer_network,
    integers,
    needs_gpu,
    network,
    randn,
    results,
    run_python,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(model, **options):
    return torch.compile(model, fullgraph=True, **{"backend": "aot_eager", **options})


@pytest.mark.exhaustive
def test_inductor_with_dynamic_rows(strict):
    model = network(DEEP)
    fused = compiled(fused_copy(model), backend="inductor", dynamic=True)
    for rows in (7, 70, 131):
        with torch.compiler.set_stance("default" if rows == 7 else "fail_on_recompile"):
            x = randn(rows, 5)
            assert_same(results(fused, x), results(model, x))
    assert strict == ["forward", "backward"] * 3


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_a_model_of_several_parts(dynamic, kernels):
    inner = fusedmlp.FusedMLP([3, 8, 4], activation=nn.LeakyReLU(0.3), bias=False)
    wide = network((4, 2049, 2049, 2))
    model = nn.Sequential(
        network(), nn.LayerNorm(3), inner, nn.Dropout().eval(), nn.LayerNorm(4), wide
    )
    fused, x = fused_copy(fusedmlp.unfuse(model.to(DEVICE))), randn(2, 6, 5)
    assert_same(results(compiled(fused, dynamic=dynamic), x), results(model, x))
    assert kernels.count("forward") == kernels.count("backward") == 1


def test_inference_autocast_and_no_rows(strict):
    model, x = integer_network(SMALL), integers(9, 5)
    fused = compiled(fused_copy(model))
    with torch.no_grad():
        assert_equal(fused(x), model(x))
    with torch.autocast(DEVICE, torch.half):
        assert_equal(results(fused, x), results(model, x))
    assert_equal(results(fused, x[:0]), results(model, x[:0]))
    assert strict == ["forward", "forward", "backward"]


@torch.no_grad()
def test_the_backend_and_tf32_are_followed_after_compiling(launches):
    model, x = network(), randn(64, 5)
    fused = compiled(fused_copy(model))
    with fusedmlp.backend("torch"):
        fused(x)
    assert not launches
    with fusedmlp.backend("triton"):
        y = fused(x)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        try:
            assert 1e-5 < (fused(x) - y).abs().max() < 1e-1
        finally:
            torch.backends.cuda.matmul.fp32_precision = "none"
    assert launches == ["forward"] * 2


def test_hooks_under_compile(kernels):
    model, x = network(), randn(4, 5)
    model[1].register_forward_hook(lambda module, inputs, output: output * 2)
    assert_same(results(compiled(fused_copy(model)), x), results(model, x))
    assert kernels == ["forward"] * 2 + ["backward"] * 2


def test_functional_under_compile(strict):
    model, x = network(activation=nn.SiLU), randn(4, 5)
    weights, biases = [each.weight for each in model[::2]], [each.bias for each in model[::2]]
    call = compiled(lambda x: fusedmlp.functional.mlp(x, weights, biases, activation="silu"))
    assert_same(call(x), model(x))
    assert strict == ["forward"]


@pytest.mark.parametrize(
    "transform",
    [lambda model: lambda x: func.jvp(model, (x,), (x,))[1], func.vmap, func.jacrev],
    ids=["jvp", "vmap", "jacrev"],
)
def test_transforms_under_compile(transform, kernels):
    model, x = network(), randn(4, 5)
    assert_same(compiled(transform(fused_copy(model)))(x), transform(model)(x))
    assert not kernels


def test_second_derivatives_through_the_operator(strict):
    model, x, found = network(activation=nn.Tanh), randn(4, 5, requires_grad=True), []
    for each in (compiled(fused_copy(model), backend="eager"), model):
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), x))
    assert_same(*found)
    assert strict == ["forward"]


@pytest.mark.parametrize("training", [False, True])
def test_opcheck(training, strict):
    sizes = (5, 16, 16, 16, 3)
    description = encoding.encode(uniform_call(sizes, torch.float32, training=training))
    x = randn(6, 5, requires_grad=training)
    parameters = list(network(sizes).requires_grad_(training).parameters())
    torch.library.opcheck(ops.forward, (x, parameters, description))
    if training:
        x, parameters = x.detach(), [each.detach() for each in parameters]
        y, saved = ops.forward(x, parameters, description)
        torch.library.opcheck(ops.backward, (x, parameters, saved, y, description))
    assert set(strict) == ({"forward", "backward"} if training else {"forward"})


@pytest.mark.exhaustive
def test_exports_load_without_this_package(tmp_path, strict):
    model = nn.Sequential(network(), fusedmlp.FusedMLP([3, 8, 2], device=DEVICE)).eval()
    fused, x = fused_copy(model), randn(4, 5)
    with torch.no_grad():
        torch.save((x, fused(x)), tmp_path / "expected.pt")
    for how in (False, True):
        torch.export.save(torch.export.export(fused, (x,), strict=how), tmp_path / f"{how}.pt2")
    torch.jit.trace(fused, x).save(tmp_path / "traced.jit")
    torch.jit.script(fused).save(tmp_path / "scripted.jit")
    torch.save(torch.fx.symbolic_trace(fused), tmp_path / "graph.fx")
    script = """if True:
        import glob, sys, torch
        sys.modules["fusedmlp"] = None
        x, y = torch.load("expected.pt")
        models = [torch.export.load(path).module() for path in glob.glob("*.pt2")]
        models += [torch.jit.load(path) for path in glob.glob("*.jit")]
        models += [torch.load("graph.fx", weights_only=False)]
        print([torch.allclose(model(x), y, atol=1e-5) for model in models])
    """
    assert run_python("-c", script, cwd=tmp_path).strip() == str([True] * 5)


@pytest.mark.parametrize("dynamo", [pytest.param(True, marks=pytest.mark.exhaustive), False])
def test_onnx(dynamo, strict, tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    from onnx.reference import ReferenceEvaluator

    model, x = network().eval(), randn(4, 5)
    torch.onnx.export(
        fused_copy(model), (x,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False
    )
    graph = onnx.load(tmp_path / "model.onnx")
    assert [node.op_type for node in graph.graph.node] == ["Gemm", "Relu", "Gemm", "Relu", "Gemm"]
    (y,) = ReferenceEvaluator(graph).run(None, {graph.graph.input[0].name: x.cpu().numpy()})
    assert_same(torch.from_numpy(y), model(x).cpu())


def test_a_trusted_subclass_scripts():
    from tests.nn.test_structure import Loop

    model, x = Loop(*network()), randn(4, 5)
    torch.jit.save(torch.jit.script(fused_copy(model, trust=[Loop])), buffer := io.BytesIO())
    assert_same(torch.jit.load(io.BytesIO(buffer.getvalue()))(x), model(x))


@needs_gpu
@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_graph_capture(backend, launches):
    model, x = network(DEEP), randn(300, 5)
    fused, side, graph = fused_copy(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with fusedmlp.backend(backend):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            results(fused, x)
        torch.cuda.current_stream().wait_stream(side)
        launches.clear()
        with torch.cuda.graph(graph):
            captured = results(fused, x)
    x.normal_()
    graph.replay()
    assert_same(captured, results(model, x))
    assert backend == "auto" or launches == ["forward", "backward"]


@needs_gpu
def test_compile_with_cuda_graphs(strict):
    model = network(DEEP)
    fused = compiled(fused_copy(model), backend="inductor", mode="reduce-overhead")
    for _ in range(4):
        x = randn(300, 5)
        assert_same(results(fused, x), results(model, x))
    assert strict[:2] == ["forward", "backward"]


def test_a_graph_that_is_differentiated_for_more_than_it_was_traced_for(strict):
    model, x = network(), randn(4, 5)
    description = encoding.encode(uniform_call(SMALL, torch.float32))  # as if for inference
    y, _ = ops.forward(x.requires_grad_(), list(model.parameters()), description)
    assert_same(torch.autograd.grad(y.sum(), [x, *model.parameters()]), results(model, x)[1:])
    assert strict == ["forward"]


def test_a_description_holds_for_one_layout_and_one_source(monkeypatch):
    """It is a constant of the graph, and so part of the key of PyTorch's compile cache."""
    call = uniform_call(SMALL, torch.float32, training=True)
    ours, real = encoding.encode(call), encoding.buffers.training_layout(call)
    assert encoding.decode(ours) == call
    for name, value in {"gradients": real.gradients[::-1], "saved_columns": 999}.items():
        other = SimpleNamespace(gradients=real.gradients, saved_columns=real.saved_columns)
        setattr(other, name, value)
        with monkeypatch.context() as patch:
            patch.setattr(encoding.buffers, "training_layout", lambda call, other=other: other)
            assert encoding.encode(call) != ours
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "source_digest", lambda *packages: "another release")
        theirs = encoding.encode(call)
    with pytest.raises(RuntimeError, match="another version of fusedmlp"):
        encoding.decode(theirs)


@torch.no_grad()
def test_an_operator_chooses_its_program_once(strict, monkeypatch):
    model, x = network(), randn(4, 5)
    arguments = x, list(model.parameters()), encoding.encode(uniform_call(SMALL, torch.float32))
    ops.forward(*arguments)
    monkeypatch.setattr("fusedmlp.trust.programs.Programs.get", None)
    assert_same(ops.forward(*arguments)[0], model(x))
    assert strict == ["forward"] * 2


def test_fx_keeps_a_chain_whose_input_is_a_buffer(strict):
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp, self.table = network(), nn.Buffer(randn(4, 5))

        def forward(self, x):
            return x + self.mlp(self.table)

    assert len(list(torch.fx.symbolic_trace(fusedmlp.fuse(Biased())).parameters())) == 6


def test_compiled_autograd_over_an_eager_forward_pass(strict):
    model, x = network(), randn(4, 5, requires_grad=True)
    loss = fused_copy(model)(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_same(x.grad, results(model, x)[1])
    assert strict == ["forward", "backward"]


def test_compiled_autograd_over_a_first_derivative_by_layers(strict, unchecked):
    def loss(model, x):
        y = model(x)
        return y.sum() + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum()

    model, x = network((2, 70, 1), nn.Tanh), randn(3, 2, requires_grad=True)
    fused = fused_copy(model)
    total = loss(fused, x)
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        total.backward()
    expected = torch.autograd.grad(loss(model, x), [x, *model.parameters()])
    assert_same([each.grad for each in (x, *fused.parameters())], expected)
    assert strict.count("layer") == 4 * 2


def test_explain_sees_through_compile(strict):
    assert fusedmlp.explain(compiled(fused_copy(network())), randn(4, 5)).path == KERNEL_PATH
