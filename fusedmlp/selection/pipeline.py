"""One selection from start to finish: candidates, latency, training, choice, files."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import fusedmlp
from fusedmlp.errors import InputError
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.selection import candidates, report
from fusedmlp.selection.choice import Decision, choose_best, choose_largest
from fusedmlp.selection.costs import Cost, fits, measure_costs
from fusedmlp.selection.deadline import Deadline, Progress
from fusedmlp.selection.evaluation import evaluate_shapes
from fusedmlp.selection.journal import Journal, open_journal
from fusedmlp.selection.quality import SCORE, Problem, show_error
from fusedmlp.selection.request import Request
from fusedmlp.selection.result import (
    RESULT_FILES,
    NothingFits,
    Selection,
    json_bytes,
    refuse_earlier,
)
from fusedmlp.selection.runners import open_runner
from fusedmlp.selection.search import Search, Standing
from fusedmlp.selection.settings import MAX_PARAMS, Limits
from fusedmlp.selection.shipping import Shipment, load_model, ship
from fusedmlp.selection.smoothness import probe_smoothness
from fusedmlp.selection.training import Trainer
from fusedmlp.shapes.shape import Shape
from fusedmlp.trust import verdicts

TRIALS_FOLDER = "trials"
_LATENCY_SHARE = 0.3  # of a time budget that also has to pay for training
_LARGEST_GUESSED_BUDGET = MAX_PARAMS // 4


def refuse_to_overwrite(out: Path) -> None:
    # Beside unfinished trials, a model without a report is that run's own, cut off while saving.
    unfinished = (out / TRIALS_FOLDER / "run.json").exists()
    refuse_earlier(out, RESULT_FILES[:1] if unfinished else RESULT_FILES)


def run_selection(request: Request, progress: Progress) -> Selection:
    with _journal(request) as journal:
        selection = _select(request, journal, progress)
        if request.out is not None:
            selection.save(request.out, overwrite=True)  # checked before the work began
        if selection.report["complete"] or request.out is None:
            journal.clear()
        return selection


@contextmanager
def _journal(request: Request) -> Iterator[Journal]:
    if request.out is None:
        with _journal_in_cache(request) as journal:
            yield journal
        return
    folder = request.out / TRIALS_FOLDER
    with open_journal(folder, request.identity(), overwrite=request.overwrite) as journal:
        if not request.overwrite:  # again, as another run may have finished while the data loaded
            refuse_earlier(request.out, RESULT_FILES[:1])
        yield journal


@contextmanager
def _journal_in_cache(request: Request) -> Iterator[Journal]:
    """Without an output folder, an interrupted run is found again by its data and settings."""
    with ExitStack() as stack:
        journal = Journal()
        # Not for `evaluate`: it can change unseen, and here no one has asked to resume.
        if request.data is not None and request.evaluate is None:
            identity = {**request.identity(), "version": fusedmlp.__version__}
            name = hashlib.sha256(json_bytes(identity)).hexdigest()[:20]
            # A read-only or absent home, or the same run beside this one, must not stop it.
            with suppress(InputError, OSError, RuntimeError):
                folder = verdicts.folder() / "select" / name
                journal = stack.enter_context(open_journal(folder, identity, overwrite=True))
        try:
            yield journal
        except NothingFits:
            journal.clear()
            raise


def _select(request: Request, journal: Journal, progress: Progress) -> Selection:
    data, deployment = request.data, request.deployment
    notes = [] if data is None else list(data.notes)
    # Time to score and save the pick.
    deadline = Deadline(request.deadline.at - min(0.1 * request.deadline.left, 3))
    problem = None if data is None else Problem.of(data, request.recipe.seed)
    probe = None if problem is None else probe_smoothness(problem.data, problem.split.train)
    scored = data is not None or request.evaluate is not None

    shapes = candidates.in_trial_order(
        _shapes(request, journal, deadline.share(0.5), progress, notes, scored=scored),
        deep_first=probe is not None and probe.verdict == "smooth",
        hurried=math.isfinite(deadline.at),
    )
    for_latency = deadline.share(_LATENCY_SHARE) if scored else deadline
    costs = _costs(shapes, request, journal, for_latency, progress)
    if not any(fits(cost, request.limits) for cost in costs.values()) and not deadline.passed:
        costs = _costs(shapes, request, journal, deadline, progress)
    fitting = [shape for shape in shapes if fits(costs[shape], request.limits)]

    metric, standings, shipment = None, {}, None
    if request.evaluate is not None:
        metric = SCORE
        standings = evaluate_shapes(request.evaluate, fitting, journal, deadline, progress)
    elif problem is not None:
        metric = problem.metric
        standings = _train(fitting, problem, request, journal, deadline, progress)
    if metric is None:
        decision = choose_largest(costs, request.limits)
    else:
        decision = choose_best(costs, request.limits, standings, metric, request.error_limit)
    if decision.choice is not None and problem is not None and request.evaluate is None:
        shape = decision.choice.shape
        shipment = _ship(shape, standings[shape], problem, request, notes)

    notes += _run_notes(request, decision, journal)
    content = json_bytes(
        report.build_report(request, decision, metric, problem, probe, shipment, notes)
    )
    if decision.choice is None:
        raise NothingFits(decision.reason, json.loads(content))
    files, model = {report.REPORT_FILE: content}, None
    if shipment is not None:
        files[report.MODEL_FILE], model = shipment.content, load_model(shipment, deployment.device)
        if shipment.scaling is not None:
            files[report.SCALING_FILE] = json_bytes(report.scaling_record(shipment))
    return Selection(
        decision.choice, decision.reason, decision.candidates, model, json.loads(content), files
    )


def _shapes(
    request: Request,
    journal: Journal,
    deadline: Deadline,
    progress: Progress,
    notes: list[str],
    *,
    scored: bool,
) -> list[Shape]:
    space, sizes, deployment = request.space, (request.inputs, request.outputs), request.deployment
    budget = candidates.budget_of(space, *sizes)
    open_ended = space.params is None and not scored
    if open_ended and request.limits != Limits() and deployment.recorded is None:
        # No budget was given, so the limits alone say how large is too large.
        while budget * 4 <= _LARGEST_GUESSED_BUDGET and not deadline.passed:
            tried = candidates.friendly_shapes(space, budget, *sizes)
            costs = _costs(tried, request, journal, deadline, progress)
            if not any(fits(cost, request.limits) for cost in costs.values()):
                break
            budget *= 4
    shapes = candidates.candidate_shapes(space, budget, *sizes, shrink=4 if scored else 2)
    if deployment.recorded is not None:
        # A profile's own shapes count too: it may have been recorded for another budget.
        most = space.params or MAX_PARAMS
        usable = [s for s in deployment.recorded if candidates.belongs(s, space, most, *sizes)]
        if not usable:
            raise InputError(
                f"the profile {deployment.profile} has no candidate with {request.inputs} inputs "
                f"and {request.outputs} outputs; record one on the deployment machine with: "
                f"fusedmlp bench {_typed(shapes)} {_conditions(request)}"
            )
        if absent := [shape for shape in shapes if shape not in deployment.recorded]:
            notes.append(
                f"The profile lacks {len(absent)} candidates. To record all: "
                f"fusedmlp bench {_typed(shapes)} {_conditions(request)}"
            )
        shapes = list(dict.fromkeys([*shapes, *usable]))
    if space.params is None and deployment.recorded is None:
        notes.append(f"Tried up to {budget:,} parameters; --params sets the budget.")
    for left_out in candidates.family_at(space, budget, *sizes).rejected:
        notes.append(f"No candidate of depth {left_out.depth}: {left_out.reason}.")
    return shapes


def _typed(shapes: Sequence[Shape]) -> str:
    return " ".join(str(shape).replace("×", "x") for shape in shapes)


def _conditions(request: Request) -> str:
    return f"--rows {request.deployment.rows} --dtype {request.deployment.dtype}"


def _costs(
    shapes: Sequence[Shape],
    request: Request,
    journal: Journal,
    deadline: Deadline,
    progress: Progress,
) -> dict[Shape, Cost | None]:
    """None for a shape that the deadline left unmeasured."""
    missing = [shape for shape in shapes if shape not in journal.costs]
    if missing:
        progress("Latency", 0, len(missing))
    measured = measure_costs(missing, request.deployment, request.limits, deadline)
    for done, (shape, cost) in enumerate(measured, start=1):
        journal.save_cost(shape, cost)
        progress("Latency", done, len(missing))
    return {shape: journal.costs.get(shape) for shape in shapes}


def _train(
    shapes: Sequence[Shape],
    problem: Problem,
    request: Request,
    journal: Journal,
    deadline: Deadline,
    progress: Progress,
) -> dict[Shape, Standing]:
    if not shapes:
        return {}
    trainer = Trainer(problem, request.recipe, request.deployment.device, request.deployment.dtype)
    # Ray starts only now, so that it cannot disturb the latencies.
    with open_runner(trainer, request.ray) as runner:
        return Search(shapes, problem, request.recipe, journal).run(runner, deadline, progress)


def _ship(
    shape: Shape, standing: Standing, problem: Problem, request: Request, notes: list[str]
) -> Shipment:
    weights = min(standing.outcomes, key=lambda outcome: outcome.rank).weights
    assert weights is not None
    dtype, limit = resolve_dtype(request.deployment.dtype), request.error_limit
    shipment = ship(problem, shape, weights, dtype, request.deployment.device, limit)
    if (standing.steps or 0) * request.recipe.batch_size < 3 * len(problem.split.train):
        notes.append("Training saw each row under three times; more --steps may do better.")
    if shipment.warning:
        notes.append(shipment.warning)
    if not math.isfinite(shipment.test.error):
        notes.append("The model overflows on some test rows, far outside the training range.")
    elif limit is not None and shipment.test.error > limit:
        shown = show_error(shipment.test.error, problem.metric)
        notes.append(f"The quality limit holds on validation rows, but not on test rows: {shown}.")
    return shipment


def _run_notes(request: Request, decision: Decision, journal: Journal) -> list[str]:
    notes = []
    if journal.resumed:
        notes.append(f"Resumed with {journal.resumed:,} saved trials.")
    undone: dict[str, list[str]] = {}
    for one in decision.candidates:
        if one.untried:
            undone.setdefault(one.untried, []).append(str(one.shape))
    if undone:
        lists = "; ".join(f"{', '.join(shapes)} ({what})" for what, shapes in undone.items())
        notes.append(f"The time budget ran short. Left untried or unfinished: {lists}.")
        if request.out is not None and decision.choice is not None:
            notes.append("The same command with --overwrite continues from here.")
    return notes
