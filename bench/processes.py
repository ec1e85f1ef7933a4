"""Running one stage of the GPU report in a process that can be ended."""

import contextlib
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

_TRACEBACK_SECONDS = 2


class Ended(NamedTuple):
    status: int | None  # None if its time ran out
    seconds: float
    command: str
    output: str  # its end


def run_command(
    command: Sequence[str], variables: dict[str, str], seconds: float, log: Path
) -> Ended:
    """Show and log its output as it comes, and end it with all its children when the time is up."""
    unset = ("TRITON_INTERPRET", "FUSEDMLP_BACKEND")
    inherited = {name: value for name, value in os.environ.items() if name not in unset}
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    python = {"PYTHONPATH": search, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    shown = _portable(shlex.join("python" if word == sys.executable else word for word in command))
    start, output, expired = time.monotonic(), "", threading.Event()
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

        def end() -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

        def expire() -> None:
            if process.poll() is None:
                expired.set()
                # Python answers this signal with its stack, even from within a kernel that hangs.
                with contextlib.suppress(OSError, AttributeError):  # macOS has no prlimit
                    resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_TRACEBACK_SECONDS)
            end()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            logged.write(f"\n$ {shown}\n")
            for line in map(_portable, process.stdout or ()):
                print(line, end="", flush=True)
                logged.write(line)
                output = (output + line)[-KEPT_CHARACTERS:]
            process.wait()
        finally:
            timer.cancel()
            end()
    status = None if expired.is_set() else process.returncode
    return Ended(status, round(time.monotonic() - start, 1), shown, output)


def _portable(text: str) -> str:
    """A report is meant to be committed, so its paths are relative to the checkout."""
    return text.replace(f"{ROOT}{os.sep}", "")
