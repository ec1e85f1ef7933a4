"""`fusedmlp.select`: its options, checked and handed to the pipeline."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from fusedmlp.data.options import Names
from fusedmlp.errors import InputError
from fusedmlp.selection.datasets import open_dataset, refuse_table_options
from fusedmlp.selection.deadline import Progress
from fusedmlp.selection.hints import hints
from fusedmlp.selection.objective import Evaluate, Evaluation, Objective, Training
from fusedmlp.selection.pipeline import run_selection
from fusedmlp.selection.request import NewFolder, read_quality_limit, read_request
from fusedmlp.selection.result import Selection
from fusedmlp.selection.scoring.quality import SCORE, Problem
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.workspace import refuse_result
from fusedmlp.shapes.family import DEFAULT_DEPTHS


def select(
    data: Any = None,
    *,
    target: Names = None,
    ignore: Names = None,
    categories: Names = None,
    as_numbers: bool = False,
    task: str | None = None,
    drop_bad_rows: bool = False,
    test: Any = None,
    group: str | None = None,
    time: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    function: str | Callable[[Any], Any] | None = None,
    domain: Any = None,
    evaluate: Evaluate | None = None,
    inputs: int | str | None = None,
    outputs: int | str | None = None,
    params: int | str | None = None,
    depths: Iterable[int] | int | str = DEFAULT_DEPTHS,
    min_width: int | str = 16,
    shapes: Any = None,
    max_latency: str | float | None = None,
    max_p99: str | float | None = None,
    max_memory: str | int | None = None,
    max_error: str | float | None = None,
    min_accuracy: str | float | None = None,
    min_score: str | float | None = None,
    metric: str | None = None,
    pick: str = "best",
    rows: int | str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    runtime: str = "torch",
    profile: str | os.PathLike[str] | None = None,
    steps: int | str = Recipe.steps,
    batch_size: int | str = Recipe.batch_size,
    seeds: int | str = Recipe.seeds,
    seed: int = Recipe.seed,
    equal_flop: bool = False,
    mup: bool = False,
    time_budget: str | float | None = None,
    ray: str | None = None,
    out: str | os.PathLike[str] | NewFolder | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Selection:
    """Measure which width and depth serve this data best within the limits, on this machine.

    `data` is a file, a DataFrame or a pair of arrays `(x, y)`. In its place give `function`, a
    built-in target's name or a callable from [rows, inputs] to its values; or `inputs` and
    `outputs`, with `evaluate(shape) -> score` (higher is better) or with limits alone.

    The other keywords are the options of `fusedmlp select`, which its `--help` lists.
    Times are text with a unit, such as "200us", or numbers of seconds.
    `progress(stage, done, total)` is called as the work goes on. Raises a ValueError for bad input,
    and if nothing fits.
    """
    request = read_request(locals())
    if evaluate is not None and not callable(evaluate):
        raise InputError(f"evaluate must be a function of a Shape, not {evaluate!r:.40}")
    refuse_result(request)

    problem, ends = None, request.space.ends
    if data is None and function is None and (any(ends) or evaluate is not None):
        if not all(ends):
            raise InputError("without data or a function, give both --inputs and --outputs")
        refuse_table_options(request.table)
    else:
        dataset = open_dataset(data, function, request.table, ends, domain, request.recipe.seed)
        if data is not None and not callable(data):
            dataset = replace(dataset, notes=(*dataset.notes, *hints(dataset, request.table)))
        problem = Problem.of(dataset, metric)
    for flag, value in (("--ray", ray), ("--metric", metric)):
        if value is not None and (problem is None or evaluate is not None):
            raise InputError(f"{flag} is for the selector's own training, and this run has none")
    measure = SCORE if evaluate is not None else problem.metric if problem else None
    limit = read_quality_limit(measure, max_error, min_accuracy, min_score, pick)
    request = replace(request, error_limit=limit, pick=str(pick))
    if evaluate is not None:
        return run_selection(Evaluation(request, problem, evaluate))
    return run_selection(Training(request, problem) if problem else Objective(request, None))
