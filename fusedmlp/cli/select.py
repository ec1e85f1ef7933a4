"""`fusedmlp select`: from data and a latency budget to a model to ship."""

import math
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import typer

from fusedmlp.cli import data_options as options
from fusedmlp.cli import run_options as run
from fusedmlp.cli.select_progress import progress_bars
from fusedmlp.errors import InputError
from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.counting import say
from fusedmlp.selection import settings
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.units import parse_seconds

_DEPTHS = "1,2,4,8,16,32,64"
_NOT_IN_A_STUDY = (
    *("data", "target", "ignore", "task", "drop_bad_rows", "inputs", "outputs", "rows", "profile"),
    *("max_latency", "max_p99", "max_memory", "max_error", "min_accuracy"),
    *("categories", "test", "group", "time", "encoding", "decimal", "dates"),
)


def select(
    data: options.DataFile = None,
    target: options.Target = None,
    ignore: options.Ignore = None,
    categories: options.Categories = None,
    task: options.Task = None,
    drop_bad_rows: options.DropBadRows = False,
    test: options.Test = None,
    group: options.Group = None,
    time: options.Time = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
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
        str | None, run.option("Limits", "X", "The validation RMSE, or the error rate of classes.")
    ] = None,
    min_accuracy: Annotated[
        str | None, run.option("Limits", "SHARE", "The validation accuracy, such as 95%.")
    ] = None,
    pick: Annotated[
        str, run.option("Limits", "RULE", "best, or fastest: the fastest within the quality limit.")
    ] = "best",
    rows: run.Rows = None,
    dtype: run.Dtype = None,
    device: run.Device = None,
    runtime: run.Runtime = "torch",
    profile: Annotated[
        Path | None,
        run.option("Deployment", "FILE", "Take latencies from the records of `fusedmlp bench`."),
    ] = None,
    steps: Annotated[str, run.option("Training", "N", "Steps in a full run.")] = str(Recipe.steps),
    batch_size: run.BatchSize = str(Recipe.batch_size),
    seeds: Annotated[str, run.option("Training", "N", "Runs of each finalist.")] = str(
        Recipe.seeds
    ),
    seed: Annotated[int, run.option("Training", "N", "Fixes the split and the first run.")] = 0,
    equal_flop: Annotated[
        bool, run.flag("Training", "--equal-flop", "Give cheaper shapes more steps.")
    ] = False,
    mup: Annotated[
        bool, run.flag("Training", "--mup", "Tune learning rates on narrow twins, by muP.")
    ] = False,
    ray: run.Ray = None,
    time_budget: Annotated[
        str | None, run.option("Training", "TIME", "Finish within this time, such as 90s or 10min.")
    ] = None,
    study: Annotated[
        bool,
        run.flag(
            "Training",
            "--study",
            "Choose nothing: compare depths at equal parameters and FLOP on the built-in targets.",
        ),
    ] = False,
    out: Annotated[
        Path | None,
        run.option(
            "Output",
            "FOLDER",
            "Save the model, report and plot here, and resume from here.",
            "a new folder in results/",
        ),
    ] = None,
    overwrite: run.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Measure which width and depth serve your data best within a latency budget."""
    given = {name: value for name, value in locals().items() if name not in ("json", "study")}
    seconds = settings.optional(parse_seconds, time_budget, "--time-budget")
    # From here, since loading torch takes seconds; the plot and Python's exit take some more.
    ends = monotonic() + (math.inf if seconds is None else seconds - min(0.15 * seconds, 3))
    try:
        if study:
            _study(given, ends, json)
        else:
            _select(given, ends, json)
    except KeyboardInterrupt:
        resumes = "; the same command resumes from the finished trials" * bool(out or not study)
        typer.echo(f"error: interrupted{resumes}", err=True)
        raise typer.Exit(130) from None


def _select(given: dict[str, Any], ends: float, json: bool) -> None:
    from fusedmlp.cli.select_output import run_and_show
    from fusedmlp.selection import api
    from fusedmlp.selection.result import NewFolder

    given["out"] = given["out"] or NewFolder("select")
    if math.isfinite(ends):
        given["time_budget"] = max(ends - monotonic(), 1e-3)
    run_and_show(lambda progress: api.select(**given, progress=progress), json)


def _study(given: dict[str, Any], ends: float, json: bool) -> None:
    usual = {"pick": "best", "runtime": "torch"}
    for name in (*_NOT_IN_A_STUDY, *usual):
        if given[name] and given[name] != usual.get(name):
            option = "data file" if name == "data" else f"--{name.replace('_', '-')}"
            raise InputError(f"--study compares depths on built-in targets, and takes no {option}")

    from fusedmlp.cli.select_output import save_plot
    from fusedmlp.reports.study import STUDY_PLOT, draw_study, print_study
    from fusedmlp.selection.deadline import Deadline
    from fusedmlp.selection.result import NewFolder
    from fusedmlp.selection.scoring.costs import read_deployment
    from fusedmlp.selection.study.depths import STUDY_FILE, run_study
    from fusedmlp.selection.study.functions import BUILT_IN
    from fusedmlp.selection.trials.cluster import check_address

    def chosen(*names: str) -> list[Any]:
        return [given[name] for name in names]

    if given["ray"] is not None:
        check_address(given["ray"])
    functions = given["function"].split(",") if given["function"] else BUILT_IN
    with progress_bars() as progress:
        document, folder = run_study(
            list(functions),
            settings.read_space(*chosen("params", "depths", "min_width", "shapes")),
            settings.read_recipe(
                *chosen("steps", "batch_size", "seeds", "seed", "equal_flop", "mup")
            ),
            read_deployment(*chosen("rows", "dtype", "device", "profile")),
            Deadline(ends),
            progress,
            ray=given["ray"],
            out=given["out"] or NewFolder("study"),
            overwrite=given["overwrite"],
        )
    assert folder is not None
    (print_json if json else print_study)(document)
    plots = save_plot(folder / STUDY_PLOT, lambda: draw_study(document))
    if not json:
        say(f"Saved in {folder}: {', '.join([STUDY_FILE, *plots])}")
