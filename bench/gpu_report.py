"""Check and measure this checkout on a GPU, unattended: `make gpu-report`.

Each stage runs in processes of under eight minutes and saves as it goes. The same command, run
again, goes on from where it stopped. docs/performance.md describes the stages and their files.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bench.headline import write_summary
from bench.journal import (
    ROOT,
    Entry,
    Journal,
    has_journal,
    read_journal,
    source_digest,
    write_journal,
)
from bench.stages import STAGES
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder
from fusedmlp.latency.environment import describe_environment
from fusedmlp.latency.records import NOT_APPLICABLE, OUT_OF_MEMORY, read_run

_CHECKS = ("check", "kernel-tests", "module-tests", "memcheck", "racecheck")
ORDER = (*_CHECKS, *STAGES)

# A process is killed at the first limit. It starts no case after the second, which leaves the
# slowest kind, one that torch.compile autotunes, over three minutes.
_PROCESS_SECONDS = 450
_LAST_START_SECONDS = 240
_KEPT_CHARACTERS = 20_000
# PyTorch's, CUTLASS's and cuBLAS's kernels. Named for exclusion, so that none of ours is missed.
_NOT_OURS = ("_ZN2at", "cutlass", "nvjet", "xmma", "cublas")


def run_command(command: Sequence[str], variables: dict[str, str], seconds: float) -> Entry:
    """Show its output as it comes, and end it with all its children when the time is up."""
    unset = ("TRITON_INTERPRET", "FUSEDMLP_BACKEND")
    inherited = {name: value for name, value in os.environ.items() if name not in unset}
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    start, output, expired = time.monotonic(), "", threading.Event()
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**inherited, "PYTHONPATH": search, "PYTHONUNBUFFERED": "1", **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    ) as process:

        def end() -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

        def expire() -> None:
            if process.poll() is None:
                expired.set()
            end()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                output = (output + line)[-_KEPT_CHARACTERS:]
            process.wait()
        finally:
            timer.cancel()
            end()
    status = "unfinished" if expired.is_set() else "failed" if process.returncode else "passed"
    # The journal is meant to be committed, so its paths are relative to the checkout.
    shown = shlex.join("python" if word == sys.executable else word for word in command)
    shown, output = (text.replace(f"{ROOT}{os.sep}", "") for text in (shown, output))
    return Entry(status, round(time.monotonic() - start, 1), shown, output)


def _check(name: str, rehearse: bool) -> Entry:
    python, variables = [sys.executable, "-m"], {}
    if name == "check":
        command = [*python, "fusedmlp", "check", *["--quick"] * rehearse]
    elif name.endswith("-tests"):
        if not importlib.util.find_spec("pytest"):
            return Entry("skipped", output="pytest is not installed")
        folders = (
            ["tests/kernels"]
            if name == "kernel-tests"
            else [f"tests/{each}" for each in ("execution", "trust", "dispatch", "nn", "latency")]
        )
        # Compiling takes most of their time, so they gain from cores although they share the GPU.
        spread = importlib.util.find_spec("xdist") and (os.cpu_count() or 1) >= 8
        how = ["--collect-only", "-qq"] if rehearse else ["-q", *["-n", "4"] * bool(spread)]
        command = [*python, "pytest", *how, *folders]
    elif rehearse:
        if name == "racecheck":
            return Entry("skipped", output="the rehearsal of memcheck runs the same cases")
        command, variables = [*python, "bench.small_cases"], {"TRITON_INTERPRET": "1"}
    elif sanitizer := _find_sanitizer():
        command = [sanitizer, "--tool", name, "--error-exitcode", "1"]
        for text in _NOT_OURS:
            command += ["--kernel-name-exclude", f"kns={text}"]
        command += [*python, "bench.small_cases"]
        # Inside one of the caching allocator's large blocks, an overrun would go unseen.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
    else:
        return Entry("skipped", output="compute-sanitizer is not installed")
    entry = run_command(command, variables, _PROCESS_SECONDS)
    refused = name in ("memcheck", "racecheck") and "Device not supported" in entry.output
    return replace(entry, status="skipped") if refused else entry


def _find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def _measure(name: str, folder: Path, options: argparse.Namespace) -> Entry:
    """One process's worth of a stage. It is "unfinished" if another process would get further."""
    records = folder / f"{name}.json"
    before = records.read_bytes() if records.exists() else None
    command = [sys.executable, "-m", "bench.stages", name, str(records)]
    command += ["--seconds", str(_LAST_START_SECONDS), *["--rehearse"] * options.rehearse]
    command += ["--commit", options.commit] if options.commit else []
    entry = run_command(command, {}, _PROCESS_SECONDS)
    if not records.exists():
        return replace(entry, status="failed")
    run = read_run(records)
    if not run.complete:
        return replace(entry, status="unfinished" if records.read_bytes() != before else "failed")
    # An opponent's failure counts too: the targets that name it stay unmeasured.
    harmless = (OUT_OF_MEMORY, NOT_APPLICABLE)
    failed = any(r.error and not r.error.startswith(harmless) for r in run.results)
    return replace(entry, status="failed" if failed else "passed")


def _open_report(options: argparse.Namespace) -> tuple[Path, Journal]:
    if not (options.rehearse or torch.cuda.is_available()):
        raise InputError("PyTorch finds no GPU; --rehearse runs a small version on the CPU")
    found = describe_environment("cpu" if options.rehearse else "cuda")
    machine = f"{found.hardware}, torch {found.torch}, Triton {found.triton}"
    fresh, folder = Journal(machine, source_digest(), options.rehearse), options.out
    if folder is None and options.rehearse:
        prepare_folder(ROOT / "results")
        folder = Path(tempfile.mkdtemp(prefix="rehearsal-", dir=ROOT / "results"))
    elif folder is None:
        card = re.sub("[^a-z0-9]+", "-", found.hardware.lower()).strip("-")
        folder = ROOT / "bench" / "results" / f"{card}-{fresh.source}"
    prepare_folder(folder)
    journal = read_journal(folder) if has_journal(folder) else fresh
    if replace(journal, stages={}) != fresh:
        raise InputError(
            f"{folder} holds a report of other code or another machine; give another --out"
        )
    write_journal(folder, journal)
    return folder.resolve(), journal


def _report(options: argparse.Namespace) -> int:
    folder, journal = _open_report(options)
    names = [name for name in ORDER if name in (options.stage or ORDER)]
    for name in names:
        while name not in journal.stages or journal.stages[name].status != "passed":
            print(f"\n== {name}", flush=True)
            earlier = journal.stages.get(name)
            if name in _CHECKS:
                entry = _check(name, options.rehearse)
            else:
                entry = _measure(name, folder, options)
                if earlier:  # a crash's traceback is in the output of the process before
                    output = (earlier.output + entry.output)[-_KEPT_CHARACTERS:]
                    seconds = round(earlier.seconds + entry.seconds, 1)
                    entry = replace(entry, seconds=seconds, output=output)
            journal = replace(journal, stages={**journal.stages, name: entry})
            write_journal(folder, journal)
            summary = write_summary(folder)
            if entry.status != "unfinished" or name in _CHECKS or options.stage:
                break
        else:
            summary = write_summary(folder)
    print(f"\n{summary}\nSaved in {folder}")
    statuses = {journal.stages[name].status for name in names}
    return 1 if "failed" in statuses else 3 if "unfinished" in statuses else 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description=__doc__)
    parser.add_argument(
        "--stage",
        action="append",
        choices=ORDER,
        help="run one process of this stage, and exit with 3 if it needs another; may be repeated",
    )
    parser.add_argument("--out", type=Path, help="default: bench/results/CARD-SOURCE")
    parser.add_argument("--commit", help="the commit to record, for a copy without its .git")
    parser.add_argument(
        "--rehearse", action="store_true", help="run small cases on the CPU, into results/"
    )
    options = parser.parse_args(arguments)
    try:
        return _report(options)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("error: interrupted; the same command goes on from here", file=sys.stderr)
        return 130


if __name__ == "__main__":
    # A stage has a process group of its own, so it outlives this process unless that unwinds.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
