"""The time budget, and how a run tells its caller how far it is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

Progress = Callable[[str, int, int], None]  # the stage, items done, items in all


def no_progress(stage: str, done: int, total: int) -> None:
    """For callers that show none."""


def now() -> float:
    return monotonic()


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf

    @property
    def passed(self) -> bool:
        return now() >= self.at

    @property
    def left(self) -> float:
        return max(self.at - now(), 0)

    def share(self, part: float) -> "Deadline":
        """When that part of the time now left is spent."""
        return Deadline(now() + part * self.left)
