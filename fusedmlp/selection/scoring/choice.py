"""From costs and scores to one pick, and a reason for every shape that is not it."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from fusedmlp.selection.request import Request
from fusedmlp.selection.scoring.costs import Cost, worst_miss
from fusedmlp.selection.scoring.quality import SCORE, show_error, show_spread
from fusedmlp.selection.settings import Limits
from fusedmlp.selection.trials.search import Standing
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import duration

_CHOSEN, _FITS = "chosen", "fits"  # what fits has yet to get its status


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


def choose(
    costs: Mapping[Shape, Cost | None],
    standings: Mapping[Shape, Standing],
    metric: str | None,
    request: Request,
) -> tuple[Candidate | None, str, tuple[Candidate, ...]]:
    """The pick, the reason, and all candidates. With no pick, the reason names the nearest miss."""
    # Short runs compete only when the time budget allowed nothing longer.
    any_full = any(s.outcomes and s.full_length and not s.dropped for s in standings.values())
    table = {shape: _priced(shape, cost, request.limits) for shape, cost in costs.items()}
    table |= {shape: _trained(table[shape], one, any_full) for shape, one in standings.items()}
    comparable = [one for one in table.values() if one.comparable]
    for one in comparable:
        beaten = any(_dominates(other, one) for other in comparable)
        table[one.shape] = replace(one, pareto=not beaten)
    if fitting := [one for one in table.values() if one.status == _FITS]:
        judged = _by_error(fitting, metric, request) if metric else _by_size(fitting)
        table |= {one.shape: one for one in judged}
    ordered = tuple(sorted(table.values(), key=lambda one: (one.shape.depth, -one.parameters)))

    if pick := next((one for one in ordered if one.status == _CHOSEN), None):
        return pick, f"{pick.reason}.", ordered
    if not fitting and any(one.untried for one in ordered):
        reason = "the time budget ran out before any candidate had a result; raise --time-budget"
        return None, reason, ordered
    misses = {s: by for s, c in costs.items() if c and (by := worst_miss(c, request.limits)[0])}
    if fitting or (misses and not standings):
        miss = min(fitting, key=_point).shape if fitting else min(misses, key=misses.__getitem__)
        reason = f"nothing fits; the nearest miss is {miss}, whose {table[miss].reason}"
    else:
        first = next(iter(standings or table))
        reason = f"no candidate has a result; for {first}: {table[first].reason}"
    return None, reason, ordered


def _by_error(fitting: Sequence[Candidate], metric: str, request: Request) -> Iterator[Candidate]:
    """The fastest of those that tie with the best; by the rule "fastest", of all in the limit."""
    best, limit, fastest = min(fitting, key=_point), request.error_limit, request.pick == "fastest"
    allowed = limit if fastest else min(limit, _error(best) + _margin(best)[0])
    close = [one for one in fitting if _error(one) <= allowed]
    pick = min(close, key=lambda one: (_latency(one), _error(one), one.parameters), default=None)
    for one in fitting:
        if one is pick:
            reason = _why(pick, best, metric, limit if fastest else None)
            yield replace(one, status=_CHOSEN, reason=reason)
        elif _error(one) > limit:
            own, most = show_error(_error(one), metric), show_error(limit, metric)
            reason = f"{metric} {own} misses the limit of {most}"
            yield replace(one, status="over limit", reason=reason)
        elif one in close:
            reason = f"{'good enough' if fastest else 'ties with the best'}, but slower"
            yield replace(one, status="slower", reason=reason)
        else:
            yield replace(one, status="worse", reason="worse than the best")


def _by_size(fitting: Sequence[Candidate]) -> Iterator[Candidate]:
    pick, *others = sorted(fitting, key=lambda one: (-one.parameters, _latency(one)))
    reason = (
        f"{pick.shape} is the largest candidate that fits, with {pick.parameters:,} parameters and "
        f"{duration(_latency(pick))} a call; quality was not measured, as no data was given"
    )
    yield replace(pick, status=_CHOSEN, reason=reason)
    for one in others:
        yield replace(one, status="smaller", reason="fits, but is not the largest")


def _priced(shape: Shape, cost: Cost | None, limits: Limits) -> Candidate:
    if cost is None:
        undone = "latency not measured"
        return Candidate(shape=shape, status="untried", reason=undone, untried=undone)
    miss, measured = worst_miss(cost, limits)[1], asdict(cost)
    status = "unmeasured" if measured.pop("failure") else "over limit" if miss else _FITS
    return Candidate(shape=shape, status=status, reason=cost.failure or miss, **measured)


def _trained(one: Candidate, standing: Standing, any_full: bool) -> Candidate:
    status, reason = one.status, one.reason
    comparable = bool(standing.outcomes) and standing.full_length >= any_full
    if standing.failure:
        status, reason = "failed", standing.failure
    elif standing.dropped:
        status, reason = "dropped", standing.dropped
    elif not comparable:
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
        comparable=comparable,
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


def _point(one: Candidate) -> tuple[float, float]:
    return _error(one), _latency(one)


def _dominates(first: Candidate, second: Candidate) -> bool:
    a, b = _point(first), _point(second)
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
