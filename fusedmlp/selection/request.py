"""The options of `select`, `shrink` and the study, checked once and held in one record."""

import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from fusedmlp.data.dataset import Dataset
from fusedmlp.data.options import TableOptions
from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.selection import settings
from fusedmlp.selection.candidates import Space, read_space
from fusedmlp.selection.deadline import Deadline, Progress, no_progress, now
from fusedmlp.selection.scoring.costs import Deployment, read_deployment
from fusedmlp.selection.scoring.quality import AUC, ERROR_RATE, SCORE
from fusedmlp.selection.settings import Limits, Recipe
from fusedmlp.selection.trials.cluster import check_address

_Record = TypeVar("_Record")
_PICKS = ("best", "fastest")
_ALWAYS_ALLOWED_BATCH = 1024
_QUALITY_FLAGS = {
    ERROR_RATE: ["--min-accuracy", "--max-error"],
    AUC: ["--min-score", "--max-error"],
    SCORE: ["--min-score"],
}


@dataclass(frozen=True)
class NewFolder:
    """Where a command saves unless it is told: results/select-2026-01-31T120000."""

    command: str
    parent: Path = Path("results")

    def make(self) -> Path:
        stem = f"{self.command}-{datetime.now(UTC):%Y-%m-%dT%H%M%S}"
        for number in itertools.count(1):
            folder = self.parent / (stem if number == 1 else f"{stem}-{number}")
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
        return folder


@dataclass(frozen=True, kw_only=True)
class Request:
    table: TableOptions
    space: Space
    limits: Limits
    recipe: Recipe
    deployment: Deployment
    deadline: Deadline
    progress: Progress
    ray: str | None
    out: Path | NewFolder | None
    overwrite: bool
    error_limit: float = math.inf
    pick: str = "best"

    def fitted_to(self, data: Dataset) -> "Request":
        """A batch far larger than the training rows only repeats them, at a cost without bound."""
        batch = min(self.recipe.batch_size, max(len(data.split.train), _ALWAYS_ALLOWED_BATCH))
        space = replace(self.space, ends=(data.inputs, data.outputs))
        return replace(self, space=space, recipe=replace(self.recipe, batch_size=batch))

    def settings(self) -> dict[str, Any]:
        """All that decides which trials run and what they score, by the options' names."""
        limits, deployment = self.limits, self.deployment
        return {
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


def read_request(given: Mapping[str, Any]) -> Request:
    """From a command's arguments, by their names. One that the command lacks has its default."""

    def read(reader: Callable[..., _Record]) -> _Record:
        wanted = inspect.signature(reader).parameters
        return reader(**{name: value for name, value in given.items() if name in wanted})

    seconds = settings.optional(settings.parse_seconds, given["time_budget"], "--time-budget")
    deadline = Deadline(now() + (seconds or math.inf))
    progress, ray, out = given["progress"], given["ray"], given["out"]
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (stage, done, total), not {progress!r}")
    if ray is not None:
        check_address(ray)
    return Request(
        table=read(TableOptions),
        space=read(read_space) if "depths" in given else Space(params=None),
        limits=read(settings.read_limits),
        recipe=read(settings.read_recipe),
        deployment=read(read_deployment),
        deadline=deadline,
        progress=progress or no_progress,
        ray=ray,
        out=out if out is None or isinstance(out, NewFolder) else user_path(out),
        overwrite=given["overwrite"],
    )


def read_quality_limit(
    metric: str | None, max_error: Any, min_accuracy: Any, min_score: Any, pick: Any
) -> float:
    """The largest error allowed. `metric` is None where nothing measures quality."""
    given = {"--max-error": max_error, "--min-accuracy": min_accuracy, "--min-score": min_score}
    limits = []
    for flag, value in given.items():
        if value is None:
            continue
        if metric is None:
            raise InputError(f"{flag} needs data or a function to measure quality on")
        if flag not in (suited := _QUALITY_FLAGS.get(metric, ["--max-error"])):
            raise InputError(f"{flag} does not apply to the {metric}; use {suited[0]}")
        if flag == "--max-error":
            limits.append(settings.parse_positive(value, flag))
        elif metric != SCORE:
            # The margin keeps an accuracy of exactly 95% from missing 0.95 by a rounding error.
            limits.append(1 - settings.parse_share(value, flag) + 1e-12)
        elif isinstance(value, numbers.Real) and math.isfinite(value):
            limits.append(-float(value))
        else:
            raise InputError(f"min_score must be a finite number, not {value!r:.40}")
    if pick not in _PICKS:
        raise InputError(f"--pick must be {' or '.join(_PICKS)}, not {pick!r:.40}")
    if pick == "fastest" and not limits:
        flags = "--max-error, --min-accuracy or --min-score"
        raise InputError(f"--pick fastest needs a quality limit: {flags}")
    return min(limits, default=math.inf)
