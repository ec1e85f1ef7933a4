"""Real training: what a trial may see, that it repeats, and muP."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fusedmlp
from fusedmlp.data.loading import load_data
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.trials import training
from fusedmlp.selection.trials.optimizer import FlatAdam
from fusedmlp.selection.trials.training import Trainer, Trial, build_network

SHAPE = fusedmlp.Shape([2, 16, 16, 1])
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def train(xy, trial, deadline=None):
    trainer = Trainer(Problem.of(load_data(xy)), Recipe(), DEVICE, "float32")
    return trainer.train(trial, deadline or Deadline())


def test_a_trial_learns_and_repeats_whatever_its_caller_has_set(xy):
    trial = Trial(SHAPE, 0.03, 150, seed=0)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    first = train(xy, trial)
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads
    torch.manual_seed(99)
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16):
        second = train(xy, trial)
    assert first.error == second.error < 0.05
    assert train(xy, replace(trial, seed=1)).error != first.error


def test_a_trial_runs_through_the_kernels_and_scores_as_in_pytorch(xy):
    pytest.importorskip("triton")
    trial = Trial(SHAPE, 0.01, 3, seed=0)
    with fusedmlp.backend("triton", strict=True):
        fused = train(xy, trial)
    with fusedmlp.backend("torch"):
        assert fused.error == pytest.approx(train(xy, trial).error, rel=1e-3)


def test_divergence_is_an_outcome_and_a_deadline_stops_a_trial(xy):
    assert train(xy, Trial(SHAPE, 1e30, 20, seed=0)).failure == "diverged"
    assert train(xy, Trial(SHAPE, 0.01, 10**9, seed=0), Deadline(at=0)) is None


def test_the_test_rows_change_nothing_but_the_test_score(xy, quick):
    x, y = (array.copy() for array in xy)
    test = load_data(xy).split.test
    x[test] *= 50
    y[test] += 100
    clean, spoilt = fusedmlp.select(xy, **quick), fusedmlp.select((x, y), **quick)
    assert [one.errors for one in clean.candidates] == [one.errors for one in spoilt.candidates]
    assert torch.equal(clean.model[0].weight, spoilt.model[0].weight)
    assert clean.report["choice"]["test"]["error"] < 0.2 < spoilt.report["choice"]["test"]["error"]


def test_inputs_are_scaled_to_the_training_rows_alone(xy):
    problem = Problem.of(load_data((xy[0] * [1e3, 1] + 5, xy[1])))
    scaled = problem.scaling.inputs(problem.data.x[problem.split.train])
    assert np.allclose([scaled.min(axis=0), scaled.max(axis=0)], [[-1, -1], [1, 1]])


def test_flags_and_long_tails_are_centred(xy):
    problem = Problem.of(load_data((np.c_[xy[0][:, 0] > 0.8, np.exp(5 * xy[0].sum(1))], xy[1])))
    flag, tail = problem.scaling.inputs(problem.data.x[problem.split.train]).T
    assert (flag.mean(), np.ptp(flag), tail.mean(), tail.std()) == pytest.approx((0, 1, 0, 3**-0.5))


def test_a_batch_summed_in_parts_learns_the_same(xy, monkeypatch):
    trainer = Trainer(Problem.of(load_data(xy)), Recipe(batch_size=300), DEVICE, "float32")
    whole = trainer.train(Trial(SHAPE, 0.01, 8, seed=0), Deadline())
    monkeypatch.setitem(training._MOST_ACTIVATIONS, DEVICE.type, 1)
    parts = trainer.train(Trial(SHAPE, 0.01, 8, seed=0), Deadline())
    torch.testing.assert_close(parts.weights, whole.weights)
    assert parts.error != whole.error


def test_a_batch_is_no_larger_than_the_data(xy, brief):
    report = fusedmlp.select(xy, **brief, batch_size="2^20").report
    assert report["settings"]["batch_size"] == 1024 and "Used batches of" in str(report["notes"])


def test_the_flat_optimizer_is_adam():
    shape, x = fusedmlp.Shape([3, 17, 17, 2]), torch.randn(32, 3)
    flat, plain = (build_network(shape, 0, mup=False) for _ in range(2))
    ours, theirs = FlatAdam(flat, 0.02, mup=False), torch.optim.Adam(plain.parameters(), 0.01)
    for _ in range(5):
        ours.step([flat(x).square().mean()], rate_share=0.5)
        theirs.zero_grad()
        plain(x).square().mean().backward()
        theirs.step()
    torch.testing.assert_close(flat.state_dict(), plain.state_dict())


def coordinate_slopes(mup):
    """How each Linear's change of output after five steps grows with width, log against log."""
    widths, changes = [32, 128, 512], []
    x = torch.rand(64, 2) * 2 - 1
    y = x.sum(1, keepdim=True).exp()
    for width in widths:
        change = torch.zeros(4)
        for seed in range(4):
            model = build_network(fusedmlp.Shape([2, width, width, width, 1]), seed, mup=mup)
            optimizer = FlatAdam(model, 1e-3, mup=mup)
            before = [model[:end](x).detach() for end in (1, 3, 5, 7)]
            for _ in range(5):
                optimizer.step([torch.nn.functional.mse_loss(model(x), y)])
            after = [model[:end](x).detach() for end in (1, 3, 5, 7)]
            change += torch.stack(
                [(a - b).abs().mean() for a, b in zip(after, before, strict=True)]
            )
        changes.append(change.numpy())
    return np.polyfit(np.log(widths), np.log(changes), 1)[0]


def test_coordinate_check():
    assert coordinate_slopes(mup=True) == pytest.approx([0] * 4, abs=0.15)
    assert coordinate_slopes(mup=False)[1:].min() > 0.5


def test_mup_reaches_the_trials(xy, single):
    plain, scaled = (fusedmlp.select(xy, **single, mup=mup).choice.error for mup in (False, True))
    assert plain != scaled < 0.2


@pytest.mark.parametrize(
    "function", [lambda x: np.stack([x[:, 0], x[:, 1] * 100], 1), lambda x: torch.abs(x)]
)
def test_a_function_for_numpy_or_for_torch(single, function):
    selection = fusedmlp.select(function=function, inputs=2, domain=(1, 3), **single)
    x = torch.rand(50, 2) * 2 + 1
    expected = torch.as_tensor(function(x))
    assert ((selection.model(x) - expected).abs().mean(0) < 0.1 * expected.std(0)).all()
