"""The selector's options, checked once and held in fixed units."""

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.selection import units
from fusedmlp.shapes.parsing import parse_count, parse_counts
from fusedmlp.shapes.shape import MAX_DEPTH, whole_number

DEFAULT_PARAMS = 20_000
DEFAULT_ROWS = 256
# With Adam's state and the saved trials, a larger budget would not fit an ordinary machine.
MAX_PARAMS = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Space:
    """Which shapes are candidates. Without `params` the selector picks the budget."""

    params: int | None
    depths: tuple[int, ...]
    min_width: int


@dataclass(frozen=True, kw_only=True)
class Limits:
    median_us: float | None = None
    p99_us: float | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How every candidate is trained."""

    steps: int = 1000
    batch_size: int = 128
    seeds: int = 3
    seed: int = 0
    equal_flop: bool = False
    mup: bool = False


def count(value: Any, flag: str, *, most: int = 10**9) -> int:
    if isinstance(value, str):
        value = parse_count(value, f"{flag} value")
    elif isinstance(value, float) and value.is_integer():  # 2e4
        value = int(value)
    return whole_number(value, flag, most=most)


def optional(parse: Callable[[Any, str], Any], value: Any, flag: str) -> Any:
    return None if value is None else parse(value, flag)


def read_space(params: Any, depths: Any, min_width: Any) -> Space:
    if isinstance(depths, str):
        depths = parse_counts(depths, "depths")
    elif not isinstance(depths, Iterable):
        depths = [depths]
    return Space(
        params=None if params is None else count(params, "--params", most=MAX_PARAMS),
        depths=tuple(sorted({count(depth, "--depths", most=MAX_DEPTH) for depth in depths})),
        min_width=count(min_width, "--min-width"),
    )


def read_limits(max_latency: Any, max_p99: Any, max_memory: Any) -> Limits:
    return Limits(
        median_us=optional(units.parse_latency, max_latency, "--max-latency"),
        p99_us=optional(units.parse_latency, max_p99, "--max-p99"),
        memory_bytes=optional(units.parse_bytes, max_memory, "--max-memory"),
    )


def read_recipe(
    steps: Any, batch_size: Any, seeds: Any, seed: Any, equal_flop: bool, mup: bool
) -> Recipe:
    return Recipe(
        steps=count(steps, "--steps"),
        batch_size=count(batch_size, "--batch-size", most=2**20),
        seeds=count(seeds, "--seeds", most=100),
        seed=whole_number(seed, "--seed", least=0, most=2**32),
        equal_flop=bool(equal_flop),
        mup=bool(mup),
    )


def read_quality_limit(
    task: str | None, max_error: Any, min_accuracy: Any, min_score: Any
) -> float | None:
    """The largest error allowed. `task` is None where nothing measures quality."""
    given = {"--max-error": max_error, "--min-accuracy": min_accuracy, "min_score": min_score}
    suits = {
        "--max-error": ("regression", "classification"),
        "--min-accuracy": ("classification",),
        "min_score": ("evaluate",),
    }
    for flag, value in given.items():
        if value is not None and task is None:
            raise InputError(f"{flag} needs data or a function to measure quality on")
        if value is not None and task not in suits[flag]:
            right = next(other for other in given if task in suits[other])
            raise InputError(f"{flag} does not apply to {task}; use {right}")
    limits = []
    if max_error is not None:
        limits.append(units.parse_positive(max_error, "--max-error"))
    if min_accuracy is not None:
        # The margin keeps an accuracy of exactly 95% from missing 0.95 by a rounding error.
        limits.append(1 - units.parse_share(min_accuracy, "--min-accuracy") + 1e-12)
    if min_score is not None:
        if not isinstance(min_score, numbers.Real) or not math.isfinite(min_score):
            raise InputError(f"min_score must be a finite number, not {min_score!r:.40}")
        limits.append(-float(min_score))
    return min(limits, default=None)
