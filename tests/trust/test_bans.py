"""Kernels that end a process or its GPU, on the made-up GPU."""

import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch

from fusedmlp.kernels.chain import uniform_call
from fusedmlp.trust import bans, verdicts
from fusedmlp.trust.programs import Policy, offered
from tests.support import ROOT
from tests.trust.test_race import FIRST, GPU, ROWS, Program, chosen, faulty, gpu, restart

__all__ = ["faulty", "gpu"]  # fixtures

TRAINING = uniform_call((32, *[32] * 16, 4), torch.float32, training=True)
*SHARING, LAST = offered(TRAINING, GPU, ROWS)
BACKWARD = Program(TRAINING, SHARING[0], GPU).launches[1]


def first():
    return chosen(policy=Policy(), call=TRAINING)


def at_backward(action):
    return lambda launch: launch.recipe == BACKWARD.recipe and action()


def test_a_faulty_kernel_costs_one_start_however_many_configurations_share_it(gpu, faulty):
    gpu.running = at_backward(faulty.strike)
    with pytest.raises(RuntimeError, match="Start the program again"):
        first()
    restart()
    faulty.lost = False
    with pytest.warns(UserWarning, match="its backward kernel caused a CUDA fault") as caught:
        assert first() == LAST
    assert len(caught) == len(SHARING) > 1 and gpu.checked == [SHARING[0], LAST]


def test_a_fault_is_not_held_against_the_other_kernels_of_its_configuration(gpu, faulty):
    forward = Program(TRAINING, SHARING[0], GPU).launches[0]
    gpu.running = lambda launch: launch.recipe == forward.recipe and faulty.strike()
    with pytest.raises(RuntimeError, match="Start the program again"):
        first()
    restart()
    faulty.lost = False
    with pytest.warns(UserWarning, match="its forward kernel"):
        assert first() == SHARING[1]


@pytest.mark.parametrize(("phase", "word"), [("compiling", "compiled"), ("running", "checked")])
def test_what_never_ended_is_not_tried_again(phase, word, gpu, tmp_path, monkeypatch):
    """The cache as it is in mid-work is what a process leaves if it dies there."""
    left, met = tmp_path / "left", []

    def die():
        note = verdicts.path_of(GPU, ("begun", BACKWARD.recipe))
        left.mkdir(exist_ok=True)
        shutil.copy(note, left)

    setattr(gpu, phase, at_backward(die))
    first()
    restart()
    monkeypatch.setenv("FUSEDMLP_CACHE_DIR", str(left))
    gpu.running = lambda launch: None
    gpu.compiling = at_backward(lambda: met.append(1))
    with pytest.warns(UserWarning, match=f"was being {word} when an earlier process") as caught:
        assert first() == LAST
    assert not met
    (left / str(caught[0].message).rsplit("/", 1)[1]).unlink()  # as the warning says
    restart()
    assert first() == SHARING[0]


def test_what_is_still_running_elsewhere_is_tried(gpu):
    with bans.Watch(GPU) as watch, watch.noting("compiled", BACKWARD):
        assert first() == SHARING[0]
        assert verdicts.recall(GPU, ("begun", BACKWARD.recipe))
    assert not verdicts.recall(GPU, ("begun", BACKWARD.recipe))


@pytest.mark.parametrize("patience", [0, 120])
def test_an_interruption_is_no_failure_unless_it_answers_a_hang(patience, gpu, monkeypatch):
    released, workers = threading.Event(), []

    def interrupted():
        workers.append(threading.current_thread())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait()

    monkeypatch.setattr(bans, "_PATIENCE_SECONDS", patience)
    gpu.running = at_backward(lambda: workers or interrupted())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            first()
        assert bool(verdicts.recall(GPU, ("begun", BACKWARD.recipe))) == (not patience)
    finally:
        released.set()
        signal.signal(signal.SIGINT, handler)
    workers[0].join()
    assert not bans.reason_against([BACKWARD], GPU)  # it did end after all


def test_a_verdict_is_for_the_machine_code_that_was_checked(gpu, monkeypatch):
    chosen(policy=Policy())
    restart()
    monkeypatch.setenv("TRITON_PTXAS_PATH", "changed by Inductor, with the same code in the cache")
    assert chosen(policy=Policy()) == FIRST and gpu.checked == [FIRST]
    restart()
    gpu.ptxas, gpu.wrong = "another", {FIRST}
    with pytest.warns(UserWarning, match="made-up fault"):
        assert chosen(policy=Policy()) != FIRST


@pytest.mark.compiles
@pytest.mark.exhaustive
def test_a_real_abort_of_the_compiler_is_found_by_another_process(gpu, monkeypatch):
    script = """if True:
        import os, resource, torch
        from tests.trust.test_bans import BACKWARD, first
        torch.cuda.is_current_stream_capturing = lambda: False
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        type(BACKWARD).compile = lambda self: self.recipe == BACKWARD.recipe and os.abort()
        first()
    """
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGABRT
    with pytest.warns(UserWarning, match="hung or died"):
        assert first() == LAST
