"""report.json. A later format version may add fields; it never changes or drops one."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from fusedmlp.deployment.folder import (
    ENCODING_FILE,
    FORMAT,
    FORMAT_VERSION,
    MODEL_FILE,
    SCALING_FILE,
    checksum,
)
from fusedmlp.latency.environment import describe_environment
from fusedmlp.selection.scoring.choice import Candidate, Decision
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.scoring.verdict import Verdict
from fusedmlp.selection.shipping import Shipment, shipped_classes
from fusedmlp.selection.study.smoothness import Probe

if TYPE_CHECKING:
    from fusedmlp.selection.request import Request


def build_report(
    request: "Request",
    decision: Decision,
    metric: str | None,
    probe: Probe | None,
    files: Mapping[str, bytes],
    shipment: Shipment | None,
    verdict: Verdict | None,
    notes: list[str],
) -> dict[str, Any]:
    """`files` are those beside the report."""
    deployment, choice, problem = request.deployment, decision.choice, request.problem
    test = None if verdict is None else verdict.test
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
            "pick": request.pick,
            "shapes": [list(shape.sizes) for shape in request.space.shapes],
            "profile": deployment.profile,
            "runtime": deployment.runtime,
        },
        "data": _data_record(request, problem),
        "classes": shipped_classes(problem.data) if problem and problem.data.classes else None,
        "probe": None if probe is None else probe.to_json(),
        "metric": metric,
        "choice": None if choice is None else {**_candidate_record(choice), "test": test},
        "reason": decision.reason,
        "baselines": None if verdict is None else verdict.baselines,
        "beats_constant": None if verdict is None else verdict.useless is None,
        "useless": None if verdict is None else verdict.useless,
        "model": None if shipment is None else _model_record(request, shipment, files),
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


def _candidate_record(one: Candidate) -> dict[str, Any]:
    fields = {name: value for name, value in vars(one).items() if name != "shape"}
    summary = {"error": one.error, "spread": one.spread}
    return {"sizes": list(one.sizes), "parameters": one.parameters, **fields, **summary}


def _data_record(request: "Request", problem: Problem | None) -> dict[str, Any]:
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
        "split": problem.split.sizes(),
        "split_method": problem.split.method,
        "columns": [{"name": one.name, "kind": one.kind} for one in data.encoder.features],
    }


def _model_record(
    request: "Request", shipment: Shipment, files: Mapping[str, bytes]
) -> dict[str, Any]:
    checksums = {name: checksum(name, content) for name, content in files.items()}
    return {
        "file": MODEL_FILE,
        "sha256": checksums.pop(MODEL_FILE),
        "checksums": checksums,
        "dtype": request.deployment.dtype,
        "activation": request.activations.hidden,
        "output_activation": request.activations.output,
        "encoding": ENCODING_FILE,
        "raw_inputs": shipment.scaling is None,
        "scaling": None if shipment.scaling is None else SCALING_FILE,
        "columns_harmed_by_folding": shipment.harmed_columns,
    }
