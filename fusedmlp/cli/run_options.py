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


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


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


def texts(panel: str, **options: tuple[Any, ...]) -> Shared:
    """Options that are None unless typed: each with its metavar, its help and any default shown."""
    return {name: (text_option(panel, *described), None) for name, described in options.items()}


DTYPE = "NAME", "float32, float16 or bfloat16.", "float32"
DEVICE = "NAME", "cpu, cuda or cuda:N.", "a GPU if there is one"
_RUNTIME = "What to time: torch, or onnx for ONNX Runtime on the CPU."
_OVERWRITE = "Replace an earlier result in that folder."
RUN: Shared = {
    **texts("Deployment", rows=("N", "Rows in a call.", "256"), dtype=DTYPE, device=DEVICE),
    "runtime": (text_option("Deployment", "NAME", _RUNTIME), "torch"),
    "steps": (text_option("Training", "N", "Steps in a candidate's full run."), str(Recipe.steps)),
    "batch_size": (text_option("Training", "N", "Rows in a step."), str(Recipe.batch_size)),
    "seed": (Annotated[int, option("Training", "N", "Fixes the split and the batches.")], 0),
    **texts("Training", ray=("ADDRESS", "Train on Ray: local, auto or HOST:PORT.")),
    **texts("Training", time_budget=("TIME", "Finish within this time, such as 10min.")),
    **texts(
        "Output", out=("FOLDER", "Save here, and resume from here.", "a new folder in results/")
    ),
    "overwrite": (Annotated[bool, flag("Output", "--overwrite", _OVERWRITE)], False),
}
