"""Data as people save it gives the clean file's result, or a message that names the cause."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sys
import tracemalloc
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedmlp.data import table
from fusedmlp.data.loading import load_data
from fusedmlp.data.reading import formats, layout, sources
from fusedmlp.errors import InputError

VALUES = np.random.default_rng(0).normal(size=(40, 3)) * [1, 1000, 1]
FRAME = pd.DataFrame(VALUES, columns=["a", "air pressure", "y"])
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")
LINES = CLEAN.splitlines()


def with_cell(text, row=4, column=1):
    lines = [line.split(",") for line in LINES]
    lines[row][column] = text
    return "\n".join(map(",".join, lines))


def with_labels(labels):
    return FRAME.assign(y=[labels[row % len(labels)] for row in range(40)]).to_csv(index=False)


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return file.getvalue()


RECORDS = FRAME.to_dict("records")
SPACED = CLEAN.replace("air pressure", '"air pressure"').replace(",", "   ")
SAME = {
    "spaces": SPACED,
    "spaces and decimal commas": SPACED.replace(".", ","),
    "tabs, one doubled": CLEAN.replace(",", "\t").replace("\t-", "\t\t-", 1),
    "gzip": gzip.compress(GERMAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip from macOS": zipped(**{"a/data.csv": CLEAN, "__MACOSX/a/._data.csv": "x"}),
    "JSON": json.dumps(RECORDS, indent=1),
    "JSON in an object": json.dumps({"count": 40, "rows": RECORDS}),
    "JSON lines": "\n".join(map(json.dumps, RECORDS)),
    "two files joined": "\n".join([*LINES[:20], LINES[0], *LINES[20:]]),
    "footer": f"{CLEAN}\nSource: wind tunnel\n",
    "totals": f"{FRAME.to_csv()}Total,1,2,3\nAverage,1,2,3",
    "totals without a label": CLEAN + ",".join(map(str, VALUES.sum(axis=0))),
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "Windows-1252": f"Größe\n{GERMAN}".encode("cp1252"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "title": f"Wind tunnel, run 4\n\n{CLEAN}",
    "title as wide as the data": f"Wind tunnel, run 4, second try\n{CLEAN}",
    "title padded by a spreadsheet": f"Wind tunnel;;\nYear;2024;\n;;\n{GERMAN}",
    "title with a stray quote": f'Pipe 5" wide\n{CLEAN}',
    "separator line": f"sep=;\n{GERMAN}",
    "blank rows": "\n".join(["", *LINES[:1], "", *LINES[1:9], ",,", "  ", *LINES[9:], "", ""]),
    "spaces and capitals": CLEAN.replace("a,air pressure,y", " A , Air Pressure , Y "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "separator at each line's end": CLEAN.replace("\n", ",\n"),
    "separator at the end of data lines": "\n".join([LINES[0], *(f"{s}," for s in LINES[1:])]),
    "typographic minus": CLEAN.replace(",-", ",−"),
    "index": FRAME.to_csv(),
    "shuffled index": FRAME.set_axis(range(40, 0, -1)).to_csv(),
    "index saved twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "code fence": f"```csv\n{CLEAN}```\n",
    "named index": FRAME.to_csv(index_label="ID"),
    "R's row names": FRAME.to_csv(index_label=False),
    "all at once": ("Title\n\n" + FRAME.to_csv(sep=";", decimal=","))
    .replace("\n", "\r\n")
    .encode("utf-16"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_form_of_the_file_gives_the_same_numbers(load, form):
    data = load(SAME[form], target="y")
    assert np.array_equal(np.c_[data.x, data.y], VALUES)
    assert [name.lower() for name in data.input_names] == ["a", "air pressure"]


def test_what_is_left_out_is_said(load):
    notes = " ".join(load(f"Title\n{FRAME.to_csv()}").notes)
    assert "above line 2" in notes and "column 1: an index" in notes


def test_a_column_that_counts_up_is_an_input_unless_its_name_says_index(load):
    assert load(FRAME.to_csv(index_label="t")).input_names[0] == "t"


def test_a_workbook_is_read_from_the_sheet_that_has_the_target(tmp_path, monkeypatch):
    pytest.importorskip("openpyxl")
    frame = FRAME.round(3).assign(a=1.125, day=pd.date_range("2024-01-30", periods=40))
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        FRAME[["a", "air pressure"]].to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Runs", startrow=2, startcol=1, index=False)
    data = load_data(path)
    assert np.array_equal(data.x, load_data(frame).x) and "sheet 'Runs'" in data.notes[0]
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"fusedmlp\[excel\]"):
        load_data(path)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("words", [("Å", "µg/m³"), ("£5", "½"), ("año", "é")])
def test_text_that_is_no_prose_keeps_its_letters(load, encoding, words):
    assert load(with_labels(words).encode(encoding)).classes == (words,)


def test_another_encoding_can_be_named(load):
    content = with_labels(["да", "нет"]).encode("cp1251")
    assert "pass --encoding" in load(content).notes[0]
    assert load(content, encoding="cp1251").classes == (("да", "нет"),)


def test_a_ditto_mark_cannot_swallow_rows_but_a_cell_may_have_lines(load):
    dittos = "".join(f"{n / 2},{chr(34) if n in (10, 50) else 'ok'},{n}.5\n" for n in range(99))
    with pytest.raises(InputError, match="quote on line 12"):
        load(f"a,note,y\n{dittos}", ignore="note")
    addresses = FRAME.assign(a=[f"{n}, High St\nYork, UK" for n in range(40)])
    assert np.array_equal(load(addresses.to_csv(index=False)).y[:, 0], VALUES[:, 2])


def test_average_as_a_category_is_no_row_of_totals(load):
    assert len(load(FRAME.assign(a=["good", "average"] * 20).to_csv(index=False)).x) == 40


@pytest.mark.parametrize("names", ["a,b,c %,d %,y %", "a,b,c,d,y", "a,y %", "a,y"])
@pytest.mark.parametrize("total", [True, False])
def test_percentages_do_not_hide_a_row_of_totals(load, names, total):
    counts = np.random.default_rng(0).integers(1000, 9000, (40, 2))
    counts = np.r_[counts, [counts.sum(axis=0) if total else [5000, 5000]]]
    shares = (100 * counts[:, :1] / counts.sum(axis=1, keepdims=True)).round(1)
    if names == "a,y":  # each row's share of the whole
        shares = (100 * counts[:, :1] / counts[:40, 0].sum()).round(1)
    values = (
        np.c_[counts, shares, 100 - shares, shares / 2]
        if "b" in names
        else np.c_[counts[:, 0], shares]
    )
    text = pd.DataFrame(values, columns=names.split(",")).to_csv(index=False)
    assert len(load(text, target="a").x) == 41 - total


def test_a_small_file_that_stands_for_a_vast_table_is_refused_early(load, tmp_path):
    def refuse(content, message):
        with pytest.raises(InputError, match=message):
            load(content)

    nested = json.dumps([{"y": n, "tags": {f"t{n}": 1}} for n in range(12_000)])
    keyed = json.dumps({f"c{n}": {f"{n}-{m}": 1 for m in range(2)} for n in range(8_000)})
    for text in (nested, keyed):
        assert peak_of(lambda: refuse(text, "past the limit")) < 3 * 10**7  # noqa: B023
    refuse(json.dumps([{"a" * 1000: {"b": 1}}]), "nested name")
    texts = pa.DictionaryArray.from_arrays(np.zeros(30_000, "i4"), ["a" * 10**5])
    for column in (texts, pa.ListArray.from_arrays([0, len(texts)], texts)):
        pyarrow.parquet.write_table(
            pa.table({"a": column}), file := io.BytesIO(), store_schema=False
        )
        refuse(file.getvalue(), "more than 2.* GB of text")
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<U100000", "fortran_order": False, "shape": (30_000,)}
    )
    refuse(zipped(**{"x.npy": file.getvalue()}), "GB of text")


@pytest.mark.parametrize("coding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_text_is_read_and_sized_in_any_coding(load, monkeypatch, coding):
    table = pa.Table.from_pandas(FRAME.assign(s=["u" * 999, "v"] * 20))
    options = {"use_dictionary": False, "column_encoding": {"s": coding}, "row_group_size": 16}
    pyarrow.parquet.write_table(table, file := io.BytesIO(), **options)
    sizes = []
    monkeypatch.setattr(formats, "check_bytes", lambda source, size: sizes.append(size))
    assert load(file.getvalue()).x[:2, -1].tolist() == [0, 1]
    assert 20_000 <= sizes[-1] < 21_000


def test_a_workbook_is_sized_by_every_use_of_a_shared_text(load, monkeypatch):
    pytest.importorskip("openpyxl")
    FRAME.assign(s="u" * 1000).to_excel(file := io.BytesIO())
    monkeypatch.setattr(formats, "check_bytes", partial(formats.check_bytes, most=30_000))
    with pytest.raises(InputError, match="holds more than"):
        load(file.getvalue())


def test_all_problems_come_in_one_message(load):
    lines = [line.split(",") for line in LINES]
    lines[3][0], lines[5][1], lines[7][2] = "oops", "inf", "1,2"
    with pytest.raises(InputError, match=r"3 problems.*line 8.*'oops'.*infinite"):
        load("\n".join(map(",".join, lines)))


def test_spaces_part_the_cells_though_a_tab_stands_before_the_last(load):
    rows = "".join(f'{n}.5   8   3504.\t"ford {n} torino"\n' for n in range(40))
    assert load(rows, target=1).x[0].tolist() == [8, 3504]


def test_a_short_line_is_named(load):
    assert "missing on line 42" in load(CLEAN + "1,2").notes[0]
    with pytest.raises(InputError, match=r"fewer cells .* line 42"):
        load(SPACED + "1 2")


def peak_of(action):
    """Of Python's and NumPy's memory."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_blank_and_short_lines_take_no_room(load):
    wide = pd.DataFrame(np.eye(200, 100, dtype=int)).to_csv(index=False)
    assert peak_of(lambda: load(wide + "\n" * 30_000, target="0")) < 6 * 10**6  # as cells: 24 MB
    with pytest.raises(InputError, match="most lines"):
        load(wide + "1\n" * 5_000, target="0")


@pytest.mark.parametrize("packed", [gzip.compress(b"1," * 10**6), zipped(a="1," * 10**6)], ids=len)
def test_a_file_that_unpacks_out_of_proportion_is_refused(load, monkeypatch, packed):
    monkeypatch.setattr(sources, "_ALWAYS_UNPACKED", 1000)
    with pytest.raises(InputError, match="unpack it first"):
        load(packed)


def test_thousands_separators(load):
    rows = "".join(f"1.{row:03},5;{row},25\n" for row in range(40))
    assert load(f"a;y\n{rows}").x[7, 0] == 1007.5


def test_a_comma_that_could_be_either_is_not_guessed(load):
    with pytest.raises(InputError, match="whether the comma of '1,234'"):
        load("a\ty\n" + "1,234\t5\n" * 40)


def test_numbers_as_names_and_no_names(load):
    numbered = pd.DataFrame(VALUES[:, :2]).assign(target=VALUES[:, 2])
    assert np.array_equal(load(numbered.to_csv(index=False)).x, VALUES[:, :2])
    assert np.array_equal(load(pd.DataFrame(VALUES).to_csv(), target=2).x, VALUES[:, :2])
    assert np.array_equal(load("\n".join(LINES[1:]), target="3").x, VALUES[:, :2])


def test_binary_formats_and_python_objects(tmp_path):
    x, y = VALUES[:, :2], VALUES[:, 2]
    FRAME.set_axis(range(100, 140)).to_parquet(tmp_path / "data.parquet")
    np.savez_compressed(tmp_path / "data.npz", x=x.astype(">f8"), y=y)
    sources = [
        *(tmp_path / "data.parquet", str(tmp_path / "data.npz"), FRAME, (x, y), {"x": x, "y": y}),
        (torch.tensor(x, requires_grad=True), y.tolist()),
        (FRAME[["a", "air pressure"]], FRAME["y"].set_axis(range(40, 0, -1))),
    ]
    for source in sources:
        data = load_data(source)
        assert np.array_equal(np.c_[data.x, data.y], VALUES)


@pytest.mark.parametrize(
    ("cell", "cause"), [("-inf", "infinite"), ("1e200", "large"), ("x", "text")]
)
@pytest.mark.parametrize(("column", "name"), [(1, "air pressure"), (2, "y")])
def test_a_bad_cell_is_named_and_can_be_dropped(load, cell, cause, column, name):
    text = "Title\n\n" + with_cell(cell, column=column)
    expected = rf"column '{name}', row 4 \(line 7\).*{cause}.*--drop-bad-rows"
    with pytest.raises(InputError, match=expected):
        load(text)
    data = load(text, drop_bad_rows=True)
    assert np.array_equal(np.c_[data.x, data.y], np.delete(VALUES, 3, axis=0))
    assert "Dropped 1 of 40 rows" in data.notes[1]


def test_a_bad_first_row_is_not_taken_for_the_header(load):
    with pytest.raises(InputError, match=r"'a', row 1 \(line 2\)"):
        load(with_cell("oops", row=1, column=0))


@pytest.mark.exhaustive
def test_a_bad_cell_far_down_a_file_with_decimal_commas(load):
    rows = ["0,5;1,25"] * (layout._CHUNK_CELLS // 2 + 1000)  # past the first chunk
    rows[-2] = "oops;1,25"
    data = load("a;y\n" + "\n".join(rows), drop_bad_rows=True)
    assert len(data.x) == len(rows) - 1 and (data.x == 0.5).all()


@pytest.mark.parametrize(
    "labels",
    [["cat", "dog"], ["NA", "None", "EU"], ["007", "07"], ["False", "True"], ["$x^$", "[red]"]],
)
def test_labels_stay_text(load, labels):
    data = load(with_labels(labels))
    assert data.classes == (tuple(labels),)
    assert data.y[:, 0].tolist() == [row % len(labels) for row in range(40)]


def test_the_task_follows_the_target_unless_it_is_given(load):
    assert load(with_labels([3.0, 1.0])).classes == ((3, 1),)
    assert load(with_labels([3, 1]), task="regression").task == "regression"
    assert load(with_labels(range(40))).task == "regression"
    assert load(with_labels(["1", "2", "3+"]), task="classification").classes == (("1", "2", "3+"),)


def test_labels_that_look_alike_are_pointed_out(load):
    assert "look alike: 'cat', 'Cat'" in load(with_labels(["cat", "Cat", "dog"])).notes[1]


def test_several_targets(load):
    assert load(CLEAN, target="a, Y").target_names == load(CLEAN, target=["a", "y"]).target_names
    assert load(CLEAN, target="a,y").input_names == ("air pressure",)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target": "z"}, "'z' is not a column.*'a', 'air pressure', 'y'"),
        (CLEAN.replace(",y", ",z"), {}, "--target; its columns are 'a', 'air pressure', 'z'"),
        (CLEAN.replace("a,", "y,", 1), {"target": "y"}, "matches columns 1 and 3"),
        (CLEAN, {"ignore": "a,air_pressure"}, "no column is left"),
        ("", {}, "is empty"),
        (LINES[0], {}, "no rows"),
        ("\n".join(LINES[:9]), {}, "8 usable rows"),
        ("1\n2\n3\n", {}, "at least two columns"),
        (with_cell("1,2", row=1), {}, "more cells .* on line 2"),
        (with_cell("1,2,3,4", row=1), {}, "more cells .* on line 2"),
        (with_cell("1,2,3", row=30), {}, "more cells .* on line 31"),
        (with_cell('"1', row=30), {}, "quote on line 31"),
        (with_labels(["cat"]), {}, "only one class"),
        (with_labels([f"id{row}" for row in range(40)]), {}, "too many for classes"),
        (with_labels(["cat", "dog"]), {"target": "a,y"}, "'y' holds labels and 'a'"),
        (zipped(a=CLEAN, b=CLEAN), {}, "holds 'a', 'b'"),
        (gzip.compress(CLEAN.encode())[:-20], {}, "not a readable compressed"),
        ('[{"a": 1},]', {}, "not valid JSON"),
        (CLEAN, {"encoding": "klingon"}, "no text encoding"),
        (b"PAR1\x15 cut short", {}, "not a readable Parquet"),
        (b"PK\x03\x04 cut short", {}, "not a readable .npz"),
        (bytes(range(128)), {}, "NUL bytes"),
        (bytes(range(256)), {}, "not UTF-8 text; pass --encoding"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_unusable_files(load, content, options, message):
    with pytest.raises(InputError, match=message):
        load(content, **options)


class Touch:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path, load):
    marker = tmp_path / "unpickled"
    np.savez(tmp_path / "objects.npz", x=np.array([Touch(marker)] * 40), y=VALUES[:, 2])
    with pytest.raises(InputError, match="pickled objects"):
        load_data(tmp_path / "objects.npz")
    with pytest.raises(InputError, match="a pickle"):
        load(pickle.dumps(Touch(marker)), name="renamed.npz")
    assert not marker.exists()


def test_faulty_arrays(tmp_path):
    np.savez(tmp_path / "other.npz", features=VALUES)
    with pytest.raises(InputError, match="no array 'x': it holds 'features'"):
        load_data(tmp_path / "other.npz")
    with pytest.raises(InputError, match="x has 40 rows and y has 39"):
        load_data((VALUES, VALUES[1:, 0]))
    with pytest.raises(InputError, match=r"'x1', row 3 \(index 2\).*infinite"):
        load_data((np.where(VALUES[2, 1] == VALUES, np.inf, VALUES), VALUES[:, 0]))
    with pytest.raises(InputError, match="real numbers"):
        load_data((VALUES.astype(complex), VALUES[:, 0]))


def test_the_size_limit_holds_for_every_format(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_VALUES", 100)
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", x=VALUES[:, :2], y=VALUES[:, 2])
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"limit of 100 values.*at most 33 rows"):
            load_data(path)


@pytest.mark.exhaustive
def test_memory_stays_within_a_small_multiple_of_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_CHUNK_CELLS", layout._CHUNK_CELLS // 10)  # as in a tenfold file
    rows, columns = 10_000, 10
    path = tmp_path / "large.csv"
    line = ";".join(["0,123456"] * columns)
    path.write_text(";".join([*"abcdefghi", "y"]) + f"\n{line}" * rows)
    assert peak_of(lambda: load_data(path)) < 8 * rows * columns * 8


@settings(max_examples=25)
@given(
    cells=st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=12),
    columns=st.integers(2, 5),
    style=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ",")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    index=st.booleans(),
    title=st.sampled_from(["", "Results\n", "Run 3; by A, B\n\n"]),
)
def test_whatever_pandas_writes_reads_back(load, cells, columns, style, encoding, index, title):
    values = np.resize([*cells, 0.5], (25, columns))
    frame = pd.DataFrame(values, columns=[*"abcd"[: columns - 1], "y"])
    text = title + frame.to_csv(sep=style[0], decimal=style[1], index=index)
    data = load(text.encode(encoding), task="regression")
    assert np.array_equal(np.c_[data.x, data.y], values)


def test_the_header_of_savetxt_is_found_by_its_names(tmp_path):
    np.savetxt(tmp_path / "a.csv", VALUES, delimiter=",", header="y,a,b")
    assert np.array_equal(load_data(tmp_path / "a.csv").y[:, 0], VALUES[:, 0])


def test_numbers_as_names_are_a_header_once_the_user_names_one(load):
    text = "\n".join(["2,2020,2021", *LINES[1:]])
    assert np.array_equal(load(text, target="2021").x, VALUES[:, :2])
    assert len(load(text, target="2").x) == len(VALUES) + 1  # the second column, by its number


def test_a_first_row_with_gaps_is_not_taken_for_a_title(load):
    data = load("\n".join(["Results", "1.5,,", *LINES[1:]]), target="3")
    assert "that have no '3', first row 1 (line 2)" in " ".join(data.notes)


def test_a_first_column_that_counts_the_rows_is_pointed_out(load):
    data = load(FRAME.rename_axis("No.").to_csv())
    assert data.inputs == 3 and "'No.'" in data.notes[0] and len(load(CLEAN).notes) == 1


def test_long_whole_numbers_stay_distinct_labels(load):
    labels = [2**60, 2**60 + 1] * 20
    assert load(FRAME.assign(y=labels).to_csv()).classes == (tuple(map(str, labels[:2])),)


def test_masked_values_are_missing_and_sparse_tensors_are_read():
    x, y = VALUES[:, :2], VALUES[:, 2]
    masked = load_data((np.ma.masked_equal(x, x[3, 1]), y), drop_bad_rows=True)
    assert np.array_equal(masked.x, np.delete(x, 3, axis=0))
    assert np.array_equal(load_data((torch.tensor(x).to_sparse(), y)).x, x)


@pytest.mark.parametrize("row", ["{n}.5,{m},7,{m}", "{m},1,{n},5", "{n}.5,New York,{m},x"])
def test_a_cell_too_many_in_every_row_does_not_shift_the_names(load, row):
    rows = "".join(row.format(n=n, m=n % 9) + "\n" for n in range(40))
    with pytest.raises(
        InputError, match=r"more cells than the header's 3 on line 2 and 39 more lines$"
    ):
        load(f"a,b,y\n{rows}")


def test_row_names_without_a_place_in_the_header_are_pointed_out(load):
    assert "one name short" in load(SAME["R's row names"]).notes[0]


def test_a_dictionary_is_columns_though_two_are_called_x_and_y():
    x, z, y = VALUES.T
    assert load_data({"x": x, "y": y, "z": z.tolist()}).input_names == ("x", "z")
    assert load_data({"x": VALUES[:, :2], "y": y, "weights": z}).input_names == ("x0", "x1")


def test_an_array_of_numbers_is_the_inputs_as_it_stands():
    x = np.c_[20240101 + np.arange(40) % 28, VALUES[:, 0]]
    assert np.array_equal(load_data((x, VALUES[:, 2])).x, x)
