"""What a column is taken for, judged on all its rows, and the inputs that it becomes."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from fusedmlp.data.encoding import Encoder
from fusedmlp.data.loading import load_data
from fusedmlp.errors import InputError

ROWS = 40
Y = np.arange(ROWS) + 0.5


def table(cells, sep=",", **others):
    """The column `a`, filled up by repeating `cells`, beside whole numbers."""
    columns = {"a": np.resize(np.array(cells, dtype=object), ROWS), **others}
    return pd.DataFrame({**columns, "n": np.arange(ROWS), "y": np.arange(ROWS) * 7}).to_csv(
        index=False, sep=sep
    )


@pytest.mark.parametrize(
    ("cells", "sep", "right"),
    [
        (["1.011", "950"], ",", 1.011),
        (["1,011", "950"], ",", 1011),
        (["1,011", "950"], ";", 1.011),
        (["1.011", "2.500"], "\t", 1.011),
        (["1.011", "0.5"], ";", 1.011),
        (["1.011", "1.000.000"], ";", 1011),
        (["1.011", "2,5"], ";", 1011),
        (["1 011,5", "2"], ";", 1011.5),
        (["1,01,100", "2"], ",", 101100),
        (["$1,200.50", "$3"], ",", 1200.5),
        (["(12.5)", "3"], ",", -12.5),
        (["12.5-", "3"], ",", -12.5),
        (["12,5 %", "3 %"], ";", 0.125),
        (["TRUE", "false"], ",", 1),
        *(([cell, "3%"], ",", -0.005) for cell in ("(0.5%)", "(0.5)%", "−0.5 %", "0.5%-")),
        *(([cell, "$3"], ",", -567) for cell in ("$(567.00)", "($567)", "-$567", "$ -567")),
        (["1\u202f011,5\u00a0€", "2"], ";", 1011.5),
        (["１２．５", "2"], ",", 12.5),
        (["-1 days +23:59:58.500000", "0 days 00:00:01"], ",", -1.5),
    ],
)
def test_numbers_as_people_write_them(load, cells, sep, right):
    assert load(table(cells, sep)).x[0, 0] == right


@pytest.mark.parametrize(("cell", "sep"), [("1.011", ";"), ("1.011", "\t"), ("1,011", "\t")])
def test_a_mark_that_could_be_either_is_settled_by_an_option_or_a_neighbour(load, cell, sep):
    text = table([cell, "950"], sep)
    with pytest.raises(InputError, match=rf"'a'.*'{cell}'.*--decimal"):
        load(text)
    as_point, as_comma = (1.011, 1011) if "." in cell else (1011, 1.011)
    assert load(text, decimal="point").x[0, 0] == as_point
    assert load(text, decimal="comma").x[0, 0] == as_comma
    assert load(table([cell, "950"], sep, b="0,5")).x[0, 0] == as_comma
    assert load(text, ignore="a").inputs == 1


def test_a_decimal_comma_that_comes_late_is_not_a_thousands_mark(load):
    rows = "".join(f"{n};{n % 9 if n < 1200 else f'6,{n - 700}'}\n" for n in range(1500))
    data = load(f"a;y\n{rows}")
    assert data.y[-1, 0] == 6.799 and any("--decimal" in note for note in data.notes)


def test_numbers_among_text_in_a_frame_keep_their_value():
    frame = pd.DataFrame({"a": [1.234, "1234.5"] * 20, "b": "0,5", "y": Y})
    assert load_data(frame).x[0].tolist() == [1.234, 0.5]


@pytest.mark.parametrize(
    "cell",
    [
        "10³",
        "2½",
        "①",
        "(-5)",
        "-5-",
        "--5",
        "5$5",
        "$5%",
        "$5$",
        "(5",
        "5%%",
        "1 234,567.5",
        "2 days",
    ],
)
def test_what_is_not_in_the_grammar_of_numbers_is_refused(load, cell):
    with pytest.raises(InputError, match=r"row 40.* number belongs"):
        load(table([*range(39), cell]))


@pytest.mark.parametrize("decimal", [None, "comma"])
def test_a_typed_number_is_never_read_as_text(tmp_path, decimal):
    pytest.importorskip("openpyxl")
    frame = pd.DataFrame(
        {"a": [Decimal(f"{n}.125") for n in range(ROWS)][::-1], "b": "0,5", "y": Y}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    frame.astype({"a": float}).to_excel(tmp_path / "a.xlsx")
    mixed = frame.assign(a=[39.125, "2,5"] * 20)
    for data in (frame, mixed, frame.to_dict("records"), *tmp_path.iterdir()):
        assert load_data(data, decimal=decimal).x[0].tolist() == [39.125, 0.5]


def test_as_numbers_takes_each_column_as_it_stands():
    frame = pd.DataFrame({"shop_id": np.arange(ROWS) * 3, "day": 20240101 + np.arange(ROWS) % 28})
    table = frame.assign(id=np.arange(ROWS), y=Y)
    assert load_data(table).input_names[0] == "day: years"
    assert np.array_equal(load_data(table, as_numbers=True).x, frame)


@pytest.mark.parametrize("name", ["a", "y"])
def test_too_few_usable_rows_name_the_column(name):
    frame = pd.DataFrame({"a": Y, "b": Y, "y": Y}).assign(**{name: np.where(Y < 3, Y, np.nan)})
    with pytest.raises(InputError, match=f"3 usable rows.*37 of 40 rows .* '{name}', first"):
        load_data(frame, drop_bad_rows=True)


def test_two_currencies_are_not_one_number(load):
    with pytest.raises(InputError, match="'€7'"):
        load(table([f"${n}" for n in range(39)] + ["€7"]))


DAYS = pd.date_range("2021-04-25 06:30", periods=ROWS, freq="11D")


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%S+02:00", "%Y%m%d", "%d.%m.%y"),
        *("%d/%m/%Y", "%m/%d/%Y %I:%M %p", "%b %d, %Y", "%d %B %Y", "%d-%b-%y"),
    ],
)
def test_dates_in_any_one_form_give_the_same_inputs(load, form):
    data, right = load(table(DAYS.strftime(form))), load_data(pd.DataFrame({"a": DAYS, "y": Y}))
    assert data.input_names[:3] == ("a: years", "a: year sin", "a: year cos")
    assert data.x[:, :3] == pytest.approx(right.x, abs=0.01)


def test_dates_that_fit_two_orders_need_an_option(load):
    text = table([f"0{day}/0{month}/2024" for day in (1, 2, 3) for month in (4, 5)])
    with pytest.raises(InputError, match=r"'01/04/2024'.*--dates"):
        load(text)
    spans = [np.ptp(load(text, dates=order).x[:, 0]) * 365.2425 for order in ("dmy", "mdy")]
    assert spans == pytest.approx([32, 61])


def test_a_day_that_does_not_exist_is_a_bad_cell(load):
    with pytest.raises(InputError, match=r"row 40.*'2023-02-30'.* date belongs"):
        load(table([*DAYS.strftime("%Y-%m-%d")[:-1], "2023-02-30"]))


def test_categories_gaps_and_identifiers(load):
    ids = {"name": [f"guest {n}" for n in range(ROWS)], "GuestId": np.arange(ROWS)[::-1]}
    data = load(table(["red", "", "blue", "red"], age=["NA", 1, 2, 2] * 10, **ids))
    assert data.input_names == ("a=", "a=blue", "a=red", "age", "age: missing", "n")
    assert data.x[:2].tolist() == [[0, 0, 1, 2, 1, 0], [1, 0, 0, 1, 0, 1]]
    assert "('name'): an identifier" in data.notes[0] and "('GuestId')" in data.notes[1]
    stored = json.loads(json.dumps(data.encoder.to_json()))
    assert Encoder.from_json(stored).input_names == data.input_names


def test_codes_are_categories_when_asked_or_mixed_with_words(load):
    assert load(table([3, 7]), categories="a").input_names[:2] == ("a=3", "a=7")
    assert load(table([2, 4, "5more"])).input_names[:3] == ("a=2", "a=4", "a=5more")
    with pytest.raises(InputError, match="'trace'"):
        load(table([*range(33), *["trace"] * 7]))


@pytest.mark.parametrize(
    ("cells", "note"), [(["01234", "90210"], "leading zeros"), (["p", "Subtotal"], "may be sums")]
)
def test_a_column_that_may_mislead_is_pointed_out(load, cells, note):
    assert note in load(table(cells)).notes[0]


def test_the_encoding_is_learned_on_the_training_rows_alone():
    frame = pd.DataFrame({"a": ["p", "q"] * 20, "b": Y, "y": Y})
    first = load_data(frame)
    held = np.r_[first.split.validation, first.split.test]
    frame.loc[held, ["a", "b"]] = "new", 1e6
    frame.loc[held, "b"] += held
    frame.loc[held[0], "b"] = np.nan
    second = load_data(frame)
    assert second.encoder == first.encoder and not second.x[held, :2].any()
    assert second.x[held[0], 2] == np.sort(Y[first.split.train])[14]


def test_many_categories_stay_in_proportion():
    data = load_data(pd.DataFrame({"a": [f"c{n % 300}" for n in range(3000)], "y": 0.5}))
    assert data.inputs == 100 and any("rarest" in note for note in data.notes)


def test_rows_without_a_target_are_dropped_with_a_note(load):
    frame = pd.DataFrame({"a": [np.nan, *Y[1:]], "y": ["m", "f", "m", np.nan] * 10})
    data = load(frame.to_csv(index=False, na_rep="NA"))
    assert data.classes == (("m", "f"),) and "Dropped 10 of 40 rows" in data.notes[0]


def test_labels_that_are_one_number_stay_apart(load):
    labels = ("3.1", "3.10", "3.9")
    assert load(table(labels), target="a", task="classification").classes == (labels,)
    assert load(table(["1", "1.0", "2"]), target="a").classes == ((1, 2),)


def test_a_guessed_task_is_said_and_a_category_dtype_is_no_guess():
    frame = pd.DataFrame({"a": np.arange(80) / 2, "y": np.arange(80) % 40})
    assert "Guessed the task, regression" in load_data(frame).notes[0]
    assert not load_data(frame, task="regression").notes
    assert load_data(frame.astype({"y": "category"})).heads == (40,)


@pytest.mark.parametrize(("cell", "other", "sep"), [("1.011", "2,5", ","), ("1,011", "2.5", ";")])
def test_thousands_against_the_custom_of_the_separator_are_pointed_out(load, cell, other, sep):
    data = load(table([cell, "950"], sep, b=other))
    assert data.x[0, 0] == 1011 and "a thousands mark: see --decimal" in data.notes[0]


def test_later_rows_are_not_read_against_the_decimal_mark_of_training(load, tmp_path):
    training = table(["1.011", "2.000.000"])
    (later := tmp_path / "later.csv").write_text("a,n,y\n1.234,99,5\n")
    stored = Encoder.from_json(load(training).encoder.to_json())
    for options in ({"test": later}, {"encoder": stored}):
        text = training if "test" in options else table(["1.234"])
        with pytest.raises(InputError, match=r"'1\.234'.*--decimal"):
            load(text, **options)
        assert load(text, **options, decimal="comma").x[-1, 0] == 1234


@pytest.mark.parametrize(
    ("cells", "options", "remedy"),
    [
        ([f"{n}{',.'[n % 2]}5" for n in range(ROWS)], {}, "use one decimal mark"),
        (Y, {"decimal": "comma"}, "correct --decimal"),
        (DAYS.strftime("%m/%d/%Y"), {"dates": "dmy"}, "correct --dates"),
    ],
)
def test_numbers_and_dates_in_another_form_are_no_free_text(load, cells, options, remedy):
    with pytest.raises(InputError, match=f"'a' has .* in another form.*{remedy}"):
        load(table(cells), **options)


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        ([n if n % 4 else f"<{n}" for n in range(ROWS)], "numbers mixed with text, such as '<0'"),
        (["5%", "7"], "Only some cells of 'a' have a %"),
        (["13.02.55", "14.03.85"], "years of 'a' for 1969 to 2068"),
    ],
)
def test_a_reading_that_may_not_be_meant_is_pointed_out(load, cells, note):
    assert note in load(table(cells)).notes[0]
