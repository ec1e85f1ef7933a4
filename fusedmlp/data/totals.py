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
    reader, last = Reader(table, form), [str(cell).strip() for cell in table.frame.iloc[-1]]
    for place, cell in enumerate(last):
        if re.match(_LABEL, cell, re.IGNORECASE) and not any(last[:place]):
            return bool((cells.labels(reader.texts(place)) == cell).sum() == 1)
    summed = []
    for place in [p for p, cell in enumerate(last) if re.search(r"\d", cell)][
        :_MOST_COLUMNS_SUMMED
    ]:
        values = reader.numbers(place).values
        above = values[:-1][np.isfinite(values[:-1])]
        if np.count_nonzero(above) > 2 and np.isfinite(values[-1]):
            summed.append(
                values[-1] != 0 and np.isclose(values[-1], above.sum(), rtol=1e-4, atol=0)
            )
            if len(summed) - sum(summed) > 2:
                return False
    return 2 * sum(summed) > len(summed)
