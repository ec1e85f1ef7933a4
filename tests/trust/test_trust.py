"""A kernel that is wrong, or will not load, never sees the user's data."""

import gc
import sys
import warnings
from dataclasses import replace
from weakref import ref

import pytest
import torch
from torch import nn

import fusedmlp
from fusedmlp.dispatch.backend import standing_in
from fusedmlp.dispatch.reports import recorders
from fusedmlp.kernels.chain import Activation, uniform_call
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import candidates, last_resort
from fusedmlp.trust import admission, checking
from fusedmlp.trust.programs import Programs, offered
from tests.support import (
    DEVICE,
    KERNEL_PATH,
    SMALL,
    assert_same,
    fused_copy,
    kernel_device,
    network,
    randn,
    results,
)

Program = pytest.importorskip("fusedmlp.kernels.program").Program
Launch = pytest.importorskip("fusedmlp.kernels.launch").Launch
pytestmark = pytest.mark.usefixtures("untrusted")


def sabotage(monkeypatch, method, harm, where=lambda program: True):
    real = getattr(Program, method)

    def harmed(self, *arguments, **options):
        found = real(self, *arguments, **options)
        if where(self):
            harm(*found)
        return found

    monkeypatch.setattr(Program, method, harmed)


def caught(call):
    with warnings.catch_warnings(record=True, action="always") as found:
        call()
    return [str(each.message) for each in found if each.category is UserWarning]


def not_last(program):
    return program.configuration != last_resort(program.call)


@torch.no_grad()
def test_a_wrong_kernel_gives_way_to_the_last_resort(monkeypatch, strict):
    sabotage(monkeypatch, "forward", lambda y, _: y[-1].add_(1), not_last)
    model, x = network(), randn(4, 5)
    fused = fused_copy(model)
    messages = caught(lambda: [assert_same(fused(x), model(x)) for _ in range(2)])
    assert len(messages) == 1  # for the one configuration before the last resort
    assert all("the output is wrong on exact integer data" in each for each in messages)
    tiles = fusedmlp.explain(fused, x).chains[0].tiles
    assert tiles == str(last_resort(uniform_call(SMALL, x.dtype)))
    assert not caught(lambda: fused_copy(model)(x))
    assert strict == ["forward"] * 4


def test_a_wrong_backward_is_found_before_the_forward_pass(monkeypatch, kernels):
    sabotage(monkeypatch, "backward", lambda _, flat: flat[-1].add_(1))
    model, x = network(), randn(4, 5)
    fused = fused_copy(model)
    assert len(caught(lambda: assert_same(results(fused, x), results(model, x)))) == 2
    assert not kernels and "a layer's gradient is wrong" in str(
        fusedmlp.explain(fused, x.requires_grad_())
    )
    with fusedmlp.backend("triton", strict=True), pytest.raises(RuntimeError, match="no kernel"):
        fused(x)
    with torch.no_grad():
        assert fusedmlp.explain(fused, x).path == KERNEL_PATH


@torch.no_grad()
def test_a_kernel_that_does_not_load(monkeypatch, kernels):
    from triton.runtime.errors import OutOfResources

    def load(self, device):
        raise OutOfResources(451_000, 232_448, "shared memory")

    monkeypatch.setattr(Launch, "load", load)
    model, x = network(), randn(4, 5)
    messages = caught(lambda: [assert_same(fused_copy(model)(x), model(x)) for _ in range(2)])
    assert len(messages) == 2 and all("shared memory" in each for each in messages)
    assert not kernels


@torch.no_grad()
def test_imprecise_split_products_are_dropped_with_a_warning(monkeypatch, strict):
    sabotage(monkeypatch, "forward", lambda y, _: y.add_((y != y.round()) * y * 6e-6), not_last)
    fused, x = fused_copy(network()), randn(4, 5)
    messages = caught(lambda: fused(x))
    assert messages and all("the output is off by" in each for each in messages)
    tiles = fusedmlp.explain(fused, x).chains[0].tiles
    assert tiles == str(last_resort(uniform_call(SMALL, x.dtype)))
    assert strict == ["forward"] * 2


@torch.no_grad()
def test_no_memory_for_the_check_is_no_verdict(monkeypatch, kernels):
    def full(program):
        raise torch.OutOfMemoryError

    fused, x = fused_copy(network()), randn(4, 5)
    with monkeypatch.context() as patch:
        patch.setattr(admission, "check", full)
        fused(x)
    assert not kernels
    fused(x)
    assert kernels == ["forward"]


def no_compiler(self, device):
    raise RuntimeError("in whatever words Triton has")


@pytest.mark.parametrize("cause", ["Triton cannot be imported", "C compiler", "sm_75"])
@torch.no_grad()
def test_a_machine_without_kernels_gets_one_warning(cause, monkeypatch, kernels):
    stand_in = replace(devices.absent(75), name="T4") if cause == "sm_75" else None
    if cause == "C compiler":
        monkeypatch.setattr(Launch, "load", no_compiler)
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", "")
    elif cause != "sm_75":
        monkeypatch.setitem(sys.modules, "triton", None)
    place = "cpu" if stand_in else DEVICE
    models, x = [network().to(place), network((5, 8, 2)).to(place)], randn(4, 5).to(place)
    with standing_in(stand_in):
        (message,) = caught(lambda: [assert_same(fused_copy(each)(x), each(x)) for each in models])
    assert cause in message and not kernels


def test_only_a_missing_compiler_is_held_against_the_machine(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    assert not admission._cannot_build(RuntimeError("C compiler"))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert admission._cannot_build(FileNotFoundError())
    assert not admission._cannot_build(ValueError())


def loaded(call):
    device = kernel_device()
    program = Program(call, offered(call, device, 1)[0], device)
    program.load()
    return program


TANH = uniform_call(SMALL, torch.float32, activation=Activation("tanh"), training=True)
HARMS = {
    "TF32 in place of fp32": ("forward", lambda y, _: y.copy_(y.half()), "the output is off"),
    "an unwritten row": ("forward", lambda y, _: y[-1].fill_(torch.nan), "the output is off"),
    "dx": ("backward", lambda dx, _: dx[3].mul_(1.01), "the input's gradient is off"),
    "one bias": ("backward", lambda _, flat: flat[-1].mul_(1.001), "a layer's gradient is off"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_random_data_finds_small_faults(harm, monkeypatch):
    method, change, message = HARMS[harm]
    sabotage(monkeypatch, method, change)
    assert message in checking.check(loaded(TANH)).message


def test_a_kernel_that_writes_nothing_cannot_inherit_an_answer(monkeypatch):
    program = loaded(uniform_call(SMALL, torch.float16))
    assert checking.check(program) is None
    monkeypatch.setattr(Launch, "__call__", lambda *arguments: None)
    assert checking.check(program)


def test_repeats_find_a_race(monkeypatch):
    calls = []
    sabotage(
        monkeypatch,
        "forward",
        lambda y, _: y[0].add_(1),
        lambda _: calls.append(1) or len(calls) == 3,
    )
    mismatch = checking.check(loaded(uniform_call(SMALL, torch.float16)), repeats=3)
    assert mismatch.message == "run 3 gave other bits than the first"


@torch.no_grad()
def test_nothing_is_checked_or_raced_during_a_capture(monkeypatch, kernels):
    warm, cold, x = fused_copy(network()), fused_copy(network(activation=nn.Tanh)), randn(4, 5)
    warm(x)
    with monkeypatch.context() as patch:
        patch.setattr(Programs, "capturing", lambda self: True)
        patch.setattr(admission, "check", None)
        assert "no warm-up" in str(fusedmlp.explain(cold, x))
        assert fusedmlp.explain(warm, randn(1100, 5)).path == KERNEL_PATH
    assert fusedmlp.explain(cold, x).path == KERNEL_PATH and not recorders


def test_annealing_a_constant_builds_nothing_and_keeps_nothing(strict, untrusted, monkeypatch):
    model, x = network(activation=nn.Softplus), randn(4, 5)
    fused = fused_copy(model)
    results(fused, x)
    monkeypatch.setattr(Launch, "load", None)
    monkeypatch.setattr(admission, "check", None)
    programs, forward = [], Program.forward
    monkeypatch.setattr(
        Program, "forward", lambda self, *given: programs.append(ref(self)) or forward(self, *given)
    )
    for beta in (2, 3.5, 50, 100):
        model[1].beta = fused[1].beta = beta
        assert_same(results(fused, x), results(model, x))
    assert strict == ["forward", "backward"] * 5
    assert [len(each.tried) for each in untrusted.values()] == [1]
    gc.collect()
    assert [each() for each in programs[:-2]] == [None] * 2


def test_the_check_still_judges_where_eager_overflows():
    exact, call = torch.ones(8, dtype=torch.float64), uniform_call(SMALL, torch.half)
    eager = torch.full((8,), torch.inf)
    assert not checking.imprecision("y", exact.half(), eager, exact, call, False)
    assert checking.imprecision("y", 1.1 * exact.half(), eager, exact, call, False)


def test_the_check_gives_a_persistent_program_several_tiles(launches, monkeypatch):
    call, grids, launch = uniform_call(SMALL, torch.half), [], Launch.__call__
    device = replace(kernel_device(), multiprocessors=132)
    program = Program(call, candidates(call, device, few_rows=False)[0], device)
    program.load()
    monkeypatch.setattr(Launch, "__call__", lambda *each: (grids.append(each[1]), launch(*each)))
    assert checking.check(program) is None
    assert set(launches) == {"resident"} and max(grids) <= 1 + (DEVICE == "cuda")
