"""One selection from start to finish: candidates, latency, scores, choice, files."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fusedmlp.deployment.folder import REPORT_FILE
from fusedmlp.deployment.saved import Saved, open_files
from fusedmlp.errors import InputError
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.selection import candidates
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.objective import Objective, Training
from fusedmlp.selection.report import build_report, model_files
from fusedmlp.selection.request import Request
from fusedmlp.selection.result import NothingFits, Selection, json_bytes
from fusedmlp.selection.scoring.choice import Decision, choose_best, choose_largest
from fusedmlp.selection.scoring.costs import Cost, fits, measure_costs
from fusedmlp.selection.scoring.quality import Problem, show_error
from fusedmlp.selection.scoring.serving import time_predict
from fusedmlp.selection.scoring.verdict import judge
from fusedmlp.selection.settings import MAX_PARAMS, Limits, fit_batch
from fusedmlp.selection.shipping import Shipment, ship
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.search import Standing
from fusedmlp.selection.workspace import run_and_keep
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import duration, plural

# Shares of what is left of a time budget that also has to pay for training.
_LATENCY_SHARE = 0.3
_BASELINE_SHARE = 0.15
_LARGEST_GUESSED_BUDGET = MAX_PARAMS // 4


def run_selection(objective: Objective, request: Request) -> Selection:
    candidates.check_own_shapes(request.space, objective.inputs, objective.outputs)
    notes: list[str] = []
    if (problem := objective.problem) is not None:
        recipe, on_batches = fit_batch(request.recipe, len(problem.split.train))
        notes += [*problem.data.notes, *on_batches]
        request = replace(request, recipe=recipe)
    return run_and_keep(
        objective, request, lambda journal: _Pipeline(objective, request, journal, notes).run()
    )


@dataclass
class _Pipeline:
    objective: Objective
    request: Request
    journal: Journal
    notes: list[str]

    def run(self) -> Selection:
        objective, request, metric = self.objective, self.request, self.objective.metric
        # Time to score and save the pick.
        deadline = Deadline(request.deadline.at - min(0.1 * request.deadline.left, 3))
        probe = objective.probe()
        shapes = candidates.in_trial_order(
            self._shapes(deadline.share(0.5)),
            deep_first=probe is not None and probe.verdict == "smooth",
            hurried=math.isfinite(deadline.at),
        )
        costs = self._costs(shapes, deadline.share(_LATENCY_SHARE) if metric else deadline)
        if not self._fitting(costs) and not deadline.passed:
            costs = self._costs(shapes, deadline)

        rivals, standings = {}, {}
        if fitting := self._fitting(costs):
            if isinstance(objective, Training):
                rivals = objective.baselines(request, deadline.share(_BASELINE_SHARE), self.notes)
            standings = objective.score(fitting, request, self.journal, deadline)
        if metric is None:
            decision = choose_largest(costs, request.limits)
        else:
            limit, rule = request.error_limit, request.pick
            decision = choose_best(costs, request.limits, standings, metric, limit, rule)

        choice, shipment, verdict, saved, files = decision.choice, None, None, None, {}
        if choice is not None and isinstance(objective, Training):
            shipment = self._ship(choice.shape, standings[choice.shape], objective.problem)
            verdict = judge(objective.problem, shipment.test, rivals)
            files = model_files(objective.problem, shipment)
            self.notes += verdict.notes
        self._note_what_is_left(decision)
        report = build_report(
            objective, request, decision, probe, files, shipment, verdict, self.notes
        )
        objective.amend(report, shipment)
        files[REPORT_FILE] = json_bytes(report)
        if shipment is not None:
            saved = open_files(files.__getitem__, request.deployment.device, "the selection")
            self._time_predict(saved, report)
            files[REPORT_FILE] = json_bytes(report)
        report = json.loads(files[REPORT_FILE])
        if choice is None:
            raise NothingFits(decision.reason, report)
        model = saved.model if saved else None
        return Selection(choice, decision.reason, decision.candidates, model, report, files)

    def _shapes(self, deadline: Deadline) -> list[Shape]:
        space, recorded = self.request.space, self.request.deployment.recorded
        if space.shapes and not space.depths:
            return list(space.shapes)
        sizes, scored = (self.objective.inputs, self.objective.outputs), self.objective.metric
        budget = candidates.budget_of(space, *sizes)
        open_ended = space.params is None and recorded is None
        if open_ended and not scored and self.request.limits != Limits():
            # No budget was given, so the limits alone say how large is too large.
            while budget * 4 <= _LARGEST_GUESSED_BUDGET and not deadline.passed:
                tried = candidates.friendly_shapes(space, budget, *sizes)
                if not self._fitting(self._costs(tried, deadline)):
                    break
                budget *= 4
        shapes = candidates.candidate_shapes(space, budget, *sizes, shrink=4 if scored else 2)
        shapes = list(dict.fromkeys([*shapes, *space.shapes]))
        if recorded is not None:
            shapes = self._with_recorded(shapes, list(recorded))
        if open_ended:
            self.notes.append(f"Tried up to {budget:,} parameters; --params sets the budget.")
        for left_out in candidates.family_at(space, budget, *sizes).rejected:
            self.notes.append(f"No candidate of depth {left_out.depth}: {left_out.reason}.")
        return shapes

    def _with_recorded(self, shapes: list[Shape], recorded: list[Shape]) -> list[Shape]:
        """A profile's own shapes count too: it may have been recorded for another budget."""
        space, deployment = self.request.space, self.request.deployment
        inputs, outputs = self.objective.inputs, self.objective.outputs
        usable = [shape for shape in recorded if candidates.belongs(shape, space, inputs, outputs)]
        command = (
            f"fusedmlp bench {candidates.typed(shapes)} "
            f"--rows {deployment.rows} --dtype {deployment.dtype}"
        )
        if not usable and set(space.shapes).isdisjoint(recorded):
            raise InputError(
                f"the profile {deployment.profile} has no candidate with {inputs} inputs and "
                f"{outputs} outputs; record one on the deployment machine with: {command}"
            )
        if absent := len(set(shapes).difference(recorded)):
            lacking = plural(absent, "candidate")
            self.notes.append(f"The profile lacks {lacking}. To record all: {command}")
        return list(dict.fromkeys([*shapes, *usable]))

    def _costs(self, shapes: Sequence[Shape], deadline: Deadline) -> dict[Shape, Cost | None]:
        """None for a shape that the deadline left unmeasured."""
        request, known = self.request, self.journal.costs
        if missing := [shape for shape in shapes if shape not in known]:
            request.progress("Latency", 0, len(missing))
        measured = measure_costs(
            missing, request.deployment, request.limits, deadline, self.objective.activations, known
        )
        for done, (shape, cost) in enumerate(measured, start=1):
            self.journal.save_cost(shape, cost)
            request.progress("Latency", done, len(missing))
        return {shape: known.get(shape) for shape in shapes}

    def _fitting(self, costs: dict[Shape, Cost | None]) -> list[Shape]:
        return [shape for shape, cost in costs.items() if fits(cost, self.request.limits)]

    def _ship(self, shape: Shape, standing: Standing, problem: Problem) -> Shipment:
        request, limit = self.request, self.request.error_limit
        weights = min(standing.outcomes, key=lambda outcome: outcome.rank).weights
        assert weights is not None
        dtype = resolve_dtype(request.deployment.dtype)
        shipment = ship(problem, shape, weights, dtype, request.deployment.device, limit)
        if (standing.steps or 0) * request.recipe.batch_size < 3 * len(problem.split.train):
            self.notes.append("Training saw each row under 3 times; more --steps may do better.")
        if shipment.warning:
            self.notes.append(shipment.warning)
        if limit is not None and limit < shipment.test.error < math.inf:
            shown = show_error(shipment.test.error, problem.metric)
            self.notes.append(
                f"The quality limit holds on validation rows, but not on test rows: {shown}."
            )
        return shipment

    def _time_predict(self, saved: Saved, report: dict[str, Any]) -> None:
        """Not with a profile, whose latencies are another machine's."""
        request, choice = self.request, report["choice"]
        rows, limit = request.deployment.rows, request.limits.median_us or math.inf
        choice |= {"predict_us": None, "predict_row_us": None}
        if request.deployment.profile is None and not request.deadline.passed:
            choice |= time_predict(saved, rows)
        if (taken := choice["predict_us"] or 0) > limit:
            report["notes"].append(
                f"`predict` breaks the latency limit of {duration(limit)}: it takes "
                f"{duration(taken)} for {plural(rows, 'raw row')}. The limit holds only for the "
                "model's own call, on encoded rows."
            )

    def _note_what_is_left(self, decision: Decision) -> None:
        if self.journal.refusal:
            self.notes.append(f"Started afresh: {self.journal.refusal}.")
        if self.journal.resumed:
            self.notes.append(f"Resumed with {plural(self.journal.resumed, 'saved trial')}.")
        undone: dict[str, list[str]] = {}
        for one in decision.candidates:
            if one.untried:
                undone.setdefault(one.untried, []).append(str(one.shape))
        if undone:
            lists = "; ".join(f"{', '.join(shapes)} ({what})" for what, shapes in undone.items())
            self.notes.append(f"The time budget ran short. Left untried or unfinished: {lists}.")
            if isinstance(self.request.out, Path) and decision.choice is not None:
                self.notes.append("The same command with --overwrite continues from here.")
