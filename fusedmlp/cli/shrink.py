"""`fusedmlp shrink`: from a trained model and a budget to the smaller model."""

import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedmlp.cli import data_options as options
from fusedmlp.cli import run_options as run
from fusedmlp.reports.console import JsonFlag, warn

_MODEL = "The state_dict of an MLP, or a folder that `select` saved."
_DATA = "Rows of inputs, as `select` reads them. Labels may be absent."
_TO = "A share (50%), a count (700k), a size (2MB) or a latency (200us)."
_ACTIVATIONS = run.texts(
    "Model",
    activation=("NAME", "Between the layers, such as tanh or leaky_relu:0.2.", "relu"),
    output_activation=("NAME", "After the last layer, such as sigmoid.", "none"),
)


@run.with_options({}, {**_ACTIVATIONS, **options.TABLE, **run.RUN}, ("categories", "as_numbers"))
def shrink(
    model: Annotated[Path, run.argument("CHECKPOINT", _MODEL)],
    data: Annotated[Path, run.argument("DATA", _DATA)],
    to: Annotated[str, typer.Option(metavar="BUDGET", help=_TO)],
    json: JsonFlag = False,
    **shared: Any,
) -> None:
    """Make a trained MLP smaller, and measure what that costs in quality."""
    from fusedmlp.reports.select_output import run_and_show
    from fusedmlp.reports.shrink_text import print_report
    from fusedmlp.selection.request import NewFolder
    from fusedmlp.selection.shrinking import api

    given = run.typed(shared | {"out": shared["out"] or NewFolder("shrink")})
    with run.interruptible(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(f"warning: {message}")
        run_and_show(partial(api.shrink, model, data, to=to, **given), json, print_report)
