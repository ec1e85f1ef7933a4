"""The rows of totals that a spreadsheet has below its data."""

import re
from dataclasses import replace

import numpy as np

from fusedmlp.data import cells
from fusedmlp.data.columns import Reader
from fusedmlp.data.table import Form, Table

_LABEL = r"^((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average):?$"
_MOST_COLUMNS_SUMMED = 20


def without_totals(table: Table, form: Form) -> Table:
    while table.lines is not None and len(table.lines) > 2 and _ends_in_totals(table, form):
        note = f"Left out line {table.lines[-1]}: a row of totals."
        table = replace(
            table, frame=table.frame[:-1], lines=table.lines[:-1], notes=(*table.notes, note)
        )
    return table


def _ends_in_totals(table: Table, form: Form) -> bool:
    """By its label, unless that is one of a column's values; or else by its sums."""
    reader, last = (
        Reader(table, form),
        [cells.cell_text(one.iloc[-1]).strip() for _, one in table.frame.items()],
    )
    for place, cell in enumerate(last):
        if re.match(_LABEL, cell, re.IGNORECASE) and not any(last[:place]):
            once = (cells.labels(reader.texts(place)) == cell).sum() == 1
            return bool(once) and cell not in form.levels
    # A percentage does not add up, whether or not its name or its cells say what it is.
    places = [
        place
        for place, cell in enumerate(last)
        if re.search(r"\d", cell) and "%" not in cell + table.names[place]
    ]
    summed, beyond_chance = [], 0
    for place in places[:_MOST_COLUMNS_SUMMED]:
        values = reader.numbers(place).values
        above, total = values[:-1][np.isfinite(values[:-1])], values[-1]
        if (terms := np.count_nonzero(above)) > 2 and np.isfinite(total):
            shares = total in (1, 100) and above.min() >= 0  # each of which is rounded
            summed.append(
                total != 0 and abs(total - above.sum()) <= abs(total) * (0.02 if shares else 1e-4)
            )
            beyond_chance += bool(summed[-1] and terms > 4 and abs(total) > np.abs(above).max())
    return beyond_chance > 1 or 2 * sum(summed) > len(summed)
