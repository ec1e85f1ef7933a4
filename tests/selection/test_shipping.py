"""The saved folder, used as someone without this package would use it."""

import errno
import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fusedmlp
from fusedmlp.data.loading import load_data
from fusedmlp.errors import InputError

SAMPLE = Path(__file__).parent / "samples" / "result-v1"
FILES = ["encoding.json", "model.safetensors", "report.json"]


def predict(folder, x):
    report = json.loads((folder / "report.json").read_text())
    pairs = itertools.pairwise(report["choice"]["sizes"])
    model = nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), nn.ReLU())][:-1])
    dtype = getattr(torch, report["model"]["dtype"])
    model.to(dtype).load_state_dict(load_file(folder / "model.safetensors"))

    def run(inputs):
        return model(torch.tensor(inputs).to(dtype)).detach().double().numpy()

    if report["model"]["raw_inputs"]:
        return run(x)
    s = json.loads((folder / report["model"]["scaling"]).read_text())
    return run((x - s["input_offset"]) * s["input_scale"]) * s["output_scale"] + s["output_offset"]


def check_reported_rmse(selection, folder, data):
    rows = data.split.test
    rmse = np.sqrt(np.mean((predict(folder, data.x[rows]) - data.y[rows]) ** 2, axis=0))
    assert selection.report["choice"]["test"]["rmse"] == pytest.approx(rmse, rel=1e-6)
    assert (rmse < 0.2 * data.y.std(axis=0)).all()


def test_the_file_takes_raw_inputs_and_scores_as_reported(xy, single, tmp_path):
    x = np.c_[xy[0] * [30, 0.01] + [100, 0], np.full(300, 1e9)]
    y = np.c_[xy[1] * 500 + 20, xy[0][:, 0]]
    selection = fusedmlp.select((x, y), **single, out=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == FILES
    check_reported_rmse(selection, tmp_path, load_data((x, y)))
    own = selection.model(torch.tensor(x).float()).detach()
    assert np.allclose(own, predict(tmp_path, x), rtol=1e-4, atol=1e-3)
    assert np.array_equal(predict(tmp_path, x * [1, 1, 0]), predict(tmp_path, x))
    digest = hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    assert selection.report["model"]["sha256"] == digest


@pytest.mark.parametrize(
    ("dtype", "column", "offset", "scale"),
    [
        ("float32", "time", 1.7e9, 60),
        ("float16", "time", 101_325, 500),
        ("bfloat16", "time", 1013, 5),
        ("float32", "y", 1e8, 1),
    ],
)
def test_a_column_that_folding_would_ruin_is_named(
    xy, single, tmp_path, dtype, column, offset, scale
):
    frame = pd.DataFrame({"speed": xy[0][:, 0], "time": xy[0][:, 1], "y": xy[1]})
    frame[column] = offset + scale * frame[column]
    selection = fusedmlp.select(frame, **single, dtype=dtype, out=tmp_path)
    assert selection.report["model"]["columns_harmed_by_folding"] == [column]
    assert any(f"{column!r} would" in note for note in selection.report["notes"])
    data = load_data(frame)
    check_reported_rmse(selection, tmp_path, data)
    own = selection.model(torch.tensor(data.x)).detach()
    assert np.allclose(own, predict(tmp_path, data.x), rtol=0, atol=0.05)


def test_class_i_is_entry_i_and_names_of_classes_change_nothing(xy, single, tmp_path):
    x, codes = xy[0], np.digitize(xy[0][:, 0], [-0.3, 0.3])
    words = np.array(["low", "middle", "high"])[codes]
    numbered, named = fusedmlp.select((x, codes), **single), fusedmlp.select((x, words), **single)
    assert [one.errors for one in named.candidates] == [one.errors for one in numbered.candidates]
    assert numbered.report["classes"] == [0, 1, 2]
    assert named.report["classes"] == ["high", "low", "middle"]
    named.save(tmp_path)
    right = np.array(named.report["classes"])[predict(tmp_path, x).argmax(axis=1)] == words
    test = load_data((x, words)).split.test
    assert right[test].mean() == pytest.approx(named.report["choice"]["test"]["accuracy"])
    assert right.mean() > 0.95


def test_several_class_targets_share_one_model(xy, single, tmp_path):
    x = xy[0]
    y = np.c_[np.where(x[:, 0] > 0, "right", "left"), np.where(x[:, 1] > 0, "up", "down")]
    report = fusedmlp.select((x, y), **{**single, "params": 500}, out=tmp_path).report
    for target, (start, stop) in enumerate(report["data"]["target_outputs"]):
        best = predict(tmp_path, x)[:, start:stop].argmax(axis=1)
        assert (np.array(report["classes"][start:stop])[best] == y[:, target]).mean() > 0.95


def test_saving_never_overwrites_unasked_and_leaves_nothing_stale(xy, single, tmp_path):
    fusedmlp.select((xy[0] + 1e9, xy[1]), **single, out=tmp_path)
    (tmp_path / "mine.txt").write_text("keep")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert tmp_path / "scaling.json" in before
    other = fusedmlp.select(xy, **single)
    for attempt in (lambda: other.save(tmp_path), lambda: fusedmlp.select(xy, out=tmp_path)):
        with pytest.raises(InputError, match="--overwrite"):
            attempt()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    other.save(tmp_path, overwrite=True)
    assert {p.name for p in tmp_path.iterdir()} == {"mine.txt", *FILES}


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_save_that_fails_at_any_point_leaves_the_earlier_result(
    xy, brief, tmp_path, monkeypatch, step
):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    selection, real = fusedmlp.select(xy, **brief), getattr(os, step)
    for failing in range(3 if step == "fsync" else 6):
        calls = itertools.count()

        def full_disk(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*arguments)

        monkeypatch.setattr(os, step, full_disk)
        with pytest.raises(OSError, match=r"No space.*(json|safetensors)'"):
            selection.save(tmp_path, overwrite=True)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_a_kill_at_any_point_of_a_save_leaves_a_result_that_loads(xy, brief, tmp_path, monkeypatch):
    """A copy of the folder before each change is what a kill would leave there."""
    selection, copies = fusedmlp.select(xy, **brief), itertools.count()

    def kills(start):
        folder, left = shutil.copytree(start, tmp_path / str(next(copies))), []

        def watched(real):
            def change(*arguments):
                left.append(shutil.copytree(folder, tmp_path / str(next(copies))))
                real(*arguments)

            return change

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", watched(os.replace))
            patch.setattr(os, "unlink", watched(os.unlink))
            selection.save(folder, overwrite=True)
        assert sorted(os.listdir(folder)) == FILES
        return left

    old, new = (
        one.predict(xy[0] + [1e9, 0]).tobytes() for one in (fusedmlp.load(SAMPLE), selection)
    )
    once = kills(SAMPLE)
    between = [folder for folder in once if not (folder / "report.json").exists()]
    late = [folder for folder in once if (folder / ".report.json.old").exists()][-1]
    again = [*kills(between[-1]), *kills(late)]
    answers = {fusedmlp.load(one).predict(xy[0] + [1e9, 0]).tobytes() for one in [*once, *again]}
    assert answers == {old, new}
    for folder in between:
        with pytest.raises(InputError, match="--overwrite"):
            selection.save(folder)


@pytest.mark.parametrize(("rows", "limit", "breaks"), [(1, "1ms", True), (7, "6ms", False)])
def test_the_time_of_predict_is_reported_and_held_to_the_limit(xy, brief, rows, limit, breaks):
    days = pd.date_range("2020-01-01", periods=300, tz="Asia/Tokyo" if breaks else None)
    frame = pd.DataFrame({"a": xy[0][:, 0], "kind": list("abc") * 100, "day": days, "y": xy[1]})
    report = fusedmlp.select(frame, **{**brief, "params": 600}, rows=rows, max_latency=limit).report
    assert report["choice"]["predict_us"] == report["choice"]["predict_row_us"] == 5000
    assert ("limit of 1 ms: it takes 5 ms for 1 raw row" in str(report["notes"])) == breaks


def test_a_version_1_result_still_loads_and_no_field_has_gone(xy, brief):
    assert np.abs(predict(SAMPLE, xy[0] + [1e9, 0])[:, 0] - xy[1]).mean() < 0.1
    stored, current = (
        json.loads((SAMPLE / "report.json").read_text()),
        fusedmlp.select(xy, **brief).report,
    )
    assert stored.keys() <= current.keys()
    for part in ("settings", "data", "choice", "model", "probe"):
        assert stored[part].keys() <= current[part].keys()
