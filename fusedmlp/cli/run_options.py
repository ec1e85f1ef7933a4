"""Options that several commands share, each declared once, and those of a run that trains."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer

from fusedmlp.selection.settings import Recipe

Command = Callable[..., None]
Shared = Mapping[str, tuple[Any, Any]]  # by name: the annotation and the default


def option(panel: str, metavar: str, text: str, default: str | bool = True) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=default, rich_help_panel=panel)


def flag(panel: str, name: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel)


def with_options(
    first: Shared, last: Shared | None = None, without: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Show Typer these options, around a command's own, in place of its `**shared`."""

    def declare(shared: Shared) -> Iterator[inspect.Parameter]:
        kind = inspect.Parameter.KEYWORD_ONLY
        for name, (annotation, default) in shared.items():
            if name not in without:
                yield inspect.Parameter(name, kind, default=default, annotation=annotation)

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        own = [one.replace(kind=one.KEYWORD_ONLY) for one in own]
        parameters = [*declare(first), *own, *declare(last or {})]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


def text_option(panel: str, metavar: str, text: str, default: str | bool = True) -> Any:
    return Annotated[str | None, option(panel, metavar, text, default)]


RUN: Shared = {
    "rows": (text_option("Deployment", "N", "Rows in a call.", "256"), None),
    "dtype": (text_option("Deployment", "NAME", "float32, float16 or bfloat16.", "float32"), None),
    "device": (
        text_option("Deployment", "NAME", "cpu, cuda or cuda:N.", "a GPU if there is one"),
        None,
    ),
    "runtime": (
        text_option(
            "Deployment", "NAME", "What to time: torch, or onnx for ONNX Runtime on the CPU."
        ),
        "torch",
    ),
    "steps": (text_option("Training", "N", "Steps in a candidate's full run."), str(Recipe.steps)),
    "batch_size": (text_option("Training", "N", "Rows in a step."), str(Recipe.batch_size)),
    "seed": (Annotated[int, option("Training", "N", "Fixes the split and the batches.")], 0),
    "ray": (text_option("Training", "ADDRESS", "Train on Ray: local, auto or HOST:PORT."), None),
    "time_budget": (
        text_option("Training", "TIME", "Finish within this time, such as 10min."),
        None,
    ),
    "out": (
        text_option(
            "Output", "FOLDER", "Save here, and resume from here.", "a new folder in results/"
        ),
        None,
    ),
    "overwrite": (
        Annotated[bool, flag("Output", "--overwrite", "Replace an earlier result in that folder.")],
        False,
    ),
}
