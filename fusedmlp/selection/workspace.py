"""Where a run keeps its trials while it works, and its result when it ends."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from fusedmlp.deployment.folder import RESULT_FILES, TRIALS_FOLDER
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder
from fusedmlp.selection.objective import Objective, Training
from fusedmlp.selection.request import NewFolder, Request
from fusedmlp.selection.result import NothingFits, Selection, refuse_earlier
from fusedmlp.selection.trials.journal import RUN_FILE, CannotResume, Journal, unfinished_runs
from fusedmlp.trust import verdicts


def refuse_result(request: Request) -> None:
    """Refuse a folder that holds a result, before any data is read."""
    if isinstance(folder := request.out, Path) and not request.overwrite:
        # Beside unfinished trials, a model without a report is that run's own, cut off in saving.
        unfinished = (folder / TRIALS_FOLDER / RUN_FILE).exists()
        refuse_earlier(folder, RESULT_FILES[:1] if unfinished else RESULT_FILES)


def run_and_keep(objective: Objective, work: Callable[[Journal], Selection]) -> Selection:
    """The trials go only once the result is safe."""
    out = objective.request.out
    if out is not None:
        prepare_folder(out.parent if isinstance(out, NewFolder) else out)
    with _open_journal(objective) as journal:
        selection = work(journal)
        if out is not None:
            folder = out.make() if isinstance(out, NewFolder) else out
            selection.save(folder, overwrite=True)  # checked before the work began
            selection = replace(selection, folder=folder)
        if selection.report["complete"] or not isinstance(out, Path):
            journal.clear()
        return selection


@contextmanager
def _open_journal(objective: Objective) -> Iterator[Journal]:
    request = objective.request
    out, deployment, timing = request.out, request.deployment, request.deployment.timing()
    identity = {
        **objective.identity(),
        "profile": None if deployment.recorded is None else _digest(ascii(deployment.recorded)),
        "hardware": deployment.environment.hardware,
        **request.settings(),
    }
    score = objective.trainer.score if isinstance(objective, Training) else None
    at = partial(Journal, identity=identity, timing=timing, score=score)
    if isinstance(out, Path):
        with at(out / TRIALS_FOLDER).open(overwrite=request.overwrite) as journal:
            if not request.overwrite:  # again: another run may have finished while the data loaded
                refuse_earlier(out, RESULT_FILES[:1])
            yield journal
        return
    with ExitStack() as stack:
        journal, refusal = Journal(), None
        # Without a folder of its own, an interrupted run is found again by its data and settings.
        # Not one of `evaluate`, which can change unseen.
        if isinstance(objective, Training):
            # A read-only or absent home, or the same run beside this one, must not stop it.
            with suppress(InputError, OSError, RuntimeError):
                cache = verdicts.folder() / "select"
                own = cache / _digest(ascii(identity))[:20]
                others = [] if own.exists() else unfinished_runs(cache, identity)
                for folder in (*others, own):
                    try:
                        journal = stack.enter_context(at(folder).open(overwrite=folder == own))
                        break
                    except CannotResume as error:
                        refusal = error.reason
        if not journal.trial_files():
            journal.refusal = refusal
        try:
            yield journal
        except NothingFits:
            journal.clear()
            raise


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
