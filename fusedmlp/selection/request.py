"""The options of `select`, `shrink` and the study, checked once and held in one record."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from fusedmlp.data.options import TableOptions
from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.selection import settings, units
from fusedmlp.selection.deadline import Deadline, Progress, no_progress, now
from fusedmlp.selection.result import NewFolder
from fusedmlp.selection.scoring.costs import Deployment, read_deployment
from fusedmlp.selection.settings import Limits, Recipe, Space
from fusedmlp.selection.trials.cluster import check_address

_Record = TypeVar("_Record")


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
    error_limit: float | None = None
    pick: str = "best"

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

    seconds = settings.optional(units.parse_seconds, given["time_budget"], "--time-budget")
    deadline = Deadline(now() + (seconds or math.inf))
    progress, ray, out = given["progress"], given["ray"], given["out"]
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (stage, done, total), not {progress!r}")
    if ray is not None:
        check_address(ray)
    return Request(
        table=read(TableOptions),
        space=read(settings.read_space),
        limits=read(settings.read_limits),
        recipe=read(settings.read_recipe),
        deployment=read(read_deployment),
        deadline=deadline,
        progress=progress or no_progress,
        ray=ray,
        out=out if out is None or isinstance(out, NewFolder) else user_path(out),
        overwrite=given["overwrite"],
    )
