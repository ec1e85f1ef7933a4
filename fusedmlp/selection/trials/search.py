"""Which trials to run: short ones to find learning rates, then full ones for those still in."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fusedmlp.selection.deadline import Deadline, Progress
from fusedmlp.selection.scoring.quality import ERROR_RATE, show_error
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.optimizer import MUP_BASE_WIDTH
from fusedmlp.selection.trials.runners import Runner
from fusedmlp.selection.trials.training import Outcome, Trainer, Trial
from fusedmlp.shapes.shape import Shape

_RATE_FACTOR = 3
_FIRST_RATES = (0, -1, 1)  # as powers of that factor, around the usual rate
_FURTHEST_RATE = 3
_ALL_RATES = range(-_FURTHEST_RATE, _FURTHEST_RATE + 1)
_SHORT_SHARE = 6
_SHORTEST_STEPS = 50
_SHORT_TIME_SHARE = 0.5
# A clear loser has this many times the best error. Short runs rank roughly, hence the wide margin;
# full runs of one shape differ by about a third from seed to seed.
_SHORT_MARGIN = 2.0
_FULL_MARGIN = 1.6
# Adam's first steps move a layer's output in proportion to its width. A short run has no time to
# recover, so it understates both a wide shape's quality and its best learning rate.
_WIDE = 256
# From this depth on, shapes wait until shallower ones show a need: they were 60% of a default run.
_DEEP = 16


@dataclass(frozen=True)
class Standing:
    """How far one shape got. `outcomes` has one entry for each seed of its longest runs."""

    outcomes: tuple[Outcome, ...] = ()
    learning_rate: float | None = None
    steps: int | None = None
    seconds: float = 0
    full_length: bool = True
    dropped: str | None = None
    failure: str | None = None
    untried: str | None = None  # what the time budget left undone

    @property
    def errors(self) -> tuple[float, ...]:
        return tuple(outcome.error for outcome in self.outcomes)

    @property
    def noise(self) -> float:
        return statistics.median([outcome.noise for outcome in self.outcomes] or [0])


class Search:
    """What runs next depends only on what the journal holds, so a resumed run ends the same.

    A `thorough` search tries every learning rate at full length, and drops no shape. The user's
    `own` shapes get a full run whatever their short ones say. `limit` is the largest error allowed,
    and `fastest` says that any shape within it will do, however far ahead the best is.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        trainer: Trainer,
        journal: Journal,
        *,
        thorough: bool = False,
        own: Collection[Shape] = (),
        limit: float | None = None,
        fastest: bool = False,
    ) -> None:
        self._shapes, self._trainer, self._recipe = shapes, trainer, trainer.recipe
        self._journal, self._thorough = journal, thorough
        self._limit, self._fastest = math.inf if limit is None else limit, fastest
        # A short run cannot tell whether a full one would be within the limit.
        self._spared = shapes if fastest else own
        # It takes two depths to see whether depth pays.
        deep = [depth for depth in sorted({shape.depth for shape in shapes})[2:] if depth >= _DEEP]
        self._waiting = [s for s in shapes if s.depth in deep and s not in own and not thorough]
        # With muP a shape takes the best rate of its narrow twin.
        twins = {shape: _narrowed(shape) for shape in shapes if self._recipe.mup}
        self._proxies = {shape: twin for shape, twin in twins.items() if twin != shape}
        self._done: dict[Shape, dict[Trial, Outcome]] = {
            shape: {} for shape in (*shapes, *self._proxies.values())
        }
        self._most_macs = max(shape.macs for shape in shapes)

    def run(self, runner: Runner, deadline: Deadline, progress: Progress) -> dict[Shape, Standing]:
        def climb(stage: str, plan: Callable[[], list[Trial]], last_start: Deadline) -> bool:
            """Run what `plan` asks for until it asks for no more. False if time ran out first."""
            done = total = 0
            while done == total and (trials := self._not_done(plan)):
                total += len(trials)
                progress(stage, done, total)
                for trial, outcome in runner(trials, last_start, deadline):
                    self._journal.save_trial(trial, outcome)
                    self._record(trial, outcome)
                    done += 1
                    progress(stage, done, total)
            return done == total

        # Half of the time goes to breadth and half to the leaders; then again with what is left.
        while True:
            tuned = climb("Learning rates", self._short_trials, deadline.share(_SHORT_TIME_SHARE))
            climb("Training", self._first_seeds, deadline)
            climb("Higher rates", self._higher_rates, deadline)
            climb("More seeds", self._other_seeds, deadline)
            standings = self._standings()
            if deadline.passed:
                return standings
            if tuned and not self._admit_deeper(standings):
                why = "not trained: a shallower, faster shape is good enough"
                return standings | dict.fromkeys(self._waiting, Standing(dropped=why))

    def _not_done(self, plan: Callable[[], list[Trial]]) -> list[Trial]:
        """The plan's next trials that are neither done nor saved."""
        while trials := [trial for trial in plan() if trial not in self._done[trial.shape]]:
            for trial in trials:
                if saved := self._journal.load_trial(trial):
                    self._record(trial, saved)
            if missing := [trial for trial in trials if trial not in self._done[trial.shape]]:
                return missing
        return []

    def _admit_deeper(self, standings: Mapping[Shape, Standing]) -> bool:
        """The next depth, while depth pays or the limit is missed; else any that may be faster."""
        depth = min((shape.depth for shape in self._waiting), default=0)
        errors = {
            shape: statistics.median(one.errors)
            for shape, one in standings.items()
            if one.outcomes and one.full_length
        }
        best = min(errors, key=lambda shape: (errors[shape], shape.depth), default=None)
        last = max((shape.depth for shape in self._shapes if shape.depth < depth), default=0)
        if best is None or errors[best] > self._limit or (best.depth >= last and not self._fastest):
            admitted = [shape for shape in self._waiting if shape.depth == depth]
        else:
            tie = min(errors[best] + standings[best].noise, self._limit)
            good = [s for s in errors if errors[s] <= (self._limit if self._fastest else tie)]
            fastest = min(map(self._latency, good))
            admitted = [shape for shape in self._waiting if self._latency(shape) < fastest]
        self._waiting = [shape for shape in self._waiting if shape not in admitted]
        return bool(admitted)

    def _latency(self, shape: Shape) -> float:
        return self._journal.costs[shape].median_us or math.inf

    def _record(self, trial: Trial, outcome: Outcome) -> None:
        done = self._done[trial.shape]
        done[trial] = outcome
        best = self._best_short(trial.shape)
        for other in self._short_done(trial.shape).values():
            if other != best:  # its weights can never be shipped
                done[other] = replace(done[other], weights=None)

    def _steps(self, shape: Shape) -> int:
        stretched = self._recipe.equal_flop and shape in self._shapes
        stretch = self._most_macs / shape.macs if stretched else 1
        return round(self._recipe.steps * stretch)

    def _short(self, shape: Shape, power: int) -> Trial:
        steps = self._steps(shape)
        tuned = self._best_short(self._proxies[shape]) if shape in self._proxies else None
        usual = self._trainer.usual_rate(shape) if tuned is None else tuned.learning_rate
        rate = float(f"{usual * _RATE_FACTOR**power:.3g}")
        if not self._thorough:
            steps = min(steps, max(steps // _SHORT_SHARE, _SHORTEST_STEPS))
        return Trial(shape, rate, steps, self._recipe.seed)

    def _short_done(self, shape: Shape) -> dict[int, Trial]:
        trials = {power: self._short(shape, power) for power in _ALL_RATES}
        return {power: trial for power, trial in trials.items() if trial in self._done[shape]}

    def _best(self, trials: Iterable[Trial]) -> Trial | None:
        """Among equals the lowest rate, which is the way to go when all diverge."""
        return min(trials, key=lambda trial: self._done[trial.shape][trial].rank, default=None)

    def _best_short(self, shape: Shape) -> Trial | None:
        return self._best(self._short_done(shape).values())

    def _missing_rates(self, shape: Shape) -> list[int]:
        """The first three, then one further for as long as the best is at an end."""
        done, best = self._short_done(shape), self._best_short(shape)
        if shape in self._proxies:  # only the proxy's rate, and lower ones while that diverges
            settled = best is not None and not self._done[shape][best].failure
            lower = min(done, default=1) - 1
            waits = self._missing_rates(self._proxies[shape])
            return [] if settled or waits or lower < -_FURTHEST_RATE else [lower]
        if missing := [power for power in _FIRST_RATES if power not in done]:
            return missing
        power = next(power for power, trial in done.items() if trial == best)
        return [p for p in (power - 1, power + 1) if p not in done and abs(p) <= _FURTHEST_RATE]

    def _short_trials(self) -> list[Trial]:
        """One rate for every shape before a second for any."""
        shapes = [shape for shape in self._shapes if shape not in self._waiting]
        twins = [self._proxies[shape] for shape in shapes if shape in self._proxies]
        wanted = [(p, s) for s in dict.fromkeys([*shapes, *twins]) for p in self._missing_rates(s)]
        wanted.sort(key=lambda item: (abs(item[0]), item[0]))
        return [self._short(shape, power) for power, shape in wanted]

    def _full(self, short: Trial, repeat: int = 0) -> Trial:
        return replace(short, steps=self._steps(short.shape), seed=short.seed + repeat)

    def _full_done(self, shape: Shape) -> dict[int, Trial]:
        trials = {power: self._full(self._short(shape, power)) for power in _ALL_RATES}
        return {power: trial for power, trial in trials.items() if trial in self._done[shape]}

    def _best_full(self, shape: Shape) -> Trial | None:
        return self._best(self._full_done(shape).values())

    def _higher_rate(self, shape: Shape) -> Trial | None:
        """A wide shape's next rate up, for as long as its highest is its best at full length."""
        done = self._full_done(shape)
        if (
            shape in self._proxies
            or not _is_wide(shape)
            or not done
            or (top := max(done)) == _FURTHEST_RATE
        ):
            return None
        if done[top] != self._best_full(shape) or self._done[shape][done[top]].failure:
            return None
        return self._full(self._short(shape, top + 1))

    def _higher_rates(self) -> list[Trial]:
        return [trial for shape in self._shapes if (trial := self._higher_rate(shape))]

    def _contest(
        self, trials: Sequence[Trial], margin: float
    ) -> tuple[list[Trial], dict[Shape, str]]:
        """The finished trials still in, best first, and why each clear loser is out."""
        outcomes = {t: self._done[t.shape][t] for t in trials if t in self._done[t.shape]}
        ranked = sorted(
            (trial for trial, outcome in outcomes.items() if outcome.failure is None),
            key=lambda trial: outcomes[trial].rank,
        )
        if not ranked or self._thorough:
            return ranked, {}
        best, metric = outcomes[ranked[0]].error, self._trainer.problem.metric
        limit = margin * max(best, self._limit if self._fastest else 0)
        if metric == ERROR_RATE:
            # A few rows either way are chance: allow two standard errors of the counts' difference.
            rows = len(self._trainer.problem.split.validation)
            limit = max(limit, best + (2 + 2 * math.sqrt(1 + 2 * best * rows)) / rows)
        else:
            limit = max(limit, best + 3 * outcomes[ranked[0]].noise)
        losers = {
            trial.shape: f"a clear loser {self._when(trial)} (best: {show_error(best, metric)})"
            for trial in ranked
            if outcomes[trial].error > limit
        }
        return [trial for trial in ranked if trial.shape not in losers], losers

    def _when(self, trial: Trial) -> str:
        return "on one seed" if trial == self._full(trial) else "in short runs"

    def _after_short(self) -> tuple[list[Trial], dict[Shape, str]]:
        best = [trial for shape in self._shapes if (trial := self._best_short(shape))]
        ranked, losers = self._contest(best, _SHORT_MARGIN)
        # A wide shape is out only if it also loses to another wide one.
        wide, wide_losers = self._contest([t for t in best if _is_wide(t.shape)], _SHORT_MARGIN)
        losers = {shape: why for shape, why in losers.items() if not _is_wide(shape)} | wide_losers
        spared = [trial for trial in best if trial.shape in self._spared and trial.shape in losers]
        losers = {shape: why for shape, why in losers.items() if shape not in self._spared}
        return list(dict.fromkeys([*ranked, *wide, *spared])), losers

    def _first_seeds(self) -> list[Trial]:
        return [self._full(trial) for trial in self._after_short()[0]]

    def _after_full(self) -> tuple[list[Trial], dict[Shape, str]]:
        shapes = [trial.shape for trial in self._after_short()[0]]
        return self._contest([t for shape in shapes if (t := self._best_full(shape))], _FULL_MARGIN)

    def _other_seeds(self) -> list[Trial]:
        finalists, _ = self._after_full()
        return [self._full(t, repeat) for t in finalists for repeat in range(1, self._recipe.seeds)]

    def _standings(self) -> dict[Shape, Standing]:
        dropped = self._after_short()[1]
        if self._recipe.seeds > 1:
            dropped |= self._after_full()[1]
        return {shape: self._standing(shape, dropped.get(shape)) for shape in self._shapes}

    def _standing(self, shape: Shape, dropped: str | None) -> Standing:
        done = self._done[shape]
        if not done:
            return Standing(untried="not trained")
        short, full = self._best_short(shape), self._best_full(shape)
        assert short is not None
        first = full or short
        runs = [self._full(first, repeat) for repeat in range(self._recipe.seeds)]
        runs = [trial for trial in runs if trial in done] or [short]
        outcomes = tuple(done[trial] for trial in runs)
        full_length = runs[0].steps == self._steps(shape)
        standing = Standing(
            outcomes,
            first.learning_rate,
            runs[0].steps,
            sum(outcome.seconds for outcome in done.values()),
            full_length,
        )
        untried = None
        # When time ran short, the best rate found may not be one that was trained in full.
        stale = full is not None and self._full(short) not in done
        if stale or self._missing_rates(shape) or self._higher_rate(shape):
            untried = "learning-rate search unfinished"
        if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
            rate = f"learning rate {first.learning_rate:g}"
            when = "every learning rate tried" if done[short].failure else rate
            return replace(standing, outcomes=(), failure=f"{failure} at {when}", untried=untried)
        if not dropped and not full_length:
            untried = "short runs only"
        elif not dropped and len(runs) < self._recipe.seeds:
            untried = untried or f"{len(runs)} of {self._recipe.seeds} seeds"
        return replace(standing, dropped=dropped, untried=untried)


def _is_wide(shape: Shape) -> bool:
    return max(shape.sizes[1:-1]) >= _WIDE


def _narrowed(shape: Shape) -> Shape:
    first, *hidden, last = shape.sizes
    return Shape([first, *(min(width, MUP_BASE_WIDTH) for width in hidden), last])
