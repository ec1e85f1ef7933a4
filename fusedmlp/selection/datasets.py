"""Where a run's data comes from: a table, a function, or the default target."""

from typing import Any

from fusedmlp.data.dataset import Dataset
from fusedmlp.data.loading import load_data
from fusedmlp.data.options import TableOptions
from fusedmlp.errors import InputError
from fusedmlp.selection.study.functions import DEFAULT_FUNCTION, sample_function


def open_dataset(
    data: Any,
    function: Any,
    table: TableOptions,
    sizes: tuple[int | None, int | None] = (None, None),
    domain: Any = None,
    seed: int = 0,
) -> Dataset:
    """`sizes` are the numbers of inputs and outputs, where the user gave them."""
    if data is not None and function is not None:
        raise InputError("give data or --function, not both")
    if callable(data):
        data, function = None, data
    if data is None:
        refuse_table_options(table)
        function = DEFAULT_FUNCTION if function is None else function
        dataset = sample_function(function, sizes[0], domain, seed)
    elif domain is not None:
        raise InputError("domain applies to a function, not to data")
    else:
        dataset = load_data(data, seed=seed, **vars(table))
    for name, given in zip(("inputs", "outputs"), sizes, strict=True):
        if given not in (None, found := getattr(dataset, name)):
            raise InputError(f"--{name} is {given}, but {dataset.source} has {found}; leave it out")
    return dataset


def refuse_table_options(table: TableOptions) -> None:
    for name in table.given():
        if name != "task" or table.task != "regression":
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{flag} applies to a data file, and none was given")
