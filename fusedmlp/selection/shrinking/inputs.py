"""The model and the data of `shrink`. Each says how the other is to be read."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusedmlp.data.dataset import Dataset
from fusedmlp.data.loading import load_data
from fusedmlp.data.table import NoSuchColumn, listing
from fusedmlp.deployment.activations import IDENTITY, Activations, activation_module
from fusedmlp.deployment.folder import MODEL_FILE, RESULT_FILES, holds_result
from fusedmlp.deployment.model import ScaledModel
from fusedmlp.deployment.saved import Saved, activations_of, load
from fusedmlp.deployment.scaling import Scaling, fold
from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.selection.result import Selection
from fusedmlp.selection.shrinking.folding import PlainChain
from fusedmlp.selection.shrinking.original import Original, from_checkpoint, from_module
from fusedmlp.selection.shrinking.teacher import Unfit
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import plural


def spare_the_original(model: Any, out: Any) -> None:
    if isinstance(model, str | os.PathLike) and isinstance(out, str | os.PathLike):
        path, folder = user_path(model).resolve(), user_path(out).resolve()
        if path == folder or (path.parent == folder and path.name in RESULT_FILES):
            raise InputError(f"--out {out} holds the original, which stays; choose another folder")


def open_model(
    model: Any,
    data: Any,
    hidden: str | None,
    output: str | None,
    options: dict[str, Any],
    device: torch.device,
) -> tuple[Original, Dataset]:
    """`options` are those of `load_data`."""
    for flag, text in (("activation", hidden), ("output_activation", output)):
        if text is not None and not isinstance(text, str):
            raise InputError(f'{flag} must be a name such as "tanh", not {text!r:.40}')
        activation_module(text or IDENTITY)
    source = "the selection"
    if isinstance(model, Selection):
        model = model._saved
    elif isinstance(model, str | os.PathLike) and (folder := _result_folder(user_path(model))):
        source, model = os.fspath(model), load(folder)

    if isinstance(model, Saved):
        if hidden or output:
            raise InputError(f"{source} records its activations; leave them out")
        original = _from_result(model, source, device)
        return original, _encoded(data, model, original, options)
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise InputError(
            f"the model must be an nn.Module, a checkpoint's path or a result of select, "
            f"not {type(model).__name__}"
        )
    if not isinstance(model, nn.Module):  # first, since the data may take long to read
        model = from_checkpoint(model, Activations(hidden or "relu", output or IDENTITY), device)
    options = {**options, "as_numbers": True, "unlabelled": True}
    dataset = load_data(data, **options)
    try:
        if isinstance(model, nn.Module):
            return from_module(model, dataset.x, hidden, output), dataset
        if model.inputs != dataset.inputs:
            raise Unfit(f"the model takes {plural(model.inputs, 'input')}")
        return model, dataset
    except Unfit as error:
        raise InputError(
            f"{error}, but {dataset.source} has {plural(dataset.inputs, 'input')}: "
            f"{listing(dataset.input_names, 8)}; if some are not inputs, name the labels with "
            "--target, and other columns with --ignore"
        ) from error.__cause__


def _result_folder(path: Path) -> Path | None:
    folder = path.parent if path.name == MODEL_FILE else path
    return folder if holds_result(folder) else None


def _from_result(saved: Saved, source: str, device: torch.device) -> Original:
    model, report = saved.model, saved.report
    network = model.network if isinstance(model, ScaledModel) else model
    weights = {name: one.cpu().double() for name, one in network.state_dict().items()}
    if isinstance(model, ScaledModel):
        maps = (model.get_buffer(name).cpu().numpy() for name in Scaling.__dataclass_fields__)
        weights = fold(weights, Scaling(*maps))
    labels, ranges = report["classes"], report["data"]["target_outputs"]
    return Original.of(
        source,
        PlainChain(Shape(report["choice"]["sizes"]), weights, activations_of(report)),
        device,
        classes=tuple(tuple(labels[a:b]) for a, b in ranges) if labels else (),
        target_names=tuple(report["data"]["target_names"]),
    )


def _encoded(data: Any, saved: Saved, original: Original, options: dict[str, Any]) -> Dataset:
    """Through the result's own encoding, with its targets where the data has them."""
    options = {**options, "encoder": saved.encoder, "unlabelled": True}
    options["task"] = "classification" if original.classes else "regression"
    if options["target"] is None:
        with suppress(NoSuchColumn):
            labelled: dict[str, Any] = {**options, "target": original.target_names}
            return load_data(data, **labelled)
    return load_data(data, **options)
