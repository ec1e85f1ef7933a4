"""What the user asked for, with the data read and every option checked."""

import hashlib
import inspect
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.selection.costs import Deployment
from fusedmlp.selection.dataset import Dataset
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.evaluation import Evaluate
from fusedmlp.selection.settings import Limits, Recipe, Space


@dataclass(frozen=True, kw_only=True)
class Request:
    """With neither `data` nor `evaluate`, quality is not measured."""

    data: Dataset | None
    evaluate: Evaluate | None
    inputs: int
    outputs: int
    space: Space
    limits: Limits
    error_limit: float | None
    recipe: Recipe
    deployment: Deployment
    deadline: Deadline
    ray: str | None
    out: Path | None
    overwrite: bool

    def settings(self) -> dict[str, Any]:
        """All that decides which trials run and what they score, by the options' names."""
        limits, deployment = self.limits, self.deployment
        return {
            "inputs": self.inputs,
            "outputs": self.outputs,
            **asdict(self.space),
            "max_latency_us": limits.median_us,
            "max_p99_us": limits.p99_us,
            "max_memory_bytes": limits.memory_bytes,
            "rows": deployment.rows,
            "dtype": deployment.dtype,
            "device": deployment.device.type,
            **asdict(self.recipe),
        }

    def identity(self) -> dict[str, Any]:
        """What must not change between a run and its resumption."""
        recorded = self.deployment.recorded
        return {
            "data": None if self.data is None else self.data.digest(),
            "evaluate": None if self.evaluate is None else _digest(_describe(self.evaluate)),
            "profile": None if recorded is None else _digest(ascii(recorded)),
            "hardware": self.deployment.environment.hardware,
            **self.settings(),
        }


def check_sizes(data: Dataset, inputs: int | None, outputs: int | None) -> None:
    for name, given, found in (("inputs", inputs, data.inputs), ("outputs", outputs, data.outputs)):
        if given not in (None, found):
            raise InputError(f"--{name} is {given}, but {data.source} has {found}; leave it out")


def _describe(function: Any) -> str:
    """Its name and text. What it reads from elsewhere cannot be seen."""
    function = getattr(function, "func", function)  # functools.partial
    text = getattr(function, "__qualname__", type(function).__qualname__)
    with suppress(OSError, TypeError):
        text += inspect.getsource(function)
    return str(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
