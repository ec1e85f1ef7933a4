"""The `fusedmlp` command: finds the subcommand and turns bad input into one line."""

import functools
import importlib
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import fusedmlp
from fusedmlp import resources
from fusedmlp.cli.help import PlainCommand
from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.reports.console import warn

# The command NAME is the function NAME in that module of fusedmlp.cli.
COMMANDS = {
    **{name: name for name in ("bench", "check")},
    **dict.fromkeys(("count", "cut", "shapes"), "counting"),
    **{name: name for name in ("transformer", "probe", "select", "shrink", "predict", "export")},
}
_ONLY_COUNTING = ("count", "cut", "shapes", "transformer")  # they start without NumPy


def _print_version(asked: bool) -> None:
    if asked:
        print(fusedmlp.__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Benchmark, count and choose the shapes of small MLPs."""


def _expanding_paths(command: Callable[..., Any]) -> Callable[..., Any]:
    """A shell leaves the ~ of --out=~/result alone."""

    @functools.wraps(command)
    def run(**given: Any) -> Any:
        return command(**{k: user_path(v) if isinstance(v, Path) else v for k, v in given.items()})

    return run


def _build(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        module = importlib.import_module(f"fusedmlp.cli.{COMMANDS[name]}")
        # So that `->` and `-5` reach the shape parser, which says what is wrong with them.
        settings = {"ignore_unknown_options": name in ("count", "cut")}
        register = app.command(name, cls=PlainCommand, context_settings=settings)
        register(_expanding_paths(getattr(module, name)))
    return app


def _fail(message: str, status: int) -> int:
    warn(f"error: {' '.join(message.splitlines())}")
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every terminal has × and µ
    if arguments[0] in COMMANDS and (
        arguments[0] not in _ONLY_COUNTING or "--measure" in arguments or "--train" in arguments
    ):
        resources.limit_threads()
    app = _build(arguments[:1] if arguments[0] in COMMANDS else COMMANDS)
    try:
        return int(app(arguments, prog_name="fusedmlp", standalone_mode=False) or 0)
    except InputError as error:
        return _fail(str(error), 2)
    except OSError as error:
        named = error.filename is not None and error.strerror
        return _fail(f"{error.filename}: {error.strerror}" if named else str(error), 1)
    except (typer.Abort, KeyboardInterrupt):
        return _fail("interrupted", 130)
    except Exception as error:
        # Usage errors are Click's in older Typer and Typer's own in newer; both have this method.
        if not hasattr(error, "format_message"):
            raise
        return _fail(error.format_message(), 2)
