"""What the user asked for, with the data read and every option checked."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from fusedmlp.data.dataset import Dataset
from fusedmlp.deployment.activations import Activations
from fusedmlp.errors import InputError
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.result import NewFolder
from fusedmlp.selection.scoring.costs import Deployment
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.settings import Limits, Recipe, Space
from fusedmlp.selection.shipping import Shipment
from fusedmlp.selection.trials.evaluation import Evaluate
from fusedmlp.selection.trials.training import Trainer


@dataclass(frozen=True, kw_only=True)
class Request:
    """With neither a `problem` nor `evaluate`, quality is not measured.

    The last four fields are for a search that trains in another way: what makes its Trainer, what
    else must not change when it resumes, what it adds to the report before that is saved, and
    whether it wants the smoothness probe and the baselines beyond the constant.
    """

    problem: Problem | None
    evaluate: Evaluate | None = None
    inputs: int
    outputs: int
    space: Space
    limits: Limits
    error_limit: float | None
    pick: str = "best"
    recipe: Recipe
    deployment: Deployment
    deadline: Deadline
    ray: str | None
    out: Path | NewFolder | None
    overwrite: bool
    trainer: Callable[[Problem, Recipe, torch.device, str], Trainer] = Trainer
    extra_identity: Mapping[str, Any] = field(default_factory=dict)
    amend: Callable[[dict[str, Any], Shipment | None], None] | None = None
    rivals: bool = True

    @property
    def activations(self) -> Activations:
        return Activations() if self.problem is None else self.problem.activations

    def settings(self) -> dict[str, Any]:
        """All that decides which trials run and what they score, by the options' names."""
        limits, deployment = self.limits, self.deployment
        return {
            "inputs": self.inputs,
            "outputs": self.outputs,
            "params": self.space.params,
            "depths": self.space.depths,
            "min_width": self.space.min_width,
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
            "data": None if self.problem is None else self.problem.data.digest(),
            "evaluate": None if self.evaluate is None else _digest(_describe(self.evaluate)),
            "profile": None if recorded is None else _digest(ascii(recorded)),
            "hardware": self.deployment.environment.hardware,
            **self.settings(),
            **self.extra_identity,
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
