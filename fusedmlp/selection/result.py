"""What `select` returns, and the folder that it saves."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, write_atomically
from fusedmlp.selection.choice import Candidate
from fusedmlp.selection.report import MODEL_FILE, REPORT_FILE, SCALING_FILE

PLOT_FILE = "error-against-latency.png"
RESULT_FILES = (REPORT_FILE, MODEL_FILE, SCALING_FILE, PLOT_FILE)


@dataclass(frozen=True)
class Selection:
    """`model` takes raw inputs; it is None where nothing was trained."""

    choice: Candidate
    reason: str
    candidates: tuple[Candidate, ...] = field(repr=False)
    model: nn.Module | None = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    _files: Mapping[str, bytes] = field(repr=False)

    def __str__(self) -> str:
        return self.reason

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write report.json, model.safetensors and, if the model needs it, scaling.json."""
        folder = Path(os.path.expanduser(folder))
        prepare_folder(folder)
        if not overwrite:
            refuse_earlier(folder, RESULT_FILES)
        # A folder that has a report is whole, and holds nothing of an earlier result.
        (folder / REPORT_FILE).unlink(missing_ok=True)
        for name in RESULT_FILES[1:]:
            if name in self._files:
                write_atomically(folder / name, self._files[name])
            else:
                (folder / name).unlink(missing_ok=True)
        write_atomically(folder / REPORT_FILE, self._files[REPORT_FILE])


class NothingFits(InputError):
    """No candidate meets the limits. `report` holds all that was measured."""

    def __init__(self, reason: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.report = report or {}


def refuse_earlier(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} exists already; pass --overwrite to replace the earlier result, "
                "or choose another folder"
            )


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, allow_nan=False) + "\n").encode()
