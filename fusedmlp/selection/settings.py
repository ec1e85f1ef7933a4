"""Counts, times and sizes as people type them, and the records that hold them in fixed units."""

import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.shapes.parsing import parse_count
from fusedmlp.shapes.shape import whole_number

DEFAULT_ROWS = 256
_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "μs": 1e-6,
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
}
_BYTES = {
    "": 1,
    "b": 1,
    **{
        prefix + ending: base**power
        for power, prefix in enumerate("kmgt", start=1)
        for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
    },
}
_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) ?(\D*)", re.ASCII)
_LONGEST_BARE_LATENCY = 10  # seconds; a larger number was surely meant in another unit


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


def read_limits(max_latency: Any = None, max_p99: Any = None, max_memory: Any = None) -> Limits:
    return Limits(
        median_us=optional(parse_latency, max_latency, "--max-latency"),
        p99_us=optional(parse_latency, max_p99, "--max-p99"),
        memory_bytes=optional(parse_bytes, max_memory, "--max-memory"),
    )


def read_recipe(
    steps: Any, batch_size: Any, seed: Any, seeds: Any = 1, equal_flop: Any = 0, mup: Any = 0
) -> Recipe:
    return Recipe(
        steps=count(steps, "--steps"),
        batch_size=count(batch_size, "--batch-size", most=2**20),
        seeds=count(seeds, "--seeds", most=100),
        seed=whole_number(seed, "--seed", least=0, most=2**32),
        equal_flop=bool(equal_flop),
        mup=bool(mup),
    )


def parse_latency(value: object, flag: str) -> float:
    """Microseconds. Text needs a unit; a Python number means seconds."""
    units = {name: size for name, size in _SECONDS.items() if size <= 1}
    if isinstance(value, numbers.Real) and float(value) <= _LONGEST_BARE_LATENCY:
        units[""] = 1
    return round(1e6 * _quantity(value, units, flag, "a time with its unit, such as 200us"), 6)


def parse_seconds(value: object, flag: str) -> float:
    return _quantity(value, {**_SECONDS, "": 1}, flag, "a time such as 90s, 10min or 2h")


def parse_bytes(value: object, flag: str) -> int:
    return int(_quantity(value, _BYTES, flag, "a size such as 512kB or 4MiB"))


def parse_positive(value: object, flag: str) -> float:
    return _quantity(value, {"": 1, "%": 0.01}, flag, "a positive number such as 0.01")


def parse_share(value: object, flag: str) -> float:
    form = "a share such as 0.95 or 95%"
    share = _quantity(value, {"": 1, "%": 0.01}, flag, form)
    if share > 1:
        raise InputError(f"{flag} must be {form}, not {value!r:.40}")
    return share


def _quantity(value: object, units: Mapping[str, float], flag: str, form: str) -> float:
    found = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", str(value)).strip().lower())
    if found and found[2] in units and 0 < (amount := float(found[1]) * units[found[2]]) < math.inf:
        return amount
    raise InputError(f"{flag} must be {form}, not {value!r:.40}")
