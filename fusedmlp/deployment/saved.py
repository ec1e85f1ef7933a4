"""`fusedmlp.load`: a saved result, ready to answer for raw rows."""

import json
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from fusedmlp import compat
from fusedmlp.data.columns import Reader
from fusedmlp.data.dataset import blocks
from fusedmlp.data.encoding import FORMAT_VERSION as ENCODING_VERSION
from fusedmlp.data.encoding import Encoder, Number
from fusedmlp.data.rows import RowEncoder
from fusedmlp.data.table import Form, Table
from fusedmlp.deployment import folder as layout
from fusedmlp.deployment.activations import IDENTITY, Activations
from fusedmlp.deployment.model import ScaledModel, guard_width, plain_network
from fusedmlp.deployment.scaling import Scaling
from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.latency.environment import resolve_device, resolve_dtype
from fusedmlp.nn.fusing import fuse_quietly
from fusedmlp.shapes.shape import Shape

Inputs = np.ndarray | list[list[float]]

_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, SafetensorError)


class PredictionWarning(UserWarning):
    """Rows that are unlike those in training, or a guess at how their file is written."""


@dataclass(frozen=True)
class Saved:
    """`model` is fused, and takes what `encode` returns."""

    model: nn.Module = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    encoder: Encoder = field(repr=False)

    def predict(self, rows: Any, **form: str | None) -> np.ndarray:
        """A label or a value for each row; [rows, targets] where there are several targets.

        `rows` is a file, a DataFrame, one record or a list of them, matched by column name; or
        an array, in the training table's order. `form` takes `encoding`, `decimal` and `dates`.
        """
        x = self._encoded(rows, form)
        if len(x) == 1 and len(self.heads) < 2 and (row := self._one_output(x)):
            if not self.heads:
                return np.array(row if len(row) == 1 else [row])
            best = row.index(max(row))
            return self.heads[0][0][best : best + 1].copy()
        answers = self.answers(self.outputs(x))
        if len(answers) == 1:
            return answers[0]
        if len({one.dtype.kind for one in answers}) > 1:
            answers = [one.astype(object) for one in answers]
        return np.array(answers).T.copy()

    def encode(self, rows: Any, **form: str | None) -> torch.Tensor:
        """The inputs of `model`, and of an exported file, for rows as `predict` takes them."""
        return self.tensor(self._encoded(rows, form))

    def read(self, rows: Any, **form: str | None) -> tuple[Table, np.ndarray, list[str]]:
        """The rows as a table, their inputs, and what is doubtful about them."""
        from fusedmlp.data.reading import objects, sources  # one row needs neither

        names = self.encoder.names
        if isinstance(rows, list | tuple) and not objects.are_records(rows):
            rows = np.array(rows, dtype=object)
        if getattr(rows, "ndim", 2) == 1 and len(names) > 1:  # one row
            labelled = hasattr(rows, "to_dict") and isinstance(rows.index[0], str)
            rows = rows.to_dict() if labelled else objects.as_array(rows, "rows")[None]
        given = Form(wanted=names, named=self.encoder.named, levels=self.encoder.levels, **form)
        reader = Reader(sources.open_table(rows, given), given, drop_bad_rows=None)
        columns = self.encoder.read(reader, self.targets)
        reader.raise_problems()
        table = reader.table
        x = self.encoder.encode(columns, table.source)
        notes = [*(table.notes if table.lines is not None else ()), *reader.notes]
        if table.hole is not None:
            notes.append(
                f"Line {table.hole} starts no row and gets no answer, so later answers move up."
            )
        return table, x, [*notes, *self.encoder.doubts(columns)]

    def tensor(self, x: Inputs) -> torch.Tensor:
        dtype = torch.float64 if isinstance(self.model, ScaledModel) else self._weight.dtype
        if type(x) is list and dtype is torch.float32 and self._weight.is_cpu:
            return torch.from_numpy(np.array(x, np.float32))  # quicker than `to`
        return torch.from_numpy(np.asarray(x)).to(self._weight.device, dtype)

    def outputs(self, x: Inputs) -> np.ndarray:
        if len(x) == 1 and (row := self._one_output(x)):
            return np.array([row])
        sizes = self.report["choice"]["sizes"]
        outputs = np.empty((len(x), sizes[-1]))
        with torch.no_grad(), torch.autocast(self._weight.device.type, enabled=False):
            for block in blocks(len(x), max(sizes)):
                outputs[block] = self.model(self.tensor(x[block])).cpu().double().numpy()
        if not (finite := np.isfinite(outputs).all(axis=1)).all():
            raise InputError(
                f"the model overflows on row {finite.argmin() + 1}, "
                "whose inputs are far outside the training range"
            )
        return outputs

    def answers(self, outputs: np.ndarray) -> list[np.ndarray]:
        """An array for each target."""
        if not self.heads:
            return [outputs[:, place] for place in range(outputs.shape[1])]
        return [labels[outputs[:, own].argmax(axis=1)] for labels, own in self.heads]

    def probabilities(self, outputs: np.ndarray) -> list[tuple[str, list[float]]]:
        """A named column for each label of each target."""
        columns: list[tuple[str, list[float]]] = []
        for name, (_, own) in zip(self.targets, self.heads, strict=True):
            shares = torch.from_numpy(outputs[:, own]).softmax(dim=1).T.tolist()
            names = (f"P({name}={label})" for label in self.report["classes"][own])
            columns += zip(names, shares, strict=True)
        return columns

    @property
    def targets(self) -> list[str]:
        return self.report["data"]["target_names"]

    @cached_property
    def heads(self) -> list[tuple[np.ndarray, slice]]:
        """Each target's labels, and its outputs. Empty for a model of values."""
        classes, ranges = self.report["classes"], self.report["data"]["target_outputs"]
        return [(_labels(classes[a:b]), slice(a, b)) for a, b in ranges] if classes else []

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def _one_row(self) -> RowEncoder:
        return RowEncoder(self.encoder)

    @cached_property
    def _weight(self) -> torch.Tensor:
        """`model.to` changes it in place."""
        return next(self.model.parameters())

    def _one_output(self, x: Inputs) -> list[float] | None:
        """The care that `outputs` takes would cost more than the model does on one row."""
        if compat.any_autocast():
            return None
        with torch.set_grad_enabled(False):  # quicker than `no_grad`
            row: list[float] = self.model(self.tensor(x)).tolist()[0]
        return row if math.isfinite(sum(row)) else None

    def _encoded(self, rows: Any, form: Mapping[str, str | None]) -> Inputs:
        x, doubts = (None if form else self._one_row(rows)) or self.read(rows, **form)[1:]
        for doubt in doubts:
            warnings.warn(doubt, PredictionWarning, stacklevel=3)
        return x


def _labels(classes: list[Any]) -> np.ndarray:
    """The report has booleans as text, and to NumPy the text 'False' is true."""
    return np.array([False, True] if classes == ["False", "True"] else classes)


def load(folder: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Saved:
    """The result that `select` or `shrink` saved in `folder`. Nothing in it is run as code."""
    path = user_path(folder)

    def read(name: str) -> bytes:
        try:
            return layout.part(path, name).read_bytes()
        except OSError as error:
            remedy = "; give the folder that `fusedmlp select` saved" * (name == layout.REPORT_FILE)
            raise InputError(f"cannot read {path / name}: {error.strerror}{remedy}") from None

    try:
        return open_files(read, resolve_device(device), str(path))
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"the result in {path} is damaged: {error!r:.200}") from None


def open_files(read: Callable[[str], bytes], device: torch.device, where: str) -> Saved:
    report = _document(read, layout.REPORT_FILE, where, layout.FORMAT_VERSION)
    if report.get("format") != layout.FORMAT:
        raise InputError(f"{layout.REPORT_FILE} in {where} is not from `fusedmlp select`")
    if (described := report["model"]) is None:
        raise InputError(f"{where} holds no model, since that run trained none")
    digests = {layout.MODEL_FILE: described["sha256"], **described.get("checksums", {})}

    def checked(name: str) -> bytes:
        content = read(name)
        if name in digests and layout.checksum(name, content) != digests[name]:
            raise InputError(
                f"{name} in {where} is damaged, or is from another run than its report"
            )
        return content

    network = plain_network(
        Shape(report["choice"]["sizes"]),
        safetensors.torch.load(checked(layout.MODEL_FILE)),
        resolve_dtype(described["dtype"]),
        device,
        activations_of(report),
    )
    fuse_quietly(network)
    model: nn.Module = network
    if not described["raw_inputs"]:
        stored = _document(checked, layout.SCALING_FILE, where, 1)
        maps = (np.array(stored[name], dtype=np.float64) for name in Scaling.__dataclass_fields__)
        model = ScaledModel(network, Scaling(*maps)).eval()
    if described.get("encoding"):
        stored = _document(checked, layout.ENCODING_FILE, where, ENCODING_VERSION)
        encoder = Encoder.from_json(stored)
    else:  # from the first release, which took numbers only
        names = report["data"]["input_names"]
        columns = [*names, *report["data"]["target_names"]]
        numbered = [sorted(columns, key=int)] if all(map(str.isdecimal, columns)) else []
        encoder = Encoder(tuple(Number(name=name) for name in names), numbered)
    # A hook costs time, so only where a mistake is likely or silent: the table's own columns
    # could pass for the inputs, or the scaling would broadcast a single column.
    numeric = all(isinstance(one, Number) for one in encoder.features)
    reshaped = encoder.layouts and len(encoder.layouts[0]) != len(encoder.input_names)
    if (numeric and reshaped) or isinstance(model, ScaledModel):
        guard_width(model, encoder.input_names)
    return Saved(model, report, encoder)


def activations_of(report: Mapping[str, Any]) -> Activations:
    described = report["model"]
    return Activations(
        described.get("activation", "relu"), described.get("output_activation", IDENTITY)
    )


def _document(read: Callable[[str], bytes], name: str, where: str, newest: int) -> dict[str, Any]:
    content = read(name)
    try:
        document = dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} in {where} is damaged: {error}") from None
    if document.get("format_version", 0) > newest:
        raise InputError(f"{name} in {where} is from a newer release; upgrade fusedmlp")
    return document
