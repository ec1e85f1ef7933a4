"""The report's own logic. `python -m bench.gpu_report --rehearse` runs the whole of it."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bench import checks, gpu_report, headline, targets
from bench.journal import (
    FILES,
    HUNG,
    RECORDS,
    STARTED,
    Journal,
    read_journal,
    source_digest,
    write_journal,
)
from bench.processes import Ended, run_command
from bench.stages import STAGES
from fusedmlp.latency.environment import describe_environment
from fusedmlp.latency.records import Run, read_run, write_run
from tests.bench.test_stages import timed

HANGS = 55  # as a stage's seconds


@pytest.mark.parametrize(("code", "status"), [("", 0), ("raise SystemExit(1)", 1)])
def test_a_command_keeps_its_output(code, status, tmp_path):
    command = [sys.executable, "-S", "-c", f"print(6 * 7); {code}"]
    ended = run_command(command, {}, 60, tmp_path / "log")
    assert (ended.status, ended.output) == (status, "42\n")
    assert (tmp_path / "log").read_text().endswith("\n42\n")


@pytest.mark.parametrize(
    ("seconds", "silence", "place"), [(2, 60, "line 2, in waits"), (60, 2, "line 2 in waits")]
)
def test_a_command_that_is_ended_says_where_it_was(seconds, silence, place, tmp_path):
    code = "import signal, time\ndef waits(): time.sleep(60)\n"
    code += "signal.signal(signal.SIGINT, signal.default_int_handler); waits()"
    ended = run_command([sys.executable, "-S", "-c", code], {}, seconds, tmp_path / "log", silence)
    assert (ended.status, ended.hung) == (None, silence == 2)
    assert place in ended.output
    assert ("KeyboardInterrupt" in ended.output) != ended.hung  # which bans no kernel


def test_only_tests_of_the_gpu_run_and_a_failure_is_shown_before_the_end(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "@pytest.fixture\ndef device(): pass\n"
        "def test_arithmetic(): raise KeyError('needs no GPU')\n"
        "def test_kernel(device): raise KeyError('a wrong tile')\n"
        "def test_never_ends(device): os._exit(9)\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "bench.gpu_tests", str(tmp_path)]
    ended = run_command(command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, 60, tmp_path / "log")
    assert ended.status == 9
    assert "KeyError: 'a wrong tile'" in ended.output and "needs no GPU" not in ended.output


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Runs the report on a clock that only its stages advance: `seconds` each, 60 unless listed."""
    own = SimpleNamespace(now=1, seconds={}, statuses={}, errors={}, ran=[], out=tmp_path / "out")

    def run(command, variables, seconds, log, silence):
        name = command[3] if command[2] == "bench.stages" else " ".join(command[2:5])
        name = {"fusedmlp check --quick": "quick-check", "bench.small_cases --few": "memcheck"}.get(
            name, name.split()[0]
        )
        own.ran.append(name)
        log.touch()
        needed = own.seconds.pop(name, 60)
        own.now += min(seconds, needed)
        if name in STAGES:
            records, stage = Path(command[4]), STAGES[name]
            earlier = read_run(records).results if records.exists() else ()
            result = timed(stage.rehearsal().heats[0][0], (*stage.adds, "fused")[0], own.now)
            results = (*earlier, replace(result, error=own.errors.pop(name, None)))
            write_run(records, Run(environment=environment, results=results))
        if needed == HANGS:
            return Ended(None, needed, name, "", hung=True)
        return Ended(None if needed > seconds else own.statuses.pop(name, 0), seconds, name, "")

    def report(*arguments):
        own.ran.clear()
        return gpu_report.main(["--rehearse", "--out", str(own.out), *map(str, arguments)])

    environment = describe_environment("cpu")
    for module in (gpu_report, checks):
        monkeypatch.setattr(module, "run_command", run)
    monkeypatch.setattr(gpu_report, "time", SimpleNamespace(monotonic=lambda: own.now))
    monkeypatch.setattr(headline, "finish", lambda figure, environment: b"a picture")
    own.report = report
    return own


def test_the_headline_comes_first_and_the_report_ends_in_time(machine, capsys):
    assert machine.report("--seconds", 230) == 3
    assert machine.ran == ["quick-check", "targets", "graphs", "opponents"]
    assert machine.now <= 230
    out = capsys.readouterr().out
    assert "## Headline" in out and "Left for another run: opponents, real, check" in out


def test_it_resumes_from_a_copy_that_it_only_reads_and_writes_six_files_at_most(machine, tmp_path):
    machine.report("--seconds", 140)
    earlier, machine.out = machine.out, tmp_path / "next"
    before = {path.name: path.read_bytes() for path in earlier.iterdir()}
    assert machine.report("--resume", earlier) == 0
    assert machine.ran[0] == "graphs" and "targets" not in machine.ran
    assert before == {path.name: path.read_bytes() for path in earlier.iterdir()}
    assert read_run(earlier / RECORDS).results[0] in read_run(machine.out / RECORDS).results
    assert {path.name for path in machine.out.iterdir()} <= set(FILES) and len(FILES) <= 6


def test_a_failed_stage_holds_nothing_up_and_runs_again_only_on_request(machine):
    machine.statuses["quick-check"] = 1
    machine.errors |= {"graphs": "failed: a broken capture", "opponents": "not applicable: fp32"}
    assert machine.report() == 1
    assert machine.ran[:2] == ["quick-check", "targets"] and machine.ran[-1] == "pytest"
    assert (machine.report(), machine.ran) == (1, [])
    assert (machine.report("--retry"), machine.ran) == (0, ["quick-check", "graphs"])
    assert "broken capture" not in (machine.out / RECORDS).read_text()


def test_neither_a_check_that_hangs_nor_the_compilers_take_everyones_time(machine):
    machine.seconds |= {"quick-check": 10**6, "opponents": 10**6}
    assert machine.report() == 1
    assert machine.ran[:5] == ["quick-check", "targets", "graphs", "opponents", "real"]
    assert machine.ran[5:8] == ["opponents", "family", "sweep"]
    assert machine.ran.count("quick-check") == 1


def test_a_stage_goes_on_after_a_case_that_hung(machine):
    machine.seconds["targets"], machine.errors["targets"] = HANGS, STARTED
    assert machine.report() == 1
    assert machine.ran[:4] == ["quick-check", "targets", "targets", "graphs"]
    assert read_run(machine.out / RECORDS).results[0].error == HUNG


def test_one_stage_gets_one_process(machine):
    machine.statuses["real"] = 3
    assert [machine.report("--stage", "real") for _ in range(3)] == [3, 0, 0]
    assert "| real | passed |" in (machine.out / "summary.md").read_text()


def test_the_sanitizer_watches_uncached_memory_and_fails_the_stage(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"; exit 1\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    entry = checks.run_check("memcheck", 60, tmp_path / "log", rehearse=False)
    assert entry.status == "failed"
    assert entry.output.startswith("1 --tool memcheck --error-exitcode 1 ")
    assert entry.output.endswith("-m bench.small_cases\n")


@pytest.mark.parametrize("name", ["kernels/a.py", "fusedmlp/new/deeper/a.py", "bench/a.py"])
def test_the_digest_covers_every_module(tmp_path, name):
    digests = {source_digest(tmp_path)}
    (tmp_path / name).parent.mkdir(parents=True)
    for content in ("", "pass"):
        (tmp_path / name).write_text(content)
        digests.add(source_digest(tmp_path))
    assert len(digests) == 3


def test_results_of_other_code_are_never_mixed_in(tmp_path, capsys):
    write_journal(tmp_path, Journal("Another card", "0" * 8, True))
    assert gpu_report.main(["--rehearse", "--out", str(tmp_path)]) == 2
    assert "other code or another machine" in capsys.readouterr().err
    assert read_journal(tmp_path).machine == "Another card"


def test_without_a_gpu_it_points_to_the_rehearsal(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_report.main([]) == 2
    assert "--rehearse" in capsys.readouterr().err


def test_the_stored_journal_of_version_1_opens():
    folder = Path(__file__).parent / "samples" / "v1"
    stored = json.loads((folder / "report.json").read_text())
    assert read_journal(folder).stages["racecheck"].status == "skipped"
    assert read_journal(folder).source == stored["source"]


def made_up_report(folder, device, version=2):
    folder.mkdir()
    environment = replace(describe_environment("cpu"), device=device, hardware="Made-up card")
    rivals = {"fused": 100, "eager": 900, "compile": 400, "compile-autotune": 80}
    results = {
        "targets": [timed(targets.DEEP_INFERENCE, name, us) for name, us in rivals.items()],
        "real": [
            timed(case, name, us)
            for place, case in enumerate(targets.REAL[:7], start=1)
            for name, us in (("fused", 100), ("eager", 50 * place))
        ],
    }
    write_journal(folder, Journal("Made-up card", "0" * 8, device == "cpu"))
    if version == 2:
        results = {"records": [result for found in results.values() for result in found]}
    else:
        journal = json.loads((Path(__file__).parent / "samples/v1/report.json").read_text())
        (folder / "report.json").write_text(json.dumps({**journal, "rehearsal": False}))
    for name, found in results.items():
        write_run(folder / f"{name}.json", Run(environment=environment, results=tuple(found)))
    readme = folder.parent / "README.md"
    readme.write_text("Before\n<!-- headline -->\nNot measured.\n<!-- /headline -->\nAfter\n")
    return readme


@pytest.mark.parametrize("version", [1, 2])
def test_the_readme_gets_the_wins_and_the_losses(tmp_path, capsys, version):
    readme = made_up_report(tmp_path / "report", "cuda", version)
    assert headline.main([str(tmp_path / "report"), "--readme", str(readme)]) == 0
    text = readme.read_text(encoding="utf-8")
    eager, raced, real = (len(STAGES[name].heats) for name in ("targets", "opponents", "real"))
    assert text.startswith(
        f"Before\n<!-- headline -->\n**From only part of the cases: 1 of {eager} "
    )
    assert f"1 of {raced} against the compilers, 7 of {real} real networks.**\n\n|" in text
    assert text.endswith("(report/headline.png)\n<!-- /headline -->\nAfter\n")
    assert "| 100 µs | triton | 9.00× | **0.80×** (compile-autotune) |" in text
    assert "| **0.50×** |" in text
    assert "| 3.50× |" in text
    assert "| 8× eager | 9.00× | met |" in capsys.readouterr().out
    assert (tmp_path / "report/headline.png").read_bytes().startswith(b"\x89PNG")


def test_a_whole_headline_has_no_such_remark():
    names = ("fused", "eager-graph", "compile-autotune")
    cases = [heat[0] for name in ("targets", "real") for heat in STAGES[name].heats]
    results = [timed(case, name, 1) for case in cases for name in names]
    assert not headline._gaps(results)
    total = len(STAGES["targets"].heats)
    assert f"{total - 1} of {total} against eager" in headline._gaps(
        [replace(results[0], error=HUNG), *results[1:]]
    )


def test_cpu_figures_never_reach_the_readme(tmp_path, capsys):
    readme = made_up_report(tmp_path / "report", "cpu")
    assert headline.main([str(tmp_path / "report"), "--readme", str(readme)]) == 2
    assert "no targets measured on a GPU" in capsys.readouterr().err
    assert "Not measured." in readme.read_text()
