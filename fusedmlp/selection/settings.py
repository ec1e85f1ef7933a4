"""The selector's options, checked once and held in fixed units."""

import numbers
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.selection import units
from fusedmlp.shapes.parsing import parse_count, parse_counts, parse_shape
from fusedmlp.shapes.shape import MAX_DEPTH, Shape, whole_number

DEFAULT_PARAMS = 20_000
DEFAULT_ROWS = 256
PICKS = ("best", "fastest")
_ALWAYS_ALLOWED_BATCH = 1024
# With Adam's state and the saved trials, a larger budget would not fit an ordinary machine.
MAX_PARAMS = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Space:
    """Which shapes are candidates. Without `params` the selector picks the budget.

    `shapes` are the user's own. Without `depths` they are the only candidates.
    """

    params: int | None
    depths: tuple[int, ...]
    min_width: int
    shapes: tuple[Shape, ...] = ()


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


def read_space(
    params: Any = None, depths: Any = (), min_width: Any = 1, shapes: Any = None
) -> Space:
    if isinstance(depths, str):
        depths = parse_counts(depths, "depths")
    elif not isinstance(depths, Iterable):
        depths = [depths]
    return Space(
        params=None if params is None else count(params, "--params", most=MAX_PARAMS),
        depths=tuple(sorted({count(depth, "--depths", most=MAX_DEPTH) for depth in depths})),
        min_width=count(min_width, "--min-width"),
        shapes=() if shapes is None else tuple(dict.fromkeys(_shapes(shapes))),
    )


def _shapes(given: Any) -> list[Shape]:
    """A Shape, its sizes or its text; or a list of those."""
    if isinstance(given, Shape):
        return [Shape(given.sizes)]
    if isinstance(given, str):
        # Commas and spaces part shapes that are written with dashes, but 1,024 is a number.
        several = re.split(
            r"\s*;\s*|(?<=\d),\s+|(?<=\d),(?!\d{3}\b)|(?<=\d)\s+(?=\d)", given.strip()
        )
        return list(map(parse_shape, several if "-" in given else [given]))
    items = list(given) if isinstance(given, Iterable) else [given]
    if any(isinstance(item, numbers.Number) or item is None for item in items):
        return [Shape(items)]
    return [shape for item in items for shape in _shapes(item)]


def read_limits(max_latency: Any = None, max_p99: Any = None, max_memory: Any = None) -> Limits:
    return Limits(
        median_us=optional(units.parse_latency, max_latency, "--max-latency"),
        p99_us=optional(units.parse_latency, max_p99, "--max-p99"),
        memory_bytes=optional(units.parse_bytes, max_memory, "--max-memory"),
    )


def read_recipe(
    steps: Any,
    batch_size: Any,
    seed: Any,
    seeds: Any = 1,
    equal_flop: bool = False,
    mup: bool = False,
) -> Recipe:
    return Recipe(
        steps=count(steps, "--steps"),
        batch_size=count(batch_size, "--batch-size", most=2**20),
        seeds=count(seeds, "--seeds", most=100),
        seed=whole_number(seed, "--seed", least=0, most=2**32),
        equal_flop=bool(equal_flop),
        mup=bool(mup),
    )


def fit_batch(recipe: Recipe, rows: int) -> tuple[Recipe, list[str]]:
    """A batch far larger than the training rows only repeats them, at a cost without bound."""
    most = max(rows, _ALWAYS_ALLOWED_BATCH)
    if recipe.batch_size <= most:
        return recipe, []
    note = f"Used batches of {most:,} rows, since there are only {rows:,} training rows."
    return replace(recipe, batch_size=most), [note]


def read_pick(pick: Any, error_limit: float | None) -> str:
    if pick not in PICKS:
        raise InputError(f"--pick must be {' or '.join(PICKS)}, not {pick!r:.40}")
    if pick == "fastest" and error_limit is None:
        raise InputError(
            "--pick fastest needs a quality limit: --max-error, --min-accuracy or --min-score"
        )
    return str(pick)
