"""report.json. A later format version may add fields; it never changes or drops one."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from fusedmlp.deployment.folder import FORMAT, FORMAT_VERSION
from fusedmlp.latency.environment import describe_environment
from fusedmlp.selection.objective import Objective
from fusedmlp.selection.scoring.choice import Candidate
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.shipping import shipped_classes
from fusedmlp.selection.study.smoothness import Probe


def build_report(
    objective: Objective,
    choice: Candidate | None,
    reason: str,
    table: Sequence[Candidate],
    probe: Probe | None,
) -> dict[str, Any]:
    """All that is known before a model is shipped. Later notes appear in it too."""
    request, problem = objective.request, objective.problem
    deployment = request.deployment
    sizes = dict(zip(("inputs", "outputs"), request.space.ends, strict=True))
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "complete": not any(one.untried for one in table),
        "environment": asdict(describe_environment(deployment.device)),
        "latency_environment": asdict(deployment.environment),
        "settings": {
            **sizes,
            **request.settings(),
            "error_limit": request.error_limit if request.error_limit < math.inf else None,
            "pick": request.pick,
            "shapes": [list(shape.sizes) for shape in request.space.shapes],
            "profile": deployment.profile,
            "runtime": deployment.runtime,
        },
        "data": {"rows": 0, **sizes, **(_data_record(problem) if problem else {})},
        "classes": shipped_classes(problem.data) if problem and problem.data.classes else None,
        "probe": None if probe is None else asdict(probe),
        "metric": objective.metric,
        "choice": None if choice is None else {**_candidate_record(choice), "test": None},
        "reason": reason,
        **dict.fromkeys(["baselines", "beats_constant", "useless", "beaten", "model"]),
        "candidates": [_candidate_record(one) for one in table],
        "notes": objective.notes,
    }


def _candidate_record(one: Candidate) -> dict[str, Any]:
    fields = {name: value for name, value in vars(one).items() if name != "shape"}
    summary = {"error": one.error, "spread": one.spread}
    return {"sizes": list(one.sizes), "parameters": one.parameters, **fields, **summary}


def _data_record(problem: Problem) -> dict[str, Any]:
    data = problem.data
    ends = itertools.accumulate(data.heads or [1] * data.outputs, initial=0)
    return {
        "rows": len(data.x),
        "source": data.source,
        "task": data.task,
        "input_names": data.input_names,
        "target_names": data.target_names,
        "target_outputs": list(itertools.pairwise(ends)),
        "split": problem.split.sizes(),
        "split_method": problem.split.method,
        "columns": [{"name": one.name, "kind": one.kind} for one in data.encoder.features],
    }
