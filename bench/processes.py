"""Running one stage of the GPU report in a process that can be ended."""

import contextlib
import math
import os
import resource
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.journal import KEPT_CHARACTERS, ROOT

LIFE_SECONDS = 4  # between two signs of life
_TRACEBACK_SECONDS = 2
_POLL_SECONDS = 0.2
_shown = time.monotonic()


class Ended(NamedTuple):
    status: int | None  # None if its time ran out, or it hung
    seconds: float
    command: str
    output: str  # its end
    hung: bool = False


def show_life(**_: object) -> None:
    """For a stage that gets on with work that prints nothing."""
    global _shown
    if time.monotonic() - _shown > LIFE_SECONDS:
        _shown = time.monotonic()
        print("  compiling", flush=True)


def run_command(
    command: Sequence[str],
    variables: dict[str, str],
    seconds: float,
    log: Path,
    silence: float = math.inf,
) -> Ended:
    """Show and log its output as it comes, and end it with all its children when the time is up.

    If it prints no line for `silence` seconds, it has hung, and is ended too.
    """
    unset = ("TRITON_INTERPRET", "FUSEDMLP_BACKEND", "FUSEDMLP_FP32")
    inherited = {name: value for name, value in os.environ.items() if name not in unset}
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    python = {"PYTHONPATH": search, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    shown = _portable(shlex.join("python" if word == sys.executable else word for word in command))
    start = heard = time.monotonic()
    output, expired, hung = "", False, False
    with (
        log.open("a", encoding="utf-8", buffering=1) as logged,
        subprocess.Popen(
            command,
            cwd=ROOT,
            env={**inherited, **python, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        ) as process,
    ):

        def watch() -> None:
            nonlocal expired, hung
            while not (expired or hung or _ends_within(process, _POLL_SECONDS)):
                now = time.monotonic()
                expired, hung = now > start + seconds, now > heard + silence
            _end(process, hung=hung)

        with contextlib.suppress(OSError, AttributeError):  # macOS has no prlimit
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            logged.write(f"\n$ {shown}\n")
            for line in map(_portable, process.stdout or ()):
                heard, output = time.monotonic(), (output + line)[-KEPT_CHARACTERS:]
                print(line, end="", flush=True)
                logged.write(line)
            watcher.join()
        finally:
            _end(process, hung=False)
        if hung:
            print(line := f"Ended, since it printed nothing for {silence:g} s\n", end="")
            logged.write(line)
            output += line
    status = None if expired or hung else process.returncode
    return Ended(status, round(time.monotonic() - start, 1), shown, output, hung)


def _end(process: subprocess.Popen[str], *, hung: bool) -> None:
    """A process that has not hung is interrupted first, or the kernel in hand would be banned."""
    # Python answers the second with its stack, even from within a kernel that hangs.
    for each in [signal.SIGABRT] if hung else [signal.SIGINT, signal.SIGABRT]:
        process.send_signal(each)
        _ends_within(process, _TRACEBACK_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _ends_within(process: subprocess.Popen[str], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _portable(text: str) -> str:
    """A report is meant to be committed, so its paths are relative to the checkout."""
    return text.replace(f"{ROOT}{os.sep}", "")
