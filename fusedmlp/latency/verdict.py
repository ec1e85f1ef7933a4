"""What a set of results says: speed-ups, the fastest shape, and how latency grows."""

import math
import statistics
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from fusedmlp.latency.cases import Case, case_of
from fusedmlp.latency.records import Result
from fusedmlp.shapes.shape import Shape

_Key = TypeVar("_Key", bound=Hashable)


def grouped(results: Iterable[Result], key: Callable[[Result], _Key]) -> dict[_Key, list[Result]]:
    """In the order of first appearance."""
    groups: dict[_Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def timed(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.error is None]


def median(result: Result) -> float:
    assert result.median_us is not None, "only timed results have a median"
    return result.median_us


def speed_ups(results: Iterable[Result], over: Container[str] = ("eager",)) -> dict[Result, float]:
    """How many times faster each result is than the fastest of `over` on the same case."""
    ratios = {}
    for same_case in grouped(timed(results), case_of).values():
        if bases := [median(result) for result in same_case if result.implementation in over]:
            ratios.update({result: min(bases) / median(result) for result in same_case})
    return ratios


@dataclass(frozen=True)
class Ranking:
    fastest: Result
    level: tuple[Result, ...]  # others whose middle half of calls overlaps the fastest's
    slowest: Result


def rank(results: Sequence[Result]) -> Ranking:
    fastest, *others = ordered = sorted(results, key=median)
    level = (other for other in others if (other.p25_us or 0) <= (fastest.p75_us or 0))
    return Ranking(fastest, tuple(level), ordered[-1])


def alternatives(results: Sequence[Result]) -> dict[Result, list[Result]]:
    """For each given shape that has any, the equal-budget shapes that did its job in its way."""

    def job(result: Result) -> tuple[Case, str]:
        ends = Shape([result.sizes[0], result.sizes[-1]])
        return replace(case_of(result), shape=ends, sweep=""), result.implementation

    family = grouped((r for r in results if r.sweep in ("parameters", "rounded")), job)
    return {r: family[job(r)] for r in results if r.sweep == "shapes" and job(r) in family}


@dataclass(frozen=True)
class Growth:
    """Latency goes as size ** exponent between two sizes."""

    exponent: float
    first: int
    last: int

    @property
    def word(self) -> str:
        if self.exponent < 0.15:
            return "flat"
        if self.exponent < 0.85:
            return "sublinear"
        return "linear" if self.exponent <= 1.15 else "superlinear"


def swept_size(result: Result) -> int:
    """What its sweep varies. A residual network's depth is counted in blocks."""
    if result.sweep == "width":
        return result.sizes[1]
    return result.shape.depth // 2 if result.block == "residual" else result.shape.depth


def growth(results: Sequence[Result]) -> Growth | None:
    """Fitted on the larger half of the sizes: below that, the cost of any call hides the trend."""
    points = sorted({swept_size(result): median(result) for result in results}.items())
    points = points[min(len(points) // 2, max(len(points) - 2, 0)) :]
    if len(points) < 2 or points[0][0] == 0:
        return None
    fit = statistics.linear_regression(
        [math.log(size) for size, _ in points], [math.log(latency) for _, latency in points]
    )
    return Growth(fit.slope, points[0][0], points[-1][0])
