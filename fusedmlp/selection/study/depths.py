"""The depth-against-width study: every depth at equal parameters and FLOP, scored on a grid."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fusedmlp.deployment.model import plain_network
from fusedmlp.files import prepare_folder, write_atomically
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.selection.candidates import budget_of, check_own_shapes, family_at
from fusedmlp.selection.deadline import Progress
from fusedmlp.selection.request import Request
from fusedmlp.selection.result import NewFolder, json_bytes, refuse_earlier
from fusedmlp.selection.scoring.quality import Problem, assess
from fusedmlp.selection.settings import fit_batch
from fusedmlp.selection.study.functions import sample_function
from fusedmlp.selection.study.smoothness import probe_smoothness
from fusedmlp.selection.trials.journal import Journal, open_journal
from fusedmlp.selection.trials.runners import open_runner
from fusedmlp.selection.trials.search import Search, Standing
from fusedmlp.selection.trials.training import Trainer
from fusedmlp.shapes.shape import Shape

STUDY_FILE = "study.json"


def run_study(functions: Sequence[str], request: Request) -> tuple[dict[str, Any], Path | None]:
    """The results, and the folder that has them.

    Rates are tuned on full runs. No depth is dropped or chosen, so all seeds see the grid.
    """
    space, deployment, out = request.space, request.deployment, request.out
    recipe, overwrite = replace(request.recipe, equal_flop=True), request.overwrite
    sampled = (sample_function(function, seed=recipe.seed) for function in functions)
    distinct = {data.source: data for data in sampled}
    problems = [Problem.of(data) for data in distinct.values()]
    recipe, _ = fit_batch(recipe, len(problems[0].split.train))
    own = [list(shape.sizes) for shape in space.shapes]
    settings = {**asdict(space), "shapes": own, **asdict(recipe), "dtype": deployment.dtype}
    for problem in problems:
        check_own_shapes(space, problem.data.inputs, problem.data.outputs)
    if isinstance(out, NewFolder):
        prepare_folder(out.parent)
    elif out is not None and not overwrite:
        refuse_earlier(out, [STUDY_FILE])
    targets: list[dict[str, Any]] = []
    journals = []
    with ExitStack() as stack:
        for place, problem in enumerate(problems):
            data, name = problem.data, problem.data.source.partition(":")[0]
            trainer = Trainer(problem, recipe, deployment.device, deployment.dtype)
            journal = Journal(score=trainer.score)
            if isinstance(out, Path):
                identity = {"data": data.digest(), "device": deployment.device.type, **settings}
                journal = replace(journal, folder=out / f"trials-{name}", identity=identity)
                stack.enter_context(open_journal(journal, overwrite=overwrite))
            journals.append(journal)
            sizes = data.inputs, data.outputs
            family = family_at(space, budget_of(space, *sizes), *sizes).shapes
            shapes = list(dict.fromkeys([*family, *space.shapes]))
            search = Search(shapes, trainer, journal, thorough=True)
            with open_runner(trainer, request.ray) as runner:
                deadline = request.deadline.share(1 / (len(problems) - place))
                standings = search.run(runner, deadline, _named(request.progress, name))
            targets.append(
                {
                    "function": data.source,
                    "verdict": probe_smoothness(data, problem.split.train).verdict,
                    "grid_points": len(problem.split.test),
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
    problem, dtype = trainer.problem, resolve_dtype(trainer.deployed_dtype)
    rmse, worst = [], []
    for outcome in standing.outcomes if standing.full_length else ():
        assert outcome.weights is not None
        model = plain_network(shape, outcome.weights, dtype, trainer.device, problem.activations)
        quality = assess(problem, problem.split.test, model, problem.scaling)
        if quality.max_error is not None:
            rmse.append(quality.error)
            worst.append(quality.max_error[0])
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
