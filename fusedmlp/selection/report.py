"""report.json. A later format version may add fields; it never changes or drops one."""

import hashlib
import itertools
import math
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from fusedmlp.latency.environment import describe_environment
from fusedmlp.selection.choice import Candidate, Decision
from fusedmlp.selection.quality import Problem, Quality
from fusedmlp.selection.request import Request
from fusedmlp.selection.shipping import Shipment, shipped_classes
from fusedmlp.selection.smoothness import Probe

FORMAT = "fusedmlp-select"
FORMAT_VERSION = 1
REPORT_FILE = "report.json"
MODEL_FILE = "model.safetensors"
SCALING_FILE = "scaling.json"


def build_report(
    request: Request,
    decision: Decision,
    metric: str | None,
    problem: Problem | None,
    probe: Probe | None,
    shipment: Shipment | None,
    notes: list[str],
) -> dict[str, Any]:
    deployment, choice = request.deployment, decision.choice
    test = None if shipment is None else quality_record(shipment.test)
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "complete": not any(one.untried for one in decision.candidates),
        "environment": asdict(describe_environment(deployment.device)),
        "latency_environment": asdict(deployment.environment),
        "settings": {
            **request.settings(),
            "error_limit": request.error_limit,
            "profile": deployment.profile,
        },
        "data": _data_record(request, problem),
        "classes": shipped_classes(problem.data) if problem and problem.data.classes else None,
        "probe": None if probe is None else probe.to_json(),
        "metric": metric,
        "choice": None if choice is None else {**_candidate_record(choice), "test": test},
        "reason": decision.reason,
        "model": None if shipment is None else _model_record(shipment, deployment.dtype),
        "candidates": [_candidate_record(one) for one in decision.candidates],
        "notes": notes,
    }


def scaling_record(shipment: Shipment) -> dict[str, Any]:
    return {
        "format": "fusedmlp-scaling",
        "format_version": 1,
        "formula": "y = model((x - input_offset) * input_scale) * output_scale + output_offset",
        **{name: values.tolist() for name, values in vars(shipment.scaling).items()},
    }


def quality_record(quality: Quality) -> dict[str, Any]:
    """JSON has no infinity, so the error of a model that overflowed is null."""
    record = {name: value for name, value in asdict(quality).items() if name != "loss"}
    return {**record, "error": quality.error if math.isfinite(quality.error) else None}


def _candidate_record(one: Candidate) -> dict[str, Any]:
    fields = {name: value for name, value in vars(one).items() if name != "shape"}
    summary = {"error": one.error, "spread": one.spread}
    return {"sizes": list(one.sizes), "parameters": one.parameters, **fields, **summary}


def _data_record(request: Request, problem: Problem | None) -> dict[str, Any]:
    sizes = {"inputs": request.inputs, "outputs": request.outputs}
    if problem is None:
        return {"rows": 0, **sizes}
    data = problem.data
    ends = itertools.accumulate(data.heads or [1] * data.outputs, initial=0)
    return {
        "rows": len(data.x),
        **sizes,
        "source": data.source,
        "task": data.task,
        "input_names": data.input_names,
        "target_names": data.target_names,
        "target_outputs": list(itertools.pairwise(ends)),
        "split": {name: len(rows) for name, rows in vars(problem.split).items()},
    }


def _model_record(shipment: Shipment, dtype: str) -> dict[str, Any]:
    return {
        "file": MODEL_FILE,
        "sha256": hashlib.sha256(shipment.content).hexdigest(),
        "dtype": dtype,
        "raw_inputs": shipment.scaling is None,
        "scaling": None if shipment.scaling is None else SCALING_FILE,
        "columns_harmed_by_folding": shipment.harmed_columns,
    }
