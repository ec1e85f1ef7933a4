"""report.json. A later format version may add fields; it never changes or drops one."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from fusedmlp.deployment.folder import (
    ENCODING_FILE,
    FORMAT,
    FORMAT_VERSION,
    MODEL_FILE,
    SCALING_FILE,
    checksum,
)
from fusedmlp.latency.environment import describe_environment, dtype_name
from fusedmlp.selection.objective import Objective
from fusedmlp.selection.request import Request
from fusedmlp.selection.result import json_bytes
from fusedmlp.selection.scoring.choice import Candidate, Decision
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.scoring.verdict import Verdict
from fusedmlp.selection.shipping import Shipment, shipped_classes
from fusedmlp.selection.study.smoothness import Probe


def build_report(
    objective: Objective,
    request: Request,
    decision: Decision,
    probe: Probe | None,
    files: Mapping[str, bytes],
    shipment: Shipment | None,
    verdict: Verdict | None,
    notes: list[str],
) -> dict[str, Any]:
    """`files` are those beside the report."""
    deployment, choice, problem = request.deployment, decision.choice, objective.problem
    sizes = {"inputs": objective.inputs, "outputs": objective.outputs}
    test = None if verdict is None else verdict.test
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "complete": not any(one.untried for one in decision.candidates),
        "environment": asdict(describe_environment(deployment.device)),
        "latency_environment": asdict(deployment.environment),
        "settings": {
            **sizes,
            **request.settings(),
            "error_limit": request.error_limit,
            "pick": request.pick,
            "shapes": [list(shape.sizes) for shape in request.space.shapes],
            "profile": deployment.profile,
            "runtime": deployment.runtime,
        },
        "data": {"rows": 0, **sizes, **(_data_record(problem) if problem else {})},
        "classes": shipped_classes(problem.data) if problem and problem.data.classes else None,
        "probe": None if probe is None else probe.to_json(),
        "metric": objective.metric,
        "choice": None if choice is None else {**_candidate_record(choice), "test": test},
        "reason": decision.reason,
        "baselines": None if verdict is None else verdict.baselines,
        "beats_constant": None if verdict is None else verdict.useless is None,
        "useless": None if verdict is None else verdict.useless,
        "beaten": None if verdict is None else verdict.beaten,
        "model": None if shipment is None else _model_record(objective, shipment, files),
        "candidates": [_candidate_record(one) for one in decision.candidates],
        "notes": notes,
    }


def model_files(problem: Problem, shipment: Shipment) -> dict[str, bytes]:
    encoding = json_bytes(problem.data.encoder.to_json())
    files = {MODEL_FILE: shipment.content, ENCODING_FILE: encoding}
    if shipment.scaling is not None:
        formula = "y = model((x - input_offset) * input_scale) * output_scale + output_offset"
        head = {"format": "fusedmlp-scaling", "format_version": 1, "formula": formula}
        maps = {name: values.tolist() for name, values in vars(shipment.scaling).items()}
        files[SCALING_FILE] = json_bytes(head | maps)
    return files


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


def _model_record(
    objective: Objective, shipment: Shipment, files: Mapping[str, bytes]
) -> dict[str, Any]:
    checksums = {name: checksum(name, content) for name, content in files.items()}
    return {
        "file": MODEL_FILE,
        "sha256": checksums.pop(MODEL_FILE),
        "checksums": checksums,
        "dtype": dtype_name(shipment.dtype),
        "activation": objective.activations.hidden,
        "output_activation": objective.activations.output,
        "encoding": ENCODING_FILE,
        "raw_inputs": shipment.scaling is None,
        "scaling": None if shipment.scaling is None else SCALING_FILE,
        "columns_harmed_by_folding": shipment.harmed_columns,
    }
