"""Where a run keeps its trials while it works, and its result when it ends."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import fusedmlp
from fusedmlp.deployment.folder import RESULT_FILES, TRIALS_FOLDER
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, user_path
from fusedmlp.selection.request import Request
from fusedmlp.selection.result import (
    NewFolder,
    NothingFits,
    Selection,
    json_bytes,
    refuse_earlier,
)
from fusedmlp.selection.trials.journal import Journal, open_journal
from fusedmlp.trust import verdicts


def open_out(
    out: str | os.PathLike[str] | NewFolder | None, overwrite: bool
) -> Path | NewFolder | None:
    """Refuse a folder that holds a result, before any data is read."""
    if out is None or isinstance(out, NewFolder):
        return out
    folder = user_path(out)
    if not overwrite:
        # Beside unfinished trials, a model without a report is that run's own, cut off in saving.
        unfinished = (folder / TRIALS_FOLDER / "run.json").exists()
        refuse_earlier(folder, RESULT_FILES[:1] if unfinished else RESULT_FILES)
    return folder


def run_and_keep(request: Request, work: Callable[[Journal], Selection]) -> Selection:
    """The trials go only once the result is safe."""
    out = request.out
    if out is not None:
        prepare_folder(out.parent if isinstance(out, NewFolder) else out)
    with (
        _journal_in(out, request)
        if isinstance(out, Path)
        else _journal_in_cache(request) as journal
    ):
        selection = work(journal)
        if out is not None:
            folder = out.make() if isinstance(out, NewFolder) else out
            selection.save(folder, overwrite=True)  # checked before the work began
            selection = replace(selection, folder=folder)
        if selection.report["complete"] or not isinstance(out, Path):
            journal.clear()
        return selection


@contextmanager
def _journal_in(out: Path, request: Request) -> Iterator[Journal]:
    folder, timing = out / TRIALS_FOLDER, request.deployment.timing()
    with open_journal(
        folder, request.identity(), overwrite=request.overwrite, timing=timing
    ) as own:
        if not request.overwrite:  # again, as another run may have finished while the data loaded
            refuse_earlier(out, RESULT_FILES[:1])
        yield own


@contextmanager
def _journal_in_cache(request: Request) -> Iterator[Journal]:
    """Without a folder of its own, an interrupted run is found again by its data and settings."""
    with ExitStack() as stack:
        journal, timing = Journal(), request.deployment.timing()
        # Not for `evaluate`: it can change unseen, and here no one has asked to resume.
        if request.problem is not None and request.evaluate is None:
            identity = {**request.identity(), "version": fusedmlp.__version__}
            name = hashlib.sha256(json_bytes(identity)).hexdigest()[:20]
            # A read-only or absent home, or the same run beside this one, must not stop it.
            with suppress(InputError, OSError, RuntimeError):
                folder = verdicts.folder() / "select" / name
                opening = open_journal(folder, identity, overwrite=True, timing=timing)
                journal = stack.enter_context(opening)
        try:
            yield journal
        except NothingFits:
            journal.clear()
            raise
