"""The verdict of `fusedmlp bench`, in sentences."""

import math
import statistics
from collections.abc import Iterator, Sequence

from fusedmlp.latency.records import OURS, Result, Run
from fusedmlp.latency.verdict import alternatives, grouped, median, speed_ups, swept_size, timed
from fusedmlp.reports.bench_table import conditions, network_label, rows_label, sweep_title, times
from fusedmlp.reports.console import console
from fusedmlp.wording import duration

_COMPARED = ("fused", "eager")
_MOST_NAMED = 2
_CLEAR_GAIN = 1.05
_GROWTH = {"flat": 0.15, "sublinear": 0.85, "linear": 1.15}  # each for powers under this
_WHY_FASTER = {
    "torch": "On the path 'torch' no kernel of ours runs. Fused is faster there because it calls "
    "PyTorch's functions directly, without the Python that runs around each layer's module.",
    "cpu-blocked": "On the path 'cpu-blocked' no kernel of ours runs. PyTorch's functions take a "
    "block of rows through all the layers at a time, so the data stays in the CPU's cache.",
}


def print_verdict(run: Run) -> None:
    screen = console()
    if lines := list(verdict(run.results)):
        screen.print("\nVerdict", style="bold")
        screen.print("\n".join(lines), soft_wrap=True)
    screen.print()


def verdict(results: Sequence[Result]) -> Iterator[str]:
    compared = [result for result in timed(results) if result.implementation in _COMPARED]
    sweeps = grouped(compared, lambda result: (result.sweep, conditions(result)))
    mixed = len({key[1:] for key in sweeps}) > 1
    for (sweep, setting), in_sweep in sweeps.items():
        if sweep == "real":
            continue  # different networks for different jobs: none of them is "the fastest"
        lines = list(_sweep_lines(sweep, in_sweep))
        if lines:
            yield sweep_title(sweep) + (f" ({setting}):" if mixed else ":")
            yield from lines
    family = alternatives(compared)
    for name, own in grouped(family, network_label).items():
        yield f"Your {name}, among those shapes:"
        for result in own:
            standing = _standing(result, family[result])
            yield f"  {rows_label(result.rows)}, {result.implementation}: {standing}."
    yield from _fused_against("eager", {"eager"}, results)
    opponents = {result.implementation for result in timed(results)} - set(OURS)
    if len(opponents) > 1:
        yield from _fused_against("the fastest opponent", opponents, results)
    gains = {r.path for r, ratio in speed_ups(compared).items() if ratio >= _CLEAR_GAIN}
    yield from (reason for path, reason in _WHY_FASTER.items() if path in gains)


def _sweep_lines(sweep: str, results: Sequence[Result]) -> Iterator[str]:
    for rows, at_rows in grouped(results, lambda result: result.rows).items():
        for name, rivals in grouped(at_rows, lambda result: result.implementation).items():
            scaling = sweep in ("depth", "width")
            if finding := _growth(sweep, rivals) if scaling else _fastest(rivals):
                yield f"  {rows_label(rows)}, {name}: {finding}."


def _level_with(fastest: Result, other: Result) -> bool:
    """The middle halves of their calls overlap."""
    return (other.p25_us or 0) <= (fastest.p75_us or 0)


def _fastest(rivals: Sequence[Result]) -> str | None:
    fastest, *others = sorted(rivals, key=median)
    if not others:
        return None
    text = f"{fastest.shape} is fastest at {duration(median(fastest))}"
    if level := [str(other.shape) for other in others if _level_with(fastest, other)]:
        names = " and ".join(level) if len(level) <= _MOST_NAMED else f"{len(level)} others"
        text += f", level with {names}"
    if not _level_with(fastest, slowest := others[-1]):
        text += f"; {slowest.shape} takes {times(median(slowest) / median(fastest))} that"
    return text


def _standing(own: Result, family: Sequence[Result]) -> str:
    # The same shape, timed twice, is no rival of itself.
    others = {result.shape: result for result in family if result.shape != own.shape}.values()
    best, *_ = ranked = sorted([own, *others], key=median)
    text = f"ranks {ranked.index(own) + 1} of {len(ranked)} at {duration(median(own))}"
    if best is own:
        return f"{text}; no other shape would save time"
    if _level_with(best, own):
        return f"{text}, level with the fastest; {best.shape} would save nothing clear"
    saving = median(own) - median(best)
    return f"{text}; {best.shape} would save {duration(saving)} ({saving / median(own):.0%})"


def _growth(sweep: str, rivals: Sequence[Result]) -> str | None:
    """Fitted on the larger half of the sizes: below that, the cost of any call hides the trend."""
    logs = {swept_size(result): math.log(median(result)) for result in rivals}
    sizes = sorted(logs)[min(len(logs) // 2, max(len(logs) - 2, 0)) :]
    if len(sizes) < 2 or sizes[0] == 0:
        return None
    power, _ = statistics.linear_regression([*map(math.log, sizes)], [logs[n] for n in sizes])
    word = next((word for word, under in _GROWTH.items() if power < under), "superlinear")
    return f"latency is {word} in {sweep} from {sizes[0]:,} to {sizes[-1]:,} (power {power:.2f})"


def _fused_against(name: str, opponents: set[str], results: Sequence[Result]) -> Iterator[str]:
    everyone = speed_ups(results, opponents)
    ratios = {r: ratio for r, ratio in everyone.items() if r.implementation == "fused"}
    if len(ratios) == 1:
        yield f"Fused runs at {times(*ratios.values())} the speed of {name}."
    elif ratios:
        typical = times(statistics.geometric_mean(ratios.values()))
        yield f"Fused runs at {typical} the speed of {name} (geometric mean)."
        for word, pick in (("Best", max), ("Worst", min)):
            result = pick(ratios, key=ratios.__getitem__)
            where = f"{network_label(result)} at {rows_label(result.rows)}"
            yield f"  {word}: {times(ratios[result])}, for {where}."
