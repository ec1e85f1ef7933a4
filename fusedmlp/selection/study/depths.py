"""The depth-against-width study: every depth at equal parameters and FLOP, scored on a grid."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fusedmlp.files import prepare_folder, write_atomically
from fusedmlp.selection.datasets import sample_function
from fusedmlp.selection.deadline import Progress
from fusedmlp.selection.request import NewFolder, Request
from fusedmlp.selection.result import json_bytes, refuse_earlier
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.study.smoothness import probe_smoothness
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.search import Search, Standing
from fusedmlp.selection.trials.training import Trainer
from fusedmlp.shapes.shape import Shape

STUDY_FILE = "study.json"


def run_study(functions: Sequence[str], request: Request) -> tuple[dict[str, Any], Path | None]:
    """The results, and the folder that has them.

    Rates are tuned on full runs. No depth is dropped or chosen, so all seeds see the grid.
    """
    sampled = (sample_function(function, seed=request.recipe.seed) for function in functions)
    distinct = {data.source.partition(":")[0]: data for data in sampled}
    requests = {name: request.fitted_to(data) for name, data in distinct.items()}
    for each in requests.values():
        each.space.check_own_shapes()
    space, deployment, out = request.space, request.deployment, request.out
    recipe = replace(each.recipe, equal_flop=True)  # all targets have as many rows
    settings = {name: getattr(space, name) for name in ("params", "depths", "min_width")}
    settings |= {"shapes": [list(shape.sizes) for shape in space.shapes], **asdict(recipe)}
    settings["dtype"] = deployment.dtype
    if isinstance(out, NewFolder):
        prepare_folder(out.parent)
    elif out is not None and not request.overwrite:
        refuse_earlier(out, [STUDY_FILE])
    targets: list[dict[str, Any]] = []
    journals = []
    with ExitStack() as stack:
        for place, (name, data) in enumerate(distinct.items()):
            trainer = Trainer(Problem.of(data), recipe, deployment.device, deployment.dtype)
            journal = Journal(score=trainer.score)
            if isinstance(out, Path):
                identity = {"data": data.digest(), "device": deployment.device.type, **settings}
                journal = replace(journal, folder=out / f"trials-{name}", identity=identity)
                stack.enter_context(journal.open(overwrite=request.overwrite))
            journals.append(journal)
            own = replace(requests[name], progress=_named(request.progress, name))
            family = own.space.family(own.space.budget())
            shapes = list(dict.fromkeys([*family.shapes, *space.shapes]))
            deadline = request.deadline.share(1 / (len(distinct) - place))
            standings = Search(shapes, trainer, journal, own, thorough=True).run(deadline)
            targets.append(
                {
                    "function": data.source,
                    "verdict": probe_smoothness(data, data.split.train).verdict,
                    "grid_points": len(data.split.test),
                    "shapes": [_row(shape, standings[shape], trainer) for shape in shapes],
                }
            )
        document = {
            "format": "fusedmlp-study",
            "format_version": 1,
            "complete": not any(row["untried"] for one in targets for row in one["shapes"]),
            "environment": asdict(deployment.environment),
            "settings": settings,
            "targets": targets,
        }
        if out is not None:
            out = out.make() if isinstance(out, NewFolder) else out
            write_atomically(out / STUDY_FILE, json_bytes(document))
        if document["complete"]:
            for journal in journals:
                journal.clear()
    return document, out


def _named(progress: Progress, name: str) -> Progress:
    return lambda stage, done, total: progress(f"{name}: {stage}", done, total)


def _row(shape: Shape, standing: Standing, trainer: Trainer) -> dict[str, Any]:
    problem, grid = trainer.problem, trainer.problem.split.test
    rmse, worst = [], []
    for outcome in standing.outcomes if standing.full_length else ():
        assert outcome.weights is not None
        outputs = problem.outputs(trainer.deployed(shape, outcome.weights), grid, problem.scaling)
        if math.isfinite(error := problem.grade(grid, outputs)[0]):
            rmse.append(error)
            worst.append(float(abs(outputs - problem.data.y[grid]).max()))
    return {
        "sizes": list(shape.sizes),
        "parameters": shape.parameters,
        "learning_rate": standing.learning_rate,
        "steps": standing.steps,
        # Backward costs twice the forward pass.
        "training_flop": 3 * shape.flops * trainer.recipe.batch_size * (standing.steps or 0),
        "rmse": statistics.median(rmse) if rmse else None,
        "max_error": statistics.median(worst) if worst else None,
        "rmse_by_seed": rmse,
        "max_error_by_seed": worst,
        "seconds": statistics.median(one.seconds for one in standing.outcomes) if rmse else None,
        "training_seconds": standing.seconds,
        "failure": standing.failure,
        "untried": standing.untried,
    }
