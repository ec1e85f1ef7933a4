"""Running a selection for a command: progress, the report, then the plot and where all went."""

from collections.abc import Callable
from pathlib import Path

from fusedmlp.deployment.folder import PLOT_FILE, RESULT_FILES
from fusedmlp.files import write_atomically
from fusedmlp.reports.console import print_json, warn
from fusedmlp.reports.counting import say
from fusedmlp.reports.progress import progress_bars
from fusedmlp.reports.select_plot import draw
from fusedmlp.reports.select_text import Record, print_report
from fusedmlp.selection.result import NothingFits, Selection


def run_and_show(
    run: Callable[..., Selection], json: bool, show_text: Callable[[Record], None] = print_report
) -> None:
    """`run` takes `progress`, and must save its result."""
    show = print_json if json else show_text
    try:
        with progress_bars() as progress:
            selection = run(progress=progress)
    except NothingFits as error:
        show(error.report)
        raise
    folder = selection.folder
    assert folder is not None
    show(selection.report)
    plots = save_plot(folder / PLOT_FILE, lambda: draw(selection.report))
    names = [name for name in RESULT_FILES if (folder / name).exists()]
    (warn if json else say)(f"Saved in {folder}: {', '.join([*names, *plots])}")
    for export in (folder / "model.onnx", folder / "model.pt2"):
        if export.exists():
            warn(f"warning: {export} is not of this result; run `fusedmlp export` with --overwrite")


def save_plot(path: Path, make: Callable[[], bytes]) -> list[str]:
    """The file's name, if it was written. The result is safe by now, and does not need it."""
    try:
        write_atomically(path, make())
    except (OSError, ValueError, OverflowError) as error:
        warn(f"warning: cannot write {path}: {getattr(error, 'strerror', None) or error}")
        return []
    return [path.name]
