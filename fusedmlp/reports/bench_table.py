"""The tables of `fusedmlp bench`."""

from collections.abc import Callable, Sequence

from rich import box
from rich.table import Table

from fusedmlp.latency.cases import case_of
from fusedmlp.latency.records import Environment, Result, Run
from fusedmlp.latency.verdict import grouped, median, speed_ups, timed
from fusedmlp.reports.console import console
from fusedmlp.wording import byte_size, duration, plural

_SWEEP_TITLES = {
    "parameters": "Equal parameters",
    "rounded": "Equal budget, widths rounded down",
    "depth": "Depth at a fixed width",
    "width": "Width at a fixed depth",
    "real": "Networks that people run",
    "grid": "A hash grid and its network",
    "shapes": "Given shapes",
}

Cell = Callable[[Result], str | None]


def sweep_title(sweep: str) -> str:
    return _SWEEP_TITLES.get(sweep, sweep.capitalize())


def conditions(result: Result) -> str:
    """Real networks each have an activation of their own, which goes with their name."""
    particular = {
        result.activation: result.activation != "relu" and result.sweep != "real",
        f"dropout {result.dropout:g}": result.dropout,
        f"{result.members} members": result.members,
        "residual blocks": result.block == "residual",
    }
    return ", ".join([result.mode, result.dtype, *filter(particular.get, particular)])


def group_title(result: Result) -> str:
    """Results with one title share a table, a verdict and a band of the plot."""
    return f"{sweep_title(result.sweep)}: {conditions(result)}"


def rows_label(rows: int) -> str:
    return plural(rows, "row")


def network_label(result: Result) -> str:
    if result.grid:
        return f"grid + {result.shape}"
    if result.block == "residual":
        blocks = result.shape.depth // 2
        return f"{result.shape} ({plural(blocks, 'block')})"
    return f"{result.source}: {result.shape}" if result.source else str(result.shape)


def case_label(result: Result) -> str:
    return f"{network_label(result)}, {rows_label(result.rows)}"


def implementation_label(result: Result) -> str:
    return f"{result.implementation} {result.configuration or ''}".strip()


def times(ratio: float) -> str:
    """To three digits."""
    return f"{ratio:,.{0 if ratio >= 99.95 else 1 if ratio >= 9.995 else 2}f}×"


def print_heading(environment: Environment) -> None:
    screen = console()
    if environment.device == "cpu":
        screen.print("These are CPU figures. The Triton kernels run only on a GPU.", style="bold")
    screen.print(str(environment), soft_wrap=True)


def print_results(run: Run) -> None:
    screen = console()
    if not run.complete:
        screen.print("This run was cut short: these are the results that it had saved.")
    for ceiling in run.ceilings:
        screen.print(
            f"Ceilings in {ceiling.dtype}: a large matrix product "
            f"{ceiling.flops_per_second / 1e9:,.0f} GFLOP/s, "
            f"a large copy {byte_size(ceiling.bytes_per_second)}/s."
        )
    for title, results in grouped(run.results, group_title).items():
        screen.print(f"\n{title}", style="bold")
        table = _table(results)
        # Rich would cut digits off to fit a narrow terminal. A long line is the lesser harm.
        table.width = screen.measure(table, options=screen.options.update_width(10_000)).maximum
        screen.print(table, crop=False)
        explained = [result for result in results if result.error != result.failure]
        for alike in grouped(explained, lambda result: (case_of(result), result.error)).values():
            names = " and ".join(map(implementation_label, alike))
            screen.print(f"{case_label(alike[0])}, {names}: {alike[0].error}", soft_wrap=True)
    if timed(run.results):
        screen.print(
            "\nWall time per call. The middle half of the calls lies within ±.", style="dim"
        )


def first_failure(run: Run) -> str | None:
    """What makes the run a failure: a fault of this package, or that nothing was timed."""
    failed = [result for result in run.results if result.is_fault or not timed(run.results)]
    if not failed:
        return None
    first = max(failed, key=lambda result: result.is_fault)
    return f"{first.implementation} {first.shape} at {rows_label(first.rows)}: {first.error}"


def _table(results: Sequence[Result]) -> Table:
    ratios = speed_ups(results)
    cells: dict[str, Cell] = {
        "median": lambda r: r.failure or duration(median(r)),
        "±": _spread,
        "p99": lambda r: duration(r.p99_us) if r.p99_us else None,
        "device": lambda r: duration(r.device_us) if r.device_us else None,
        "vs eager": lambda r: (
            times(ratios[r]) if r in ratios and r.implementation != "eager" else None
        ),
        "peak memory": lambda r: None if r.peak_bytes is None else byte_size(r.peak_bytes),
        "of matrix": lambda r: None if r.matrix_share is None else f"{r.matrix_share:.1%}",
        "of copy": lambda r: None if r.copy_share is None else f"{r.copy_share:.1%}",
    }
    cells = {name: cell for name, cell in cells.items() if any(map(cell, results))}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for name in ("rows", "shape", "params", "", "path", *cells):
        left = name in ("shape", "", "path")
        table.add_column(name, justify="left" if left else "right", no_wrap=True)
    # Real networks each have row counts of their own; other shapes compete at one row count.
    real = results[0].sweep == "real"
    for section in grouped(results, lambda result: result.source if real else result.rows).values():
        previous = [""] * 3
        for same_case in grouped(section, case_of).values():
            for result in same_case:
                lead = [f"{result.rows:,}", network_label(result), f"{result.parameters:,}"]
                table.add_row(
                    lead[0] if lead[0] != previous[0] else "",
                    *(lead[1:] if lead[1] != previous[1] else ["", ""]),
                    implementation_label(result),
                    result.path,
                    *(cell(result) for cell in cells.values()),
                )
                previous = lead
        table.add_section()
    return table


def _spread(result: Result) -> str | None:
    if result.error or result.p25_us is None or result.p75_us is None:
        return None
    middle = median(result)
    return f"{max(result.p75_us - middle, middle - result.p25_us) / middle:.0%}"
