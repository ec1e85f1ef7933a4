"""What a column holds, judged on all its rows: numbers, dates, categories, or nothing of use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from fusedmlp.data import cells, dates
from fusedmlp.data.decimals import Decimals, Mark
from fusedmlp.data.table import Form, Style, Table, name_key
from fusedmlp.errors import InputError
from fusedmlp.wording import plural

NUMBER, DATE, CATEGORY = "number", "date", "category"
LARGEST_VALUE = 1e150  # its square is still finite
FEW_VALUES = 32
_STRAY_SHARE = 0.1  # up to here, words among numbers or dates are slips
_STRAY_WORDS = 3  # and so are a few, such as "trace", however often they come
_LISTED_PROBLEMS = 20
_HALF_A_CENTURY = 50 * 365  # days
_INDEX_NAMES = ("index", "idx", "id", "row", "rowid", "rownames", "#", "level0")
SECONDS = "s"
_PLAIN = Style(unit="")
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_ID_ENDING = re.compile(r"[\W_](id|Id|ID)$|[a-z](Id|ID)$")


@dataclass(frozen=True)
class Column:
    """Numbers, and dates as days, are floats with NaN for a gap. Categories are strings."""

    name: str
    kind: str
    values: np.ndarray
    style: Style = _PLAIN
    doubt: str | None = None  # why the values could also be read in another way

    @property
    def gaps(self) -> np.ndarray:
        return self.values == "" if self.kind == CATEGORY else np.isnan(self.values)

    def rows(self, chosen: np.ndarray) -> "Column":
        return replace(self, values=self.values[chosen])


@dataclass
class Reader:
    """Reads a table's columns, and gathers what is wrong with them for one message.

    Rows with a bad cell are marked in `bad`. They are a problem unless they may be dropped.
    """

    table: Table
    form: Form
    drop_bad_rows: bool | None = False  # None where there is no such option
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    gap_words: set[str] = field(default_factory=set)  # such as NA, found among numbers

    def __post_init__(self) -> None:
        self.bad = np.zeros(len(self.table.frame), dtype=bool)
        self.problems += self.table.problems
        self._decimals = Decimals(self.table)

    def raise_problems(self) -> None:
        source, problems = self.table.source, list(dict.fromkeys(self.problems))
        if (count := len(problems)) == 1:
            raise InputError(f"{source}: {problems[0]}")
        if count:
            each = [f"({n}) {text}." for n, text in enumerate(problems[:_LISTED_PROBLEMS], 1)]
            rest = [f"And {count - len(each):,} more."] * (count > len(each))
            raise InputError(" ".join([f"{source} has {count:,} problems:", *each, *rest]))

    def texts(self, place: int) -> pa.ChunkedArray:
        return cells.texts(self.table.frame[place])

    def read(self, place: int, kind: str, known: Style | None = None) -> Column:
        """As a column whose kind is known, and perhaps its style in training."""
        if kind == CATEGORY:
            return Column(self.table.name(place), CATEGORY, cells.labels(self.texts(place)))
        found = (self.numbers if kind == NUMBER else self._dates)(place, known)
        remedy = f"--dates if its order is not {dates.order_of(found.style.format)}"
        return self.checked(place, found, remedy if dates.order_of(found.style.format) else "")

    def judge(self, place: int) -> Column | None:
        """As an input, or None for a column that is left out."""
        stored, name = self.table.frame[place], self.table.name(place)
        if isinstance(stored.dtype, pd.CategoricalDtype):
            return self._categories(place)
        filled = ~self.missing(place)
        if not filled.any():
            if self.table.names[place]:  # else a separator at the end of each line
                self.notes.append(f"Left out {name!r}: it is empty.")
            return None
        remedy = f"--ignore {name!r} to leave the column out"
        dated = stored.dtype.kind == "M" or self._holds_compact_dates(place, filled)
        tried: list[Column] = []
        for read in (self._dates,) if dated else (self.numbers, self._dates):
            tried.append(column := read(place))
            if self._mostly_fits(place, column, filled):
                if column.kind == NUMBER and self.leaves_out_index(place, column, _ID_ENDING):
                    return None
                if column.kind == NUMBER and stored.dtype.kind in "OU":
                    self._note_codes(place)
                return self.checked(place, column, f"{remedy}, or --categories {name!r}")
        return self._categories(place, tried)

    def missing(self, place: int) -> np.ndarray:
        stored = self.table.frame[place]
        if stored.dtype.kind in "biufmM":
            return np.asarray(stored.isna())
        return cells.missing(self.texts(place))

    def numbers(self, place: int, known: Style | None = None) -> Column:
        """With NaN for whatever is no number."""
        stored, name = self.table.frame[place], self.table.name(place)
        if isinstance(stored.dtype, np.dtype) and stored.dtype.kind in "biuf":
            return Column(name, NUMBER, stored.to_numpy(np.result_type(stored.dtype, np.float32)))
        if stored.dtype.kind in "biuf":
            return Column(name, NUMBER, stored.to_numpy(np.float64, na_value=np.nan))
        if stored.dtype.kind == "m":
            seconds = stored.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
            return Column(name, NUMBER, seconds, Style(unit=SECONDS))
        typed, texts = cells.apart(stored)
        if self.form.decimal is None:
            mark = self._decimals.mark(texts, name, known)
        else:
            mark = Mark("." if self.form.decimal in ("point", ".") else ",")
        self.notes += filter(None, [mark.note])
        trained = known.unit if known else None
        currency = trained if trained in cells.CURRENCIES else ""
        values, unit = cells.numbers(texts, mark.decimal or ".", currency)
        values = np.where(np.isnan(typed), values, typed)
        if trained in (None, SECONDS) and np.isnan(values).any():
            seconds = cells.seconds(texts, whole_days=trained == SECONDS)
            if (timed := ~np.isnan(seconds)).any():
                values, unit = np.where(timed, seconds, values), SECONDS
        if pd.api.types.infer_dtype(stored) == "timedelta":
            unit = SECONDS
        return Column(name, NUMBER, values, Style(decimal=mark.decimal, unit=unit), mark.doubt)

    def checked(self, place: int, column: Column, other_remedy: str = "") -> Column:
        """Report its doubt and its bad cells, which become gaps."""
        if column.doubt:
            self.problems.append(column.doubt)
        self._note_scale(place, column)
        good = np.abs(column.values, dtype=np.float64) < LARGEST_VALUE
        if good.all():
            return column
        texts = cells.texts(self.table.frame[place][~good])
        absent = cells.missing(texts)
        self.gap_words.update(texts.filter(absent).unique().to_pylist())
        rows = np.flatnonzero(~good)[~absent]
        self.bad[rows] = True
        if len(rows) and not (self.drop_bad_rows and good.any()):
            text, value = texts.filter(~absent)[0].as_py()[:40], column.values[rows[0]]
            what = f"text ({text!r}) where a {column.kind} belongs"
            if not np.isnan(value):
                what = f"{'an infinite' if np.isinf(value) else 'too large a'} value ({text})"
            drop = self.drop_bad_rows is not None and good.any()
            remedies = ["--drop-bad-rows to leave such rows out" if drop else "", other_remedy]
            self.problems.append(
                f"column {column.name!r}, {self.table.where(int(rows[0]))} has {what}"
                + f", like {plural(len(rows) - 1, 'more row')}" * (len(rows) > 1)
                + f"; pass {', or '.join(filter(None, remedies))}" * any(remedies)
            )
        return replace(column, values=np.where(good, column.values, np.nan))

    def _holds_compact_dates(self, place: int, filled: np.ndarray) -> bool:
        """Such as 20240131, which would also pass for a number."""
        stored = self.table.frame[place]
        if self.table.own_targets and stored.dtype.kind in "iuf":
            return False  # the model of (x, y) takes that x as it is
        if not re.match(r"(19|20)\d{6}\b", str(stored.iloc[filled.argmax()])):
            return False
        return bool(cells.matching(self.texts(place), dates.COMPACT)[filled].all())

    def _note_codes(self, place: int) -> None:
        if cells.matching(self.texts(place)[:1000], r"^0\d{3,}$").any():
            name = self.table.name(place)
            self.notes.append(f"Took {name!r} as numbers, despite leading zeros: see --categories.")

    def _note_scale(self, place: int, column: Column) -> None:
        """Cells that may be a hundred times, or a hundred years, from what was meant."""
        if self.table.frame[place].dtype.kind not in "OU" or column.gaps.all():
            return
        known = column.values[~column.gaps]
        if column.kind == NUMBER:
            percent = cells.matching(self.texts(place), "[%％]")[~column.gaps]
            if percent.any() and (np.abs(known) > 1)[~percent].any():
                self.notes.append(
                    f"Only some cells of {column.name!r} have a %: 5% is 0.05, and 5 is 5."
                )
        elif "%y" in str(column.style.format) and np.ptp(known) > _HALF_A_CENTURY:
            self.notes.append(f"Took the two-digit years of {column.name!r} for 1969 to 2068.")

    def _mostly_fits(self, place: int, column: Column, filled: np.ndarray) -> bool:
        fits = ~np.isnan(column.values)
        strays = filled & ~fits
        if strays.sum() <= _STRAY_SHARE * filled.sum():
            return True
        varied = len(np.unique(column.values[fits])) > FEW_VALUES
        return varied and len(self.texts(place).filter(strays).unique()) <= _STRAY_WORDS

    def leaves_out_index(self, place: int, column: Column, names: re.Pattern | None = None) -> bool:
        """Whole numbers that lead without a name, or are all different under an index's name."""
        name, values = self.table.names[place], column.values[np.isfinite(column.values)]
        leading = place < 4 and all(map(_UNNAMED.fullmatch, self.table.names[: place + 1]))
        if not (leading or name_key(name) in _INDEX_NAMES or (names and names.search(name))):
            if place == 0 and len(values) and values[0] in (0, 1) and (np.diff(values) == 1).all():
                self.notes.append(
                    f"Kept {name!r} as an input, though it counts the rows: see --ignore."
                )
            return False
        whole = (values == np.round(values)).all()
        if index := bool(whole and (leading or len(np.unique(values)) == len(values))):
            self._left_out(place, "an index")
        return index

    def _categories(self, place: int, tried: Sequence[Column] = ()) -> Column | None:
        column = self.read(place, CATEGORY)
        filled = column.values[~self.missing(place)]
        distinct = len(pd.unique(filled))
        if distinct > len(filled) / 2 or (place == 0 and not self.table.names[0]):
            return self._left_out(place, self._why_text(place, tried))
        if len(pd.unique(column.values)) == 1:
            return self._left_out(place, "the same text in every row")
        if sums := [text for text in pd.unique(filled) if re.search(r"(?i)total$", text)]:
            self.notes.append(
                f"Kept the rows whose {column.name!r} is {sums[0]!r}, though they may be sums."
            )
        return column

    def _why_text(self, place: int, tried: Sequence[Column]) -> str:
        """Numbers or dates that only an option or a mix of marks spoils are a problem."""
        texts, filled = self.texts(place), ~self.missing(place)
        for column in tried:
            stray = texts.filter(filled & column.gaps)
            example, remedy = stray[0].as_py()[:40], ""
            if column.kind == NUMBER:
                other = cells.numbers(stray, "." if column.style.decimal == "," else ",")[0]
                if column.style.decimal and not np.isnan(other).any():
                    remedy = "correct --decimal" if self.form.decimal else "use one decimal mark"
            elif self.form.dates and not np.isnan(dates.read_dates(stray, None).days).any():
                remedy = "correct --dates"
            if remedy:
                self.problems.append(
                    f"column {column.name!r} has {column.kind}s in another form, such as "
                    f"{example!r}; {remedy}, or pass --ignore {column.name!r}"
                )
            if 2 * len(stray) <= filled.sum():
                return f"{column.kind}s mixed with text, such as {example!r}"
        return "an identifier or free text"

    def _left_out(self, place: int, why: str) -> Column | None:
        name = self.table.names[place]
        self.notes.append(f"Left out column {place + 1}{f' ({name!r})' * bool(name)}: {why}.")
        return None

    def _dates(self, place: int, known: Style | None = None) -> Column:
        stored, name = self.table.frame[place], self.table.name(place)
        trained = known.format if known else None
        if stored.dtype.kind == "M":
            found = dates.of_times(stored)
        else:
            found = dates.read_dates(self.texts(place), self.form.dates, trained)
        doubt = found.doubtful and (
            f"in column {name!r}, cannot tell the day from the month or year in "
            f"{found.doubtful!r}; pass --dates dmy, mdy or ymd"
        )
        order = dates.order_of(found.format)
        if known and not self.form.dates and order not in (None, dates.order_of(trained)):
            self.notes.append(
                f"Took the dates of {name!r} as {order}, which training never saw: see --dates."
            )
        days, zone = found.days, known.zone if known else found.zone
        unlike = ~np.isnan(days) & (found.zoned != bool(zone))
        if zone is not None and unlike.any():
            rows, others = plural(int(unlike.sum()), "row"), "training" if known else "the others"
            has, taken = ("no", f"took {zone}") if zone else ("a", "converted to UTC")
            self.notes.append(f"{name!r} has {has} time zone in {rows}, unlike {others}: {taken}.")
            if zone:
                days = np.where(unlike, dates.in_zone(days, zone), days)
        return Column(name, DATE, days, Style(format=found.format, zone=found.zone), doubt)
