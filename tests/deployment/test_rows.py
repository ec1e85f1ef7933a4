"""Later rows are read as training read them, alone or in a file."""

import csv
import functools
import io
import json
import pickle
import warnings
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedmlp
from fusedmlp.data.loading import load_data
from fusedmlp.data.rows import RowEncoder
from fusedmlp.deployment.saved import Saved
from fusedmlp.errors import InputError
from tests.deployment.conftest import ZONE, visits

pytestmark = pytest.mark.filterwarnings("error::fusedmlp.deployment.saved.PredictionWarning")

ROWS = visits().drop(columns="y")[:6]
ROW = {**ROWS.iloc[0].to_dict(), "price": 12.5}

GAPS = st.sampled_from([None, np.nan, "", "NA"])
FLOATS = st.floats(-2000, 2000)
NUMBERS = FLOATS | st.integers(-5, 5) | FLOATS.map(str) | st.decimals(0, 9, places=2) | GAPS
TIMES = st.datetimes(datetime(2022, 1, 1), datetime(2025, 1, 1))
ZONED = TIMES.map(lambda one: one.replace(tzinfo=UTC).astimezone(ZoneInfo(ZONE)))
FORMS = st.sampled_from(["%d/%m/%Y %H:%M:%S", "%Y-%m-%d", "%Y-%m-%dT%H:%M:%S.%f"])
CELLS = {
    "t": NUMBERS,
    "T": NUMBERS,
    "price": NUMBERS,
    "shop": st.sampled_from(["007", 7, 7.0, "Köln", " KÖLN", "Ko\u0308ln", "Oslo"]) | GAPS,
    "day": st.builds(datetime.strftime, TIMES, FORMS) | TIMES | TIMES.map(datetime.date) | GAPS,
    "at": ZONED | ZONED.map(pd.Timestamp) | ZONED.map(datetime.isoformat) | GAPS,
    "wait": st.timedeltas(timedelta(0), timedelta(9)) | GAPS,
    "batch": st.sampled_from(["2024-01-01", pd.Timestamp("2024-01-02"), "2030-01-01"]),
}
loaded = functools.cache(fusedmlp.load)  # once for all examples


def heard(call, rows):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        return call(rows), [str(one.message) for one in said]


@settings(max_examples=60, phases=["generate"])  # shrinking would take minutes
@given(cells=st.tuples(*CELLS.values()))
def test_one_row_gives_what_a_file_gives_without_a_table(mixed, cells):
    saved, path = loaded(mixed), mixed.parent / "row.csv"
    row = dict(zip(CELLS, cells, strict=True))
    (frame := pd.DataFrame([row])).to_csv(path, index=False)
    _, x, doubts = saved.read(path)
    answer = saved.outputs(np.r_[x, x])[:1, 0]
    encode = RowEncoder(saved.encoder)
    for form in (row, [row], cells, np.array([cells], dtype=object), frame, frame.iloc[0]):
        own, said = encode(form)
        np.testing.assert_allclose(own, x, rtol=1e-14, atol=1e-14)
        assert said == doubts
    given, said = heard(saved.predict, row)
    assert said == doubts and given == pytest.approx(answer, rel=1e-4, abs=1e-4)


def test_predict_takes_the_quick_way_and_still_pickles(mixed, monkeypatch):
    saved = fusedmlp.load(mixed)
    right = saved.predict(pd.DataFrame([ROW]))
    monkeypatch.delattr(Saved, "read")
    assert saved.predict(ROW) == right == pickle.loads(pickle.dumps(saved)).predict(ROW)
    with torch.autocast("cpu"):
        assert saved.predict(ROW) == right


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"t": cell}, "'t', row 1") for cell in (np.inf, 10**400, "1_0", "10³", "3 days", [1])),
        ({"t": 1e140}, "overflows"),
        ({"price": "€5"}, "'€5'"),
        ({"day": "05/13/2023 00:00:00"}, "--dates"),
        ({"day": "2023-02-30"}, "date belongs"),
        ({"day": "now"}, "date belongs"),
    ],
)
def test_one_row_is_refused_as_a_file_would_be(mixed, change, message):
    with pytest.raises(InputError, match=message), warnings.catch_warnings(action="ignore"):
        fusedmlp.load(mixed).predict(ROW | change)


def test_a_column_does_not_stand_in_for_one_that_training_told_apart(mixed):
    with pytest.raises(InputError, match="no column 't'"):
        fusedmlp.load(mixed).predict(ROWS.drop(columns="t"))


def test_one_cell_does_not_change_how_the_others_are_read(mixed):
    saved, rows = fusedmlp.load(mixed), ROWS[:3]
    with pytest.raises(InputError, match=r"row 3 .*'05/13/2023'.*--dates"):
        saved.encode(rows.assign(day=["01/02/2023", "03/04/2023", "05/13/2023"]))
    with pytest.raises(InputError, match=r"'1\.234'.*--decimal"):
        saved.encode(rows.assign(price=["1.234", "2.345", "2,5"]))
    with pytest.raises(InputError, match=r"row 1 .*'€1'"):
        saved.encode(rows.assign(price=["€1", "$2", "$3"]))


@pytest.mark.parametrize("day", ["1/2/2023 0:00", "01/02/23", "01-02-2023", "1 Feb 2023"])
def test_a_resaved_date_keeps_the_order_of_training(mixed, day):
    saved = fusedmlp.load(mixed)
    right = saved.encode(ROW | {"day": "2023-02-01"})
    assert saved.encode(ROW | {"day": day}).equal(right)
    assert saved.encode(ROW | {"day": "02/01/2023"}, dates="mdy").equal(right)


def test_a_time_zone_on_one_side_only_is_warned_of(mixed):
    saved, local = fusedmlp.load(mixed), ROWS["at"].dt.tz_localize(None)
    partly = [*local[:2].astype(str), *ROWS["at"][2:].astype(str)][::-1]
    for rows, count in ((ROWS.assign(at=local), 6), (ROWS[::-1].assign(at=partly), 2)):
        with pytest.warns(UserWarning, match=f"'at' has no time zone in {count} rows.*{ZONE}"):
            assert saved.encode(rows).equal(saved.encode(ROWS.loc[rows.index]))
    with pytest.warns(UserWarning, match="'day' has a time zone in 1 row"):
        saved.encode(ROW | {"day": "2023-05-05T10:00+02:00"})


@pytest.mark.parametrize("wait", [ROWS["wait"], ROWS["wait"].dt.floor("D")])
def test_what_pandas_writes_reads_back(mixed, tmp_path, wait):
    saved, rows = fusedmlp.load(mixed), ROWS.assign(wait=wait)
    rows.to_csv(tmp_path / "rows.csv")
    rows.set_index(["at", "shop"]).to_parquet(tmp_path / "rows.parquet")
    for name in ("rows.csv", "rows.parquet"):
        assert saved.encode(tmp_path / name).equal(saved.encode(rows))


def test_a_row_of_totals_gets_no_answer(mixed, tmp_path):
    (path := tmp_path / "rows.csv").write_text(ROWS.to_csv() + "Total,1,2,3,,,,,\n")
    with pytest.warns(UserWarning, match="line 8: a row of totals"):
        assert len(fusedmlp.load(mixed).predict(path)) == 6


@pytest.mark.parametrize("last", ["Average,1,2", "very poor,,"])
def test_a_category_of_training_is_no_total_and_no_remark(single, tmp_path, last):
    grades = ["good", "Average", "very poor"] * 20
    frame = pd.DataFrame({"grade": grades, "a": [None, *range(59)], "b": [*range(59), None]})
    (path := tmp_path / "rows.csv").write_text(f"grade,a,b\ngood,3,4\ngood,5,6\n{last}\n")
    selection = fusedmlp.select(frame.assign(y=np.arange(60.0)), **single | {"params": 500})
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert len(selection.predict(path)) == 3
    assert len(load_data(frame, target="grade", test=path).split.test) == 3


@pytest.mark.parametrize("column", [ROWS["wait"], ROWS["at"], ROWS["at"].dt.tz_localize(None)])
def test_a_frame_of_one_row_and_one_type_is_read_as_a_longer_one(column):
    frame = pd.concat([column.dt.as_unit("ns")] * 4, ignore_index=True).to_frame()
    data = load_data(frame.assign(y=np.arange(24.0)))
    np.testing.assert_allclose(RowEncoder(data.encoder)(frame[:1])[0], data.x[:1], atol=1e-9)


def test_frames_of_any_storage_read_alike(mixed):
    saved = fusedmlp.load(mixed)
    arrow = ROWS.astype({"at": pd.ArrowDtype(pa.timestamp("us", ZONE))})
    for rows in (ROWS.astype({"shop": "string[python]"}), ROWS.convert_dtypes(), arrow):
        assert saved.encode(rows).equal(saved.encode(ROWS))
        torch.testing.assert_close(saved.encode(rows[:1]), saved.encode(ROWS)[:1])


def test_a_header_of_numbers_is_no_row_if_training_had_one(xy, single, tmp_path):
    selection = fusedmlp.select(pd.DataFrame(np.c_[xy], columns=["1", "2", "y"]), **single)
    (path := tmp_path / "rows.csv").write_text("2,1\n0.5,0.25\n")
    assert selection.predict(path) == selection.predict([0.25, 0.5])


def test_kept_cells_are_exact(cli, mixed, tmp_path):
    def kept(name, keep):
        return json.loads(cli("predict", mixed, tmp_path / name, "--keep", keep, "--json").out)[
            "kept"
        ]

    ids = [1234567890123456789, 1234567890123456801, None]
    right = {"id": [*map(str, ids[:2]), ""], "x": ["1.125", "0.1", ""], "s": [" a ", "NA", "007"]}
    table = pa.Table.from_pandas(ROWS[:3].assign(s=right["s"]).set_index("s"))
    table = table.append_column("id", pa.array(ids))
    for x in (pa.array([1.125, 0.1, None], "f4"), pa.array([Decimal("1.125"), None, None])):
        pyarrow.parquet.write_table(table.append_column("x", x), tmp_path / "a.parquet")
        assert kept("a.parquet", "id,s") == {"id": right["id"], "s": right["s"]}
        assert kept("a.parquet", "x")["x"][:2] == ["1.125", "0.1" if x[1].is_valid else ""]
    days = pa.array([date(2024, 1, 31), None, None])
    pyarrow.parquet.write_table(table.append_column("x", days), tmp_path / "a.parquet")
    assert kept("a.parquet", "x") == {"x": ["2024-01-31", "", ""]}
    ROWS[:3].assign(**right).to_csv(tmp_path / "a.csv")
    records = [
        ROW | {"id": i, "x": x, "s": s}
        for i, x, s in zip(ids, [1.125, 0.1, None], right["s"], strict=True)
    ]
    (tmp_path / "a.json").write_text(json.dumps(records, default=str))
    assert kept("a.csv", "id,x,s") == kept("a.json", "id,x,s") == right


def test_the_csv_stays_text_at_any_separator(cli, mixed, tmp_path):
    texts = ["=1", "a;=1+1;", 'a;"@b', "a\t+b", "a|-b", "a,=b", "a\r=b", "a\n =b", "\t=b"]
    rows = [ROW | {"first": text, "second": text} for text in [*texts, "a - b; c", "-5"]]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows, default=str))
    text = cli("predict", mixed, path, "--keep", "first,second").out
    for separator in ",;\t|":
        *table, _ = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        starts = {
            cell.strip()[:1] for row in table for cell in row[: 2 if separator == "," else None]
        }
        assert not starts & set("=+-@")
    firsts = [row[0].replace("'", "") for row in csv.reader(io.StringIO(text, newline=""))]
    assert firsts[1:-2] == texts and "\na - b; c,a - b; c," in text and "\n-5,-5," in text


@pytest.mark.parametrize("name", ["model.safetensors", "scaling.json", "error-against-latency.png"])
def test_no_output_replaces_a_part_of_a_result(cli, mixed, tmp_path, name):
    ROWS.to_csv(rows := tmp_path / "rows.csv")
    (other := tmp_path / "other").mkdir()
    (other / "report.json").write_bytes((mixed / "report.json").read_bytes())
    (link := tmp_path / "link").symlink_to(mixed)
    for command in (("predict", mixed, rows), ("export", mixed)):
        for folder in (mixed, other, link):
            assert "part of a saved" in cli(*command, "--out", folder / name, "--overwrite").err
    assert cli("predict", mixed, rows, "--out", tmp_path / name).status == 0
