"""Where a run's data comes from: a table, a function, or the default target."""

from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.selection.dataset import Dataset
from fusedmlp.selection.functions import DEFAULT_FUNCTION, sample_function
from fusedmlp.selection.loading import Names, load_data


def open_dataset(
    data: Any,
    function: Any,
    *,
    target: Names = None,
    ignore: Names = None,
    task: str | None = None,
    drop_bad_rows: bool = False,
    inputs: int | None = None,
    domain: Any = None,
    seed: int = 0,
    optional: bool = False,
) -> Dataset | None:
    """With neither data nor a function: None if `optional`, else the default target."""
    if data is not None and function is not None:
        raise InputError("give data or --function, not both")
    if callable(data):
        data, function = None, data
    if data is not None:
        if domain is not None:
            raise InputError("domain applies to a function, not to data")
        return load_data(data, target=target, ignore=ignore, task=task, drop_bad_rows=drop_bad_rows)
    for_tables = {
        "--target": target is not None,
        "--ignore": ignore is not None,
        "--task": task not in (None, "regression"),
        "--drop-bad-rows": drop_bad_rows,
    }
    for flag, given in for_tables.items():
        if given:
            raise InputError(f"{flag} applies to a data file, and none was given")
    if function is None and optional:
        return None
    return sample_function(DEFAULT_FUNCTION if function is None else function, inputs, domain, seed)
