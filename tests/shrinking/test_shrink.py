import copy
import importlib.util
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import fusedmlp
from fusedmlp import resources
from fusedmlp.deployment.activations import Activations
from fusedmlp.errors import InputError
from fusedmlp.reports import select_plot
from fusedmlp.selection.scoring import costs, serving
from fusedmlp.selection.shrinking import distilling
from fusedmlp.selection.shrinking.distilling import Distiller, class_loss
from fusedmlp.selection.shrinking.original import from_module, open_model
from fusedmlp.selection.trials import journal
from tests.selection.conftest import inject_latencies
from tests.support import DEVICE, KERNEL_PATH

CPU = torch.device("cpu")
QUICK = {"steps": 3, "device": "cpu"}
X = np.random.default_rng(0).normal(size=(600, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def _quick(request, monkeypatch, tmp_path):
    """The tests of the command time the shapes for real."""
    if "cli" not in request.fixturenames:
        inject_latencies(monkeypatch)
    monkeypatch.setattr(costs, "DEFAULT_SECONDS", 0.001)
    monkeypatch.setattr(serving, "_SECONDS", 0.001)
    monkeypatch.chdir(tmp_path)


def mlp(outputs=3, activation=nn.Tanh, last=()):
    """Each unit is there twice, so half is enough. The outputs vary, so every class occurs."""
    layers = [nn.Linear(4, 32), activation(), nn.Linear(32, 32), activation()]
    model = nn.Sequential(*layers, nn.Linear(32, outputs))
    with torch.no_grad():
        for linear in model[:4:2]:
            linear.weight *= 3
            linear.weight[16:], linear.bias[16:] = linear.weight[:16], linear.bias[:16]
        model[4].weight /= model(torch.from_numpy(X)).std(dim=0)[:, None]
        model[4].bias -= model(torch.from_numpy(X)).mean(dim=0)
    return model.extend(last)


def run(model, x=X):
    with torch.no_grad():
        return model(torch.from_numpy(x)).numpy()


def save(model, x=X, **labels):
    torch.save(model.state_dict(), "model.pt")
    pd.DataFrame(x, columns=list("abcd")).assign(**labels).to_csv("data.csv", index=False)


def test_without_labels_the_result_is_a_smaller_twin_and_the_original_stays(tmp_path):
    model = mlp(2, last=[nn.Sigmoid()]).train()
    x = X * np.float32([1, 100, 0.01, 1]) + np.float32([0, 500, 0, 0])
    with torch.no_grad():
        model[0].weight /= torch.tensor([1, 100, 0.01, 1])
        model[0].bias -= 500 * model[0].weight[:, 1]
    before = copy.deepcopy(model.state_dict())
    result = fusedmlp.shrink(model, x, to="50%", out="small", **QUICK)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert type(model) is nn.Sequential

    plain = Activations("tanh", "sigmoid").network(result.choice.shape, "cpu")
    plain.load_state_dict(safetensors.torch.load_file("small/model.safetensors"))
    assert fusedmlp.count(plain).parameters <= fusedmlp.count(model).parameters // 2
    assert np.std(run(plain, x) - run(model, x)) < 0.05 * run(model, x).std()
    np.testing.assert_allclose(fusedmlp.load("small").predict(x), run(plain, x), atol=1e-5)
    assert result.report["shrink"]["original"]["test_error"] < 1e-9


@pytest.mark.exhaustive
def test_distilling_improves_on_the_refit():
    report = fusedmlp.shrink(mlp(1, nn.ReLU), X, to=150, steps=100, device="cpu").report
    assert report["choice"]["error"] < 0.8 * report["choice"]["refit_error"]


def test_the_loss_for_classes_minds_likely_classes_most_at_any_scale():
    taught = torch.tensor([[5.0, 4, -4, -5, 100, -100]])

    def miss(place, scale=1):
        own = taught + F.one_hot(torch.tensor(place), 6)
        return float(class_loss(scale * taught, (4, 2))(scale * own, scale * taught))

    assert miss(0) > 2 * miss(3) > 0
    assert miss(0, 1000) == pytest.approx(miss(0), rel=1e-3)
    assert class_loss(taught, (4, 2))(taught, taught) == 0
    assert class_loss(taught, (4, 2))(taught + 1, taught) > 1e-3
    assert class_loss(0 * taught, (6,))(taught, 0 * taught).isfinite()


def test_only_classes_are_distilled_by_their_probabilities(monkeypatch):
    losses, loss = [], Distiller.loss
    monkeypatch.setattr(Distiller, "loss", lambda self: losses.append(loss(self)) or losses[-1])
    for task in ("classification", "regression"):
        fusedmlp.shrink(mlp(), X, to=20, task=task, steps=1, device="cpu")
        assert (losses[-1] is F.mse_loss) == (task == "regression")


def test_distilling_a_wide_model_gives_no_advice_on_fusing(recwarn, monkeypatch):
    monkeypatch.setattr(distilling, "REFIT_ROWS", 100)
    model = Activations().network(fusedmlp.Shape([4, 300, 300, 1]), "cpu")
    result = fusedmlp.shrink(model, X[:100], to="95%", steps=1, device="cpu")
    assert any(min(one.sizes[1:-1]) > 256 for one in result.candidates)
    assert not [one.message for one in recwarn if "shrinking" in Path(one.filename).parts[-2:]]


def test_the_command_from_a_checkpoint_to_predictions(cli):
    model = mlp()
    labels = np.array(["ant", "bee", "cat"])[run(model).argmax(axis=1)]
    save(model, kind=labels)
    line = "shrink model.pt data.csv --target kind --to 2kB --activation tanh --steps 3 --out small"
    outcome = cli(*line.split())
    assert outcome.status == 0, outcome.err
    assert "warning" not in outcome.err
    assert "against the original's 100.0%" in outcome.out
    assert "original  " in outcome.out
    saved = fusedmlp.load("small")
    assert saved.report["choice"]["parameters"] <= 500
    assert np.mean(saved.predict("data.csv") == labels) > 0.95
    assert cli("predict", "small", "data.csv").out.count("bee") == np.sum(
        saved.predict("data.csv") == "bee"
    )

    again = cli("shrink", "small", "data.csv", "--to", "70%", "--steps", 3, "--json")
    report = json.loads(again.out)
    assert report["shrink"]["labelled"]
    assert report["classes"] == ["ant", "bee", "cat"]
    assert report["model"]["activation"] == "tanh"
    assert report["shrink"]["agreement"] > 0.9
    refused = cli("shrink", "small", "data.csv", "--to", "70%", "--out", "small", "--overwrite")
    assert "holds the original" in refused.err


@pytest.mark.exhaustive
def test_a_result_exports_with_its_activations(cli):
    model = mlp(2, lambda: nn.LeakyReLU(0.3), [nn.Tanh()])
    result = fusedmlp.shrink(model, X, to=0.5, out="small", **QUICK)
    assert cli("export", "small", "--out", "small.pt2").status == 0
    exported = torch.export.load("small.pt2").module()
    np.testing.assert_allclose(run(exported), run(result.model), atol=1e-5)


def test_a_wrong_activation_is_named_with_the_right_one(cli):
    model = mlp(1, nn.Sigmoid)
    save(model, y=run(model)[:, 0])
    outcome = cli("shrink", "model.pt", "data.csv", "--to", "50%", "--steps", 2)
    first = outcome.out.splitlines()[0]
    assert "Read with relu, the original is useless" in first
    assert "With --activation sigmoid it is" in first
    assert f"warning: {first}" in outcome.err


def test_outputs_keep_their_classes_when_the_data_lacks_one():
    model = mlp(5)
    y = run(model).argmax(axis=1)
    y, x = y[y != 1], X[y != 1]
    result = fusedmlp.shrink(model, (x, y), to=0.5, **QUICK)
    assert result.report["classes"] == [0, 1, 2, 3, 4]
    assert result.report["shrink"]["original"]["test_accuracy"] == 1
    assert np.std(run(result.model, x) - run(model, x)) < 0.1


@pytest.mark.exhaustive
def test_one_hot_labels_are_classes():
    model = mlp()
    labels = np.eye(3)[run(model).argmax(axis=1)]
    report = fusedmlp.shrink(model, (X, labels), to=0.5, steps=1, device="cpu").report
    assert report["shrink"]["original"]["test_accuracy"] == 1


def test_one_output_for_two_classes():
    model = mlp(1)
    labels = np.where(run(model)[:, 0] > 0, "yes", "no")
    result = fusedmlp.shrink(model, (X, labels), to=0.5, **QUICK)
    shrink = result.report["shrink"]
    assert shrink["original"]["test_accuracy"] == 1
    assert shrink["test_accuracy"] == shrink["agreement"] > 0.95
    assert np.std(run(result.model) - run(model)) < 0.1


@pytest.mark.exhaustive
def test_held_out_rows_never_reach_the_fit():
    model, far = mlp(1), X[:50] + 1000
    near, distant = (
        fusedmlp.shrink(model, X, to=400, test=test, **QUICK) for test in (X[:50] + 1e-3, far)
    )
    assert [one.errors for one in near.candidates] == [one.errors for one in distant.candidates]


def test_a_latency_is_met(monkeypatch):
    def timed(shapes, *_):
        return [
            (shape, costs.Cost(shape.parameters, shape.parameters, 1, "test")) for shape in shapes
        ]

    monkeypatch.setattr(costs, "measure_costs", timed)
    monkeypatch.setattr("fusedmlp.selection.pipeline.measure_costs", timed)
    result = fusedmlp.shrink(mlp(1), X, to="600us", steps=2, device="cpu")
    assert result.choice.median_us <= 600
    assert result.report["shrink"]["speedup"] == 1249 / result.choice.parameters


def test_an_interrupted_run_resumes_but_not_for_another_model(monkeypatch):
    model, trained, train = mlp(1), [], Distiller.train

    def interrupted(self, trial, deadline):
        trained.append(trial)
        if len(trained) == 4:
            raise KeyboardInterrupt
        return train(self, trial, deadline)

    monkeypatch.setattr(Distiller, "train", interrupted)
    data = X, run(model)
    with pytest.raises(KeyboardInterrupt):
        fusedmlp.shrink(model, data, to=0.5, out="small", **QUICK)
    other = copy.deepcopy(model)
    other[4].bias.data += 1e-3
    with pytest.raises(InputError, match="its original changed"):
        fusedmlp.shrink(other, data, to=0.5, out="small", **QUICK)
    result = fusedmlp.shrink(model, data, to=0.5, out="small", **QUICK)
    assert "Resumed with 3 saved trials." in result.report["notes"]
    assert not set(trained[:3]) & set(trained[4:])


class Own(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.head, self.first = nn.Linear(16, 3), nn.Linear(4, 16, bias=False)
        self.middle, self.drop, self.function = nn.Linear(16, 16), nn.Dropout(), forward

    def forward(self, x):
        return self.function(self, x)


def chain(activation, last=lambda y: y):
    return lambda m, x: last(m.head(m.drop(activation(m.middle(activation(m.first(x)))))))


@pytest.mark.parametrize(
    ("model", "activations"),
    [
        (Own(chain(F.silu)), Activations("silu")),
        (Own(chain(F.gelu, torch.tanh)), Activations("gelu", "tanh")),
        (Own(chain(F.relu, lambda y: F.log_softmax(y, dim=1))), Activations("relu")),
        (mlp(2, lambda: nn.LeakyReLU(0.05)), Activations("leaky_relu:0.05")),
        (mlp(2, lambda: nn.Softplus(100)).double(), Activations("softplus:100")),
        (fusedmlp.FusedMLP([4, 16, 16, 2], activation="elu"), Activations("elu:1.0")),
    ],
)
def test_a_modules_activations_are_found_by_running_it(model, activations):
    assert from_module(model, X, None, None).chain.activations == activations


def normed(width):
    norm = nn.BatchNorm1d(width)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    return norm


def pruned(model):
    prune.l1_unstructured(model[0], "weight", 0.5)
    prune.l1_unstructured(model[2], "bias", 0.5)
    return model


def weight_normed(model):
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.parametrizations.weight_norm(model[2], dim=1)
    for parameter in model.parameters():
        parameter.data *= 1 + torch.rand_like(parameter)
    return model


def skip(m, x):
    return m.head((h := m.first(x).relu()) + m.middle(h).relu())


@pytest.mark.parametrize(
    "build",
    [
        lambda: Own(lambda m, x: 1000 + 7 * chain(F.relu)(m, (x - 3) / torch.arange(1, 5))),
        lambda: nn.Sequential(
            *(normed(4), nn.Linear(4, 8, False), normed(8), nn.ReLU(inplace=True)),
            *(nn.Linear(8, 8), nn.ReLU(inplace=True), normed(8), nn.Linear(8, 2), normed(2)),
        ),
        lambda: pruned(mlp()),
        lambda: weight_normed(mlp()),
        lambda: fusedmlp.freeze(mlp()),
        pytest.param(lambda: fusedmlp.compile(Own(chain(F.relu))), marks=pytest.mark.exhaustive),
    ],
)
def test_scaling_and_batch_norm_fold_into_a_chain(build):
    model, x = build().eval(), X.copy()
    x[:, 1] = 2  # it varies later, in use
    folded = from_module(model, x, None, None).chain
    np.testing.assert_allclose(folded.outputs(X), run(model), rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize(
    ("forward", "last"),
    [
        (skip, "identity"),
        (lambda m, x: 1e4 + skip(m, x), "identity"),
        (
            lambda m, x: chain(F.relu)(m, x) * torch.tensor([1e4, 1, 1]) + F.pad(x[:, :1], (2, 0)),
            "identity",
        ),
        (lambda m, x: chain(F.relu)(m, x.clamp(-2, 2)), "identity"),
        (lambda m, x: chain(F.relu)(m, torch.cat([x[:, :2].sin(), x[:, 2:].cos()], 1)), "identity"),
        (lambda m, x: F.layer_norm(chain(F.relu)(m, x), [3]).sigmoid(), "sigmoid"),
    ],
)
def test_a_module_that_is_no_chain_is_its_own_teacher(forward, last):
    original = from_module(model := Own(forward), X, None, None)
    assert original.chain is None
    assert original.activations == Activations("relu", last)
    assert model.training
    np.testing.assert_array_equal(original.teacher(X), run(model.eval()))


def test_a_skip_beside_a_large_offset_is_distilled_and_its_error_is_true():
    model = Own(lambda m, x: 1e4 + skip(m, x)[:, 0]).eval()
    result = fusedmlp.shrink(model, X[:500], test=X[500:], to="50%", steps=60, device="cpu")
    true = np.sqrt(np.mean((result.predict(X[500:]).ravel() - run(model, X[500:])) ** 2))
    assert result.report["choice"]["test"]["error"] == pytest.approx(true, rel=0.01)
    assert true < 0.5 * run(model).std()
    assert result.choice.parameters <= fusedmlp.count(model).parameters // 2
    assert any("distilled from its answers alone" in note for note in result.report["notes"])
    shrink = result.report["shrink"]
    assert (shrink["warm_start"], shrink["original"]["test_error"]) == (False, 0)
    assert shrink["speedup"] > 0


@pytest.mark.parametrize("labelled", [True, False])
def test_the_plot_shows_the_original(monkeypatch, labelled):
    model, figures = mlp(1), []
    data = (X, run(model) + 0.1 * X[:, :1]) if labelled else X
    report = fusedmlp.shrink(model, data, to=20, steps=1, device="cpu").report
    monkeypatch.setattr(select_plot.Figure, "savefig", lambda self, *_, **__: figures.append(self))
    select_plot.draw(report)
    axes, original = figures[0].axes[0], report["shrink"]["original"]
    (line,) = (one for one in axes.lines if one.get_label() == "the original")
    assert axes.get_xlim()[0] < line.get_xdata()[0] == original["median_us"] < axes.get_xlim()[1]
    assert (line.get_ydata()[0] == original["error"] > 0) == labelled
    beside = [one.get_ydata()[0] for one in figures[0].axes[1].lines]
    assert (original["test_error"] in beside) == labelled
    assert axes.get_ylim()[1] > 1.99 * axes.get_ylim()[0]  # however near the errors are


def test_training_does_not_spoil_a_refit():
    report = fusedmlp.shrink(mlp(1), X, to=0.5, steps=10, device="cpu").report
    assert min(one["refit_error"] for one in report["candidates"]) < 1e-3
    assert all(one["error"] <= 1.001 * one["refit_error"] for one in report["candidates"])


def test_without_labels_a_module_resumes_what_its_float64_chain_began():
    """As an earlier release began it, which took the targets from such a copy."""

    def stop(stage, done, total):
        if stage == "Learning rates" and done == 2:
            raise KeyboardInterrupt

    save(model := mlp(1, nn.ReLU))
    with pytest.raises(KeyboardInterrupt):
        fusedmlp.shrink("model.pt", X, to=20, out="small", progress=stop, **QUICK)
    with patch.object(journal, "__version__", "later"):
        notes = fusedmlp.shrink(model, X, to=20, out="small", **QUICK).report["notes"]
    assert "Resumed with 2 saved trials." in notes


def test_the_scores_before_a_last_softmax_are_taught():
    model = Own(lambda m, x: (1000 * skip(m, x)).softmax(dim=1)).eval()
    scores = 1000 * skip(model, torch.from_numpy(X)).detach()
    np.testing.assert_array_equal(from_module(model, X, None, None).teacher(X), scores)


@pytest.mark.parametrize("change", [pruned, weight_normed, torch.optim.swa_utils.AveragedModel])
def test_checkpoints_that_tools_leave_give_the_same_model(change):
    model = change(mlp())
    torch.save(model.state_dict() | {"total_ops": torch.zeros(1).double()}, "model.pt")
    original = open_model("model.pt", X, "tanh", None, {}, CPU)[0]
    np.testing.assert_allclose(original.teacher(X), run(model), atol=1e-4)


def test_labels_show_that_a_checkpoint_had_skips():
    model = Own(lambda m, x: m.head((h := m.first(x).relu()) + 0.1 * m.middle(h).relu()))
    model.middle.weight.data = 0.5 * torch.eye(16)
    model.middle.bias.data.zero_()
    torch.save(model.state_dict(), "model.pt")
    with pytest.warns(UserWarning, match="far worse than a trained model.* skips"):
        result = fusedmlp.shrink("model.pt", (X, run(model)), to=30, steps=1, device="cpu")
    assert any("no skips" in note for note in result.report["notes"])


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (Own(chain(F.relu, lambda y: (y, y))), X, "one tensor"),
        (Own(chain(F.relu, lambda y: y.argmax(dim=1))), X, "whole numbers"),
        (Own(chain(F.relu, lambda y: y + torch.randn_like(y))), X, "is random"),
        (Own(chain(F.relu, lambda y: y - y.mean(dim=0))), X, "depends on other rows"),
        (Own(chain(F.relu, torch.log)), X, "overflows"),
        (Own(lambda m, x: x[:, 7]), X, "fails on these rows .IndexError.* has 4 inputs"),
        (mlp().to("meta"), X, "meta device"),
        (nn.Tanh(), X, "no parameters"),
        (mlp().state_dict(), X, "must be an nn.Module"),
        (mlp(), X[:, :3], "takes 4 inputs, but .* has 3"),
        (mlp(), (X, X[:, :2]), "has 3 outputs, which the numbers"),
        (mlp(), (X, np.arange(600) % 2 + 5), "has 2 classes"),
    ],
)
def test_what_cannot_shrink_says_why(model, data, cause):
    with pytest.raises(InputError, match=cause):
        fusedmlp.shrink(model, data, to=0.5, **QUICK)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_mean": torch.zeros(4)}, "also holds input_mean"),
        ({"2.weight_mask": torch.ones(32, 32)}, r"also holds 2\.weight_mask.*fusedmlp.shrink"),
        ({"2.bias": torch.full((32,), torch.nan)}, "layer 2 .* NaN"),
        ({"2.weight": torch.ones(32, 32, dtype=torch.int8)}, "no float weights"),
        ({"2.weight": torch.ones(32, 31)}, "do not feed one another"),
    ],
)
def test_a_checkpoint_that_is_more_than_an_mlp_is_refused(change, cause):
    torch.save(mlp().state_dict() | change, "model.pt")
    with pytest.raises(InputError, match=cause):
        fusedmlp.shrink("model.pt", X, to=0.5, **QUICK)


@pytest.mark.parametrize(
    ("names", "order"),
    [("first second third last", "first, second, third, last"), ("first fc1 fc2 last", None)],
)
def test_an_order_of_layers_that_is_a_guess_is_stated(names, order):
    layers = [nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)]
    model = nn.ModuleDict(zip(names.split(), layers, strict=True))
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    activation, *others = open_model("model.safetensors", X, None, None, {}, CPU)[0].notes
    assert "took relu" in activation
    assert [order in note for note in others] == [True] * bool(order)


@pytest.mark.exhaustive
def test_a_selection_keeps_its_encoding_and_classes():
    table = pd.DataFrame({"size": X[:, 0], "colour": np.where(X[:, 1] > 0, "red", "blue")})
    table["grade"] = np.where((table["size"] > 0) == (table["colour"] == "red"), "top", "low")
    options = {"depths": 1, "params": 250, "min_width": 40, "seeds": 1, "steps": 100}
    selected = fusedmlp.select(table, target="grade", device="cpu", **options)
    rows = table.drop(columns="grade")
    result = fusedmlp.shrink(selected, rows, to=0.5, **QUICK)
    assert not result.report["shrink"]["labelled"]
    assert np.mean(result.predict(rows[["colour", "size"]]) == table["grade"]) > 0.95


@pytest.mark.exhaustive
def test_distilling_runs_the_kernels(monkeypatch):
    paths, train = [], Distiller.train

    def by_kernels(self, trial, deadline):
        with fusedmlp.backend("triton", strict=True):
            x = self.lesson.x[:4].to(self.device)
            paths.append(fusedmlp.explain(self.network(trial), x).path)
            return train(self, trial, deadline)

    monkeypatch.setattr(Distiller, "train", by_kernels)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    fusedmlp.shrink(model, X[:40], to=97, steps=1, batch_size=8, device=DEVICE)
    assert set(paths) == {KERNEL_PATH}


@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_ray_gives_the_same_scores(ray_home, monkeypatch):
    model = mlp(1)
    here = fusedmlp.shrink(model, X, to=0.5, **QUICK)
    monkeypatch.setattr(Distiller, "_fit", None)  # so no trial can run in this process
    monkeypatch.setattr(resources, "workers", lambda: 1)  # each loads torch again
    there = fusedmlp.shrink(model, X, to=0.5, ray="local", **QUICK)
    assert [one.errors for one in there.candidates] == [one.errors for one in here.candidates]
