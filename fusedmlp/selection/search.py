"""Which trials to run: short ones to find learning rates, then full ones for those still in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusedmlp.selection.deadline import Deadline, Progress
from fusedmlp.selection.journal import Journal
from fusedmlp.selection.optimizer import usual_learning_rate
from fusedmlp.selection.quality import ERROR_RATE, Problem, show_error
from fusedmlp.selection.runners import Runner
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.training import Outcome, Trial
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


class Search:
    """What runs next depends only on the scores so far, so a resumed run ends as a whole one."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        problem: Problem,
        recipe: Recipe,
        journal: Journal,
        *,
        drop_losers: bool = True,
    ) -> None:
        self._shapes, self._problem, self._recipe = shapes, problem, recipe
        self._journal, self._drop_losers = journal, drop_losers
        self._done: dict[Shape, dict[Trial, Outcome]] = {shape: {} for shape in shapes}
        self._most_macs = max(shape.macs for shape in shapes)

    def run(self, runner: Runner, deadline: Deadline, progress: Progress) -> dict[Shape, Standing]:
        # Half of the time goes to breadth and half to the leaders; then again with what is left.
        while True:
            last_start = deadline.share(_SHORT_TIME_SHARE)
            done = total = 0
            while trials := self._short_trials():
                total += len(trials)
                done += self._run(
                    trials, runner, last_start, deadline, _offset(progress, done, total)
                )
                if done < total:
                    break
            for stage, plan in (("Training", self._first_seeds), ("More seeds", self._other_seeds)):
                self._run(plan(), runner, deadline, deadline, progress, stage)
            if done == total or deadline.passed:
                return self._standings()

    def _run(
        self,
        trials: Sequence[Trial],
        runner: Runner,
        last_start: Deadline,
        deadline: Deadline,
        progress: Progress,
        stage: str = "Learning rates",
    ) -> int:
        """Run those that are neither done nor saved, and return how many are now done."""
        for trial in trials:
            if trial not in self._done[trial.shape] and (saved := self._journal.load_trial(trial)):
                self._record(trial, saved)
        missing = [trial for trial in trials if trial not in self._done[trial.shape]]
        done = len(trials) - len(missing)
        if trials:
            progress(stage, done, len(trials))
        for trial, outcome in runner(missing, last_start, deadline):
            self._journal.save_trial(trial, outcome)
            self._record(trial, outcome)
            done += 1
            progress(stage, done, len(trials))
        return done

    def _record(self, trial: Trial, outcome: Outcome) -> None:
        done = self._done[trial.shape]
        done[trial] = outcome
        best = self._best_short(trial.shape)
        for other in self._short_done(trial.shape).values():
            if other != best:  # its weights can never be shipped
                done[other] = replace(done[other], weights=None)

    def _steps(self, shape: Shape) -> int:
        stretch = self._most_macs / shape.macs if self._recipe.equal_flop else 1
        return round(self._recipe.steps * stretch)

    def _short(self, shape: Shape, power: int) -> Trial:
        steps = self._steps(shape)
        rate = float(f"{usual_learning_rate(shape) * _RATE_FACTOR**power:.3g}")
        short = min(steps, max(steps // _SHORT_SHARE, _SHORTEST_STEPS))
        return Trial(shape, rate, short, self._recipe.seed)

    def _short_done(self, shape: Shape) -> dict[int, Trial]:
        trials = {p: self._short(shape, p) for p in range(-_FURTHEST_RATE, _FURTHEST_RATE + 1)}
        return {power: trial for power, trial in trials.items() if trial in self._done[shape]}

    def _best_short(self, shape: Shape) -> Trial | None:
        """Among equals the lowest rate, which is the way to go when all diverge."""
        trials = self._short_done(shape).values()
        return min(trials, key=lambda trial: self._done[shape][trial].rank, default=None)

    def _missing_rates(self, shape: Shape) -> list[int]:
        """The first three, then one further for as long as the best is at an end."""
        done, best = self._short_done(shape), self._best_short(shape)
        if missing := [power for power in _FIRST_RATES if power not in done]:
            return missing
        power = next(power for power, trial in done.items() if trial == best)
        return [p for p in (power - 1, power + 1) if p not in done and abs(p) <= _FURTHEST_RATE]

    def _short_trials(self) -> list[Trial]:
        """One rate for every shape before a second for any."""
        wanted = [(p, shape) for shape in self._shapes for p in self._missing_rates(shape)]
        wanted.sort(key=lambda item: (abs(item[0]), item[0]))
        return [self._short(shape, power) for power, shape in wanted]

    def _full(self, short: Trial, repeat: int = 0) -> Trial:
        return replace(short, steps=self._steps(short.shape), seed=short.seed + repeat)

    def _contest(
        self, trials: Sequence[Trial], margin: float
    ) -> tuple[list[Trial], dict[Shape, str]]:
        """The finished trials still in, best first, and why each clear loser is out."""
        outcomes = {t: self._done[t.shape][t] for t in trials if t in self._done[t.shape]}
        ranked = sorted(
            (trial for trial, outcome in outcomes.items() if outcome.failure is None),
            key=lambda trial: outcomes[trial].rank,
        )
        if not ranked or not self._drop_losers:
            return ranked, {}
        best, metric = outcomes[ranked[0]].error, self._problem.metric
        limit = margin * best
        if metric == ERROR_RATE:
            # A few rows either way are chance: allow two standard errors of the counts' difference.
            rows = len(self._problem.split.validation)
            limit = max(limit, best + (2 + 2 * math.sqrt(1 + 2 * best * rows)) / rows)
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
        return self._contest(best, _SHORT_MARGIN)

    def _first_seeds(self) -> list[Trial]:
        return [self._full(trial) for trial in self._after_short()[0]]

    def _other_seeds(self) -> list[Trial]:
        finalists, _ = self._contest(self._first_seeds(), _FULL_MARGIN)
        return [self._full(t, repeat) for t in finalists for repeat in range(1, self._recipe.seeds)]

    def _standings(self) -> dict[Shape, Standing]:
        dropped = self._after_short()[1]
        if self._recipe.seeds > 1:
            dropped |= self._contest(self._first_seeds(), _FULL_MARGIN)[1]
        return {shape: self._standing(shape, dropped.get(shape)) for shape in self._shapes}

    def _standing(self, shape: Shape, dropped: str | None) -> Standing:
        done = self._done[shape]
        if not done:
            return Standing(untried="not trained")
        shorts = sorted(self._short_done(shape).values(), key=lambda trial: done[trial].rank)
        # When time ran short, the rate that was trained in full may not be the best one found.
        short = next((trial for trial in shorts if self._full(trial) in done), shorts[0])
        runs = [self._full(short, repeat) for repeat in range(self._recipe.seeds)]
        runs = [trial for trial in runs if trial in done] or [short]
        outcomes = tuple(done[trial] for trial in runs)
        full_length = runs[0].steps == self._steps(shape)
        standing = Standing(
            outcomes,
            short.learning_rate,
            runs[0].steps,
            sum(outcome.seconds for outcome in done.values()),
            full_length,
        )
        untried = None
        if self._missing_rates(shape) or short != shorts[0]:
            untried = "learning-rate search unfinished"
        if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
            rate = f"learning rate {short.learning_rate:g}"
            when = "every learning rate tried" if done[short].failure else rate
            return replace(standing, outcomes=(), failure=f"{failure} at {when}", untried=untried)
        if not dropped and not full_length:
            untried = "short runs only"
        elif not dropped and len(runs) < self._recipe.seeds:
            untried = untried or f"{len(runs)} of {self._recipe.seeds} seeds"
        return replace(standing, dropped=dropped, untried=untried)


def _offset(progress: Progress, before: int, total: int) -> Progress:
    return lambda stage, done, _: progress(stage, before + done, total)
