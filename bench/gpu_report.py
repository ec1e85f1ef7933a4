"""Check and measure this checkout on a GPU, unattended: `make gpu-report`.

The stages run in the order of their worth, and save as they go. The same command, run again, goes
on from where it stopped. docs/contributing/gpu-report.md describes the stages and their files.
"""

import argparse
import math
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bench import STARTED_AT
from bench.checks import CHECKS, run_check
from bench.headline import write_summary
from bench.journal import (
    FILES,
    KEPT_CHARACTERS,
    LOG,
    RECORDS,
    ROOT,
    Entry,
    Journal,
    has_journal,
    read_journal,
    source_digest,
    write_journal,
)
from bench.processes import run_command
from bench.stages import MORE_TO_DO, STAGES, stage_of
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, user_path, write_atomically
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.precompile import HANG_SECONDS
from fusedmlp.latency.environment import describe_environment
from fusedmlp.latency.records import read_run, write_run
from fusedmlp.trust.admission import card_obstacle

ORDER = (
    "quick-check",
    "targets",
    "graphs",
    "opponents",
    "real",
    "check",
    "family",
    "sweep",
    "host",
    "memcheck",
    "racecheck",
    "kernel-tests",
    "module-tests",
)

# The longest that a stage runs before the next gets a turn. Neither a quick check that hangs nor
# torch.compile's autotuning may use up the time of all the others.
_TURN_SECONDS = {"quick-check": 150, "opponents": 270}
_USUAL_TURN_SECONDS = 450
_LESSER = ORDER[ORDER.index("family") :]  # they wait until all before them are done
_STARTING_SECONDS = 20  # an estimate, for a process and its imports
_SUMMARY_SECONDS = 10


def _measure(name: str, folder: Path, seconds: float, options: argparse.Namespace) -> Entry:
    """One process's worth of a stage. It is "unfinished" if another process would get further."""
    stage = stage_of(name, options.rehearse)
    records = folder / stage.file
    before = records.read_bytes() if records.exists() else None
    command = [sys.executable, "-m", "bench.stages", name, str(records)]
    command += ["--seconds", f"{seconds:.0f}", *(["--rehearse"] if options.rehearse else [])]
    command += ["--commit", options.commit] if options.commit else []
    silence = math.inf if options.rehearse else HANG_SECONDS
    ended = run_command(command, {}, seconds, folder / LOG, silence)
    if ended.hung and records.exists():
        write_run(records, stage.after_a_hang(read_run(records)))
    if ended.status == 0:
        # An opponent's failure counts too: the targets that name it stay unmeasured.
        status = "failed" if stage.failures(read_run(records)) else "passed"
    elif ended.status in (MORE_TO_DO, None) and not ended.hung:
        status = "unfinished"
    else:
        got_further = records.exists() and records.read_bytes() != before
        status = "unfinished" if got_further else "failed"
    return Entry(status, ended.seconds, ended.command, ended.output)


def _take_turn(name: str, folder: Path, left: float, options: argparse.Namespace) -> Entry:
    turn = _TURN_SECONDS.get(name, _USUAL_TURN_SECONDS)
    seconds = min(turn, left)
    before = [path.read_bytes() for path in folder.glob("*.json")]
    if name in CHECKS:
        entry = run_check(name, seconds, folder / LOG, rehearse=options.rehearse)
    else:
        entry = _measure(name, folder, seconds, options)
    # What gets nowhere in a whole turn would get nowhere in the next.
    stuck = seconds == turn and before == [path.read_bytes() for path in folder.glob("*.json")]
    return replace(entry, status="failed") if stuck and entry.status == "unfinished" else entry


def _open_report(options: argparse.Namespace) -> tuple[Path, Journal]:
    if not (options.rehearse or torch.cuda.is_available()):
        raise InputError("PyTorch finds no GPU; --rehearse runs a small version on the CPU")
    if not options.rehearse and (refusal := card_obstacle(devices.gpu(0))):
        raise InputError(f"there is nothing to measure on this GPU: {refusal}")
    found = describe_environment("cpu" if options.rehearse else "cuda")
    machine = f"{found.hardware}, torch {found.torch}, Triton {found.triton}"
    fresh, folder = Journal(machine, source_digest(), options.rehearse), options.out
    if folder is None and options.rehearse:
        prepare_folder(ROOT / "results")
        folder = Path(tempfile.mkdtemp(prefix="rehearsal-", dir=ROOT / "results"))
    elif folder is None:
        card = re.sub("[^a-z0-9]+", "-", found.hardware.lower()).strip("-")
        folder = ROOT / "bench" / "results" / f"{card}-{fresh.source}"
    earlier = folder if has_journal(folder) else options.resume
    journal = read_journal(earlier) if earlier else fresh
    if replace(journal, stages={}) != fresh:
        raise InputError(
            f"{earlier} holds a report of other code or another machine "
            f"({journal.machine}, source {journal.source}); start a new one with another --out"
        )
    prepare_folder(folder)
    for name in FILES:  # also in place, since a copied folder's files may be read-only
        if earlier and (earlier / name).exists():
            write_atomically(folder / name, (earlier / name).read_bytes())
    write_journal(folder, journal)
    return folder.resolve(), journal


def _forget_failures(journal: Journal, names: Sequence[str], folder: Path) -> Journal:
    failed = {n for n, entry in journal.stages.items() if n in names and entry.status == "failed"}
    for stage in (stage_of(name, journal.rehearsal) for name in failed if name in STAGES):
        if (records := folder / stage.file).exists():
            write_run(records, stage.without_failures(read_run(records)))
    return replace(journal, stages={n: e for n, e in journal.stages.items() if n not in failed})


def _waiting(journal: Journal, names: Sequence[str]) -> list[str]:
    return [n for n in names if journal.stages.get(n, Entry("unfinished")).status == "unfinished"]


def _report(options: argparse.Namespace, deadline: float) -> int:
    folder, journal = _open_report(options)
    names = [name for name in ORDER if name in (options.stage or ORDER)]
    if options.retry:
        journal = _forget_failures(journal, names, folder)
        write_journal(folder, journal)
    queue = _waiting(journal, names)
    while queue:
        name, left = queue.pop(0), deadline - time.monotonic()
        needed = CHECKS[name] if name in CHECKS else STAGES[name].heat_seconds
        if left < _STARTING_SECONDS + (0 if options.stage or options.rehearse else needed):
            continue
        print(f"\n== {name}", flush=True)
        entry = _take_turn(name, folder, left, options)
        if earlier := journal.stages.get(name):  # which may hold the traceback of a crash
            output = (earlier.output + entry.output)[-KEPT_CHARACTERS:]
            entry = replace(entry, seconds=round(earlier.seconds + entry.seconds, 1), output=output)
        journal = replace(journal, stages={**journal.stages, name: entry})
        write_journal(folder, journal)
        if not options.rehearse:  # whatever ends this process, the summary is up to date
            write_summary(folder)
        if entry.status == "unfinished" and not options.stage:
            ahead = sum(each not in _LESSER for each in queue) if name in _TURN_SECONDS else 0
            queue.insert(ahead, name)
    if (folder / RECORDS).exists() and not _waiting(journal, list(STAGES)):
        write_run(folder / RECORDS, replace(read_run(folder / RECORDS), complete=True))

    # The headline comes last, for whoever sees only the end of the output.
    print(f"\n{write_summary(folder, brief=True)}\nSaved in {folder}")
    failed = [n for n in names if n in journal.stages and journal.stages[n].status == "failed"]
    if waiting := _waiting(journal, names):
        print(f"Left for another run: {', '.join(waiting)}")
    if failed:
        print(f"Failed: {', '.join(failed)}. {LOG} says why, and --retry runs them again")
    return 1 if failed else MORE_TO_DO if waiting else 0


def main(arguments: Sequence[str] | None = None, started: float | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="end within this time; default: no limit"
    )
    parser.add_argument("--out", type=user_path, help="default: bench/results/CARD-SOURCE")
    parser.add_argument(
        "--resume",
        type=user_path,
        metavar="FOLDER",
        help="go on from this report, which is only read, unless --out holds one already",
    )
    parser.add_argument("--retry", action="store_true", help="run failed stages again")
    parser.add_argument(
        "--stage",
        action="append",
        choices=ORDER,
        help="run one process of this stage, and exit with 3 if it needs another; may be repeated",
    )
    parser.add_argument("--commit", help="the commit to record, for a copy without its .git")
    parser.add_argument(
        "--rehearse", action="store_true", help="run small cases on the CPU, into results/"
    )
    options = parser.parse_args(arguments)
    if not options.seconds >= 60:
        parser.error("--seconds must be at least 60")
    try:
        return _report(options, (started or time.monotonic()) + options.seconds - _SUMMARY_SECONDS)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("error: interrupted; the same command goes on from here", file=sys.stderr)
        return 130


if __name__ == "__main__":
    # A stage has a process group of its own, so it outlives this process unless that unwinds.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(started=STARTED_AT))
