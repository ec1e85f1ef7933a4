"""`explain` on any callable, compiled or not."""

import copy
import pickle
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.graph.backend import fuse_graph
from tests.graph.support import a, b, c, e
from tests.graph.test_compile import Broken, Field
from tests.support import DEVICE, KERNEL_PATH, assert_equal, network, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*stay unfused")


def lines(*arguments, **options):
    return str(fusedmlp.explain(*arguments, **options)).splitlines()


def test_layers_outside_sequentials_are_counted():
    assert lines(Field(), randn(4, 5)) == [
        "0 of 3 layers fused",
        "5-16-16-3 (layers layers.0 to layers.2): torch, it is not fused: call fusedmlp.compile",
    ]


@pytest.mark.parametrize(
    "compile",
    [
        fusedmlp.compile,
        lambda model: fusedmlp.compile(model.act, inductor=True),
        lambda model: torch.compile(model, backend=fuse_graph, fullgraph=True),
    ],
)
@torch.no_grad()
def test_it_sees_through_compile(compile, strict):
    explanation = fusedmlp.explain(compile(Field()), randn(4, 5))
    (chain,) = explanation.chains
    assert (explanation.fused_layers, explanation.total_layers) == (3, 3)
    assert chain.layers == ("layers.0", "layers.1", "layers.2") and chain.path == KERNEL_PATH
    assert strict == ["forward"]


@torch.no_grad()
def test_a_function_of_several_arguments_that_is_compiled_in_part(strict):
    field = fusedmlp.compile(Broken())

    def function(x, y, *, gain):
        return field(x) + gain * c(b(y).tanh())

    explanation = fusedmlp.explain(function, randn(4, 5), randn(4, 16), gain=2)
    assert [(each.sizes, each.path) for each in explanation.chains] == [
        ((5, 16, 16, 3), KERNEL_PATH),
        ((16, 16, 3), "torch"),
    ]
    assert str(explanation).startswith("3 of 5 layers fused\n")
    assert lines(lambda: None) == ["0 of 0 layers fused"]


def broken(x):
    h = a(x).relu()
    torch._dynamo.graph_break()
    return c(h)


def overwriting(x):
    h = a(x).relu()
    with torch.no_grad():
        return c(h)


def shared(x):
    h = a(x).relu()
    return c(h), h.sum()


@pytest.mark.skipif(DEVICE != "cpu", reason="plans for an absent card")
@pytest.mark.parametrize(
    ("function", "blocker"),
    [
        (lambda x: c(F.alpha_dropout(a(x).relu(), training=True)), "dropout in training mode"),
        (lambda x: c(F.hardswish(2 * a(x))), "hardswish"),
        (overwriting, "a change of grad mode"),
        (shared, "2 readers of one value (a Linear and sum)"),
        (broken, "a graph break"),
    ],
)
def test_each_blocker_of_a_function_is_named(function, blocker):
    count, first, second = lines(fusedmlp.compile(function), randn(4, 5), gpu="sm_90")
    assert count == "0 of 2 layers fused" and blocker in first and "single Linear" not in second


def test_a_second_activation_is_named_on_both_sides():
    model = fusedmlp.compile(nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Tanh(), nn.Linear(8, 2)))
    assert all("Tanh" in line for line in lines(model, torch.randn(4, 5), gpu="sm_90")[1:])


@pytest.mark.parametrize("front_end", [fusedmlp.fuse, fusedmlp.compile])
def test_a_module_that_blocks_is_named(front_end):
    model = front_end(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)))
    for line in lines(model, torch.randn(4, 5), gpu="sm_90")[1:]:
        assert "BatchNorm1d in training mode" in line and "single Linear" not in line
    assert lines(model.eval(), torch.randn(4, 5), gpu="sm_90")[0] == "2 of 2 layers fused"


@pytest.mark.parametrize("front_end", [fusedmlp.fuse, fusedmlp.compile])
def test_a_kernel_says_what_ends_it(front_end, strict):
    model = nn.Sequential(network(), nn.AlphaDropout(), nn.Linear(3, 5), nn.Softmax(-1))
    count, first, second = lines(front_end(model.to(DEVICE)), randn(4, 5))
    assert count == "4 of 4 layers fused"
    assert first.endswith("; ends at AlphaDropout in training mode")
    assert "ends at" not in second


@pytest.mark.skipif(DEVICE != "cpu", reason="plans for an absent card")
def test_heads_computed_weights_and_slices_of_one_parameter_count_once_each():
    stacked = nn.Parameter(torch.randn(2, 16, 16))
    hyper = nn.Linear(5, 32)

    def function(x):
        h = F.linear(x, a.weight / a.weight.norm()).relu()
        for weight in stacked:
            h = (h @ (2 * weight)).relu()
        made = hyper(x[0]).view(2, 16)
        return c(h), e(h), F.linear(a(x).relu(), made)

    assert lines(function, randn(4, 5))[0] == "0 of 7 layers fused"
    assert lines(fusedmlp.compile(function), randn(4, 5), gpu="sm_90")[0] == "6 of 7 layers fused"


def test_a_plan_for_an_absent_card_computes_the_real_results(launches):
    model, x, seen = network().cpu(), torch.randn(4, 5), []
    fused = fusedmlp.fuse(copy.deepcopy(model))
    explanation = fusedmlp.explain(lambda x: seen.append(fused(x)), x, gpu="sm_80")
    assert explanation.path == "triton" and "sm_80" in str(explanation) and not launches
    assert_equal(seen, [model(x)])
    assert fusedmlp.explain(fused, x).path == "torch"


def test_modules_that_a_function_calls_are_left_as_they_were():
    model = nn.Sequential(network(), nn.BatchNorm1d(3), nn.Dropout()).to(DEVICE)
    compiled, x = fusedmlp.compile(model), randn(4, 5)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    fusedmlp.explain(lambda given: compiled(given["x"].mul_(2)), {"x": x})
    assert_equal((model.state_dict(), x, torch.get_rng_state()), before)


def test_lazy_layers_and_the_backend_torch():
    model = fusedmlp.compile(nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(2)))
    with fusedmlp.backend("torch"):
        assert lines(model, torch.randn(4, 5))[0] == "0 of 2 layers fused"
        assert lines(model, torch.randn(4, 5))[1:] == [
            "5-4-2 (layers 0 to 2): torch, the backend is 'torch'",
        ]


def test_bad_arguments():
    with pytest.raises(InputError, match=r"one of sm_80.*not 'H100'"):
        fusedmlp.explain(network(), randn(4, 5), gpu="H100")
    with pytest.raises(TypeError, match="callable"):
        fusedmlp.explain("model.pt", randn(4, 5))


@pytest.mark.parametrize("between", [lambda: nn.LayerNorm(4096), lambda: nn.BatchNorm1d(4096)])
def test_the_width_is_named_where_nothing_else_would_help(between):
    layers = [nn.Linear(5, 4096), between(), nn.Mish(), nn.Linear(4096, 300)]
    found = lines(fusedmlp.compile(nn.Sequential(*layers)), torch.randn(4, 5), gpu="sm_90")
    assert found[0] == "0 of 2 layers fused"
    assert all("torch, the kernels take" in line for line in found[1:])


@pytest.mark.skipif(DEVICE != "cpu", reason="plans for an absent card")
def test_the_line_that_stops_a_trace_is_named():
    def function(x):
        for layer in (a, b, c):
            x = layer(x).tanh() * random.choice([1, 1])
        return x

    found = lines(fusedmlp.compile(function), randn(4, 5), gpu="sm_90")
    place = f"test_explanation.py:{function.__code__.co_firstlineno + 2} `x = layer(x)"
    assert found[0] == "0 of 3 layers fused" and place in found[1]
    beside_torch = f"{Path(torch.__file__).parent}rl/modules.py"
    function.__code__ = function.__code__.replace(co_filename=beside_torch)
    assert "modules.py:" in lines(fusedmlp.compile(function), randn(4, 5), gpu="sm_90")[1]


def test_tiles_are_kept_out_of_the_printed_form():
    found = fusedmlp.explain(fusedmlp.fuse(network().cpu()), torch.randn(4, 5), gpu="sm_90")
    assert "×" in found.chains[0].tiles and found.chains[0].tiles not in str(found)


@pytest.mark.parametrize("release", ["7d12dbf", "8959dfd"])
def test_a_result_that_a_release_pickled(release):
    file = Path(__file__).parent / "samples" / f"explained-{release}.pickle"
    found = pickle.loads(file.read_bytes())
    assert (found.path, found.chains[0].tiles) == ("interpreter", "")
    assert str(found).startswith("2 of 2 layers fused\n5-16-3 (layers 0 to 2): interpreter, passed")
