"""Where a run's data comes from: a table, a function, or the default target."""

from typing import Any

from fusedmlp.data.dataset import Dataset
from fusedmlp.data.loading import load_data
from fusedmlp.errors import InputError
from fusedmlp.selection.study.functions import DEFAULT_FUNCTION, sample_function


def open_dataset(
    data: Any,
    function: Any,
    *,
    inputs: int | None = None,
    domain: Any = None,
    seed: int = 0,
    optional: bool = False,
    **for_tables: Any,
) -> Dataset | None:
    """With neither data nor a function: None if `optional`, else the default target."""
    if data is not None and function is not None:
        raise InputError("give data or --function, not both")
    if callable(data):
        data, function = None, data
    if data is not None:
        if domain is not None:
            raise InputError("domain applies to a function, not to data")
        return load_data(data, seed=seed, **for_tables)
    for name, value in for_tables.items():
        if value is not None and value is not False and (name != "task" or value != "regression"):
            raise InputError(
                f"--{name.replace('_', '-')} applies to a data file, and none was given"
            )
    if function is None and optional:
        return None
    return sample_function(DEFAULT_FUNCTION if function is None else function, inputs, domain, seed)
