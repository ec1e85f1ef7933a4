"""Python with state or randomness runs as it does in eager, and its chains are still fused."""

import copy
import functools
import importlib
import random

import numpy as np
import pytest
import torch
from torch import nn

import fusedmlp
from fusedmlp.graph import backend
from fusedmlp.graph import plain as rules
from fusedmlp.graph.compat_statements import WRITE_FOR_OTHERS
from tests.graph.support import a, assert_as_eager, b, c
from tests.graph.test_compile import Field
from tests.support import DEVICE, assert_equal, assert_same, network, randn, run_python


@pytest.fixture
def graphs(monkeypatch):
    """Grows by one for each trace that is kept."""
    made, usual = [], backend.fuse_plain_graph

    @functools.wraps(usual)
    def counted(graph, inputs):
        made.append(graph)
        return usual(graph, inputs)

    monkeypatch.setattr(backend, "fuse_plain_graph", counted)
    return made


def calls(model, method="__call__", count=5):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return [getattr(model, method)(randn(4, 5)) for _ in range(count)]


def pair(kind, **options):
    plain = kind()
    return fusedmlp.compile(copy.deepcopy(plain), **options), plain


class Agent(Field):
    def __init__(self):
        super().__init__()
        self.memory, self.scores = [randn(5) for _ in range(50)], []

    def replay(self, _):
        return self(torch.stack(random.sample(self.memory, 4)))

    def choose(self, x):
        choices = torch.distributions.Categorical(logits=self(x))
        action = choices.sample()
        self.scores.append(choices.log_prob(action))
        return action.float()


@pytest.mark.parametrize("inplace", [False, True])
def test_each_call_draws_a_new_batch(inplace, chains):
    fast, plain = pair(Agent, inplace=inplace)
    assert_same(calls(fast, "replay"), calls(plain, "replay"))
    assert chains == ["5-16-16-3"] * 5


def test_appending_to_a_list_causes_no_further_traces(chains, graphs):
    fast, plain = pair(Agent)
    assert_same(calls(fast, "choose", 2), calls(plain, "choose", 2))
    early = len(graphs)
    assert_same(calls(fast, "choose", 6), calls(plain, "choose", 6))
    assert_same(fast.scores, plain.scores)
    assert len(graphs) == early and chains == ["5-16-16-3"] * 8


class Counting(nn.Module):
    """As the right-hand side of an ODE."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = network()[::2]
        self.calls, self.log = 0, {}

    def forward(self, x):
        self.calls += 1
        y = self.c(self.b(self.a(x).tanh()).tanh())
        self.log["size"] = y.norm().item()
        return y * (-1) ** self.calls


def test_a_forward_that_counts_and_logs_beside_its_own_layers(chains, graphs):
    fast, plain = pair(Counting)
    assert_same(calls(fast, count=3), calls(plain, count=3))
    early = len(graphs)
    assert_same(calls(fast), calls(plain))
    assert fast.calls == plain.calls and fast.log == pytest.approx(plain.log)
    assert len(graphs) == early and chains == ["5-16-16-3"] * 8


def test_a_number_that_changes_is_right_and_takes_one_more_trace(chains, graphs):
    settings = {"gain": 1.5}

    def function(x):
        return c(torch.sin(settings["gain"] * a(x)))

    fast = fusedmlp.compile(function)
    for settings["gain"] in (1.5, 2.5, 0.0, -1.0, 3.5):
        assert_as_eager(function, fast)
    assert len(graphs) <= 2 and chains == ["5-16-3"] * 5


def test_a_cached_function_runs_once(chains):
    frequencies = functools.cache(lambda inputs: randn(inputs, 5))

    def function(x):
        return c(a(torch.sin(x @ frequencies(5))).relu())

    frequencies(5)
    assert_as_eager(function)
    assert chains == ["5-5-16-3"]


@pytest.mark.parametrize("factor", [lambda: np.median([1.0, 2, 3, 10]), lambda: np.sqrt(2)])
def test_numpys_numbers_leave_the_dtype_alone(factor, chains):
    assert_as_eager(lambda x: c(a(x).tanh()) * factor())
    assert chains == ["5-16-3"]


class Named(torch.Tensor):
    def __new__(cls, values, columns):
        return super().__new__(cls, values)

    def __init__(self, values, columns):
        self.columns = columns


def test_a_gradient_passes_through_the_constructor_of_a_tensor(chains):
    def function(x):
        return c(b(Named(b(a(x).tanh()), "uv")).tanh()).as_subclass(torch.Tensor)

    assert_as_eager(function)
    assert chains == ["5-16-16", "16-16-3"]


def test_a_hook_on_a_tensor_reads_its_state_in_the_backward_pass(chains):
    state = {}

    def function(x):
        state["factor"], hidden = 1.0, b(a(x).tanh())
        hidden.register_hook(lambda gradient: state["factor"] * gradient)
        hidden.register_hook(lambda gradient: 0 * gradient).remove()
        state["factor"] = -0.5
        return c(hidden)

    assert_as_eager(function)
    assert chains == ["5-16-16", "16-3"]


def test_a_hook_with_state_in_a_sequential_leaves_the_rest_fused(chains):
    def hooked(seen):
        torch.manual_seed(0)
        model = network((5, 16, 16, 16, 3))
        model[3].register_forward_hook(lambda _, __, y: seen.append(y * random.random()))
        return model

    ours, theirs = [], []
    assert_same(calls(fusedmlp.compile(hooked(ours))), calls(hooked(theirs)))
    assert_same(ours, theirs)
    assert chains[-2:] == ["5-16-16", "16-16-3"]


def test_a_default_device_for_part_of_a_function(chains):
    def function(x):
        y = c(a(x).tanh())
        with torch.device(DEVICE):
            return y + torch.ones(3)

    assert_as_eager(function)
    assert chains == ["5-16-3"]


@pytest.mark.parametrize("first", [lambda model, x: model(x), fusedmlp.explain])
@pytest.mark.parametrize("inplace", [False, True])
def test_lazy_twins_start_as_in_eager(first, inplace, chains):
    def twins(wrap, first):
        torch.manual_seed(0)
        x = torch.ones(4, 5, device=DEVICE)
        models = [nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.LazyLinear(3)) for _ in "ab"]
        models = [wrap(each.to(DEVICE)) for each in models]
        for each in models:
            first(each, x)
        return [*(each(x) for each in models), torch.rand(1)]

    got = twins(functools.partial(fusedmlp.compile, inplace=inplace), first)
    assert_same(got, twins(lambda model: model, lambda model, x: model(x)))
    assert chains[-2:] == ["5-16-3"] * 2


def test_an_error_inside_dynamo_means_eager(monkeypatch):
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def fail(_):
        raise AssertionError("inside Dynamo")

    monkeypatch.setattr(InstructionTranslator, "run", fail)
    model, x = Field(), randn(4, 5)
    with pytest.warns(UserWarning, match="3 of 3 layers stay unfused"):
        assert_equal(fusedmlp.compile(model)(x), model(x))


@pytest.mark.exhaustive
def test_nothing_changes_for_the_rest_of_the_process():
    script = """if True:
        import torch, fusedmlp
        def state():
            return torch.distributions.Distribution._validate_args, dict(vars(torch.optim.Adam))
        model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        before = state()
        fusedmlp.compile(model)(torch.ones(3, 2))
        print(before[0], state() == before)
    """
    assert run_python("-c", script).split() == ["True", "True"]


@pytest.mark.parametrize("wrap", [fusedmlp.compile, fusedmlp.fuse, fusedmlp.freeze])
def test_a_class_that_registers_its_subclasses(wrap):
    class Registered(nn.Sequential):
        def __init_subclass__(cls, key):
            registry[key] = cls

    registry = {}

    class Small(Registered, key="small"):
        pass

    model, x = Small(*network()), randn(4, 5)
    expected = model(x)
    assert_same(wrap(model)(x), expected.detach())
    assert registry == {"small": Small}


class Labelled(torch.Tensor):
    labels = ("x", "y")


class Unlabelling(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize("front_end", [fusedmlp.compile, fusedmlp.fuse])
@pytest.mark.parametrize("kind", [Labelled, Unlabelling])
def test_a_tensor_with_labels_is_fused_and_keeps_eagers_type(front_end, kind, strict):
    plain = network()
    outcomes, x = [], randn(4, 5).as_subclass(kind).requires_grad_()
    for model in (front_end(copy.deepcopy(plain)), plain):
        y = model(x)
        outcomes.append([y, *torch.autograd.grad(y.sum(), [x, *model.parameters()])])
    assert type(outcomes[0][0]) is type(outcomes[1][0])
    assert_same(*([each.as_subclass(torch.Tensor) for each in side] for side in outcomes))
    assert strict == ["forward", "backward"]


def test_a_tensor_with_operations_of_its_own_keeps_them(kernels):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result if function is nn.functional.linear else result

    model, x = network(), randn(4, 5).as_subclass(Doubling)
    assert_equal(fusedmlp.compile(model)(x), model(x))
    assert not kernels


@pytest.mark.parametrize(
    "name", [*rules.TRUSTED, *rules.MAY_WRITE, *rules.NEVER_TRACED, *WRITE_FOR_OTHERS]
)
def test_a_rule_names_a_module_that_exists_and_none_that_only_starts_alike(name):
    assert rules.defined_in((name,), vars(importlib.import_module(name)))
    assert rules.defined_in((name,), {"__name__": f"{name}.inner"})
    assert not rules.defined_in((name,), {"__name__": f"{name}rl"})
