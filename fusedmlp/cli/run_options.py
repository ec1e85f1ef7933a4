"""Options that several commands share, each declared once, and those of a run that trains."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from fusedmlp.reports.console import warn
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


def texts(panel: str, **options: tuple[Any, ...]) -> Shared:
    """Options that are None unless typed: each with its metavar, its help and any default shown."""
    return {k: (Annotated[str | None, option(panel, *one)], None) for k, one in options.items()}


def lists(panel: str, **options: tuple[Any, ...]) -> Shared:
    """The same, for those that may be repeated."""
    kind = list[str] | None
    return {k: (Annotated[kind, option(panel, *one)], None) for k, one in options.items()}


def flags(panel: str, **helps: str) -> Shared:
    names = {name: f"--{name.replace('_', '-')}" for name in helps}
    return {k: (Annotated[bool, flag(panel, names[k], text)], False) for k, text in helps.items()}


def typed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given. The others' defaults are the library's."""
    return {name: one for name, one in options.items() if one is not None and one is not False}


@contextmanager
def interruptible(*, resumes: bool = True) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        hint = "; the same command resumes from the finished trials" if resumes else ""
        warn(f"error: interrupted{hint}")
        raise typer.Exit(130) from None


DTYPE = "NAME", "float32, float16 or bfloat16.", "float32"
DEVICE = "NAME", "cpu, cuda or cuda:N.", "a GPU if there is one"
RUN: Shared = {
    **texts(
        "Deployment",
        rows=("N", "Rows in a call.", "256"),
        dtype=DTYPE,
        device=DEVICE,
        runtime=("NAME", "What to time: torch, or onnx for ONNX Runtime on the CPU.", "torch"),
    ),
    **texts("Training", steps=("N", "Steps in a candidate's full run.", str(Recipe.steps))),
    **texts("Training", batch_size=("N", "Rows in a step.", str(Recipe.batch_size))),
    "seed": (Annotated[int, option("Training", "N", "Fixes the split and the batches.")], 0),
    **texts("Training", ray=("ADDRESS", "Train on Ray: local, auto or HOST:PORT.")),
    **texts("Training", time_budget=("TIME", "Finish within this time, such as 10min.")),
    **texts(
        "Output", out=("FOLDER", "Save here, and resume from here.", "a new folder in results/")
    ),
    **flags("Output", overwrite="Replace an earlier result in that folder."),
}
