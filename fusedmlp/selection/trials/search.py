"""Which trials to run: short ones to find learning rates, then full ones for those still in."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from fusedmlp.selection.deadline import Deadline, Progress
from fusedmlp.selection.request import Request
from fusedmlp.selection.scoring.quality import ERROR_RATE, show_error
from fusedmlp.selection.trials.journal import Journal
from fusedmlp.selection.trials.optimizer import MUP_BASE_WIDTH
from fusedmlp.selection.trials.runners import Runner, open_runner
from fusedmlp.selection.trials.training import Outcome, Trainer, Trial
from fusedmlp.shapes.shape import Shape

_RATE_FACTOR = 3
_FIRST_RATES = (0, -1, 1)  # as powers of that factor, around the usual rate
_FURTHEST_RATE = 3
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

    A `thorough` search tries every learning rate at full length, and drops no shape.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        trainer: Trainer,
        journal: Journal,
        request: Request,
        *,
        thorough: bool = False,
    ) -> None:
        self._shapes, self._trainer, self._recipe = shapes, trainer, trainer.recipe
        self._journal, self._request, self._thorough = journal, request, thorough
        # For the fastest pick any shape within the limit will do, however far ahead the best is.
        self._limit, self._fastest = request.error_limit, request.pick == "fastest"
        own = request.space.shapes  # they get a full run whatever their short ones say
        # A short run cannot tell whether a full one would be within the limit.
        self._spared = shapes if self._fastest else own
        # It takes two depths to see whether depth pays.
        deep = [depth for depth in sorted({shape.depth for shape in shapes})[2:] if depth >= _DEEP]
        self._waiting = [s for s in shapes if s.depth in deep and s not in own and not thorough]
        # With muP a shape takes the best rate of its narrow twin.
        twins = {shape: _narrowed(shape) for shape in shapes if self._recipe.mup}
        self._proxies = {shape: twin for shape, twin in twins.items() if twin != shape}
        self._done: dict[Trial, Outcome] = {}
        self._most_macs = max(shape.macs for shape in shapes)

    def run(self, deadline: Deadline) -> dict[Shape, Standing]:
        # Ray starts only now, so that it cannot disturb the latencies.
        with open_runner(self._trainer, self._request.ray) as runner:
            return self._run(runner, deadline, self._request.progress)

    def _run(self, runner: Runner, deadline: Deadline, progress: Progress) -> dict[Shape, Standing]:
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
        while trials := [trial for trial in plan() if trial not in self._done]:
            for trial in trials:
                if saved := self._journal.load_trial(trial):
                    self._record(trial, saved)
            if missing := [trial for trial in trials if trial not in self._done]:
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
        self._done[trial] = outcome
        best = self._best(trial.shape)
        for other in self._tried(trial.shape).values():
            if other != best:  # its weights can never be shipped
                self._done[other] = replace(self._done[other], weights=None)

    def _steps(self, shape: Shape) -> int:
        stretched = self._recipe.equal_flop and shape in self._shapes
        return round(self._recipe.steps * (self._most_macs / shape.macs if stretched else 1))

    def _trials(self, shape: Shape, *, full: bool = False) -> Mapping[int, Trial]:
        """A short or a full trial of the first seed at each rate, by its power."""
        steps = self._steps(shape)
        if not (full or self._thorough):
            steps = min(steps, max(steps // _SHORT_SHARE, _SHORTEST_STEPS))
        tuned = self._best(self._proxies[shape]) if shape in self._proxies else None
        usual = self._trainer.usual_rate(shape) if tuned is None else tuned.learning_rate
        return _ladder(shape, usual, steps, self._recipe.seed)

    def _tried(self, shape: Shape, *, full: bool = False) -> dict[int, Trial]:
        return {p: t for p, t in self._trials(shape, full=full).items() if t in self._done}

    def _best(self, shape: Shape, *, full: bool = False) -> Trial | None:
        """Among equals the lowest rate, which is the way to go when all diverge."""
        trials = self._tried(shape, full=full).values()
        return min(trials, key=lambda trial: self._done[trial].rank, default=None)

    def _missing_rates(self, shape: Shape) -> list[int]:
        """The first three, then one further for as long as the best is at an end."""
        done, best = self._tried(shape), self._best(shape)
        if shape in self._proxies:  # only the proxy's rate, and lower ones while that diverges
            settled = best is not None and not self._done[best].failure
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
        return [self._trials(shape)[power] for power, shape in wanted]

    def _full(self, short: Trial, repeat: int = 0) -> Trial:
        return replace(short, steps=self._steps(short.shape), seed=short.seed + repeat)

    def _higher_rate(self, shape: Shape) -> Trial | None:
        """A wide shape's next rate up, for as long as its highest is its best at full length."""
        if shape in self._proxies or not _is_wide(shape):
            return None
        done, best = self._tried(shape, full=True), self._best(shape, full=True)
        if best is None or best != done[max(done)] or self._done[best].failure:
            return None
        return self._trials(shape, full=True).get(max(done) + 1)

    def _higher_rates(self) -> list[Trial]:
        return [trial for shape in self._shapes if (trial := self._higher_rate(shape))]

    def _contest(self, trials: list[Trial], margin: float) -> tuple[list[Trial], dict[Shape, str]]:
        """The finished trials still in, best first, and why each clear loser is out."""
        outcomes = self._done
        ranked = [trial for trial in trials if outcomes[trial].failure is None]
        ranked.sort(key=lambda trial: outcomes[trial].rank)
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
        best = [trial for shape in self._shapes if (trial := self._best(shape))]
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
        best = [trial for shape in shapes if (trial := self._best(shape, full=True))]
        return self._contest(best, _FULL_MARGIN)

    def _other_seeds(self) -> list[Trial]:
        finalists, _ = self._after_full()
        return [self._full(t, repeat) for t in finalists for repeat in range(1, self._recipe.seeds)]

    def _standings(self) -> dict[Shape, Standing]:
        dropped = self._after_short()[1]
        if self._recipe.seeds > 1:
            dropped |= self._after_full()[1]
        return {shape: self._standing(shape, dropped.get(shape)) for shape in self._shapes}

    def _standing(self, shape: Shape, dropped: str | None) -> Standing:
        done, short, full = self._done, self._best(shape), self._best(shape, full=True)
        if short is None:
            return Standing(untried="not trained")
        first = full or short
        runs = [self._full(first, repeat) for repeat in range(self._recipe.seeds)]
        runs = [trial for trial in runs if trial in done] or [short]
        outcomes = tuple(done[trial] for trial in runs)
        full_length = runs[0].steps == self._steps(shape)
        seconds = sum(outcome.seconds for trial, outcome in done.items() if trial.shape == shape)
        standing = Standing(outcomes, first.learning_rate, runs[0].steps, seconds, full_length)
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


@lru_cache(1024)
def _ladder(shape: Shape, usual: float, steps: int, seed: int) -> Mapping[int, Trial]:
    powers = range(-_FURTHEST_RATE, _FURTHEST_RATE + 1)
    return {p: Trial(shape, float(f"{usual * _RATE_FACTOR**p:.3g}"), steps, seed) for p in powers}


def _is_wide(shape: Shape) -> bool:
    return max(shape.sizes[1:-1]) >= _WIDE


def _narrowed(shape: Shape) -> Shape:
    first, *hidden, last = shape.sizes
    return Shape([first, *(min(width, MUP_BASE_WIDTH) for width in hidden), last])
