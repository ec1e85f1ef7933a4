"""`fusedmlp shrink`: from a trained model and a budget to the smaller model."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedmlp.cli import data_options as options
from fusedmlp.cli.output import JsonFlag, warn
from fusedmlp.selection.settings import Recipe


def _option(panel: str, metavar: str, text: str, default: str | bool = True) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=default, rich_help_panel=panel)


def shrink(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="CHECKPOINT", help="The state_dict of an MLP, or a folder that `select` saved."
        ),
    ],
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", help="Rows of inputs, as `select` reads them. Labels may be absent."
        ),
    ],
    to: Annotated[
        str,
        typer.Option(
            metavar="BUDGET",
            help="A share (50%), a count (700k), a size (2MB) or a latency (200us).",
        ),
    ],
    activation: Annotated[
        str | None,
        _option("Model", "NAME", "Between the layers, such as tanh or leaky_relu:0.2.", "relu"),
    ] = None,
    output_activation: Annotated[
        str | None, _option("Model", "NAME", "After the last layer, such as sigmoid.", "none")
    ] = None,
    target: options.Target = None,
    ignore: options.Ignore = None,
    task: options.Task = None,
    drop_bad_rows: options.DropBadRows = False,
    test: options.Test = None,
    group: options.Group = None,
    time: options.Time = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    rows: Annotated[str | None, _option("Deployment", "N", "Rows in a call.", "256")] = None,
    dtype: Annotated[
        str | None, _option("Deployment", "NAME", "float32, float16 or bfloat16.", "float32")
    ] = None,
    device: Annotated[
        str | None, _option("Deployment", "NAME", "cpu, cuda or cuda:N.", "a GPU if there is one")
    ] = None,
    runtime: Annotated[
        str, _option("Deployment", "NAME", "What to time: torch or onnx.")
    ] = "torch",
    steps: Annotated[str, _option("Training", "N", "Steps for each candidate.")] = str(
        Recipe.steps
    ),
    batch_size: Annotated[str, _option("Training", "N", "Rows in a step.")] = str(
        Recipe.batch_size
    ),
    seed: Annotated[int, _option("Training", "N", "Fixes the split and the batches.")] = 0,
    ray: Annotated[
        str | None, _option("Training", "ADDRESS", "Train on Ray: local, auto or HOST:PORT.")
    ] = None,
    time_budget: Annotated[
        str | None, _option("Training", "TIME", "Stop training after this time, such as 10min.")
    ] = None,
    out: Annotated[
        Path | None,
        _option("Output", "FOLDER", "Save here, and resume from here.", "a new folder in results/"),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="Replace an earlier result in that folder.",
            rich_help_panel="Output",
        ),
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Make a trained MLP smaller, and measure what that costs in quality."""
    given = {name: value for name, value in locals().items() if name != "json"}

    from fusedmlp.cli.select_output import run_and_show
    from fusedmlp.cli.shrink_report import print_report
    from fusedmlp.selection.result import NewFolder
    from fusedmlp.selection.shrinking import api

    given["out"] = out or NewFolder("shrink")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(f"warning: {message}")
            run_and_show(
                lambda progress: api.shrink(**given, progress=progress), json, print_report
            )
    except KeyboardInterrupt:
        warn("error: interrupted; the same command resumes from the finished trials")
        raise typer.Exit(130) from None
