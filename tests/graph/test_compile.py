"""`compile` as a drop-in: what it takes, what it returns, and the rest of PyTorch around it."""

import copy
import importlib.metadata
import pickle
import tomllib

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fusedmlp
from fusedmlp.graph import compat, compat_frames
from fusedmlp.graph.backend import fuse_graph
from tests.graph.support import assert_as_eager, within
from tests.support import (
    DEVICE,
    ROOT,
    SMALL,
    assert_equal,
    assert_same,
    network,
    randn,
    results,
    run_python,
)


class Field(nn.Module):
    def __init__(self, sizes=SMALL):
        super().__init__()
        self.layers = nn.ModuleList(network(sizes)[::2])

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = torch.relu(layer(x))
        return self.layers[-1](x)

    def act(self, x, *, scale=1.0):
        return scale * self.forward(x).tanh()


class Broken(Field):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def check(model, compiled, **options):
    assert_as_eager(model, compiled, leaves=list(model.parameters()), **options)


def test_any_number_of_rows_takes_two_graphs_and_one_for_a_single_row(strict, monkeypatch):
    graphs, notice = [], compat.notice_later_hooks
    monkeypatch.setattr(compat, "notice_later_hooks", lambda: graphs.append(notice()))
    model = Field()
    compiled = fusedmlp.compile(model)
    for rows in (4, 127, 129, 1, 7, 1):
        check(model, compiled, x=randn(rows, 5))
    assert strict == ["forward", "backward"] * 6 and len(graphs) == 3
    for shape in ((5,), (2, 1, 3, 5), (0, 5)):
        assert_same(results(compiled, x := randn(*shape)), results(model, x))


@pytest.mark.parametrize("order", [1, 2])
def test_create_graph(order, strict):
    model = network(activation=nn.Tanh)
    check(model, fusedmlp.compile(model), order=order, compare=within(1e-4))
    assert "forward" in strict


def test_autocast(strict):
    model = Field()
    with torch.autocast(DEVICE, torch.half):
        check(model, fusedmlp.compile(model), compare=within(1e-2))
    assert strict == ["forward", "backward"]


def test_the_newest_way_to_allow_tf32(tf32, chains):
    model, x = Field().cpu(), torch.randn(4, 5)
    assert_same(fusedmlp.compile(model)(x), model(x))
    assert chains == ["5-16-16-3"]


@torch.no_grad()
def test_methods(chains):
    model, x = Field(), randn(4, 5)
    expected = model.act(x, scale=2.0)
    assert_same(fusedmlp.compile(model.act)(x, scale=2.0), expected)
    assert_same(fusedmlp.compile(model).act(x, scale=2.0), expected)

    class Decorated(Field):
        act = fusedmlp.compile(Field.act)

    model.__class__ = Decorated
    assert_same(model.act(x, scale=2.0), expected)
    assert chains == ["5-16-16-3"] * 3


class Solver(Field):
    def reset(self):
        return self

    def stream(self, x):
        for _ in range(2):
            yield self(x)

    def fit(self, x, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = self(x).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


@torch.no_grad()
def test_a_generator_waits_until_it_is_asked(chains):
    model, x = Solver(), randn(4, 5)
    stream = fusedmlp.compile(model).reset().stream(x)
    next(stream)
    model.layers[-1].bias.add_(1)
    assert_same(next(stream), model(x))
    assert chains == ["5-16-16-3"] * 2


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
def test_an_optimizer_in_a_method_takes_eagers_step(kind, chains):
    model, x = Solver().cpu(), torch.randn(4, 5)
    solvers = [fusedmlp.compile(copy.deepcopy(model)), model]
    for solver in solvers:
        solver.fit(x, kind(solver.parameters(), lr=0.01))
    assert_equal(*(each.state_dict() for each in solvers))
    assert set(chains) == {"5-16-16-3"}


@torch.no_grad()
@pytest.mark.parametrize("kind", [Field, pytest.param(Broken, marks=pytest.mark.exhaustive)])
def test_more_instances_than_dynamo_allows(kind, chains):
    widths, x = range(2, 12), randn(4, 5)
    for width in widths:
        model = kind((5, width, 3))
        assert_same(fusedmlp.compile(model)(x), model(x))
    assert chains == [f"5-{width}-3" for width in widths]


@torch.no_grad()
def test_what_never_stops_changing_runs_unfused_with_one_warning(chains, monkeypatch):
    monkeypatch.setattr(compat_frames, "MOST_VARIANTS", 2)
    model, x = Field(), randn(4, 5)
    compiled = fusedmlp.compile(lambda x, name: (model(x), name.upper()))
    with pytest.warns(UserWarning, match="traced .* 2 times") as caught:
        for name in "abcda":
            assert_same(compiled(x, name)[0], model(x))
    assert len(caught) == 1 and len(chains) == 3


@torch.no_grad()
def test_a_step_counter_is_no_new_variant(chains, monkeypatch):
    class Counting(Field):
        def forward(self, x):
            self.step += 1
            return super().forward(x) * self.step

    monkeypatch.setattr(compat_frames, "MOST_VARIANTS", 3)
    model, x = Counting(), randn(4, 5)
    model.step, compiled = 1, fusedmlp.compile(model)
    for step in range(2, 8):
        assert_same(compiled(x), Field.forward(model, x) * step)
    assert len(chains) == 6


@torch.no_grad()
@pytest.mark.parametrize("through_torch", [False, True])
def test_a_hook_that_comes_later(through_torch, chains):
    model, x = Field(), randn(4, 5)
    compiled = (
        torch.compile(model, backend=fuse_graph) if through_torch else fusedmlp.compile(model)
    )
    compiled(x)
    handle = model.layers[0].register_forward_hook(lambda module, inputs, z: z.roll(1, -1))
    assert_same(compiled(x), model(x))
    handle.remove()
    assert_same(compiled(x), model(x))
    assert chains == ["5-16-16-3", "5-16", "16-16-3", "5-16-16-3"]


@torch.no_grad()
def test_a_global_hook_that_comes_later(chains):
    model, x = Field(), randn(4, 5)
    compiled = fusedmlp.compile(model)
    compiled(x)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, z: 2 * z):
        assert_same(compiled(x), model(x))
    assert len(chains) == 1


def test_layers_beside_a_recurrent_one(chains):
    memory, head = nn.GRU(5, 5, device=DEVICE), Field()
    leaves = [*memory.parameters(), *head.parameters()]

    def policy(x):
        x = memory(x)[0]
        return head.layers[2](head.layers[0](x).relu())

    assert_as_eager(policy, leaves=leaves)
    assert chains == ["5-16-3"]


def test_the_backend_has_a_name():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["fusedmlp"]
    assert importlib.metadata.EntryPoint("fusedmlp", target, "").load() is fuse_graph


@torch.no_grad()
def test_constants_that_dynamo_leaves_open(chains):
    x = randn(4, 5)
    for slope in (0.1, 0.2):
        model = network(activation=lambda s=slope: nn.LeakyReLU(s))
        assert_same(torch.compile(model, backend=fuse_graph, dynamic=True)(x), model(x))
    assert chains == ["5-16-16-3"] * 2


def test_it_shares_everything_with_the_model_and_leaves_it_unfused(chains):
    model, x = Field(), randn(4, 5)
    compiled = fusedmlp.compile(model)
    assert isinstance(compiled, Field) and type(model) is Field and repr(compiled) == repr(model)
    assert list(map(id, compiled.parameters())) == list(map(id, model.parameters()))
    assert compiled.eval() is compiled and not model.training
    compiled(x)
    other = Field()
    compiled.load_state_dict(other.state_dict(), assign=True)
    assert_equal(model.state_dict(), other.state_dict())
    assert_same(compiled(x), other(x))
    assert_same(fusedmlp.compile(compiled).double()(x.double()), model(x.double()))
    assert len(chains) == 3


@torch.no_grad()
def test_copies_stay_compiled_and_pickles_are_plain(chains):
    model, x = Field(), randn(4, 5)
    model.act = fusedmlp.compile(model.act)
    compiled = fusedmlp.compile(model)
    twin, expected = copy.deepcopy(compiled), (model(x), Field.act(model, x))
    saved = pickle.dumps(compiled)
    model.layers[0].weight.zero_()
    assert_same([twin(x), twin.act(x)], expected)
    assert len(chains) == 2 and b"fusedmlp" not in saved
    assert_same([pickle.loads(saved)(x), pickle.loads(saved).act(x)], expected)


@torch.no_grad()
def test_a_sequential_stays_one(chains):
    model, x = fusedmlp.FusedMLP(SMALL, device=DEVICE), randn(4, 5)
    compiled = fusedmlp.compile(model)
    assert type(compiled[:2]) is fusedmlp.FusedMLP and compiled[0] is model[0]
    compiled.append(nn.Linear(3, 2, device=DEVICE))
    with fusedmlp.backend("triton"):
        y = compiled(x)
    assert_same(y, model(x))
    assert chains == ["5-16-16-3-2"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_tracers_and_transforms_get_the_plain_model(strict):
    model, x = network(), randn(4, 5)
    compiled = fusedmlp.compile(model)
    with fusedmlp.backend("triton"):
        for trace in (
            lambda each: torch.export.export(each, (x,)).module(),
            lambda each: torch.export.export(each, (x,), strict=True).module(),
            lambda each: torch.fx.symbolic_trace(nn.Sequential(each)),
            torch.fx.symbolic_trace,
            lambda each: torch.jit.trace(each, x, check_trace=False),
            torch.jit.script,
            torch.vmap,
        ):
            assert_same(trace(compiled)(x), model(x))
        assert_same(*(torch.func.jvp(each, (x,), (x,)) for each in (compiled, model)))
        with FlopCounterMode(display=False) as counter:
            compiled(x)
    assert counter.get_total_flops() == 2 * 4 * (5 * 16 + 16 * 16 + 16 * 3) and not strict
    with pytest.raises(RuntimeError, match=r"strict=True: torch\.func"):
        torch.vmap(compiled)(x)


@torch.no_grad()
def test_one_compiled_model_inside_another(chains):
    model, x = network(), randn(4, 5)
    outer = nn.Sequential(fusedmlp.compile(model[:2]), *model[2:])
    assert_same(fusedmlp.compile(outer)(x), model(x))
    assert chains == ["5-16-16-3"] and "0.0.weight" in outer.state_dict()


@torch.no_grad()
def test_a_bad_input_raises_eagers_error_and_spoils_nothing(chains, capfd):
    model = network()
    compiled = fusedmlp.compile(model)
    for x in (randn(4, 6), randn(4, 5).double(), [1.0]):
        errors = []
        for each in (model, compiled):
            with pytest.raises((RuntimeError, TypeError)) as raised:
                each(x)
            errors.append((raised.type, str(raised.value)))
        assert errors[0] == errors[1]
    compiled(randn(4, 5))
    assert chains[-1] == "5-16-16-3" and not capfd.readouterr().err


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_and_sparse_inputs_spoil_nothing(chains):
    model, x = network(), randn(2, 3, 5)
    compiled, nested = fusedmlp.compile(model), torch.nested.nested_tensor([x[0], x[1, :2]])
    compiled(x)
    assert_same(compiled(nested).unbind(), model(nested).unbind())
    assert_same(compiled(x[0].to_sparse()), model(x[0]))
    compiled(x[0])
    assert chains == ["5-16-16-3"] * 2


@pytest.mark.exhaustive
def test_ddp_and_fsdp_before_and_after():
    script = """if True:
        import copy, torch, torch.distributed as distributed, fusedmlp
        from torch.distributed.fsdp import fully_shard
        from tests.support import DEVICE, assert_same, network, randn
        kind = "nccl" if DEVICE == "cuda" else "gloo"
        distributed.init_process_group(kind, store=distributed.HashStore(), rank=0, world_size=1)
        plain, x = network(), randn(4, 5)
        plain(x).sum().backward()
        for spread in (torch.nn.parallel.DistributedDataParallel, fully_shard):
            for first, second in ((fusedmlp.compile, spread), (spread, fusedmlp.compile)):
                model = copy.deepcopy(plain)
                wrapped = second(first(model))
                with fusedmlp.backend("triton"):
                    wrapped(x).sum().backward()
                    gradient = model[0].weight.grad
                    gradient = gradient.full_tensor() if spread is fully_shard else gradient
                    assert_same(gradient, plain[0].weight.grad)
                    print(fusedmlp.explain(wrapped, x).fused_layers)
    """
    assert run_python("-c", script).split()[-4:] == ["3"] * 4


@pytest.mark.parametrize("target", [Field, 3, None])
def test_what_cannot_be_compiled(target):
    with pytest.raises(TypeError, match="a module, a method or a function"):
        fusedmlp.compile(target)


@pytest.mark.exhaustive
def test_with_inductor(launches):
    from tests.graph.test_spellings import heads

    compiled = fusedmlp.compile(heads, inductor=True)
    with fusedmlp.backend("triton", strict=True):
        for rows in (4, 9):
            assert_as_eager(heads, compiled, x=randn(rows, 5))
    assert launches == ["forward", "backward"] * 2
    with fusedmlp.backend("torch"):
        assert_as_eager(heads, compiled)
    assert len(launches) == 4
