"""Tables and a plot from a GPU report's records: `python -m bench.headline FOLDER`."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from bench.journal import HOST_RECORDS, PLOT, RECORDS, SUMMARY, UNFINISHED, read_journal
from bench.stages import STAGES
from bench.targets import GPU_TARGETS, HOST_TARGETS, judge, markdown_table, targets_table
from fusedmlp.errors import InputError
from fusedmlp.files import write_atomically
from fusedmlp.latency.cases import case_of
from fusedmlp.latency.records import OURS, Result, Run, read_run
from fusedmlp.latency.verdict import grouped, median, speed_ups, timed
from fusedmlp.reports.bench_plot import LINE_INCHES, finish, label_log_axis, list_panel
from fusedmlp.reports.bench_table import case_label, network_label, times
from fusedmlp.reports.bench_verdict import verdict
from fusedmlp.wording import duration

_START, _END = "<!-- headline -->", "<!-- /headline -->"
_VERSION_1_RECORDS = ("targets.json", "family.json", "real.json", "sweep.json")
_CASE_COLUMNS = ("Network", "Rows", "Dtype", "Mode")
# The real networks in the headline: the worst and the best few against eager.
_EXTREMES = 2
# Each with an implementation that it times in every case.
_HEADLINE_STAGES = (
    ("targets", "fused", "against eager"),
    ("graphs", "eager-graph", "in CUDA graphs"),
    ("opponents", "compile-autotune", "against the compilers"),
    ("real", "fused", "real networks"),
)


def _read(path: Path) -> Run | None:
    return read_run(path) if path.exists() else None


def _device_run(folder: Path) -> Run | None:
    """All that was measured on the device, as one run."""
    runs = [run for name in (RECORDS, *_VERSION_1_RECORDS) if (run := _read(folder / name))]
    results = tuple(result for run in runs for result in run.results)
    return replace(runs[0], results=results) if runs else None


def _in_sweeps(results: Sequence[Result], *names: str) -> list[Result]:
    return [result for result in results if result.sweep in names]


def headline_results(results: Sequence[Result]) -> list[Result]:
    """The targets' cases, then the real networks where fusing did worst and best."""
    real = _in_sweeps(results, "real")
    ratios = {r: ratio for r, ratio in speed_ups(real).items() if r.implementation == "fused"}
    ordered = [case_of(result) for result in sorted(ratios, key=ratios.__getitem__)]
    extremes = dict.fromkeys(ordered[:_EXTREMES] + ordered[-_EXTREMES:])
    by_case = grouped(real, case_of)
    # A stage that times a case again moves it to the end of the records.
    places = {heat[0]: place for place, heat in enumerate(STAGES["targets"].heats)}
    main = sorted(_in_sweeps(results, "targets"), key=lambda r: places.get(case_of(r), 0))
    return main + [result for case in extremes for result in by_case[case]]


def _case_cells(result: Result) -> list[str]:
    dtype = f"autocast {result.dtype}" if result.autocast else result.dtype
    return [network_label(result), f"{result.rows:,}", dtype, result.mode]


def headline_table(results: Sequence[Result]) -> str:
    rows = []
    for same_case in grouped(results, case_of).values():
        own = next((r for r in same_case if r.implementation == "fused"), None)
        rivals = {r.implementation: r for r in timed(same_case) if r.implementation not in OURS}
        if own is None:
            continue
        cells = [own.error or duration(median(own)), own.path or "", "", ""]
        if not own.error and "eager" in rivals:
            best = min(rivals.values(), key=median)
            cells[2] = _ratio(rivals["eager"], own)
            # Until the compilers have raced, "the best" of the others would flatter.
            raced = any(r.implementation == "compile-autotune" for r in same_case)
            if raced or (case_of(own).order and len(rivals) > 1):
                cells[3] = f"{_ratio(best, own)} ({best.implementation})"
        rows.append([*_case_cells(own), *cells])
    heading = [*_CASE_COLUMNS, "Fused", "Path", "Against eager", "Against the best opponent"]
    return markdown_table(heading, rows)


def _ratio(rival: Result, own: Result) -> str:
    ratio = median(rival) / median(own)
    return f"**{times(ratio)}**" if ratio < 1 else times(ratio)


def _sweep_table(results: Sequence[Result]) -> str:
    def spent(result: Result) -> float:
        return result.device_us or median(result)

    rows = []
    for same_case in grouped(results, case_of).values():
        tried = [result for result in same_case if result.configuration]
        # A configuration that fails its first-use check is timed on PyTorch's path instead.
        ran = [result for result in timed(tried) if "triton" in str(result.path).split("+")]
        chosen = [r for r in timed(same_case) if r.implementation in OURS and not r.configuration]
        best = min(ran, key=spent, default=None)
        rows.append(
            [
                *_case_cells(same_case[0]),
                f"{len(ran)} of {len(tried)}",
                f"{best.configuration}: {duration(spent(best))}" if best else "",
                duration(spent(chosen[0])) if chosen else "",
            ]
        )
    return markdown_table([*_CASE_COLUMNS, "Ran", "Fastest configuration", "Chosen by auto"], rows)


def write_summary(folder: Path, *, brief: bool = False) -> str:
    """Write summary.md and the plot from what the folder holds so far, and return the text.

    The `brief` text leaves out all but the stages, the targets and the headline.
    """
    journal, run, host = read_journal(folder), _device_run(folder), _read(folder / HOST_RECORDS)
    results = run.results if run else ()
    everything = (*results, *(host.results if host else ()))
    title = "Rehearsal on the CPU: no GPU figures" if journal.rehearsal else "GPU report"
    stages = [[name, e.status, f"{e.seconds:.0f} s"] for name, e in journal.stages.items()]
    judged = () if journal.rehearsal else everything
    outcomes = [(target, judge(target, judged)) for target in (*GPU_TARGETS, *HOST_TARGETS)]
    parts = [f"# {title}", f"{journal.machine}, source {journal.source}."]
    parts += [markdown_table(["Stage", "Status", "Time"], stages)]
    parts += ["## Targets", targets_table(outcomes)]
    if host:
        parts += [f"Host time: {host.environment.describe_hardware()}."]
    if run and _in_sweeps(results, "targets"):
        parts += ["## Headline", _headline(folder, run, PLOT)]
    main = "\n\n".join(parts) + "\n"
    if lines := list(verdict(_in_sweeps(results, "parameters", "rounded", "depth", "width"))):
        parts += ["## Wide against deep", "\n".join(["```", *lines, "```"])]
    if swept := _in_sweeps(results, "configurations"):
        parts += ["## Configurations", _sweep_table(swept)]
    if failed := [result for result in everything if result.error]:
        rows = [
            [*_case_cells(r), r.configuration or r.implementation, str(r.error)] for r in failed
        ]
        parts += ["## Not timed", markdown_table([*_CASE_COLUMNS, "Implementation", "Why"], rows)]
    text = "\n\n".join(parts) + "\n"
    write_atomically(folder / SUMMARY, text.encode())
    return main if brief else text


def _gaps(results: Sequence[Result]) -> str:
    """How much of what the headline draws on has been measured, unless it is all of it."""
    settled = {
        (case_of(result), result.implementation)
        for result in results
        if result.failure != UNFINISHED
    }
    counts = []
    for name, implementation, words in _HEADLINE_STAGES:
        cases = [case for heat in STAGES[name].heats for case in heat]
        if (done := sum((case, implementation) in settled for case in cases)) < len(cases):
            counts.append(f"{done} of {len(cases)} {words}")
    return f"From only part of the cases: {', '.join(counts)}." if counts else ""


def _headline(folder: Path, run: Run, link: str) -> str:
    results, environment = headline_results(run.results), run.environment
    conditions = (
        f"{environment.describe_hardware()}; {environment.describe_software()}. "
        "Median wall time per call, and how many times faster that is. Losses are bold."
    )
    gaps = _gaps(run.results)
    parts = [f"**{gaps}**"] if gaps else []
    parts += [headline_table(results), conditions]
    if ratios := speed_ups(results):
        height = 2 + 1.5 * LINE_INCHES * len(grouped(results, case_of))
        figure = Figure(figsize=(10, height), layout="constrained")
        axes = figure.subplots()
        list_panel(axes, ratios, lambda r: f"{case_label(r)}, {r.dtype}, {r.mode}")
        axes.axvline(1, color="grey", zorder=0)  # the losses lie to its left
        axes.set_xlabel("speed against eager, by median wall time")
        label_log_axis(axes.xaxis, lambda ratio: f"{ratio:g}×")
        axes.set_title(gaps, fontsize="small", fontweight="bold", wrap=True)
        write_atomically(folder / PLOT, finish(figure, environment))
        parts.append(f"![Speed of each implementation against eager]({link})")
    return "\n\n".join(parts)


def update_readme(folder: Path, readme: Path) -> None:
    run = _device_run(folder)
    if not (run and run.environment.device == "cuda" and _in_sweeps(run.results, "targets")):
        raise InputError(f"{folder} holds no targets measured on a GPU")
    text = readme.read_text(encoding="utf-8")
    marked = re.search(f"{_START}.*?{_END}", text, re.DOTALL)
    if not marked:
        raise InputError(f"{readme} needs the lines {_START} and {_END} where the table goes")
    link = Path(os.path.relpath(folder / PLOT, readme.parent)).as_posix()
    section = f"{_START}\n{_headline(folder, run, link)}\n{_END}"
    write_atomically(readme, (text[: marked.start()] + section + text[marked.end() :]).encode())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.headline", description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that `make gpu-report` wrote")
    parser.add_argument(
        "--readme", type=Path, help=f"put the headline in this file, between {_START} and {_END}"
    )
    options = parser.parse_args(arguments)
    try:
        summary = write_summary(options.folder)
        if options.readme:
            update_readme(options.folder, options.readme)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(summary, end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
