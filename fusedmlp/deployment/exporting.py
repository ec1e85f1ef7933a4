"""A network as an ONNX or a torch.export file, and running such a file."""

import copy
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fusedmlp
from fusedmlp.data.columns import CATEGORY, Column
from fusedmlp.data.encoding import Category, Encoder
from fusedmlp.deployment.model import ScaledModel
from fusedmlp.deployment.saved import Saved
from fusedmlp.errors import InputError
from fusedmlp.latency.environment import dtype_name

FORMATS = ("onnx", "pt2")
_CHECKED_ROWS = 257
_ROUNDING = 4  # times the model's own distance from float64, as sums run in another order


@dataclass(frozen=True)
class Exported:
    """`difference` is the largest between the file's outputs and the model's, on `rows` rows."""

    content: bytes
    dtype: str
    rows: int
    difference: float


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs more packages: pip install 'fusedmlp[onnx]'")


def export(saved: Saved, kind: str) -> Exported:
    """The file, once it has been read back, run, and found to agree with the model."""
    model = fusedmlp.unfuse(copy.deepcopy(saved.model)).cpu()
    dtype = next(model.parameters()).dtype
    if kind == "onnx" and dtype == torch.bfloat16:  # ONNX Runtime has no such product on a CPU
        dtype = torch.float32
        (model.network if isinstance(model, ScaledModel) else model).float()
    taken = torch.float64 if isinstance(model, ScaledModel) else dtype
    x = torch.from_numpy(_likely_inputs(saved.encoder, model)).to(taken)
    described = {
        "encoding.json": json.dumps(saved.encoder.to_json()),
        "outputs.json": json.dumps(saved.report["classes"] or saved.report["data"]["target_names"]),
    }
    content = (onnx_bytes if kind == "onnx" else _program_bytes)(model, x[:2], described)
    run = _onnx_function(content) if kind == "onnx" else _program_function(content)
    with torch.no_grad():
        ours, exact = model(x).double(), copy.deepcopy(model).double()(x.double())
        misses = torch.cat([run(x).double() - ours, run(x[:1]).double() - ours[:1]]).abs().amax(0)
    spread = (exact - exact.mean(0)).abs().amax(0)
    allowed = _ROUNDING * ((ours - exact).abs().amax(0) + torch.finfo(dtype).eps * spread)
    if not (misses <= allowed).all():
        raise InputError(
            f"the exported file differs from the model by {misses.max():.2g}, which is more than "
            "rounding, so it was not written; try the other --format"
        )
    return Exported(content, dtype_name(taken), len(x), float(misses.max()))


def onnx_bytes(model: nn.Module, example: Tensor, described: Mapping[str, str]) -> bytes:
    require_onnx()
    with _quietly():
        program = torch.onnx.export(
            model.eval(),
            (example,),
            input_names=["inputs"],
            output_names=["outputs"],
            dynamic_shapes=({0: torch.export.Dim("rows")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(described)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return bytes(program.model_proto.SerializeToString())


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


def _likely_inputs(encoder: Encoder, model: nn.Module) -> np.ndarray:
    """Random rows within the training ranges."""
    generator, columns = np.random.default_rng(0), []
    for place, one in enumerate(encoder.features):
        if isinstance(one, Category):
            levels = np.array(one.levels, dtype=object)
            columns.append(Column(one.name, CATEGORY, generator.choice(levels, _CHECKED_ROWS)))
            continue
        low, high = one.low, one.high
        if low is None or high is None:  # a folder that did not record them
            centre = float(model.input_offset[place]) if isinstance(model, ScaledModel) else 0
            low, high = centre - 1, centre + 1
        columns.append(Column(one.name, one.kind, generator.uniform(low, high, _CHECKED_ROWS)))
    return encoder.encode(columns)
