"""`fusedmlp probe`: how smooth a target is, from a Chebyshev fit."""

from typing import Any

from fusedmlp.cli import data_options as options
from fusedmlp.cli.run_options import with_options
from fusedmlp.reports.console import JsonFlag, print_json


@with_options({**options.TABLE, **options.FUNCTION}, without=("test", "group", "time"))
def probe(data: options.DataFile = None, json: JsonFlag = False, **shared: Any) -> None:
    """Test how smooth a target is, by how fast polynomial fits converge to it."""
    from fusedmlp.data.options import TableOptions
    from fusedmlp.reports.probe_text import print_probe, probe_record
    from fusedmlp.selection.datasets import open_dataset
    from fusedmlp.selection.study.smoothness import probe_smoothness

    dataset = open_dataset(data, shared.pop("function"), TableOptions(**shared))
    result = probe_smoothness(dataset)
    print_json(probe_record(dataset, result)) if json else print_probe(dataset, result)
