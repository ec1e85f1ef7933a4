"""One selection from start to finish: candidates, latency, training, choice, files."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fusedmlp.deployment.folder import ENCODING_FILE, MODEL_FILE, REPORT_FILE, SCALING_FILE
from fusedmlp.deployment.saved import open_files
from fusedmlp.errors import InputError
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.selection import candidates, report
from fusedmlp.selection.deadline import Deadline, Progress
from fusedmlp.selection.request import Request
from fusedmlp.selection.result import NothingFits, Selection, json_bytes
from fusedmlp.selection.scoring.baselines import baseline_answers, constant_answers
from fusedmlp.selection.scoring.choice import Decision, choose_best, choose_largest
from fusedmlp.selection.scoring.costs import Cost, fits, measure_costs
from fusedmlp.selection.scoring.quality import SCORE, Problem, show_error
from fusedmlp.selection.scoring.verdict import judge
from fusedmlp.selection.settings import MAX_PARAMS, Limits, fit_batch
from fusedmlp.selection.shipping import Shipment, ship
from fusedmlp.selection.study.smoothness import probe_smoothness
from fusedmlp.selection.trials.evaluation import evaluate_shapes
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.runners import open_runner
from fusedmlp.selection.trials.search import Search, Standing
from fusedmlp.selection.workspace import run_and_keep
from fusedmlp.shapes.shape import Shape

# Shares of what is left of a time budget that also has to pay for training.
_LATENCY_SHARE = 0.3
_BASELINE_SHARE = 0.15
_LARGEST_GUESSED_BUDGET = MAX_PARAMS // 4


def run_selection(request: Request, progress: Progress) -> Selection:
    candidates.check_own_shapes(request.space, request.inputs, request.outputs)
    notes: list[str] = []
    if request.problem is not None:
        recipe, on_batches = fit_batch(request.recipe, len(request.problem.split.train))
        notes += [*request.problem.data.notes, *on_batches]
        request = replace(request, recipe=recipe)
    return run_and_keep(request, lambda journal: _select(request, journal, progress, notes))


def _select(request: Request, journal: Journal, progress: Progress, notes: list[str]) -> Selection:
    problem = request.problem
    # Time to score and save the pick.
    deadline = Deadline(request.deadline.at - min(0.1 * request.deadline.left, 3))
    probe = None
    if problem is not None and request.rivals:
        probe = probe_smoothness(problem.data, problem.split.train)
    scored = problem is not None or request.evaluate is not None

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

    metric, standings, rivals = None if problem is None else problem.metric, {}, {}
    if request.evaluate is not None:
        metric = SCORE
        standings = evaluate_shapes(request.evaluate, fitting, journal, deadline, progress)
    elif problem is not None and fitting and not request.rivals:
        rivals = constant_answers(problem)
        standings = _train(fitting, problem, request, journal, deadline, progress)
    elif problem is not None and fitting:
        progress("Baselines", 0, 1)
        rivals = baseline_answers(
            problem, request.recipe.seed, deadline.share(_BASELINE_SHARE), notes
        )
        progress("Baselines", 1, 1)
        standings = _train(fitting, problem, request, journal, deadline, progress)
    if metric is None:
        decision = choose_largest(costs, request.limits)
    else:
        limit, rule = request.error_limit, request.pick
        decision = choose_best(costs, request.limits, standings, metric, limit, rule)

    choice, shipment, verdict, files = decision.choice, None, None, {}
    if choice is not None and problem is not None and request.evaluate is None:
        shipment = _ship(choice.shape, standings[choice.shape], problem, request, notes)
        verdict, files = judge(problem, shipment.test, rivals), _model_files(problem, shipment)
        notes += verdict.notes
    notes += _run_notes(request, decision, journal)
    document = report.build_report(
        request, decision, metric, probe, files, shipment, verdict, notes
    )
    if request.amend is not None:
        request.amend(document, shipment)
    files[REPORT_FILE] = json_bytes(document)
    document = json.loads(files[REPORT_FILE])
    if choice is None:
        raise NothingFits(decision.reason, document)
    saved = shipment and open_files(files.__getitem__, request.deployment.device, "the selection")
    model = saved.model if saved else None
    return Selection(choice, decision.reason, decision.candidates, model, document, files)


def _model_files(problem: Problem, shipment: Shipment) -> dict[str, bytes]:
    encoding = json_bytes(problem.data.encoder.to_json())
    files = {MODEL_FILE: shipment.content, ENCODING_FILE: encoding}
    if shipment.scaling is not None:
        files[SCALING_FILE] = json_bytes(report.scaling_record(shipment))
    return files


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
    if space.shapes and not space.depths:
        return list(space.shapes)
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
    shapes = list(dict.fromkeys([*shapes, *space.shapes]))
    if deployment.recorded is not None:
        # A profile's own shapes count too: it may have been recorded for another budget.
        most = space.params or MAX_PARAMS
        usable = [s for s in deployment.recorded if candidates.belongs(s, space, most, *sizes)]
        if not usable and not set(space.shapes) & deployment.recorded.keys():
            raise InputError(
                f"the profile {deployment.profile} has no candidate with {request.inputs} inputs "
                f"and {request.outputs} outputs; record one on the deployment machine with: "
                f"fusedmlp bench {candidates.typed(shapes)} {_conditions(request)}"
            )
        if absent := [shape for shape in shapes if shape not in deployment.recorded]:
            notes.append(
                f"The profile lacks {len(absent)} candidates. To record all: "
                f"fusedmlp bench {candidates.typed(shapes)} {_conditions(request)}"
            )
        shapes = list(dict.fromkeys([*shapes, *usable]))
    if space.params is None and deployment.recorded is None:
        notes.append(f"Tried up to {budget:,} parameters; --params sets the budget.")
    for left_out in candidates.family_at(space, budget, *sizes).rejected:
        notes.append(f"No candidate of depth {left_out.depth}: {left_out.reason}.")
    return shapes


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
    measured = measure_costs(
        missing, request.deployment, request.limits, deadline, request.activations, journal.costs
    )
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
    deployment = request.deployment
    trainer = request.trainer(problem, request.recipe, deployment.device, deployment.dtype)
    if request.pick == "fastest":  # a short run cannot tell whether a full one would be enough
        search = Search(shapes, trainer, journal, spared=shapes, enough=request.error_limit or 0)
    else:
        search = Search(shapes, trainer, journal, spared=request.space.shapes)
    # Ray starts only now, so that it cannot disturb the latencies.
    with open_runner(trainer, request.ray) as runner:
        return search.run(runner, deadline, progress)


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
    if limit is not None and limit < shipment.test.error < math.inf:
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
        if isinstance(request.out, Path) and decision.choice is not None:
            notes.append("The same command with --overwrite continues from here.")
    return notes
