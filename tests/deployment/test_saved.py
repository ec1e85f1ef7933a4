"""From a saved folder to answers for raw rows: load, predict and export."""

import csv
import io
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fusedmlp
from fusedmlp.deployment import exporting
from fusedmlp.errors import InputError
from fusedmlp.selection.scoring import costs
from tests.deployment.conftest import visits

pytestmark = pytest.mark.filterwarnings("error::fusedmlp.deployment.saved.PredictionWarning")

SAMPLES = Path(__file__).parents[1] / "selection" / "samples"
RELEASED = SAMPLES / "result-v1"
FORMULA = "=SUM(A1)"
_trained = {}


def orders(rows, seed):
    """The label depends on a category, a date and a gap."""
    random = np.random.default_rng(seed)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 100, rows) * 7, "D")
    frame = pd.DataFrame(
        {
            "id": [f"@order {seed}-{n}" for n in range(rows)],
            "shop": random.choice(["007", "Köln", "NA"], rows),
            "day": days.strftime("%d/%m/%Y"),
            "size": np.where(random.random(rows) < 0.2, np.nan, random.random(rows).round(4)),
        }
    )
    late = np.where(days.year > 2024, "late", "early")
    label = np.where(frame["size"].isna(), FORMULA, np.where(frame["shop"] == "007", "spy", late))
    return frame.assign(label=label)


NEW = orders(60, seed=1)


@pytest.fixture
def folder(tmp_path):
    if not _trained:
        options = {"params": 230, "depths": [1], "steps": 200, "seeds": 1, "device": "cpu"}
        _trained["orders"] = fusedmlp.select(orders(400, seed=0), **options)
    _trained["orders"].save(tmp_path / "result")
    return tmp_path / "result"


def test_unseen_raw_rows_in_any_form_get_their_labels(folder, tmp_path):
    saved, inputs = fusedmlp.load(folder), NEW.drop(columns="label")
    labels = saved.predict(NEW)
    assert (labels == NEW["label"]).mean() > 0.9
    assert saved.report["choice"]["sizes"][0] == saved.encode(NEW).shape[1] == 8
    inputs.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    forms = [
        *(tmp_path / "a.csv", inputs.to_dict("records"), inputs.to_dict("list")),
        *(inputs.to_numpy(), inputs.drop(columns="id").to_numpy().tolist()),
        inputs.assign(day=pd.to_datetime(inputs["day"], dayfirst=True)),
        inputs.replace({"shop": {"007": 7, "NA": None}}),  # as pandas would read them
    ]
    for rows in forms:
        assert np.array_equal(saved.predict(rows), labels)
    for row in (inputs.iloc[0], inputs.iloc[0].to_dict(), inputs.iloc[0].tolist()):
        assert saved.predict(row).tolist() == [labels[0]]
    assert np.array_equal(_trained["orders"].predict(NEW), labels)
    assert saved.predict(NEW[:0]).shape == (0,)


def test_a_doubtful_date_is_read_as_in_training(folder):
    saved, row = fusedmlp.load(folder), {"shop": "NA", "size": 0.5}
    assert saved.encode({**row, "day": "02/12/2024"}).equal(
        saved.encode({**row, "day": "2024-12-02"})
    )


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"shop": "Oslo"}, "'shop' has values that training never saw, in 60 rows: 'Oslo'"),
        ({"size": 250}, r"'size' is far outside the training range \(0.0\d+ to 0.9\d+\)"),
        ({"day": "2031-05-01"}, r"\(2024-01-01 to 2025-11-24\) in 60 rows, such as 2031-05-01"),
        ({"day": None}, "'day' is missing in 60 rows, but never was in training"),
    ],
)
def test_rows_unlike_those_in_training_get_a_warning(folder, change, warning):
    with pytest.warns(UserWarning, match=warning):
        assert len(fusedmlp.load(folder).predict(NEW.assign(**change))) == 60


def test_all_that_is_wrong_with_the_rows_comes_in_one_message(folder):
    with pytest.raises(InputError, match=r"2 problems.*'big'.*no column 'shop'"):
        fusedmlp.load(folder).predict(NEW.drop(columns="shop").assign(size="big"))
    with pytest.raises(InputError, match="2 columns without names, and the model takes 3"):
        fusedmlp.load(folder).predict(np.ones((5, 2)))


def test_columns_without_names_keep_their_meaning_when_the_target_is_gone(xy, single, tmp_path):
    np.savetxt(tmp_path / "all.txt", np.c_[xy[1], xy[0]])
    np.savetxt(tmp_path / "inputs.txt", xy[0])
    selection = fusedmlp.select(tmp_path / "all.txt", target=1, **single)
    for name in ("all.txt", "inputs.txt"):
        with pytest.warns(UserWarning, match="no header"):
            assert np.abs(selection.predict(tmp_path / name) - xy[1]).mean() < 0.1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_tables_own_columns_as_inputs_name_the_option_that_takes_them(xy, single):
    frame = pd.DataFrame({"a": xy[0][:, 0], "b": xy[0][:, 1], "order_id": range(len(xy[1]))})
    x, table = torch.tensor(frame.to_numpy("f4")), frame.assign(y=xy[1])
    model = fusedmlp.select(table, **single).model
    copies = pickle.loads(pickle.dumps(model)), torch.jit.script(model), fusedmlp.freeze(model)
    for one in (model, *copies):
        with pytest.raises(Exception, match=r"width of 3, .* 2 inputs \('a', 'b'\).*as_numbers"):
            one(x)
        torch.testing.assert_close(one(x[:, :2]), model(input=x[:, :2]))
    assert fusedmlp.explain(model, x[:, :2], gpu="sm_90").fused_layers == 3
    assert fusedmlp.select(table, **single, as_numbers=True).model(x).shape == (len(x), 1)
    with pytest.raises(InputError, match="width of 1"):  # its scaling would broadcast that
        fusedmlp.load(RELEASED).model(x[:, :1])


@pytest.mark.exhaustive
def test_one_row_is_answered_without_the_search_the_file_readers_or_triton():
    program = (
        f"import sys, fusedmlp; fusedmlp.load({str(RELEASED)!r}).predict([1e9, 0]); "
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "fusedmlp.data.rows" in loaded
    assert not loaded & {"fusedmlp.selection", "fusedmlp.data.reading", "sklearn", "triton"}


def test_a_released_folder_loads_predicts_and_pickles(xy):
    saved = fusedmlp.load(RELEASED)
    values = saved.predict(pd.DataFrame({"x1": xy[0][:, 1], "x0": xy[0][:, 0] + 1e9}))
    assert np.abs(values - xy[1]).mean() < 0.1
    x = saved.encode([1e9, 0])
    assert pickle.loads(pickle.dumps(saved.model))(x).equal(saved.model(x))
    with pytest.raises(InputError, match="'x0' has missing values"):
        saved.predict([np.nan, 0])


def test_a_released_folder_with_an_encoding_and_released_pickles_give_their_answers(tmp_path):
    folder = SAMPLES / "result-v2"
    rows, right = (
        pd.read_parquet(folder / "rows.parquet"),
        json.loads((folder / "answers.json").read_text()),
    )
    rows.to_csv(tmp_path / "rows.csv")
    for saved in (fusedmlp.load(folder), pickle.loads((folder / "selection.pickle").read_bytes())):
        for form in (rows, tmp_path / "rows.csv"):
            assert saved.predict(form) == pytest.approx(right, abs=1e-5)
        assert saved.predict(rows.iloc[0].to_dict()) == pytest.approx(right[:1], abs=1e-5)
    first = pickle.loads((SAMPLES / "selection-v1.pickle").read_bytes())
    assert first.predict([0, 0.5]) == pytest.approx([0.502012], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda old: old[:-8] + bytes(8), "model.safetensors .* damaged"),
        ("encoding.json", lambda old: old.replace(b"007", b"008"), "encoding.json .* damaged"),
        ("report.json", lambda old: old[:99], "report.json .* damaged"),
        ("report.json", lambda old: old.replace(b'"sizes"', b'"size"'), "damaged"),
        ("report.json", lambda old: old.replace(b'version": 1', b'version": 9'), "newer release"),
    ],
)
def test_a_damaged_folder_is_refused(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        fusedmlp.load(folder)


def test_the_command_writes_text_that_a_spreadsheet_will_not_run(cli, folder, tmp_path):
    NEW.to_csv(rows := tmp_path / "new.csv", index=False)
    labels, out = fusedmlp.load(folder).predict(NEW).tolist(), tmp_path / "out.csv"
    assert FORMULA in labels
    assert json.loads(cli("predict", folder, rows, "--json").out)["predictions"] == labels
    arguments = ("predict", folder, rows, "--keep", "id,label", "--probabilities")
    assert cli(*arguments, "--out", out).status == 0
    text = cli(*arguments).out
    assert out.read_text("utf-8-sig") == text
    header, *body = csv.reader(io.StringIO(text))
    assert header[:4] == ["id", "label", "predicted label", f"P(label={FORMULA})"]
    assert [row[2] for row in body] == [label.replace("=", "'=") for label in labels]
    assert body[0][0] == "'@order 1-0" and sum(map(float, body[0][3:])) == pytest.approx(1)
    assert "--overwrite" in cli(*arguments, "--out", out).err
    assert "itself" in cli(*arguments, "--out", rows, "--overwrite").err
    assert "give the folder" in cli("predict", tmp_path, rows).err


@pytest.mark.exhaustive
def test_a_torch_export_file_gives_the_models_outputs(cli, folder):
    result = cli("export", folder, "--format", "pt2", "--json")
    saved, program = fusedmlp.load(folder), torch.export.load(json.loads(result.out)["file"])
    torch.testing.assert_close(program.module()(saved.encode(NEW)), saved.model(saved.encode(NEW)))
    assert "--overwrite" in cli("export", folder, "--format", "pt2").err


def test_an_export_that_disagrees_is_not_written(cli, folder, monkeypatch):
    model = fusedmlp.load(folder).model
    monkeypatch.setattr(exporting, "_program_bytes", lambda *_: b"")
    monkeypatch.setattr(exporting, "_program_function", lambda _: lambda x: model(x) * 1.0001)
    assert "differs from the model" in cli("export", folder, "--format", "pt2").err
    assert not (folder / "model.pt2").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["released", "float32", "float16", "bfloat16"])
def test_an_onnx_file_gives_the_models_answers(cli, xy, single, tmp_path, dtype, runtime):
    x = xy[0] + [1e9 * (dtype == "released"), 0]
    if dtype == "released":
        shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    else:
        fusedmlp.select(xy, **single, dtype=dtype, out=tmp_path)
    described = json.loads(cli("export", tmp_path, "--json").out)
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {"inputs": x.astype(described["dtype"])})
    precision = {"float16": 5e-3, "bfloat16": 4e-2}.get(dtype, 1e-5)
    assert y[:, 0] == pytest.approx(fusedmlp.load(tmp_path).predict(x), abs=precision)
    assert json.loads(session.get_modelmeta().custom_metadata_map["outputs.json"]) == ["y"]
    file = pytest.importorskip("onnx").load(tmp_path / "model.onnx")
    assert (file.ir_version, file.opset_import[0].version) == (4, 9)
    given = raw_answers(cli, runtime, tmp_path, {"x0": x[:, 0], "x1": np.r_[x[:-1, 1], np.nan]})[
        "y"
    ]
    assert given[:-1] == pytest.approx(y[:-1, 0], abs=precision)
    assert np.isnan(given[-1]) == (dtype == "released")  # which has nothing to fill a gap with


def raw_answers(cli, runtime, folder, feed):
    described = json.loads(cli("export", folder, "--raw", "--overwrite", "--json").out)
    assert described["inputs"] == list(feed)
    session = runtime.InferenceSession(described["file"], providers=["CPUExecutionProvider"])
    return dict(zip(described["outputs"], session.run(None, feed), strict=True))


def seconds(times):
    return (
        pd.to_datetime(times, dayfirst=True, utc=True) - pd.Timestamp(0, tz="UTC")
    ).dt.total_seconds()


@pytest.mark.exhaustive
def test_a_raw_export_gives_the_labels_and_values_of_predict(cli, runtime, folder, mixed):
    feed = {"shop": NEW["shop"], "day": seconds(NEW["day"]), "size": NEW["size"]}
    given = raw_answers(cli, runtime, folder, {name: one.to_numpy() for name, one in feed.items()})
    assert list(given) == ["label", "P(label)"] and given["P(label)"].sum(1) == pytest.approx(1)
    assert given["label"].tolist() == fusedmlp.load(folder).predict(NEW).tolist()

    rows = visits().drop(columns="y")
    feed = rows.assign(
        price=rows["price"].str[1:].astype(float),
        day=seconds(rows["day"]),
        at=seconds(rows["at"]),
        wait=rows["wait"].dt.total_seconds(),
        batch=list(map(str, rows["batch"])),
    )
    given = raw_answers(cli, runtime, mixed, {name: one.to_numpy() for name, one in feed.items()})
    assert given["y"] == pytest.approx(fusedmlp.load(mixed).predict(rows), abs=1e-5)


@pytest.mark.exhaustive
def test_a_raw_export_takes_any_names_and_several_targets(cli, runtime, xy, single, tmp_path):
    rows = pd.DataFrame(xy[0], columns=["inputs", "_0"])
    labels = {"outputs": xy[1] > 0, "n": 7 * (xy[0][:, 0] > 0)}
    options = {**single, "params": 500, "target": list(labels), "out": tmp_path}
    right = fusedmlp.select(rows.assign(**labels), **options).predict(rows)
    given = raw_answers(
        cli, runtime, tmp_path, {name: one.to_numpy() for name, one in rows.items()}
    )
    assert [given[name].tolist() for name in labels] == right.T.tolist()
    assert given["outputs"].dtype == bool and given["n"].dtype == np.int64


@pytest.mark.exhaustive
def test_a_raw_export_that_encodes_wrongly_is_not_written(cli, folder, monkeypatch, runtime):
    monkeypatch.setattr("fusedmlp.deployment.raw_graph.DAYS", {"year": 365.0, "week": 7})
    assert "differs from the model" in cli("export", folder, "--raw").err
    assert "--format onnx" in cli("export", folder, "--raw", "--format", "pt2").err
    assert not list(folder.glob("model.[op]*"))


@pytest.mark.exhaustive
def test_runtime_onnx_times_onnx_runtime(xy, single, measured, monkeypatch, runtime):
    shapes, run = set(), runtime.InferenceSession.run

    def watched(self, names, feed):
        shapes.add(feed["inputs"].shape)
        return run(self, names, feed)

    monkeypatch.setattr(runtime.InferenceSession, "run", watched)
    monkeypatch.setattr(costs, "DEFAULT_SECONDS", 0.01)
    assert fusedmlp.select(xy, **single, runtime="onnx", rows=1).choice.path == "onnxruntime"
    assert shapes == {(1, 2)} and not measured


@pytest.mark.parametrize("line", [2, 4])
def test_a_line_without_an_answer_is_named(folder, tmp_path, line):
    lines = NEW[:5].to_csv(index=False).splitlines()
    lines[line - 1] = ",,,,"
    (tmp_path / "new.csv").write_text("\n".join(lines))
    with pytest.warns(UserWarning, match=f"Line {line} starts no row"):
        assert len(fusedmlp.load(folder).predict(tmp_path / "new.csv")) == 4


def test_a_target_of_booleans_is_predicted_as_booleans(xy, single):
    x, y = xy[0], xy[1] > 0
    labels = fusedmlp.select((x, y), **{**single, "params": 460}).predict(x)
    assert labels.dtype == bool and (labels == y).mean() > 0.9


def test_a_carriage_return_in_a_cell_starts_no_row(cli, folder, tmp_path):
    NEW[:1].assign(id="a\r=1+1").to_json(rows := tmp_path / "new.json", orient="records")
    assert cli("predict", folder, rows, "--keep", "id", "--out", tmp_path / "out.csv").status == 0
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == ["a\r'=1+1"]
