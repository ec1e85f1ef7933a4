"""The options of a run that trains and times candidates, shared by `select` and `shrink`."""

from typing import Annotated, Any

import typer


def option(panel: str, metavar: str, text: str, default: str | bool = True) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=default, rich_help_panel=panel)


def flag(panel: str, name: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel)


Rows = Annotated[str | None, option("Deployment", "N", "Rows in a call.", "256")]
Dtype = Annotated[
    str | None, option("Deployment", "NAME", "float32, float16 or bfloat16.", "float32")
]
Device = Annotated[
    str | None, option("Deployment", "NAME", "cpu, cuda or cuda:N.", "a GPU if there is one")
]
Runtime = Annotated[
    str,
    option("Deployment", "NAME", "What to time: torch, or onnx for ONNX Runtime on the CPU."),
]
BatchSize = Annotated[str, option("Training", "N", "Rows in a step.")]
Ray = Annotated[
    str | None, option("Training", "ADDRESS", "Train on Ray: local, auto or HOST:PORT.")
]
Overwrite = Annotated[
    bool, flag("Output", "--overwrite", "Replace an earlier result in that folder.")
]
