"""One selection from start to finish: candidates, latency, scores, choice, files."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusedmlp.deployment.activations import Activations
from fusedmlp.deployment.folder import REPORT_FILE
from fusedmlp.deployment.saved import Saved, open_files
from fusedmlp.errors import InputError
from fusedmlp.selection.candidates import MAX_PARAMS, in_trial_order, typed
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.objective import Objective
from fusedmlp.selection.report import build_report
from fusedmlp.selection.result import NothingFits, Selection, json_bytes
from fusedmlp.selection.scoring.choice import Candidate, choose
from fusedmlp.selection.scoring.costs import Cost, fits, measure_costs
from fusedmlp.selection.scoring.serving import time_predict
from fusedmlp.selection.settings import Limits
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.workspace import run_and_keep
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import duration, plural

_LATENCY_SHARE = 0.3  # of what is left of a time budget that also has to pay for training
_LARGEST_GUESSED_BUDGET = MAX_PARAMS // 4


def run_selection(objective: Objective) -> Selection:
    return run_and_keep(objective, lambda journal: _Pipeline(objective, journal).run())


class _Pipeline:
    def __init__(self, objective: Objective, journal: Journal) -> None:
        self.objective, self.journal = objective, journal
        self.request, self.notes = objective.request, objective.notes

    def run(self) -> Selection:
        objective, request, metric = self.objective, self.request, self.objective.metric
        # Time to score and save the pick.
        deadline = Deadline(request.deadline.at - min(0.1 * request.deadline.left, 3))
        probe = objective.probe()
        shapes = in_trial_order(
            self._shapes(deadline.share(0.5)),
            deep_first=probe is not None and probe.verdict == "smooth",
            hurried=math.isfinite(deadline.at),
        )
        costs = self._costs(shapes, deadline.share(_LATENCY_SHARE) if metric else deadline)
        if not self._fitting(costs) and not deadline.passed:
            costs = self._costs(shapes, deadline)

        fitting = self._fitting(costs)
        standings = objective.score(fitting, self.journal, deadline) if fitting else {}
        choice, reason, table = choose(costs, standings, metric, request)

        report = build_report(objective, choice, reason, table, probe)
        shipment = objective.deliver(report, standings)
        self._note_what_is_left(choice, table)
        files, model = {}, None
        if shipment:
            files = {**shipment.files, REPORT_FILE: json_bytes(report)}
            saved = open_files(files.__getitem__, request.deployment.device, "the selection")
            self._time_predict(saved, report["choice"])
            model = saved.model
        files[REPORT_FILE] = json_bytes(report)
        report = json.loads(files[REPORT_FILE])
        if choice is None:
            raise NothingFits(reason, report)
        return Selection(choice, reason, table, model, report, files)

    def _shapes(self, deadline: Deadline) -> list[Shape]:
        space, recorded = self.request.space, self.request.deployment.recorded
        if space.shapes and not space.depths:
            return list(space.shapes)
        budget, scored = space.budget(), self.objective.metric
        open_ended = space.params is None and recorded is None
        if open_ended and not scored and self.request.limits != Limits():
            # No budget was given, so the limits alone say how large is too large.
            while budget * 4 <= _LARGEST_GUESSED_BUDGET and not deadline.passed:
                if not self._fitting(self._costs(space.friendly(budget), deadline)):
                    break
                budget *= 4
        shapes = space.candidates(budget, shrink=4 if scored else 2)
        if recorded is not None:
            shapes = self._with_recorded(shapes, list(recorded))
        if open_ended:
            self.notes.append(f"Tried up to {budget:,} parameters; --params sets the budget.")
        for left_out in space.family(budget).rejected:
            self.notes.append(f"No candidate of depth {left_out.depth}: {left_out.reason}.")
        return shapes

    def _with_recorded(self, shapes: list[Shape], recorded: list[Shape]) -> list[Shape]:
        """A profile's own shapes count too: it may have been recorded for another budget."""
        space, at = self.request.space, self.request.deployment
        usable = [shape for shape in recorded if shape in space]
        command = f"fusedmlp bench {typed(shapes)} --rows {at.rows} --dtype {at.dtype}"
        if not usable and set(space.shapes).isdisjoint(recorded):
            raise InputError(
                f"the profile {at.profile} has no candidate with {space.ends[0]} inputs and "
                f"{space.ends[1]} outputs; record one on the deployment machine with: {command}"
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
        kind = problem.activations if (problem := self.objective.problem) else Activations()
        measured = measure_costs(missing, request.deployment, request.limits, deadline, kind, known)
        for done, (shape, cost) in enumerate(measured, start=1):
            self.journal.save_cost(shape, cost)
            request.progress("Latency", done, len(missing))
        return {shape: known.get(shape) for shape in shapes}

    def _fitting(self, costs: dict[Shape, Cost | None]) -> list[Shape]:
        return [shape for shape, cost in costs.items() if fits(cost, self.request.limits)]

    def _time_predict(self, saved: Saved, choice: dict[str, Any]) -> None:
        """Not with a profile, whose latencies are another machine's."""
        request = self.request
        rows, limit = request.deployment.rows, request.limits.median_us or math.inf
        choice |= {"predict_us": None, "predict_row_us": None}
        if request.deployment.profile is None and not request.deadline.passed:
            choice |= time_predict(saved, rows)
        if (taken := choice["predict_us"] or 0) > limit:
            self.notes.append(
                f"`predict` breaks the latency limit of {duration(limit)}: it takes "
                f"{duration(taken)} for {plural(rows, 'raw row')}. The limit holds only for the "
                "model's own call, on encoded rows."
            )

    def _note_what_is_left(self, choice: Candidate | None, table: Sequence[Candidate]) -> None:
        if self.journal.refusal:
            self.notes.append(f"Started afresh: {self.journal.refusal}.")
        if self.journal.resumed:
            self.notes.append(f"Resumed with {plural(self.journal.resumed, 'saved trial')}.")
        undone: dict[str, list[str]] = {}
        for one in table:
            if one.untried:
                undone.setdefault(one.untried, []).append(str(one.shape))
        if undone:
            lists = "; ".join(f"{', '.join(shapes)} ({what})" for what, shapes in undone.items())
            self.notes.append(f"The time budget ran short. Left untried or unfinished: {lists}.")
            if isinstance(self.request.out, Path) and choice is not None:
                self.notes.append("The same command with --overwrite continues from here.")
