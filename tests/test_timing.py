"""The timing loop against a simulated clock and a simulated GPU: nothing here waits."""

import gc
import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from fusedmlp import timing
from fusedmlp.timing import summarise, time_calls

CPU = torch.device("cpu")


class Machine:
    """A host clock, and a device that works through a queue behind the host's back."""

    def __init__(self):
        self.now = self.busy_until = 0.0

    def call(self, host, device=0.0):
        def run():
            self.now += host
            self.busy_until = max(self.busy_until, self.now) + device

        return run

    def wait(self):
        self.now = max(self.now, self.busy_until)

    def event(self, *, enable_timing):
        assert enable_timing
        event = SimpleNamespace(synchronize=self.wait)
        event.record = lambda: setattr(event, "at", max(self.now, self.busy_until))
        event.elapsed_time = lambda end: (end.at - event.at) * 1e3
        return event


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(timing, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(torch.cuda, "Event", machine.event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    stream = SimpleNamespace(synchronize=machine.wait)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    return machine


def test_percentiles_are_times_that_were_seen():
    found = summarise([n * 1e-6 for n in range(200, 0, -1)])
    assert (found.p25_us, found.median_us, found.p75_us, found.p99_us) == (50, 100.5, 150, 198)
    assert (found.samples, found.device_us) == (200, None)


def test_each_call_gets_its_own_time_and_about_the_same_budget(machine):
    fast, slow, glacial = time_calls([machine.call(t) for t in (1e-4, 1e-3, 2.0)], CPU, 0.1)
    assert (fast.median_us, slow.median_us, glacial.median_us) == (100, 1000, 2e6)
    assert fast.samples == pytest.approx(1000, abs=1)
    assert slow.samples == pytest.approx(100, abs=1)
    assert glacial.samples == 7


def test_compiling_in_the_first_call_is_not_timed(machine):
    costs = itertools.chain([30.0], itertools.repeat(1e-2))
    (found,) = time_calls([lambda: machine.call(next(costs))()], CPU, 0.5)
    assert found.p99_us == 1e4
    assert found.samples >= 49


def test_one_slow_call_in_the_warm_up_costs_no_samples(machine):
    costs = itertools.chain([30.0, 0.02], itertools.repeat(1e-4))
    (found,) = time_calls([lambda: machine.call(next(costs))()], CPU, 0.1)
    assert found.samples == pytest.approx(1000, abs=1)


def test_a_machine_that_slows_down_slows_all_calls_alike(machine):
    def call():
        machine.now += 1e-4 * (1 + 5 * machine.now)

    first, second = time_calls([call, call], CPU, 0.1)
    assert first.p99_us > 2 * first.p25_us
    assert first.median_us == pytest.approx(second.median_us, rel=0.05)


def test_long_calls_take_turns_at_going_first(machine):
    order = []
    calls = [lambda name=name: (order.append(name), machine.call(1.0)()) for name in "ab"]
    time_calls(calls, CPU, 0.1)
    assert sorted(order[4::2]) == list("aaaabbb")  # after two warm-up calls each


def test_wall_time_waits_for_the_gpu_and_device_time_leaves_the_launch_out(machine):
    (found,) = time_calls([machine.call(host=2e-5, device=3e-4)], torch.device("cuda", 0), 0.05)
    assert (found.median_us, found.device_us) == (320, 300)


def test_the_collector_is_paused_and_comes_back_after_a_failure():
    def call():
        raise RuntimeError(f"collecting: {gc.isenabled()}")

    with pytest.raises(RuntimeError, match="collecting: False"):
        time_calls([call], CPU, 0.1)
    assert gc.isenabled()
