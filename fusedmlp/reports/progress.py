"""The progress bars of the long commands, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress

from fusedmlp.reports.console import console
from fusedmlp.selection.deadline import Progress


@contextmanager
def progress_bars(log_lines: int = 1) -> Iterator[Progress]:
    """A bar for each stage on a terminal; in a log, at most `log_lines` lines for each."""
    errors = console(stderr=True)
    # No refreshing thread: it would take the interpreter's lock in the middle of a timed call.
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=errors,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    tasks: dict[str, rich.progress.TaskID] = {}
    logged: set[tuple[str, int]] = set()

    def show(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total)
        part = stage, min(done * log_lines // max(total, 1), log_lines - 1)
        if not (errors.is_terminal or part in logged):
            logged.add(part)
            errors.print(f"{stage}: {total - done} to go")
        bars.update(tasks[stage], completed=done, total=total, refresh=errors.is_terminal)

    if errors.is_terminal:
        with bars:
            yield show
    else:
        yield show
