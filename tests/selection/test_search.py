"""The search, on a made-up trainer and a made-up clock."""

import functools
import json
import math
from collections import Counter

import numpy as np
import pytest

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.selection import datasets, deadline
from fusedmlp.selection.trials.optimizer import usual_learning_rate
from fusedmlp.selection.trials.training import Outcome, Trainer


@functools.cache
def any_weights(shape):
    return fusedmlp.FusedMLP(shape.sizes).state_dict()


class Scripted:
    """Each step takes a millisecond, and a trial's error is `error(trial)`."""

    def __init__(self):
        self.time, self.trials, self.error = 0.0, [], lambda trial: 1.0
        self.noise = 0

    def train(self, trial, limit):
        if self.time + trial.steps / 1000 > limit.at:
            self.time = limit.at
            return None
        self.time += trial.steps / 1000
        self.trials.append(trial)
        error = self.error(trial)
        if not math.isfinite(error):
            return Outcome(math.inf, math.inf, 1, failure="diverged")
        return Outcome(error, error, 1, any_weights(trial.shape), noise=self.noise)

    def of(self, one):
        return [trial for trial in self.trials if trial.shape == one.shape]

    def full_runs(self, one):
        return [t for t in self.of(one) if (t.steps, t.learning_rate) == (1500, one.learning_rate)]


@pytest.fixture
def script(monkeypatch):
    script = Scripted()
    monkeypatch.setenv("FUSEDMLP_CACHE_DIR", __file__)  # no folder, so only `out` gets the trials
    monkeypatch.setattr(Trainer, "train", lambda _, trial, limit: script.train(trial, limit))
    monkeypatch.setattr(deadline, "monotonic", lambda: script.time)
    return script


@pytest.fixture(autouse=True)
def _few_points(monkeypatch):
    for name, rows in (("_TRAINING_ROWS", 600), ("_VALIDATION_ROWS", 100), ("_TEST_ROWS", 100)):
        monkeypatch.setattr(datasets, name, rows)


def select(function="exp", **options):
    options = {"params": "2k", "steps": 1500, "device": "cpu", **options}
    return fusedmlp.select(function=function, **options)


def test_all_get_the_same_steps_and_seeds(script):
    for one in select(seed=7).candidates:
        runs = Counter(trial.steps for trial in script.of(one))
        assert set(runs) == {250, 1500} and one.steps == 1500
        assert [trial.seed for trial in script.full_runs(one)] == [7, 8, 9]


def test_equal_flop_gives_cheaper_shapes_more_steps(script):
    candidates = select(equal_flop=True).candidates
    flop = [one.steps * one.shape.flops for one in candidates]
    assert min(one.steps for one in candidates) == 1500 and max(flop) < 1.001 * min(flop)


def test_each_shape_finds_its_own_learning_rate(script):
    def ideal(shape):
        return usual_learning_rate(shape) * (1 / 27 if shape.depth == 1 else 9)

    script.error = lambda trial: 1 + abs(math.log(trial.learning_rate / ideal(trial.shape)))
    for one in select().candidates:
        assert one.learning_rate == pytest.approx(ideal(one.shape), rel=0.01)


def test_clear_losers_are_dropped_early_and_divergence_stops_only_one(script):
    script.error = lambda trial: {1: 1.0, 2: 1.8, 4: 9.0, 8: math.inf}[trial.shape.depth]
    selection = select()
    assert selection.choice.sizes == (2, 16, 1)
    for one in selection.candidates:
        assert len(script.full_runs(one)) == {1: 3, 2: 1, 4: 0, 8: 0}[one.shape.depth]
        if one.shape.depth > 1:
            assert one.status == ("failed" if one.shape.depth == 8 else "dropped")
            assert ("diverged" in one.reason) == (one.shape.depth == 8)
    assert selection.report["complete"]


def off_by(trial, factor):
    """How far a trial's rate is from `factor` times the usual one, in steps of the search."""
    return abs(math.log(trial.learning_rate / usual_learning_rate(trial.shape) / factor, 3))


def test_a_wide_shape_that_starts_slowly_is_tuned_in_full_and_can_win(script):
    def error(trial):
        if trial.shape.sizes != (2, 499, 1):
            return (10 if trial.steps < 1500 else 2) + off_by(trial, 1)
        return 90 + off_by(trial, 1 / 3) if trial.steps < 1500 else 1 + 2 * off_by(trial, 3)

    script.error = error
    selection = select()
    assert selection.choice.sizes == (2, 499, 1) and selection.report["complete"]
    assert selection.choice.learning_rate == 0.09 and len(selection.choice.errors) == 3


def test_a_wide_shape_is_dropped_early_by_another_wide_one(script):
    errors = {(2, 496, 1): 9.0, (2, 1999, 1): 30.0}
    script.error = lambda trial: errors.get(trial.shape.sizes, 1.0)
    table = {one.sizes: one for one in select(params="8k", depths=[1]).candidates}
    assert (table[2, 1999, 1].steps, table[2, 496, 1].steps) == (250, 1500)


@pytest.mark.parametrize(("noise", "depth"), [(0, 4), (5, 1)])
def test_a_gap_within_the_sampling_noise_is_a_tie(script, noise, depth):
    script.error, script.noise = lambda trial: 57.2 if trial.shape.depth == 4 else 58.6, noise
    selection = select()
    assert selection.choice.shape.depth == depth
    assert ("sampling noise (5)" in selection.reason) == bool(noise)


def test_pick_fastest_takes_a_shape_that_the_best_would_have_ousted(script):
    def error(trial):
        return {1: 50, 2: 9}.get(trial.shape.depth, 1) * (10 if trial.steps < 1500 else 1)

    script.error = error
    assert select(max_error=10).choice.shape.depth == 4
    fastest = select(max_error=10, pick="fastest")
    assert fastest.choice.sizes == (2, 16, 16, 1) and len(fastest.choice.errors) == 3


def test_own_shapes_compete_and_get_a_full_run(script):
    script.error = lambda t: 1 if t.shape.sizes != (2, 40, 8, 1) else 0.5 if t.steps > 250 else 9
    selection = select(shapes=["2-40-8-1, 2-9x3-1", [2, 5, 1]])
    assert selection.choice.sizes == (2, 40, 8, 1)
    assert {(2, 9, 9, 9, 1), (2, 5, 1), (2, 16, 1)} < {one.sizes for one in selection.candidates}


def test_mup_tunes_on_a_narrow_twin_and_transfers_its_rate(script):
    script.error = lambda trial: 1 + abs(math.log(trial.learning_rate / 0.0033))
    selection = select(params="20k", depths=[1, 2], mup=True)
    wide = [one for one in selection.candidates if one.sizes[1] > 32]
    assert len(wide) > 4 and selection.report["complete"]
    for one in wide:
        assert {trial.learning_rate for trial in script.of(one)} == {0.00333}
    assert len({t.learning_rate for t in script.trials if t.shape.sizes == (2, 32, 1)}) > 3


def test_the_study_tunes_every_depth_at_full_length(script, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script.error = lambda trial: 9**trial.shape.depth + off_by(trial, 1 / 9)
    options = ("--function", "exp,EXP", "--params", "2k", "--depths", "1,4", "--json")
    (target,) = json.loads(cli("select", "--study", *options).out)["targets"]
    for row in target["shapes"]:
        shape = fusedmlp.Shape(row["sizes"])
        assert {trial.steps for trial in script.trials if trial.shape == shape} == {row["steps"]}
        assert row["learning_rate"] == pytest.approx(usual_learning_rate(shape) / 9, rel=0.01)
        assert row["steps"] >= 1000 and len(row["rmse_by_seed"]) == 3 and row["seconds"] == 1
    assert len(list(tmp_path.glob("results/study-*/*"))) == 2


def test_a_few_more_wrong_rows_do_not_make_a_clear_loser(script, xy):
    wrong = {1: 1, 2: 6, 4: 7, 8: 45}  # of 45 validation rows; (6 − 1)² < 4 · (6 + 1)
    script.error = lambda trial: wrong[trial.shape.depth] / 45
    for one in fusedmlp.select((xy[0], xy[1] > 0), params="2k", device="cpu").candidates:
        assert (one.status == "dropped") == (one.shape.depth > 2)


@pytest.mark.parametrize(("function", "sign"), [("exp", -1), ("rough", 1)])
def test_smoothness_orders_the_search_but_does_not_decide_it(script, function, sign):
    script.error = lambda trial: 1 + (trial.shape.depth != 2) / 10
    selection = select(function)
    depths = [sign * trial.shape.depth for trial in script.trials[: len(selection.candidates)]]
    assert depths == sorted(depths) and selection.choice.shape.depth == 2


@pytest.mark.parametrize("seconds", [0.5, 3, 30])
def test_a_time_budget_is_honoured_and_what_is_left_is_named(script, seconds):
    selection = select(time_budget=seconds)
    assert script.time <= seconds and selection.model is not None
    note = next(note for note in selection.report["notes"] if "Left untried" in note)
    for one in selection.candidates:
        finished = len(script.full_runs(one)) == 3
        assert finished or f"{one.shape}," in note or f"{one.shape} (" in note
    assert not selection.report["complete"]
    assert selection.choice.steps == max(trial.steps for trial in script.trials)


def test_a_budget_that_is_just_enough_leaves_nothing_untried(script):
    def error(trial):
        off = abs(math.log(trial.learning_rate / usual_learning_rate(trial.shape)))
        return off + (1 if trial.shape.sizes == (2, 16, 1) else 9)

    script.error = error
    select()
    needed, script.time = script.time, 0
    assert select(time_budget=1.25 * needed).report["complete"]


def test_too_little_time_for_one_trial_is_an_error(script):
    with pytest.raises(InputError, match="time budget ran out"):
        select(time_budget=0.1)


def test_a_run_that_was_short_of_time_can_be_continued(script, tmp_path):
    script.error = lambda trial: 1 + np.random.default_rng(hash(trial) % 2**32).random()
    whole = select()
    script.trials, script.time = [], 0
    select(time_budget=4, out=tmp_path)
    continued = select(out=tmp_path, overwrite=True)
    assert len(set(script.trials)) == len(script.trials)
    assert [one.errors for one in continued.candidates] == [one.errors for one in whole.candidates]


def trained_depths(script, **options):
    selection = select(**{"params": 1500, "min_width": 4, "seeds": 1, **options})
    assert selection.report["complete"]
    return {trial.shape.depth for trial in script.trials}, selection


@pytest.mark.parametrize(("best", "deepest"), [(1, 8), (4, 8), (8, 16), (16, 32), (64, 64)])
def test_deep_shapes_are_trained_only_while_depth_pays(script, best, deepest):
    script.error = lambda trial: 1 + abs(math.log2(trial.shape.depth / best)) / 20
    depths, selection = trained_depths(script)
    assert max(depths) == deepest and selection.choice.shape.depth == best
    for one in selection.candidates:
        assert (one.status == "dropped" and not one.errors) == (one.shape.depth > deepest)


def test_a_deep_shape_that_is_faster_than_the_best_gets_its_chance(script):
    slow, deep = fusedmlp.Shape([2, 160, 160, 1]), fusedmlp.Shape([2, *[16] * 16, 1])
    script.error = lambda trial: 1 if trial.shape in (slow, deep) else 9
    _, selection = trained_depths(script, params="30k", depths=[1, 2, 16], min_width=16)
    assert selection.choice.shape == deep


def test_deep_shapes_are_trained_for_a_limit_or_when_asked_for(script):
    script.error = lambda trial: 0.9 if trial.shape.depth == 32 else 1
    assert trained_depths(script, max_error=0.95)[1].choice.shape.depth == 32
    assert trained_depths(script, depths=[1, 32])[1].choice.shape.depth == 32
    assert trained_depths(script, shapes="2-5x32-1")[1].choice.shape.depth == 32
    script.trials = []
    assert max(trained_depths(script, max_error=1.5, pick="fastest")[0]) == 8
