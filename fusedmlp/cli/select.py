"""`fusedmlp select`: from data and a latency budget to a model to ship."""

import math
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import typer

from fusedmlp.cli import data_options as options
from fusedmlp.cli import run_options as run
from fusedmlp.errors import InputError
from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.counting import say
from fusedmlp.reports.progress import progress_bars
from fusedmlp.selection import settings
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.units import parse_seconds

_DEPTHS = "1,2,4,8,16,32,64"
_NOT_IN_A_STUDY = (
    *("data", "inputs", "outputs", "rows", "profile", *options.TABLE),
    *("max_latency", "max_p99", "max_memory", "max_error", "min_accuracy", "min_score", "metric"),
)


@run.with_options(options.TABLE, run.RUN)
def select(
    data: options.DataFile = None,
    function: options.Function = None,
    inputs: Annotated[
        str | None,
        run.option("Data", "N", "With --outputs and no data: take the largest that fits."),
    ] = None,
    outputs: Annotated[str | None, run.option("Data", "N", "See --inputs.")] = None,
    params: Annotated[str | None, run.option("Limits", "N", "The most parameters.", "20k")] = None,
    depths: Annotated[str, run.option("Limits", "LIST", "Numbers of hidden layers.")] = _DEPTHS,
    min_width: Annotated[str, run.option("Limits", "N", "The narrowest hidden layer.")] = "16",
    shapes: Annotated[
        list[str] | None,
        run.option("Limits", "SHAPE", "Your own to try as well, such as 8-64-32-1."),
    ] = None,
    max_latency: Annotated[
        str | None, run.option("Limits", "TIME", "The median time of a call, such as 200us.")
    ] = None,
    max_p99: Annotated[
        str | None, run.option("Limits", "TIME", "The 99th percentile of that time.")
    ] = None,
    max_memory: Annotated[
        str | None, run.option("Limits", "SIZE", "Weights, input and activations, such as 2MB.")
    ] = None,
    max_error: Annotated[
        str | None, run.option("Limits", "X", "The validation error, in the metric.")
    ] = None,
    min_accuracy: Annotated[
        str | None, run.option("Limits", "SHARE", "The validation accuracy, such as 95%.")
    ] = None,
    min_score: Annotated[
        str | None, run.option("Limits", "X", "The validation AUC, with --metric auc.")
    ] = None,
    metric: Annotated[
        str | None,
        run.option("Limits", "NAME", "Rank and limit by auc, log-loss or mae.", "accuracy or rmse"),
    ] = None,
    pick: Annotated[
        str, run.option("Limits", "RULE", "best, or fastest: the fastest within the quality limit.")
    ] = "best",
    profile: Annotated[
        Path | None,
        run.option("Deployment", "FILE", "Take latencies from the records of `fusedmlp bench`."),
    ] = None,
    seeds: Annotated[str, run.option("Training", "N", "Runs of each finalist.")] = str(
        Recipe.seeds
    ),
    equal_flop: Annotated[
        bool, run.flag("Training", "--equal-flop", "Give cheaper shapes more steps.")
    ] = False,
    mup: Annotated[
        bool, run.flag("Training", "--mup", "Tune learning rates on narrow twins, by muP.")
    ] = False,
    study: Annotated[
        bool,
        run.flag(
            "Training",
            "--study",
            "Choose nothing: compare depths at equal parameters and FLOP on the built-in targets.",
        ),
    ] = False,
    json: JsonFlag = False,
    **shared: Any,
) -> None:
    """Measure which width and depth serve your data best within a latency budget."""
    given = {name: value for name, value in locals().items() if name not in ("json", "study")}
    given |= given.pop("shared")
    seconds = settings.optional(parse_seconds, given["time_budget"], "--time-budget")
    # From here, since loading torch takes seconds; the plot and Python's exit take some more.
    ends = monotonic() + (math.inf if seconds is None else seconds - min(0.15 * seconds, 3))
    try:
        if study:
            _study(given, ends, json)
        else:
            _select(given, ends, json)
    except KeyboardInterrupt:
        resumes = "; the same command resumes from the finished trials"
        resumes = resumes if given["out"] or not study else ""
        typer.echo(f"error: interrupted{resumes}", err=True)
        raise typer.Exit(130) from None


def _select(given: dict[str, Any], ends: float, json: bool) -> None:
    from fusedmlp.reports.select_output import run_and_show
    from fusedmlp.selection import api
    from fusedmlp.selection.result import NewFolder

    given["out"] = given["out"] or NewFolder("select")
    run_and_show(lambda progress: api.select(**_timed(given, ends), progress=progress), json)


def _timed(given: dict[str, Any], ends: float) -> dict[str, Any]:
    return {**given, "time_budget": max(ends - monotonic(), 1e-3) if ends < math.inf else None}


def _study(given: dict[str, Any], ends: float, json: bool) -> None:
    usual = {"pick": "best", "runtime": "torch"}
    for name in (*_NOT_IN_A_STUDY, *usual):
        if given[name] and given[name] != usual.get(name):
            option = "data file" if name == "data" else f"--{name.replace('_', '-')}"
            raise InputError(f"--study compares depths on built-in targets, and takes no {option}")

    from fusedmlp.reports.select_output import save_plot
    from fusedmlp.reports.study import STUDY_PLOT, draw_study, print_study
    from fusedmlp.selection.request import read_request
    from fusedmlp.selection.result import NewFolder
    from fusedmlp.selection.study.depths import STUDY_FILE, run_study
    from fusedmlp.selection.study.functions import BUILT_IN

    functions = given["function"].split(",") if given["function"] else list(BUILT_IN)
    with progress_bars() as progress:
        own = {"out": given["out"] or NewFolder("study"), "progress": progress}
        document, folder = run_study(functions, read_request(_timed(given, ends) | own))
    assert folder is not None
    (print_json if json else print_study)(document)
    plots = save_plot(folder / STUDY_PLOT, lambda: draw_study(document))
    if not json:
        say(f"Saved in {folder}: {', '.join([STUDY_FILE, *plots])}")
