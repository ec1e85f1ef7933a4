"""From costs and scores to one pick, and a reason for every shape that is not it."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusedmlp.selection.scoring.costs import Cost, worst_miss
from fusedmlp.selection.scoring.quality import SCORE, show_error, show_spread
from fusedmlp.selection.settings import Limits
from fusedmlp.selection.trials.search import Standing
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import duration

CHOSEN = "chosen"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One shape and what was measured of it. docs/reference/selection.md lists the statuses."""

    shape: Shape
    status: str
    reason: str
    median_us: float | None = None
    p99_us: float | None = None
    memory_bytes: int | None = None
    path: str | None = None
    errors: tuple[float, ...] = ()  # on the validation rows, one for each seed
    noise: float = 0  # the standard error of one of those, from the sample of rows
    learning_rate: float | None = None
    steps: int | None = None
    training_seconds: float = 0
    comparable: bool = False  # trained as long as the pick, not only in short runs
    pareto: bool = False
    untried: str | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.shape.sizes

    @property
    def parameters(self) -> int:
        return self.shape.parameters

    @property
    def error(self) -> float | None:
        """The median over the seeds."""
        return statistics.median(self.errors) if self.errors else None

    @property
    def spread(self) -> float | None:
        """The worst seed's error less the best's."""
        return max(self.errors) - min(self.errors) if len(self.errors) > 1 else None


@dataclass(frozen=True)
class Decision:
    """With no choice, `reason` names the nearest miss."""

    choice: Candidate | None
    reason: str
    candidates: tuple[Candidate, ...]


def choose_best(
    costs: Mapping[Shape, Cost | None],
    limits: Limits,
    standings: Mapping[Shape, Standing],
    metric: str,
    error_limit: float | None,
    rule: str = "best",
) -> Decision:
    """The fastest of those that tie with the best; by the rule "fastest", of all in the limit."""
    table = {shape: _priced(shape, cost, limits) for shape, cost in costs.items()}
    # Short runs compete only when the time budget allowed nothing longer.
    any_full = any(s.outcomes and s.full_length and not s.dropped for s in standings.values())
    for shape, standing in standings.items():
        table[shape] = _trained(table[shape], standing, any_full)
    comparable = [
        table[shape]
        for shape, standing in standings.items()
        if standing.outcomes and standing.full_length >= any_full
    ]
    for one in comparable:
        beaten = any(_dominates(other, one) for other in comparable)
        table[one.shape] = replace(one, comparable=True, pareto=not beaten)
    contenders = [one for one in table.values() if one.status == "fits"]
    if not contenders:
        return _nothing(table, costs, limits, standings)

    best = min(contenders, key=lambda one: (_error(one), _latency(one)))
    limit = math.inf if error_limit is None else error_limit
    fastest = rule == "fastest"
    allowed = limit if fastest else min(limit, _error(best) + _margin(best)[0])
    close = [one for one in contenders if _error(one) <= allowed]
    pick = min(close, key=lambda one: (_latency(one), _error(one), one.parameters), default=None)
    for one in contenders:
        shown = f"{metric} {show_error(_error(one), metric)}"
        if one is pick:
            status, reason = CHOSEN, _why(pick, best, metric, limit if fastest else None)
        elif _error(one) > limit:
            status, reason = (
                "over limit",
                f"{shown} misses the limit of {show_error(limit, metric)}",
            )
        elif one in close:
            status, reason = (
                "slower",
                f"{'good enough' if fastest else 'ties with the best'}, but slower",
            )
        else:
            status, reason = "worse", "worse than the best"
        table[one.shape] = replace(one, status=status, reason=reason)
    if pick is None:
        return _nearest(table, table[best.shape])
    return _decided(table, table[pick.shape])


def choose_largest(costs: Mapping[Shape, Cost | None], limits: Limits) -> Decision:
    table = {shape: _priced(shape, cost, limits) for shape, cost in costs.items()}
    fitting = [one for one in table.values() if one.status == "fits"]
    if not fitting:
        return _nothing(table, costs, limits, {})
    pick = max(fitting, key=lambda one: (one.parameters, -_latency(one)))
    for one in fitting:
        table[one.shape] = replace(one, status="smaller", reason="fits, but is not the largest")
    reason = (
        f"{pick.shape} is the largest candidate that fits, with {pick.parameters:,} parameters and "
        f"{duration(_latency(pick))} a call; quality was not measured, as no data was given"
    )
    table[pick.shape] = replace(pick, status=CHOSEN, reason=reason)
    return _decided(table, table[pick.shape])


def _priced(shape: Shape, cost: Cost | None, limits: Limits) -> Candidate:
    if cost is None:
        undone = "latency not measured"
        return Candidate(shape=shape, status="untried", reason=undone, untried=undone)
    miss = worst_miss(cost, limits)
    return Candidate(
        shape=shape,
        status="unmeasured" if cost.failure else "over limit" if miss else "fits",
        reason=cost.failure or (miss.reason if miss else ""),
        median_us=cost.median_us,
        p99_us=cost.p99_us,
        memory_bytes=cost.memory_bytes,
        path=cost.path,
    )


def _trained(one: Candidate, standing: Standing, any_full: bool) -> Candidate:
    status, reason = one.status, one.reason
    if standing.failure:
        status, reason = "failed", standing.failure
    elif standing.dropped:
        status, reason = "dropped", standing.dropped
    elif not standing.outcomes or standing.full_length < any_full:
        status, reason = "untried", str(standing.untried)
    return replace(
        one,
        status=status,
        reason=reason,
        errors=standing.errors,
        noise=standing.noise,
        learning_rate=standing.learning_rate,
        steps=standing.steps,
        training_seconds=standing.seconds,
        untried=standing.untried,
    )


def _error(one: Candidate) -> float:
    return math.inf if one.error is None else one.error


def _margin(best: Candidate) -> tuple[float, str]:
    """How much worse still ties, and why. Error rates that tie must not part by rounding."""
    spread = (best.spread or 0) * (1 + 1e-9)
    return (best.noise, "sampling noise") if best.noise > spread else (spread, "seed spread")


def _latency(one: Candidate) -> float:
    return math.inf if one.median_us is None else one.median_us


def _dominates(first: Candidate, second: Candidate) -> bool:
    a, b = (_error(first), _latency(first)), (_error(second), _latency(second))
    return a != b and a[0] <= b[0] and a[1] <= b[1]


def _why(pick: Candidate, best: Candidate, metric: str, limit: float | None) -> str:
    measure = metric if metric == SCORE else f"validation {metric}"
    own, time = show_error(_error(pick), metric), duration(_latency(pick))
    fastest = f"{pick.shape} is the fastest ({time}) of those whose {measure} ({own})"
    if limit is not None:
        return f"{fastest} meets the limit of {show_error(limit, metric)}"
    if pick is best:
        return f"{pick.shape} ({time}) has the best {measure}, {own}; nothing faster ties with it"
    margin, cause = _margin(best)
    return (
        f"{fastest} is within the {cause} ({show_spread(margin, metric)}) of the best, "
        f"{best.shape} ({show_error(_error(best), metric)} at {duration(_latency(best))})"
    )


def _ordered(table: Mapping[Shape, Candidate]) -> tuple[Candidate, ...]:
    return tuple(sorted(table.values(), key=lambda one: (one.shape.depth, -one.parameters)))


def _decided(table: Mapping[Shape, Candidate], pick: Candidate) -> Decision:
    return Decision(pick, f"{pick.reason}.", _ordered(table))


def _nearest(table: Mapping[Shape, Candidate], miss: Candidate) -> Decision:
    reason = f"nothing fits; the nearest miss is {miss.shape}, whose {miss.reason}"
    return Decision(None, reason, _ordered(table))


def _nothing(
    table: Mapping[Shape, Candidate],
    costs: Mapping[Shape, Cost | None],
    limits: Limits,
    standings: Mapping[Shape, Standing],
) -> Decision:
    misses = {s: miss for s, cost in costs.items() if cost and (miss := worst_miss(cost, limits))}
    if any(one.untried for one in table.values()):
        reason = "the time budget ran out before any candidate had a result; raise --time-budget"
    elif misses and not standings:
        return _nearest(table, table[min(misses, key=lambda shape: misses[shape].factor)])
    else:
        first = table[next(iter(standings or table))]
        reason = f"no candidate has a result; for {first.shape}: {first.reason}"
    return Decision(None, reason, _ordered(table))
