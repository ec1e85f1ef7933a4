"""The verdict of `fusedmlp bench`, in sentences."""

import statistics
from collections.abc import Iterator, Sequence

from fusedmlp.latency.records import OURS, Result, Run
from fusedmlp.latency.verdict import alternatives, grouped, growth, median, rank, speed_ups, timed
from fusedmlp.reports.bench_table import conditions, network_label, rows_label, sweep_title, times
from fusedmlp.reports.console import console
from fusedmlp.wording import duration

_COMPARED = ("fused", "eager")
_MOST_NAMED = 2
_CLEAR_GAIN = 1.05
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


def _fastest(rivals: Sequence[Result]) -> str | None:
    if len(rivals) < 2:
        return None
    ranking = rank(rivals)
    text = f"{ranking.fastest.shape} is fastest at {duration(median(ranking.fastest))}"
    if ranking.level:
        names = " and ".join(str(result.shape) for result in ranking.level)
        few = len(ranking.level) <= _MOST_NAMED
        text += f", level with {names if few else f'{len(ranking.level)} others'}"
    if ranking.slowest not in ranking.level:
        ratio = median(ranking.slowest) / median(ranking.fastest)
        text += f"; {ranking.slowest.shape} takes {times(ratio)} that"
    return text


def _standing(own: Result, family: Sequence[Result]) -> str:
    # The same shape, timed twice, is no rival of itself.
    others = {result.shape: result for result in family if result.shape != own.shape}.values()
    place = 1 + sum(median(other) < median(own) for other in others)
    text = f"ranks {place} of {len(others) + 1} at {duration(median(own))}"
    ranking = rank([own, *others])
    best = ranking.fastest
    if best is own:
        return f"{text}; no other shape would save time"
    if own in ranking.level:
        return f"{text}, level with the fastest; {best.shape} would save nothing clear"
    saving = median(own) - median(best)
    return f"{text}; {best.shape} would save {duration(saving)} ({saving / median(own):.0%})"


def _growth(sweep: str, rivals: Sequence[Result]) -> str | None:
    found = growth(rivals)
    if found is None:
        return None
    span = f"from {found.first:,} to {found.last:,}"
    return f"latency is {found.word} in {sweep} {span} (power {found.exponent:.2f})"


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
