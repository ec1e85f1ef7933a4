"""Comparing results: what the tables, the verdict and the plots share."""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import replace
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


def alternatives(results: Sequence[Result]) -> dict[Result, list[Result]]:
    """For each given shape that has any, the equal-budget shapes that did its job in its way."""

    def job(result: Result) -> tuple[Case, str]:
        ends = Shape([result.sizes[0], result.sizes[-1]])
        return replace(case_of(result), shape=ends, sweep=""), result.implementation

    family = grouped((r for r in results if r.sweep in ("parameters", "rounded")), job)
    return {r: family[job(r)] for r in results if r.sweep == "shapes" and job(r) in family}


def swept_size(result: Result) -> int:
    """What its sweep varies. A residual network's depth is counted in blocks."""
    if result.sweep == "width":
        return result.sizes[1]
    return result.shape.depth // 2 if result.block == "residual" else result.shape.depth
