"""A network as an ONNX or a torch.export file, and running such a file."""

import copy
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import fusedmlp
from fusedmlp.data.columns import CATEGORY, DATE, Column
from fusedmlp.data.encoding import Category, Encoder
from fusedmlp.deployment.model import ScaledModel
from fusedmlp.deployment.saved import Saved
from fusedmlp.errors import InputError
from fusedmlp.latency.environment import dtype_name

FORMATS = ("onnx", "pt2")
_OPSETS = range(9, 19)  # from the first whose weights are not inputs to the first that torch writes
_CHECKED_ROWS = 257
_ROUNDING = 4  # times the model's own distance from float64, as sums run in another order


@dataclass(frozen=True)
class Exported:
    """`difference` is the largest between the file's outputs and the model's, on `rows` rows."""

    content: bytes
    dtype: str
    inputs: Sequence[str]
    outputs: Sequence[Any]
    rows: int
    difference: float


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs more packages: pip install 'fusedmlp[onnx]'")


def export(saved: Saved, kind: str, *, raw: bool = False) -> Exported:
    """The file, once it has been read back, run, and found to agree with the model."""
    model = fusedmlp.unfuse(copy.deepcopy(saved.model)).cpu()
    dtype = next(model.parameters()).dtype
    if kind == "onnx" and dtype == torch.bfloat16:  # ONNX Runtime has no such product on a CPU
        dtype = torch.float32
        (model.network if isinstance(model, ScaledModel) else model).float()
    taken = torch.float64 if isinstance(model, ScaledModel) else dtype
    columns = _likely_columns(saved.encoder, model)
    x = torch.from_numpy(saved.encoder.encode(columns)).to(taken)
    inputs, outputs = saved.encoder.input_names, saved.report["classes"] or saved.targets
    encoding = json.dumps(saved.encoder.to_json())
    described = {"encoding.json": encoding, "outputs.json": json.dumps(outputs)}
    with torch.no_grad():
        if raw:
            content = onnx_bytes(model, x[:2], described, raw=saved)
            misses, allowed = _raw_misses(saved, session := onnx_session(content), columns)
            inputs, outputs = saved.encoder.names, [one.name for one in session.get_outputs()]
        else:
            content = (onnx_bytes if kind == "onnx" else _program_bytes)(model, x[:2], described)
            run = _onnx_function(content) if kind == "onnx" else _program_function(content)
            ours = model(x).double()
            misses = torch.cat([run(x).double() - ours, run(x[:1]).double() - ours[:1]]).abs()
            allowed = _rounding(model, x, ours)
    if not (misses <= allowed).all():
        other = "without --raw" if raw else "the other --format"
        raise InputError(
            f"the exported file differs from the model by {misses.max():.2g}, which is more than "
            f"rounding, so it was not written; try {other}"
        )
    name = dtype_name(torch.float64 if raw else taken)
    return Exported(content, name, inputs, outputs, len(x), float(misses.max()))


def _rounding(model: nn.Module, x: Tensor, ours: Tensor) -> Tensor:
    """How far each output may be from `ours`, which the model gave."""
    exact = copy.deepcopy(model).double()(x.double())
    spread = (exact - exact.mean(0)).abs().amax(0)
    eps = torch.finfo(next(model.parameters()).dtype).eps
    return _ROUNDING * ((ours - exact).abs().amax(0) + eps * spread)


def _raw_misses(saved: Saved, session: Any, columns: list[Column]) -> tuple[Tensor, Tensor]:
    """Of the values or probabilities, from those of `predict`; and how large they may be."""
    feed, rows = {}, {}
    for one in columns:
        feed[one.name] = rows[one.name] = one.values
        if one.kind == DATE:
            feed[one.name] = np.round(one.values * 86_400)
            rows[one.name] = pd.to_datetime(feed[one.name], unit="s", utc=True)
    x = saved.read(pd.DataFrame(rows))[1]
    ours = torch.from_numpy(saved.outputs(x))
    allowed = _rounding(saved.model, saved.tensor(x), ours)
    both = session.run(None, feed), session.run(None, {name: one[:1] for name, one in feed.items()})
    given, ours = list(map(np.concatenate, zip(*both, strict=True))), torch.cat([ours, ours[:1]])
    if not saved.heads:
        return (torch.from_numpy(np.stack(given, axis=1)) - ours).abs(), allowed
    misses = []
    for place, (labels, own) in enumerate(saved.heads):
        shares = torch.from_numpy(given[len(saved.heads) + place])
        misses.append((shares - ours[:, own].softmax(dim=1)).abs())
        # The label must be one that is likeliest, or as likely within rounding.
        named = torch.from_numpy(given[place][:, None] == labels)
        misses[-1][named & (shares < shares.amax(1, keepdim=True))] = 1
        misses[-1][~named.any(dim=1)] = 1
    return torch.cat(misses, dim=1), allowed.max() + _ROUNDING * torch.finfo(torch.float32).eps


def onnx_bytes(
    model: nn.Module, example: Tensor, described: Mapping[str, str], raw: Saved | None = None
) -> bytes:
    """With `raw`, the graph takes that result's columns and gives its answers."""
    require_onnx()
    with _quietly():
        program = torch.onnx.export(
            model.eval(),
            (example,),
            input_names=["inputs"],
            output_names=["outputs"],
            dynamic_shapes=({0: torch.export.Dim("rows")},),
            opset_version=_OPSETS[-1],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(described)
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")  # IR 10's; they hold the paths of this machine
    if raw is not None:
        from fusedmlp.deployment.raw_graph import with_raw_columns

        proto = with_raw_columns(proto, raw)
    return _oldest(proto)


def _oldest(proto: Any) -> bytes:
    """In the first opset that has all its operators for their types, and the IR of that."""
    import onnx

    (standard,) = (one for one in proto.opset_import if not one.domain)
    for standard.version in _OPSETS:
        proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import)
        with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            onnx.checker.check_model(proto, full_check=True)
            break
    return bytes(proto.SerializeToString())


def onnx_session(content: bytes) -> Any:
    """On the CPU, with as many threads as PyTorch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Or the threads of one session would still spin while the next is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _onnx_function(content: bytes) -> Callable[[Tensor], Tensor]:
    session = onnx_session(content)
    return lambda x: torch.from_numpy(session.run(None, {"inputs": x.numpy()})[0])


def _program_bytes(model: nn.Module, example: Tensor, described: Mapping[str, str]) -> bytes:
    file, rows = io.BytesIO(), torch.export.Dim("rows")
    with _quietly():
        program = torch.export.export(model, (example.clone(),), dynamic_shapes=({0: rows},))
        torch.export.save(program, file, extra_files=dict(described))
    return file.getvalue()


def _program_function(content: bytes) -> Callable[[Tensor], Tensor]:
    with _quietly():
        return torch.export.load(io.BytesIO(content)).module()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters speak of their own deprecations, and of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _likely_columns(encoder: Encoder, model: nn.Module) -> list[Column]:
    """Random rows within the training ranges, with a few gaps and unseen categories."""
    generator, columns = np.random.default_rng(0), []
    for place, one in enumerate(encoder.features):
        if isinstance(one, Category):
            levels = np.array([*one.levels, *one.rare[:1], "", "unseen"], dtype=object)
            columns.append(Column(one.name, CATEGORY, generator.choice(levels, _CHECKED_ROWS)))
            continue
        low, high = one.low, one.high
        if low is None or high is None:  # a folder that did not record them
            centre = float(model.input_offset[place]) if isinstance(model, ScaledModel) else 0
            low, high = centre - 1, centre + 1
        values = generator.uniform(low, high, _CHECKED_ROWS)
        if one.fill is not None:
            values[generator.random(_CHECKED_ROWS) < 0.05] = np.nan
        columns.append(Column(one.name, one.kind, values))
    return columns
