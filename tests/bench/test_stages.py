"""The stages that measure."""

import math
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait

import pytest
import torch

from bench import host_time, stages, targets, warming
from bench.journal import GIVEN_UP, HUNG, STARTED
from bench.stages import STAGES, Stage, run_stage
from bench.warming import compile_ahead, programs_of
from fusedmlp.kernels.planning import devices
from fusedmlp.latency.cases import Case
from fusedmlp.latency.records import read_run, write_run
from fusedmlp.shapes.shape import Shape

CASES = [Case(Shape([2, width, 1]), 1) for width in (16, 17, 18)]


def timed(case, implementation, microseconds):
    times = dict.fromkeys(("median_us", "p25_us", "p75_us", "p99_us"), microseconds)
    return case.result(implementation, path="triton", **times)


def run(measure, records, deadline=math.inf, **options):
    stage = Stage([[case] for case in CASES], measure, 0.1, on_cpu=True, **options)
    return run_stage(stage, records, deadline=deadline, rehearse=False, commit="abc")


def test_a_stage_resumes_and_gets_past_a_case_that_kills_it(tmp_path):
    started, records = [], tmp_path / "stage.json"

    def measure(heat, setting):
        started.extend(heat)
        if heat[0] == CASES[1]:
            raise RuntimeError("an illegal memory access")
        return [timed(heat[0], "fused", 5)]

    assert not run(measure, records, deadline=-math.inf)
    assert started == CASES[:1]
    for mark in (STARTED, GIVEN_UP):
        with pytest.raises(RuntimeError):
            run(measure, records)
        assert [result.error for result in read_run(records).results] == [None, mark]
    assert run(measure, records)
    done = read_run(records)
    assert started == [CASES[0], CASES[1], CASES[1], CASES[2]]
    assert [result.error for result in done.results] == [None, GIVEN_UP, None]
    assert (done.complete, done.environment.commit) == (True, "abc")


@pytest.mark.parametrize(("blamed", "tries"), [("fused", 1), ("compile", 2)])
def test_a_case_that_hung_is_not_started_again_unless_a_compiler_hung(blamed, tries, tmp_path):
    started, records = [], tmp_path / "stage.json"

    def measure(name, heat, setting):
        started.extend(heat)
        if heat[0] == CASES[1] and name == blamed:
            raise SystemExit
        return [timed(heat[0], name, 5)]

    with pytest.raises(SystemExit):
        run(partial(measure, blamed), records, adds=(blamed,))
    stage = Stage([CASES], measure, 0.1, adds=(blamed,))
    write_run(records, stage.after_a_hang(read_run(records)))
    for name in (blamed, "frozen"):
        assert run(partial(measure, name), records, adds=(name,))
    assert [started.count(case) for case in CASES] == [2, tries, 2]
    assert [r.error for r in read_run(records).results].count(HUNG) == 3 - tries


def test_a_later_stage_replaces_the_times_it_takes_again_and_a_crash_loses_none(tmp_path):
    def with_compile(heat, setting):
        if heat[0] == CASES[1]:
            raise RuntimeError("the compiler crashed")
        return [timed(heat[0], name, 7) for name in ("fused", "compile")]

    records = tmp_path / "stage.json"
    run(lambda heat, _: [timed(heat[0], "fused", 5)], records, adds=("fused",))
    with pytest.raises(RuntimeError):
        run(with_compile, records, adds=("compile",))
    found = sorted((r.sizes[1], r.implementation, r.median_us) for r in read_run(records).results)
    assert found == [
        (16, "compile", 7),
        (16, "fused", 7),
        (17, "compile", None),
        (17, "fused", 5),
        (18, "fused", 5),
    ]


def test_warming_finds_the_calls_that_a_step_makes():
    pytest.importorskip("triton")
    cases = [targets.NERFACTO, targets.DEEP_INFERENCE, replace(targets.DEEP_INFERENCE, rows=1)]
    programs = programs_of(cases, 90)
    nerfacto, deep = dict.fromkeys(call for call, _ in programs)
    assert (nerfacto.dtype, nerfacto.parameter_dtype) == (torch.float16, torch.float32)
    assert all(nerfacto.wanted) and not nerfacto.input_gradient
    assert deep.chain.sizes == targets.DEEP_INFERENCE.shape.sizes and not deep.training
    assert len(programs) == len(set(programs)) > 2


@pytest.mark.compiles
@pytest.mark.exhaustive
def test_warming_fills_tritons_cache(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cases = [replace(CASES[0], dtype="float16")]
    compile_ahead(cases, devices.absent(90), 600)
    count = len(list(tmp_path.rglob("*.cubin")))
    assert f"Compiled {count} of {count} " in capsys.readouterr().out
    assert count >= len(programs_of(cases, 90)) > 0


@pytest.mark.exhaustive
def test_a_compiler_that_hangs_is_ended_and_its_kernel_banned(monkeypatch, untrusted):
    submit, banned, pools = ProcessPoolExecutor.submit, [], []

    def hanging(pool, *task):
        build = submit(pool, time.sleep, 600)
        pools.extend(pool._processes.values())
        return build

    monkeypatch.setattr(ProcessPoolExecutor, "submit", hanging)
    monkeypatch.setattr(warming, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(warming.resources, "workers", lambda: 1)
    monkeypatch.setattr(warming.bans, "ban", lambda launches, *_: banned.extend(launches))
    compile_ahead([replace(CASES[0], dtype="float16")], devices.absent(90), 600)
    assert [launch.name for launch in banned] == ["forward kernel"]
    assert wait([pools[0].sentinel], 60)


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
    assert out.count("no launch") == 6
    assert "not measured" not in out
