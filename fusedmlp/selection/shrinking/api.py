"""`fusedmlp.shrink`: a selection whose candidates start from a trained model."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusedmlp.data.options import Names
from fusedmlp.deployment.folder import RESULT_FILES
from fusedmlp.deployment.saved import Saved
from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.latency.cases import element_bytes
from fusedmlp.selection.candidates import MAX_PARAMS
from fusedmlp.selection.deadline import Progress
from fusedmlp.selection.pipeline import run_selection
from fusedmlp.selection.request import NewFolder, read_request
from fusedmlp.selection.result import Selection
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.shrinking.distilling import Distilling
from fusedmlp.selection.shrinking.original import open_model
from fusedmlp.selection.shrinking.plans import read_budget
from fusedmlp.selection.shrinking.task import set_task
from fusedmlp.selection.workspace import refuse_result


def shrink(
    model: nn.Module | str | os.PathLike[str] | Selection | Saved,
    data: Any,
    *,
    to: str | int | float,
    activation: str | None = None,
    output_activation: str | None = None,
    target: Names = None,
    ignore: Names = None,
    task: str | None = None,
    drop_bad_rows: bool = False,
    test: Any = None,
    group: str | None = None,
    time: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    rows: int | str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    runtime: str = "torch",
    steps: int | str = Recipe.steps,
    batch_size: int | str = Recipe.batch_size,
    seed: int = Recipe.seed,
    time_budget: str | float | None = None,
    ray: str | None = None,
    out: str | os.PathLike[str] | NewFolder | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Selection:
    """Make a trained model smaller, and measure what that costs. `model` is not changed.

    `model` is any module that maps rows to rows, the checkpoint of a plain MLP, or a result of
    `select`. `data` holds inputs like those that it will see, as `select` takes them; labels are
    optional, and only score the result.
    `to` is a share ("50%" or 0.5), a count, a size ("2MB") or a latency ("200us").

    The other keywords are the options of `fusedmlp shrink`, which its `--help` lists.
    Raises a ValueError for bad input, and if nothing fits.
    """
    # It has one seed: all runs of a shape start from the same weights, so they hardly differ.
    request = read_request(locals())
    if isinstance(model, str | os.PathLike) and isinstance(request.out, Path):
        path, folder = user_path(model).resolve(), request.out.resolve()
        if path == folder or (path.parent == folder and path.name in RESULT_FILES):
            raise InputError(f"--out {out} holds the original, which stays; choose another folder")
    refuse_result(request)

    options, at = {**vars(request.table), "seed": request.recipe.seed}, request.deployment
    original, dataset = open_model(model, data, activation, output_activation, options, at.device)
    if original.parameters > MAX_PARAMS:
        raise InputError(f"{original.source} is past the limit of {MAX_PARAMS:,} parameters")
    budget = read_budget(to, original, element_bytes(at.dtype))
    scoring = set_task(original, dataset, task)
    if scoring.warning:  # now, while the user can still stop the run
        warnings.warn(scoring.warning, stacklevel=2)
    return run_selection(Distilling(request, original, scoring, budget))
