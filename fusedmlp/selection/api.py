"""`fusedmlp.select`: its options, checked and handed to the pipeline."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fusedmlp.data.loading import Names
from fusedmlp.errors import InputError
from fusedmlp.selection import settings, units
from fusedmlp.selection.datasets import open_dataset
from fusedmlp.selection.deadline import Deadline, Progress, no_progress, now
from fusedmlp.selection.pipeline import run_selection
from fusedmlp.selection.request import Request, check_sizes
from fusedmlp.selection.result import NewFolder, Selection
from fusedmlp.selection.scoring.costs import read_deployment
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.settings import Recipe, count, optional
from fusedmlp.selection.trials.cluster import check_address
from fusedmlp.selection.trials.evaluation import Evaluate
from fusedmlp.selection.workspace import open_out
from fusedmlp.shapes.family import DEFAULT_DEPTHS


def select(
    data: Any = None,
    *,
    target: Names = None,
    ignore: Names = None,
    categories: Names = None,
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
    min_score: float | None = None,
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

    The other keywords are the options of `fusedmlp select`, described in docs/selection.md. Times
    are text with a unit, such as "200us", or numbers of seconds. `progress(stage, done, total)`
    is called as the work goes on. Raises a ValueError for bad input, and if nothing fits.
    """
    seconds = optional(units.parse_seconds, time_budget, "--time-budget")
    deadline = Deadline(now() + (seconds or math.inf))
    space = settings.read_space(params, depths, min_width, shapes)
    limits = settings.read_limits(max_latency, max_p99, max_memory)
    recipe = settings.read_recipe(steps, batch_size, seeds, seed, equal_flop, mup)
    deployment = read_deployment(rows, dtype, device, profile, runtime)
    sizes = optional(count, inputs, "--inputs"), optional(count, outputs, "--outputs")
    if evaluate is not None and not callable(evaluate):
        raise InputError(f"evaluate must be a function of a Shape, not {evaluate!r:.40}")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (stage, done, total), not {progress!r}")
    folder = open_out(out, overwrite)

    unsourced = data is None and function is None
    if unsourced and None in sizes and (sizes != (None, None) or evaluate is not None):
        raise InputError("without data or a function, give both --inputs and --outputs")
    dataset = open_dataset(
        data,
        function,
        target=target,
        ignore=ignore,
        categories=categories,
        task=task,
        drop_bad_rows=bool(drop_bad_rows),
        test=test,
        group=group,
        time=time,
        encoding=encoding,
        decimal=decimal,
        dates=dates,
        inputs=sizes[0],
        domain=domain,
        seed=recipe.seed,
        optional=None not in sizes,
    )
    if dataset is not None:
        check_sizes(dataset, *sizes)
        sizes = dataset.inputs, dataset.outputs
    measured = "evaluate" if evaluate is not None else None if dataset is None else dataset.task
    if ray is not None:
        if measured in ("evaluate", None):
            raise InputError("--ray spreads the selector's own training, and this run has none")
        check_address(ray)
    error_limit = settings.read_quality_limit(measured, max_error, min_accuracy, min_score)
    request = Request(
        problem=None if dataset is None else Problem.of(dataset),
        evaluate=evaluate,
        inputs=sizes[0],
        outputs=sizes[1],
        space=space,
        limits=limits,
        error_limit=error_limit,
        pick=settings.read_pick(pick, error_limit),
        recipe=recipe,
        deployment=deployment,
        deadline=deadline,
        ray=ray,
        out=folder,
        overwrite=overwrite,
    )
    return run_selection(request, progress or no_progress)
