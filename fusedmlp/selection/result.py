"""What `select` returns, and the folder that it saves."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fusedmlp.deployment.folder import PLOT_FILE, RESULT_FILES, part
from fusedmlp.deployment.saved import Saved, open_files
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, user_path, write_together
from fusedmlp.selection.scoring.choice import Candidate


@dataclass(frozen=True)
class Selection:
    """`model` is None where nothing was trained, and `folder` where nothing was saved."""

    choice: Candidate
    reason: str
    candidates: tuple[Candidate, ...] = field(repr=False)
    model: nn.Module | None = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    _files: Mapping[str, bytes] = field(repr=False)
    folder: Path | None = None

    def __str__(self) -> str:
        lines = self.report.get("useless"), self.reason, self.report.get("beaten")
        return "\n".join(filter(None, lines))

    def predict(self, rows: Any, **form: str | None) -> np.ndarray:
        """As `fusedmlp.load(folder).predict` does."""
        return self._saved.predict(rows, **form)

    @cached_property
    def _saved(self) -> Saved:
        if self.model is None:
            raise InputError("this selection has no model to predict with, since it trained none")
        device = next(self.model.parameters()).device
        return open_files(self._files.__getitem__, device, "the selection")

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write all of the result's files, or else leave the folder as it was."""
        folder = user_path(folder)
        prepare_folder(folder)
        if not overwrite:
            refuse_earlier(folder, RESULT_FILES)
        # The report comes last: a folder that has one is whole.
        write_together(folder, {name: self._files.get(name) for name in reversed(RESULT_FILES)})
        if overwrite:
            with suppress(OSError):
                (folder / PLOT_FILE).unlink()  # it shows the earlier result


class NothingFits(InputError):
    """No candidate meets the limits. `report` holds all that was measured."""

    def __init__(self, reason: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.report = report or {}


def refuse_earlier(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if part(folder, name).exists():
            raise InputError(
                f"{folder / name} exists already; pass --overwrite to replace the earlier result, "
                "or choose another folder"
            )


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, allow_nan=False) + "\n").encode()
