"""The report's own logic. `python -m bench.gpu_report --rehearse` runs the whole of it."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench import gpu_report, headline, host_time, stages, targets
from bench.journal import Entry, Journal, read_journal, write_journal
from bench.stages import GIVEN_UP, STAGES, STARTED, Stage, run_stage
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import describe_environment
from fusedmlp.latency.records import Run, read_run, write_run
from fusedmlp.shapes.shape import Shape

CASES = [Case(Shape([2, width, 1]), 1) for width in (16, 17, 18)]
TIMES = ("median_us", "p25_us", "p75_us", "p99_us")


def timed(case, implementation, microseconds):
    return case.result(implementation, path="triton", **dict.fromkeys(TIMES, microseconds))


def test_a_stage_resumes_and_gets_past_a_case_that_kills_it(tmp_path):
    started = []

    def measure(heat, setting):
        started.extend(heat)
        if heat[0] == CASES[1]:
            raise RuntimeError("an illegal memory access")
        return [timed(heat[0], "fused", 5)]

    def run(deadline=math.inf):
        stage = Stage([[case] for case in CASES], measure, 0.1, on_cpu=True)
        run_stage(stage, records, deadline=deadline, rehearse=False, commit="abc")

    records = tmp_path / "stage.json"
    for mark in (STARTED, GIVEN_UP):
        with pytest.raises(RuntimeError):
            run()
        assert [result.error for result in read_run(records).results] == [None, mark]
    run(deadline=-math.inf)
    assert not read_run(records).complete
    run()
    done = read_run(records)
    assert started == [CASES[0], CASES[1], CASES[1], CASES[2]]
    assert [result.error for result in done.results] == [None, GIVEN_UP, None]
    assert (done.complete, done.environment.commit) == (True, "abc")


def test_the_sweep_times_each_configuration_that_is_offered():
    case = Case(Shape([8, 32, 32, 4]), 16, "float16")
    results = STAGES["sweep"].measure([case], stages.Setting(torch.device("cpu"), 1e-4, True))
    names = [result.configuration for result in results]
    assert names[:2] == [None, None]
    assert len(set(names[2:])) == len(names) - 2 > 1
    assert [result.error for result in results] == [None] * len(results)


def test_host_time_is_measured_on_the_gpus_path(capsys):
    host_time.main(["--seconds", "1e-3"])
    out = capsys.readouterr().out
    assert out.count("no launch") == 2
    assert "not measured" not in out


@pytest.mark.parametrize(
    ("code", "seconds", "status"),
    [
        ("", 60, "passed"),
        ("raise SystemExit(1)", 60, "failed"),
        ("__import__('time').sleep(60)", 2, "unfinished"),
    ],
)
def test_a_command_keeps_its_output_however_it_ends(code, seconds, status):
    entry = gpu_report.run_command(
        [sys.executable, "-S", "-c", f"print(6 * 7); {code}"], {}, seconds
    )
    assert (entry.status, entry.output) == (status, "42\n")


def test_a_second_run_repeats_only_what_did_not_pass(tmp_path, monkeypatch):
    statuses, commands = ["failed", "passed", "passed"], []

    def run_command(command, variables, seconds):
        commands.append(command[2])
        return Entry(statuses.pop(0))

    monkeypatch.setattr(gpu_report, "run_command", run_command)
    arguments = ["--rehearse", "--out", str(tmp_path), "--stage", "memcheck", "--stage", "check"]
    assert [gpu_report.main(arguments) for _ in range(3)] == [1, 0, 0]
    assert commands == ["fusedmlp", "bench.small_cases", "fusedmlp"]
    assert "| check | passed |" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("error", "complete", "status"),
    [
        ("not applicable: it computes in float16 only", True, 0),
        ("failed: RuntimeError: no compiler", True, 1),
        (None, False, 3),
    ],
)
def test_the_records_decide_how_a_measuring_stage_ended(
    tmp_path, monkeypatch, error, complete, status
):
    def run_command(command, variables, seconds):
        result = replace(timed(CASES[0], "compile", 5), error=error)
        run = Run(environment=describe_environment("cpu"), results=(result,), complete=complete)
        write_run(tmp_path / "real.json", run)
        return Entry("passed")

    monkeypatch.setattr(gpu_report, "run_command", run_command)
    assert gpu_report.main(["--rehearse", "--out", str(tmp_path), "--stage", "real"]) == status


def test_the_sanitizer_watches_uncached_memory_and_fails_the_stage(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"; exit 1\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    entry = gpu_report._check("memcheck", rehearse=False)
    assert entry.status == "failed"
    assert entry.output.startswith("1 --tool memcheck --error-exitcode 1 ")
    assert entry.output.endswith("-m bench.small_cases\n")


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


def made_up_report(folder, device):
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
    for name, found in results.items():
        write_run(folder / f"{name}.json", Run(environment=environment, results=tuple(found)))
    readme = folder.parent / "README.md"
    readme.write_text("Before\n<!-- headline -->\nNot measured.\n<!-- /headline -->\nAfter\n")
    return readme


def test_the_readme_gets_the_wins_and_the_losses(tmp_path, capsys):
    readme = made_up_report(tmp_path / "report", "cuda")
    assert headline.main([str(tmp_path / "report"), "--readme", str(readme)]) == 0
    text = readme.read_text(encoding="utf-8")
    assert text.startswith("Before\n<!-- headline -->\n| Network")
    assert text.endswith("(report/headline.png)\n<!-- /headline -->\nAfter\n")
    assert "| 100 µs | triton | 9.00× | **0.80×** (compile-autotune) |" in text
    assert "| **0.50×** |" in text
    assert "| 3.50× |" in text
    assert "| 8× eager | 9.00× | met |" in capsys.readouterr().out
    assert (tmp_path / "report/headline.png").read_bytes().startswith(b"\x89PNG")


def test_cpu_figures_never_reach_the_readme(tmp_path, capsys):
    readme = made_up_report(tmp_path / "report", "cpu")
    assert headline.main([str(tmp_path / "report"), "--readme", str(readme)]) == 2
    assert "no targets measured on a GPU" in capsys.readouterr().err
    assert "Not measured." in readme.read_text()
