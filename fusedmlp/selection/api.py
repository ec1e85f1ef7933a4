"""`fusedmlp.select`: its options, checked and handed to the pipeline."""

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder
from fusedmlp.selection import settings, units
from fusedmlp.selection.cluster import check_address
from fusedmlp.selection.costs import read_deployment
from fusedmlp.selection.deadline import Deadline, Progress, no_progress, now
from fusedmlp.selection.evaluation import Evaluate
from fusedmlp.selection.loading import Names
from fusedmlp.selection.origin import open_dataset
from fusedmlp.selection.pipeline import refuse_to_overwrite, run_selection
from fusedmlp.selection.request import Request, check_sizes
from fusedmlp.selection.result import Selection
from fusedmlp.selection.settings import Recipe, count, optional
from fusedmlp.shapes.family import DEFAULT_DEPTHS


def select(
    data: Any = None,
    *,
    target: Names = None,
    ignore: Names = None,
    task: str | None = None,
    drop_bad_rows: bool = False,
    function: str | Callable[[Any], Any] | None = None,
    domain: Any = None,
    evaluate: Evaluate | None = None,
    inputs: int | str | None = None,
    outputs: int | str | None = None,
    params: int | str | None = None,
    depths: Iterable[int] | int | str = DEFAULT_DEPTHS,
    min_width: int | str = 16,
    max_latency: str | float | None = None,
    max_p99: str | float | None = None,
    max_memory: str | int | None = None,
    max_error: str | float | None = None,
    min_accuracy: str | float | None = None,
    min_score: float | None = None,
    rows: int | str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    profile: str | os.PathLike[str] | None = None,
    steps: int | str = Recipe.steps,
    batch_size: int | str = Recipe.batch_size,
    seeds: int | str = Recipe.seeds,
    seed: int = Recipe.seed,
    equal_flop: bool = False,
    mup: bool = False,
    time_budget: str | float | None = None,
    ray: str | None = None,
    out: str | os.PathLike[str] | None = None,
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
    space = settings.read_space(params, depths, min_width)
    limits = settings.read_limits(max_latency, max_p99, max_memory)
    recipe = settings.read_recipe(steps, batch_size, seeds, seed, equal_flop, mup)
    deployment = read_deployment(rows, dtype, device, profile)
    sizes = optional(count, inputs, "--inputs"), optional(count, outputs, "--outputs")
    if evaluate is not None and not callable(evaluate):
        raise InputError(f"evaluate must be a function of a Shape, not {evaluate!r:.40}")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (stage, done, total), not {progress!r}")
    folder = None if out is None else Path(os.path.expanduser(out))
    if folder is not None and not overwrite:
        refuse_to_overwrite(folder)

    unsourced = data is None and function is None
    if unsourced and None in sizes and (sizes != (None, None) or evaluate is not None):
        raise InputError("without data or a function, give both --inputs and --outputs")
    dataset = open_dataset(
        data,
        function,
        target=target,
        ignore=ignore,
        task=task,
        drop_bad_rows=drop_bad_rows,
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
    request = Request(
        data=dataset,
        evaluate=evaluate,
        inputs=sizes[0],
        outputs=sizes[1],
        space=space,
        limits=limits,
        error_limit=settings.read_quality_limit(measured, max_error, min_accuracy, min_score),
        recipe=recipe,
        deployment=deployment,
        deadline=deadline,
        ray=ray,
        out=folder,
        overwrite=overwrite,
    )
    if folder is not None:
        prepare_folder(folder)
    return run_selection(request, progress or no_progress)
