import contextlib
import itertools
import json
import multiprocessing
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from multiprocessing.connection import wait
from types import SimpleNamespace

import pytest
import torch

from bench.machine_code import TABLE
from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.planning import devices
from fusedmlp.trust import isolation, qualification
from fusedmlp.trust.programs import offered
from tests.kernels.blocks import residual_call
from tests.support import DEVICE, SMALL, kernel_device

in_this_process = pytest.mark.skipif(
    DEVICE == "cuda", reason="on a GPU, cases run apart from patches"
)


@pytest.mark.exhaustive
def test_quick_check(cli):
    outcome = cli("check", "--quick", "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["passed"]) == (0, True)
    assert report["environment"]["torch"] == torch.__version__
    assert ("No GPU" in outcome.err) == (DEVICE == "cpu")
    assert {(each["dtype"], each["mode"]) for each in report["results"]} == {
        (dtype, mode) for dtype in ("float16", "float32") for mode in ("inference", "training")
    }


@pytest.fixture
def one_chain(monkeypatch):
    """The command's cases are three of one small chain, and nothing is compiled ahead."""
    call = uniform_call(SMALL, torch.float32)
    case = qualification.Case(call, offered(call, kernel_device(), 1)[0])
    monkeypatch.setattr(qualification, "cases", lambda device, quick: [case] * 3)
    monkeypatch.setattr(qualification, "compilers", ThreadPoolExecutor)
    monkeypatch.setattr(qualification, "first_fault", lambda *arguments: None)


def harm_forward(monkeypatch, harm):
    from fusedmlp.kernels.program import Program

    def harmed(self, *arguments, forward=Program.forward, **options):
        y, saved = forward(self, *arguments, **options)
        return harm(y), saved

    monkeypatch.setattr(Program, "forward", harmed)


@in_this_process
def test_a_mismatch_fails(cli, one_chain, monkeypatch):
    harm_forward(monkeypatch, lambda y: y + 1)
    outcome = cli("check")
    assert outcome.status == 1
    assert (
        "the output is wrong on exact integer data" in outcome.out
        and "3 of 3 cases failed" in outcome.out
    )


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_progress_and_the_time_left_reach_a_log(flags, cli, one_chain, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(0, 300).__next__)
    monkeypatch.setattr("fusedmlp.cli.check.time", clock)
    monkeypatch.setattr(
        qualification._Runner, "run", lambda _, x: qualification.Outcome(x, "passed")
    )
    outcome = cli("check", *flags)
    assert "1 of 3 cases done, about 10 min left" in outcome.err and "left" not in outcome.out


@in_this_process
def test_imprecise_split_products_are_reported(cli, one_chain, monkeypatch):
    harm_forward(monkeypatch, lambda y: y + (y != y.round()) * y * 6e-6)
    outcome = cli("check")
    assert outcome.status == 0 and "In 3 of 3 cases, split fp32 products" in outcome.out


@in_this_process
def test_cases_after_a_cuda_fault_run_in_a_new_process(cli, one_chain, monkeypatch):
    def fault(*arguments):  # as all CUDA calls in this process would, from the first case on
        raise torch.AcceleratorError("CUDA error: an illegal memory access\nFor debugging")

    harm_forward(monkeypatch, fault)
    monkeypatch.setattr(isolation, "wait_for", fault)
    outcome = cli("check", "--json")
    first, *others = json.loads(outcome.out)["results"]
    assert outcome.status == 1 and "illegal memory access" in first["detail"]
    assert [each["status"] for each in (first, *others)] == ["failed", "passed", "passed"]


class Fatal(qualification.Case):
    """Ends the process that receives it."""

    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.exhaustive
def test_cases_after_a_crash_run_in_a_new_process():
    call, device = uniform_call(SMALL, torch.float32), kernel_device()
    runner, configuration = qualification._Runner(device, 1), offered(call, device, 1)[0]
    runner._apart = True  # as on a GPU
    with contextlib.closing(runner):
        outcomes = [runner.run(kind(call, configuration)) for kind in (Fatal, qualification.Case)]
    assert [each.status for each in outcomes] == ["failed", "passed"]


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_a_case_that_hangs_is_ended(monkeypatch):
    class Endless(qualification.Case):
        def __reduce__(self):
            return time.sleep, (600,)

    monkeypatch.setattr(qualification, "HANG_SECONDS", 0.2)
    runner = qualification._Runner(replace(devices.absent(90), kind="gpu"), 1)
    before = set(multiprocessing.active_children())
    assert runner.run(Endless(None, None)).detail == "it hung for 0.2 s"
    assert all(wait([x.sentinel], 60) for x in set(multiprocessing.active_children()) - before)


def test_a_compiler_that_hangs_or_dies_fails_only_its_own_case(monkeypatch):
    class Pool(contextlib.nullcontext):
        def __enter__(self):
            self.builds = []
            return self

        def submit(self, function, call, *rest):
            self.builds.append(build := Future())
            if call == "dies":  # and takes all that the pool has in hand with it
                for each in self.builds:
                    Future.__init__(each)
                    each.set_exception(BrokenProcessPool("a worker died"))
            elif call != "hangs":
                build.set_result(None)
            return build

    abandoned = []
    monkeypatch.setattr(qualification, "compilers", Pool)
    monkeypatch.setattr(qualification, "abandon", abandoned.append)
    monkeypatch.setattr(qualification, "HANG_SECONDS", 0.01)
    todo = [qualification.Case(call, None) for call in ("good", "dies", "hangs", "good")]
    assert list(qualification._faults(todo, replace(devices.absent(90), kind="gpu"))) == [
        None,
        "BrokenProcessPool: a worker died",
        "it was not compiled within 0.02 s",
        None,
    ]
    assert len(abandoned) == 1


@pytest.mark.parametrize("arguments", [("--device", "cuda:99"), ("--repeats", "0")])
def test_bad_input(arguments, cli):
    outcome = cli("check", *arguments)
    assert outcome.status == 2 and len(outcome.err.splitlines()) == 1


def test_every_tiling_of_an_equal_width_chain_is_checked():
    device = devices.INTERPRETER
    checked = {case.configuration for case in qualification.cases(device)}
    for width in (32, 64, 128, 256):
        for dtype in (torch.float16, torch.float32):
            call = uniform_call((64, *[width] * 4, 4), dtype, training=True)
            assert checked >= set(offered(call, device, 1))


def test_every_tiling_for_norms_is_checked():
    device = replace(devices.absent(90), kind="gpu")
    normed = [x for x in qualification.cases(device) if x.call.chain.layers[0].norm]
    for width, dtype in itertools.product((32, 64, 128, 256), (torch.float16, torch.float32)):
        call = residual_call("pre-norm", width, 3, dtype)
        checked = {case.configuration for case in normed if case.call.dtype == dtype}
        assert checked >= set(qualification.every_configuration(call, device))


def test_every_tiling_of_the_published_counts_is_checked():
    def tilings(configurations):
        pairs = [(each.forward, each.backward) for each in configurations]
        return {pair for both in pairs for pair in enumerate(both)}

    device = replace(devices.absent(90), kind="gpu")
    checked = tilings(case.configuration for case in qualification.cases(device))
    for case in TABLE:
        if not case.call().order:
            assert checked >= tilings(qualification.every_configuration(case.call(), device)), case
