"""The stages of the GPU report that check, and time nothing."""

import importlib.util
import math
import os
import shutil
import sys
from pathlib import Path

from bench.journal import ROOT, Entry
from bench.processes import run_command
from fusedmlp import resources
from fusedmlp.kernels.precompile import HANG_SECONDS

# A check starts again from nothing when it is cut short, so it starts only with this many seconds
# left. They are estimates.
CHECKS = {
    "quick-check": 0,
    "check": 200,
    "memcheck": 120,
    "racecheck": 120,
    "kernel-tests": 200,
    "module-tests": 200,
}
_TESTS = {
    "kernel-tests": ("kernels",),
    "module-tests": ("execution", "trust", "dispatch", "nn", "graph", "latency", "test_timing.py"),
}
# PyTorch's, CUTLASS's and cuBLAS's kernels. Named for exclusion, so that none of ours is missed.
_NOT_OURS = ("_ZN2at", "cutlass", "nvjet", "xmma", "cublas")
_PYTHON = (sys.executable, "-m")


def run_check(name: str, seconds: float, log: Path, *, rehearse: bool) -> Entry:
    """It is "unfinished" if the seconds ran out."""
    variables = {}
    if rehearse and name in ("check", "racecheck", "module-tests"):
        return Entry("skipped", output="the rehearsal runs a smaller stage of the same kind")
    if name in ("quick-check", "check"):
        command = [*_PYTHON, "fusedmlp", "check", *["--quick"] * (name == "quick-check")]
    elif name in _TESTS:
        if not importlib.util.find_spec("pytest"):
            return Entry("skipped", output="pytest is not installed")
        command = _pytest(_TESTS[name], rehearse)
    elif rehearse:
        command, variables = [*_PYTHON, "bench.small_cases", "--few"], {"TRITON_INTERPRET": "1"}
    elif sanitizer := _find_sanitizer():
        command = [sanitizer, "--tool", name, "--error-exitcode", "1"]
        for text in _NOT_OURS:
            command += ["--kernel-name-exclude", f"kns={text}"]
        command += [*_PYTHON, "bench.small_cases"]
        # Inside one of the caching allocator's large blocks, an overrun would go unseen.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
    else:
        return Entry("skipped", output="compute-sanitizer is not installed")
    # `fusedmlp check` ends a case that hangs by itself, and goes on.
    silence = math.inf if rehearse or name in ("quick-check", "check") else HANG_SECONDS
    ended = run_command(command, variables, seconds, log, silence)
    status = (
        "failed" if ended.hung else {0: "passed", None: "unfinished"}.get(ended.status, "failed")
    )
    if name in ("memcheck", "racecheck") and "Device not supported" in ended.output:
        status = "skipped"
    return Entry(status, ended.seconds, ended.command, ended.output)


def _pytest(names: tuple[str, ...], rehearse: bool) -> list[str]:
    command = [*_PYTHON, "pytest", "-p", "bench.gpu_tests", "-m", "not exhaustive", "--tb=short"]
    command += ["--collect-only", "-qq"] if rehearse else ["-v"]  # a line is a sign of life
    if not rehearse and importlib.util.find_spec("xdist"):
        # Compiling takes most of their time, so they gain from cores although they share the GPU.
        command += ["-n", str(resources.workers())]
    return command + [f"tests/{name}" for name in names if (ROOT / "tests" / name).exists()]


def _find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
