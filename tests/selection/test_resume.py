"""An interrupted run goes on where it stopped, and only if nothing has changed."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.selection.scoring.costs import Cost
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.training import Outcome, Trainer, Trial
from fusedmlp.trust import verdicts

SAMPLE = Path(__file__).parent / "samples" / "trials-v1"


@pytest.fixture
def trained(monkeypatch):
    trials, train = [], Trainer.train

    def counting(self, trial, deadline):
        trials.append(trial)
        return train(self, trial, deadline)

    monkeypatch.setattr(Trainer, "train", counting)
    return trials


def interrupt(data, **options):
    def stop(stage, done, total):
        if stage == "Learning rates" and done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fusedmlp.select(data, **options, progress=stop)


@pytest.mark.parametrize("with_out", [True, False])
def test_a_resumed_run_repeats_nothing_and_ends_the_same(
    xy, quick, tmp_path, trained, measured, with_out
):
    whole = fusedmlp.select(xy, **quick)
    counts = len(trained), len(measured)
    out = tmp_path if with_out else None
    interrupt(xy, **quick, out=out)
    resumed = fusedmlp.select(xy, **quick, out=out)
    assert (len(trained), len(measured)) == (2 * counts[0], 2 * counts[1])
    assert "Resumed with 3 saved trials." in resumed.report["notes"]
    assert resumed.model[0].weight.equal(whole.model[0].weight)
    assert not (tmp_path / "trials").exists() and not list(verdicts.folder().glob("select/*"))


def test_changed_data_or_settings_are_refused_and_nothing_is_lost(xy, brief, tmp_path):
    interrupt(xy, **brief, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("trials/*.*")}
    y = xy[1].copy()
    y[7] += 1e-9
    with pytest.raises(InputError, match="its data changed"):
        fusedmlp.select((xy[0], y), **brief, out=tmp_path)
    with pytest.raises(InputError, match="its steps changed"):
        fusedmlp.select(xy, **{**brief, "steps": 61}, out=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.glob("trials/*.*")} == before
    afresh = fusedmlp.select((xy[0], y), **brief, out=tmp_path, overwrite=True)
    assert not any("Resumed" in note for note in afresh.report["notes"])


def zero_the_tail(path):
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("damage", [zero_the_tail, cut_short])
def test_a_damaged_trial_runs_again(xy, brief, tmp_path, damage):
    interrupt(xy, **brief, out=tmp_path)
    assert all(path.stat().st_size for path in tmp_path.glob("trials/*"))
    damage(next(tmp_path.glob("trials/trial-*")))
    notes = fusedmlp.select(xy, **brief, out=tmp_path).report["notes"]
    assert "Resumed with 2 saved trials." in notes


def test_latencies_from_another_thread_count_are_measured_again(xy, brief, tmp_path, measured):
    interrupt(xy, **brief, out=tmp_path)
    threads, first = torch.get_num_threads(), len(measured)
    torch.set_num_threads(threads + 1)
    try:
        notes = fusedmlp.select(xy, **brief, out=tmp_path).report["notes"]
    finally:
        torch.set_num_threads(threads)
    assert len(measured) == 2 * first and "Resumed with 3 saved trials." in notes


def test_running_out_of_memory_is_not_remembered(tmp_path):
    shape = fusedmlp.Shape([2, 16, 1])
    trial = Trial(shape, 0.01, 50, 0)
    with Journal(tmp_path).open(overwrite=False) as journal:
        journal.save_cost(shape, Cost(failure="out of memory"))
        journal.save_trial(trial, Outcome(math.inf, math.inf, 1, failure="memory", lasting=False))
    with Journal(tmp_path).open(overwrite=False) as journal:
        assert not journal.costs and journal.load_trial(trial) is None


def test_after_nothing_fits_looser_limits_can_use_the_same_folder(xy, single, tmp_path, trained):
    with pytest.raises(InputError, match="median latency"):
        fusedmlp.select(xy, **single, max_latency="1us", out=tmp_path)
    assert not trained
    with pytest.raises(InputError, match="whose RMSE"):
        fusedmlp.select(xy, **single, max_error=1e-9, out=tmp_path)
    spent = len(trained)
    assert fusedmlp.select(xy, **single, max_error=0.5, out=tmp_path).choice.error < 0.5
    assert len(trained) == spent


def test_scores_of_evaluate_are_resumed_too(tmp_path):
    seen = []

    def evaluate(shape):
        seen.append(shape)
        if len(seen) == 4:
            raise KeyboardInterrupt
        return [shape.depth, shape.depth + 0.5]

    options = {"evaluate": evaluate, "inputs": 2, "outputs": 1, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        fusedmlp.select(**options)
    candidates = fusedmlp.select(**options).candidates
    assert len(seen) == len(candidates) + 1 and {one.spread for one in candidates} == {0.5}


def test_two_runs_cannot_share_a_folder(xy, quick, tmp_path):
    with (
        Journal(tmp_path / "trials").open(overwrite=False),
        pytest.raises(InputError, match="another run"),
    ):
        fusedmlp.select(xy, **quick, out=tmp_path, overwrite=True)


def test_an_unusable_cache_does_not_stop_a_run(xy, brief, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEDMLP_CACHE_DIR", str(tmp_path / "file"))
    assert fusedmlp.select(xy, **brief).report["complete"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The sample fixes the steps, but the trials that it lacks need not take them."""
    train = Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self, t, d: train(self, replace(t, steps=1), d))
    folder = shutil.copytree(SAMPLE, tmp_path / "trials")
    return folder, json.loads((folder / "run.json").read_text())


def test_version_1_trials_resume_if_they_score_as_recorded(stored, xy, quick):
    folder, run = stored
    del run["identity"]["hardware"]
    (folder / "run.json").write_text(json.dumps(run))
    zero_the_tail(next(folder.glob("trial-*")))
    notes = fusedmlp.select(xy, **quick, out=folder.parent).report["notes"]
    assert "Resumed with 1 saved trial." in notes


@pytest.mark.parametrize("cause", [None, "another split", "no longer score"])
@pytest.mark.parametrize("with_out", [True, False])
def test_a_run_of_the_first_release_is_resumed_or_left_with_the_reason(
    stored, xy, quick, with_out, cause
):
    folder, run = stored
    del run["identity"]["hardware"]
    if cause == "another split":  # as when that release took an identifier for an input
        run["identity"] |= {"data": "other", "inputs": 3}
    for path in folder.glob("trial-*") if cause == "no longer score" else ():
        zero_the_tail(path)
    (folder / "run.json").write_text(json.dumps(run))
    if not with_out:
        folder = shutil.copytree(folder, verdicts.folder() / "select" / "named-otherwise")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    try:
        out = folder.parent if with_out else None
        said = str(fusedmlp.select(xy, **quick, out=out).report["notes"])
    except InputError as error:
        assert with_out and cause
        said = str(error)
    if cause is None:
        assert "Resumed with 2" in said and not folder.exists()
    else:
        assert cause in said and "earlier release" in said and "Resumed" not in said
        assert {path: path.read_bytes() for path in folder.iterdir()} == before
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "newer release"), ({"costs": 5}, "damaged")]
)
def test_a_journal_that_cannot_be_read_is_left_alone(stored, change, message):
    folder, run = stored
    (folder / "run.json").write_text(json.dumps(run | change))
    with (
        pytest.raises(InputError, match=message),
        Journal(folder, run["identity"]).open(overwrite=False),
    ):
        pass
    assert list(folder.glob("trial-*"))
