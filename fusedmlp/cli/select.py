"""`fusedmlp select`: from data and a latency budget to a model to ship."""

from functools import partial
from time import monotonic
from typing import Any

from fusedmlp.cli import data_options as options
from fusedmlp.cli import run_options as run
from fusedmlp.errors import InputError
from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.counting import say
from fusedmlp.reports.progress import progress_bars
from fusedmlp.selection.settings import Recipe, parse_seconds

_SIZES = run.texts(
    "Data",
    inputs=("N", "With --outputs and no data: take the largest that fits."),
    outputs=("N", "See --inputs."),
)
_SPACE = run.texts(
    "Limits",
    params=("N", "The most parameters.", "20k"),
    depths=("LIST", "Numbers of hidden layers.", "1,2,4,8,16,32,64"),
    min_width=("N", "The narrowest hidden layer.", "16"),
)
_SHAPES = run.lists("Limits", shapes=("SHAPE", "Your own to try as well, such as 8-64-32-1."))
_LIMITS = run.texts(
    "Limits",
    max_latency=("TIME", "The median time of a call, such as 200us."),
    max_p99=("TIME", "The 99th percentile of that time."),
    max_memory=("SIZE", "Weights, input and activations, such as 2MB."),
    max_error=("X", "The validation error, in the metric."),
    min_accuracy=("SHARE", "The validation accuracy, such as 95%."),
    min_score=("X", "The validation AUC, with --metric auc."),
    metric=("NAME", "Rank and limit by auc, log-loss or mae.", "accuracy or rmse"),
    pick=("RULE", "best, or fastest: the fastest within the quality limit.", "best"),
)
_OTHERS = {
    **run.texts(
        "Deployment", profile=("FILE", "Take latencies from the records of `fusedmlp bench`.")
    ),
    **run.texts("Training", seeds=("N", "Runs of each finalist.", str(Recipe.seeds))),
    **run.flags(
        "Training",
        equal_flop="Give cheaper shapes more steps.",
        mup="Tune learning rates on narrow twins, by muP.",
        study="Choose nothing: compare depths at equal parameters and FLOP on built-in targets.",
    ),
}
_NOT_IN_A_STUDY = ("data", *_SIZES, "rows", "profile", *options.TABLE, *_LIMITS, "runtime")


@run.with_options(
    {**options.TABLE, **options.FUNCTION, **_SIZES, **_SPACE, **_SHAPES, **_LIMITS, **_OTHERS},
    run.RUN,
)
def select(data: options.DataFile = None, json: JsonFlag = False, **shared: Any) -> None:
    """Measure which width and depth serve your data best within a latency budget."""
    started, given = monotonic(), run.typed({"data": data, **shared})
    study = given.pop("study", False)
    with run.interruptible(resumes="out" in given or not study):
        from fusedmlp.reports.select_output import run_and_show
        from fusedmlp.selection import api
        from fusedmlp.selection.request import NewFolder

        if "time_budget" in given:
            seconds = parse_seconds(given["time_budget"], "--time-budget")
            # Loading torch took seconds; the plot and Python's exit take some more.
            spent = monotonic() - started + min(0.15 * seconds, 3)
            given["time_budget"] = max(seconds - spent, 1e-3)
        given["out"] = given.get("out") or NewFolder("study" if study else "select")
        if study:
            _study(given, api.select.__kwdefaults__ or {}, json)
        else:
            run_and_show(partial(api.select, **given), json)


def _study(given: dict[str, Any], defaults: dict[str, Any], json: bool) -> None:
    from fusedmlp.reports.select_output import save_plot
    from fusedmlp.reports.study import STUDY_PLOT, draw_study, print_study
    from fusedmlp.selection.datasets import BUILT_IN
    from fusedmlp.selection.request import read_request
    from fusedmlp.selection.study.depths import STUDY_FILE, run_study

    for name in _NOT_IN_A_STUDY:
        if given.get(name) and given[name] != defaults.get(name):
            option = "data file" if name == "data" else f"--{name.replace('_', '-')}"
            raise InputError(f"--study compares depths on built-in targets, and takes no {option}")
    functions = given["function"].split(",") if given.get("function") else list(BUILT_IN)
    with progress_bars() as progress:
        request = read_request(defaults | given | {"progress": progress})
        document, folder = run_study(functions, request)
    assert folder is not None
    (print_json if json else print_study)(document)
    plots = save_plot(folder / STUDY_PLOT, lambda: draw_study(document))
    if not json:
        say(f"Saved in {folder}: {', '.join([STUDY_FILE, *plots])}")
