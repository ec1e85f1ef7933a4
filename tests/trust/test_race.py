"""The race and its memory, on a made-up GPU with injected timings."""

import contextlib
import json
import math
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fusedmlp
from fusedmlp import timing
from fusedmlp.dispatch.backend import standing_in
from fusedmlp.errors import InputError, Refusal
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Activation, uniform_call
from fusedmlp.kernels.planning import devices
from fusedmlp.latency.cases import Case
from fusedmlp.latency.variants import fused, in_graph
from fusedmlp.latency.workload import build_workload
from fusedmlp.shapes.shape import Shape
from fusedmlp.trust import admission, bans, isolation, programs, race, verdicts
from fusedmlp.trust.checking import Mismatch
from fusedmlp.trust.isolation import isolated
from fusedmlp.trust.programs import Policy, Programs, offered, programs_on
from tests.support import ROOT, SMALL, kernel_device

Program = pytest.importorskip("fusedmlp.kernels.program").Program


class MadeUp(devices.Device):
    tensors = torch.device("cpu")


GPU = MadeUp(**vars(replace(devices.absent(90), name="made up", kind="gpu")))
CALL = uniform_call((32, 64, 64, 4), torch.float16)
ROWS = 2**20
FIRST, SECOND, THIRD, LAST = offered(CALL, GPU, ROWS)
AUTO = Policy(racing=True)
CAPTURING = Programs.capturing


@pytest.fixture
def gpu(monkeypatch, untrusted):
    gpu = SimpleNamespace(
        times={FIRST: 3, SECOND: 1, THIRD: 2, LAST: 9, "torch": 5},
        wrong=set(), checked=[], races=[], capturing=False, clock=0,
        on_device=None, ptxas="one", compiling=lambda launch: None, running=lambda launch: None,
    )  # fmt: skip

    def check(program):
        gpu.checked.append(program.configuration)
        gpu.clock += 8
        for launch in program.launches:
            launch(1, 1, 1, 0)
        return Mismatch("made-up fault") if program.configuration in gpu.wrong else None

    def times(rows, entrants, *lower, guard):
        gpu.races.append([each.configuration for each in entrants])
        tables, names = (gpu.times, gpu.on_device or gpu.times), [*gpu.races[-1], "torch"]
        return race.Times(*([table.get(each, 4) for each in names] for table in tables))

    def compiled(launch):
        gpu.compiling(launch)
        return SimpleNamespace(launch=launch, asm={"cubin": (gpu.ptxas + launch.recipe).encode()})

    monkeypatch.setattr("fusedmlp.kernels.launch.Launch.compile", compiled)
    monkeypatch.setattr(compat, "hash_source", lambda kernel: "")
    monkeypatch.setattr(compat, "load", lambda x: (lambda *_: gpu.running(x.launch), ()))
    monkeypatch.setattr(admission, "check", check)
    monkeypatch.setattr(Programs, "capturing", lambda self: gpu.capturing)
    monkeypatch.setattr(race, "times", times)
    monkeypatch.setattr(admission, "obstacle", lambda device: None)
    monkeypatch.setattr(programs, "time", SimpleNamespace(monotonic=lambda: gpu.clock))
    return gpu


def chosen(rows=ROWS, policy=AUTO, call=CALL, device=GPU):
    found = programs_on(device).get(call, rows, policy)
    return "torch" if isinstance(found, Refusal) else found.configuration


def restart():
    programs.by_device.clear()


@pytest.mark.parametrize("fastest", [SECOND, "torch"])
def test_the_fastest_wins_and_is_remembered(fastest, gpu):
    gpu.times[fastest] = 0.5
    assert chosen() == chosen(ROWS + 1) == fastest
    restart()
    assert chosen() == fastest
    assert gpu.races == [gpu.checked] == [[FIRST, SECOND, THIRD]]


def test_each_class_of_rows_mode_dtype_and_gpu_has_its_own_race(gpu):
    chosen(1), chosen(257), chosen(ROWS)
    assert len(gpu.races) == 2 and len(gpu.checked) == len({*gpu.races[0], *gpu.races[1]})
    chosen(call=uniform_call(CALL.chain.sizes, torch.float16, training=True))
    chosen(call=uniform_call(CALL.chain.sizes, torch.bfloat16))
    chosen(device=replace(GPU, name="another"))
    assert len(gpu.races) == 5


@pytest.mark.parametrize(
    ("times", "kept"),
    [((1.04, 1, 1, 1), FIRST), ((1.06, 1.02, 1, 1), SECOND), ((1.06, 2, 2, 1), "torch")],
)
def test_an_earlier_entrant_is_kept_unless_it_loses_by_five_percent(times, kept, gpu):
    gpu.times = dict(zip([FIRST, SECOND, THIRD, "torch"], times, strict=True))
    assert chosen() == kept


def test_configurations_race_for_the_rows_that_they_are_offered_for(gpu, monkeypatch):
    def candidates(call, device, *, few_rows):
        return [FIRST, SECOND] if few_rows else [THIRD, FIRST]

    monkeypatch.setattr(programs, "candidates", candidates)
    chosen(1), chosen(ROWS)
    assert gpu.races == [[FIRST, SECOND], [THIRD, FIRST]]


def test_other_constants_need_no_check_and_no_race(gpu):
    calls = [
        uniform_call(CALL.chain.sizes, CALL.dtype, activation=Activation("softplus", beta, 20.0))
        for beta in (1.0, 2.0, 3.0)
    ]
    assert [programs_on(GPU).get(call, ROWS, AUTO).call for call in calls[:2]] == calls[:2]
    count, files = len(gpu.checked), list(verdicts.folder().iterdir())
    restart()
    assert programs_on(GPU).get(calls[2], ROWS, AUTO).call == calls[2]
    assert len(gpu.races) == 1 and len(gpu.checked) == count == len(set(gpu.checked))
    assert list(verdicts.folder().iterdir()) == files


def test_a_race_that_lacked_memory_is_run_again_at_the_next_start(gpu):
    gpu.times[SECOND] = float("inf")
    assert chosen() == chosen() == THIRD and len(gpu.races) == 1
    gpu.times[SECOND] = 1
    restart()
    assert chosen() == SECOND


FAULT = "CUDA error: an illegal memory access was encountered\nFor debugging consider passing"


@pytest.fixture
def faulty(gpu, monkeypatch):
    """`faulty.strike()` raises a CUDA fault, after which every wait raises it too."""
    faulty = SimpleNamespace(lost=False)

    def strike():
        faulty.lost = True
        raise torch.AcceleratorError(FAULT)

    monkeypatch.setattr(isolation, "wait_for", lambda device: faulty.lost and strike())
    faulty.strike = strike
    return faulty


@pytest.mark.parametrize("where", ["check", "race"])
def test_a_cuda_fault_is_remembered_for_the_next_start(where, gpu, faulty, monkeypatch):
    def times(rows, entrants, guard):
        faulty.lost = True
        raise race.EntrantFailed(entrants[1], torch.AcceleratorError(FAULT))

    with monkeypatch.context() as patch:
        patch.setattr(race, "times", times)
        if where == "check":
            patch.setattr(
                admission, "check", lambda each: each.configuration == SECOND and faulty.strike()
            )
        with pytest.raises(RuntimeError, match=r"illegal memory access.*Start the program again"):
            chosen()
    restart()
    faulty.lost = False
    with pytest.warns(UserWarning, match="caused a CUDA fault"):
        assert chosen() == THIRD
    assert SECOND not in gpu.races[-1]


def test_a_fault_that_cannot_be_remembered_says_what_to_set(faulty, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEDMLP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(admission, "check", lambda program: faulty.strike())
    with pytest.raises(RuntimeError, match="FUSEDMLP_CACHE_DIR"):
        chosen()


def test_the_callers_own_fault_is_not_held_against_a_kernel(faulty):
    faulty.lost = True
    with pytest.raises(RuntimeError, match=r"^CUDA error"):
        chosen(policy=Policy())
    assert not verdicts.folder().exists()


@pytest.mark.parametrize("file", ["kernels/a.py", "execution/a.py", "trust/a.py", "trust/b/c.py"])
def test_a_change_to_any_source_that_decides_a_verdict_voids_it(file, gpu, monkeypatch, tmp_path):
    for package in ("kernels", "execution", "trust"):
        monkeypatch.setattr(f"fusedmlp.{package}.__path__", [str(tmp_path / package)])
    monkeypatch.setattr(verdicts, "source_digest", verdicts.source_digest.__wrapped__)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("before")
    verdicts.remember(GPU, "question", "answer")
    assert verdicts.recall(GPU, "question") == "answer"
    (tmp_path / file).write_text("after")
    assert verdicts.recall(GPU, "question") is None


def test_only_what_passed_may_win(gpu):
    gpu.wrong = {SECOND}
    with pytest.warns(UserWarning, match="made-up fault"):
        assert chosen() == THIRD
    assert gpu.races == [[FIRST, THIRD]]


def test_the_last_resort_races_when_it_is_all_that_is_left(gpu):
    gpu.wrong, gpu.times["torch"] = {FIRST, SECOND, THIRD}, 10
    with pytest.warns(UserWarning, match="made-up fault"):
        assert chosen() == LAST
    restart()
    gpu.checked.clear()
    assert chosen() == LAST and not gpu.checked


def test_a_remembered_winner_still_needs_its_own_verdict(gpu):
    chosen()
    bans.ban(Program(CALL, SECOND, GPU).launches[:1], GPU, "made-up fault")
    restart()
    with pytest.warns(UserWarning, match="made-up fault"):
        assert chosen() == THIRD


def test_the_time_budget_ends_the_list(gpu, monkeypatch):
    monkeypatch.setenv("FUSEDMLP_RACE_SECONDS", "10")
    assert chosen() == SECOND and gpu.checked == [FIRST, SECOND]


def test_without_a_race_the_first_is_taken_whatever_is_remembered(gpu, monkeypatch):
    assert chosen() == SECOND
    assert chosen(policy=Policy(racing=False)) == FIRST
    torch.use_deterministic_algorithms(True)
    try:
        assert chosen() == FIRST
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("FUSEDMLP_RACE_SECONDS", "0")
    assert chosen() == FIRST and len(gpu.races) == 1


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_budget(text, gpu, monkeypatch):
    monkeypatch.setenv("FUSEDMLP_RACE_SECONDS", text)
    with pytest.raises(InputError, match="FUSEDMLP_RACE_SECONDS"):
        chosen()


def test_no_race_under_capture(gpu):
    gpu.capturing = True
    assert chosen() == "torch" and not gpu.checked
    gpu.capturing = False
    chosen()
    gpu.capturing = True
    assert (chosen(), chosen(5000), len(gpu.races)) == (SECOND, FIRST, 1)


@pytest.mark.parametrize(
    ("usual", "replayed"), [(SECOND, THIRD), (SECOND, "torch"), ("torch", THIRD)]
)
def test_a_capture_takes_the_winner_by_device_time(usual, replayed, gpu, monkeypatch):
    started = []
    monkeypatch.setattr(isolation, "start_cublas", started.append)
    gpu.times[usual], gpu.on_device = 0.5, {replayed: 0.1}
    for _ in range(2):  # the second start has no race to load the winner
        restart()
        gpu.capturing = False
        assert chosen() == usual
        gpu.capturing = True
        assert chosen() == replayed
    assert len(gpu.races) == 1 and started == [GPU] * 2 * (replayed == "torch")


def test_a_capture_brings_in_no_split_products_that_ordinary_calls_do_not_use(gpu):
    call = uniform_call(CALL.chain.sizes, torch.float32)
    split, *_, plain = offered(call, GPU, ROWS)
    gpu.times, gpu.on_device = {plain: 1}, {split: 1, plain: 2}
    assert split.split_fp32 and chosen(call=call) == plain
    gpu.capturing = True
    assert chosen(call=call) == plain


@pytest.mark.parametrize("wins", [False, True])
def test_in_a_capture_the_race_of_the_derivatives_decides_for_the_whole_step(wins, gpu):
    call = uniform_call((2, 20, 20, 1), torch.half, activation=Activation("tanh"), training=True)
    gpu.times, gpu.on_device = {}, {"torch": 1 if wins else 9}
    usual = chosen(call=call)
    gpu.on_device = {"torch": 9 if wins else 1}
    chosen(call=replace(call, order=1))
    gpu.capturing = True
    assert usual != "torch" and chosen(call=call) == (usual if wins else "torch")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("in_graphs", [False, True])
def test_a_model_that_is_warm_changes_its_path_for_a_capture(in_graphs, training, gpu, monkeypatch):
    launched, x = [], torch.ones(4, 32, dtype=torch.half)
    model = fusedmlp.FusedMLP(CALL.chain.sizes, dtype=torch.half)
    gpu.times, gpu.on_device = ({"torch": us} for us in ((1, 9) if in_graphs else (9, 1)))
    # On a stream other than the default one, as every capture is.
    monkeypatch.setattr(compat, "current_stream", lambda index: 7)
    monkeypatch.setattr(compat, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    for name in ("wait_for", "start_cublas"):
        monkeypatch.setattr(isolation, name, lambda device: None)
    with standing_in(replace(GPU, index=0)), torch.set_grad_enabled(training):
        model(x), model(x)
        gpu.running = launched.append
        for gpu.capturing in (False, True, False):
            launched.clear()
            model(x)
            assert bool(launched) == (gpu.capturing == in_graphs)
        assert ("PyTorch is faster in a CUDA graph" in str(fusedmlp.explain(model, x))) != in_graphs


def test_a_benchmark_in_a_graph_reports_the_path_that_is_captured(gpu, monkeypatch):
    monkeypatch.setattr(Programs, "capturing", CAPTURING)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for name in ("Stream", "current_stream", "stream", "graph_pool_handle", "graph", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    gpu.on_device = {"torch": 1}
    workload = build_workload(Case(Shape(CALL.chain.sizes), 4, "float16"), torch.device("cpu"))
    with standing_in(GPU), torch.no_grad():
        assert [build(workload).path for build in (fused, in_graph(fused))] == ["triton", "torch"]


def test_a_race_in_which_all_ran_out_of_memory_is_not_remembered(gpu):
    times, gpu.times = gpu.times, dict.fromkeys(gpu.times, math.inf)
    assert chosen() == FIRST
    gpu.times = times
    assert chosen() == SECOND


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff\x00" * 9,
        lambda text: b"[1]",
        lambda text: text.replace(b'"format_version": 1', b'"format_version": 2'),
        lambda text: json.dumps({**json.loads(text), "answer": 7}).encode(),
        lambda text: text.replace(b"passed", b"pasted").replace(b"rows=", b"cows="),
    ],
)
def test_a_damaged_cache_is_rebuilt(damage, gpu):
    chosen()
    for path in verdicts.folder().glob("*.json"):
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        restart()
        assert chosen() == SECOND
    assert len(gpu.races) == 2 and len(gpu.checked) == 6


def test_a_cache_that_cannot_be_written(gpu, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEDMLP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert chosen() == chosen() == SECOND and len(gpu.races) == 1


@pytest.mark.exhaustive
def test_two_processes_at_once(untrusted):
    script = """if True:
        import dataclasses, sys
        from fusedmlp.kernels.planning import devices
        from fusedmlp.trust import verdicts
        gpu = dataclasses.replace(devices.absent(90), name="made up", kind="gpu")
        verdicts.recall(gpu, "question")
        print("ready", flush=True)
        input()
        for _ in range(100):
            verdicts.remember(gpu, "question", sys.argv[1] * 9999)
            assert verdicts.recall(gpu, "question") in ("a" * 9999, "b" * 9999)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    both = [
        subprocess.Popen([sys.executable, "-c", script, each], cwd=ROOT, **pipes) for each in "ab"
    ]
    assert [each.stdout.readline() for each in both] == [b"ready\n"] * 2
    for each in both:
        each.stdin.write(b"\n")
        each.stdin.flush()
    assert [each.communicate() and each.returncode for each in both] == [0, 0]
    assert len(list(verdicts.folder().iterdir())) == 1


@pytest.mark.parametrize("training", [False, True])
def test_the_real_timer_runs_every_entrant(training, monkeypatch):
    call = uniform_call((5, 3), torch.float32, training=training)
    device = kernel_device()
    program = programs_on(device).get(call, 1, Policy())
    ran, run = [], race.Reference.like_kernels
    monkeypatch.setattr(race.Reference, "like_kernels", lambda *given: ran.append(1) or run(*given))
    times = isolated(device, lambda: race.times(SMALL[0], [program])).on_device
    assert len(times) == 2 and all(0 < each < math.inf for each in times) and ran


class Queued:
    """Its launch takes the host 20 µs, and its kernel then runs by itself."""

    call, device = uniform_call((5, 3), torch.float32), devices.INTERPRETER

    def __init__(self, machine, microseconds, error=None):
        self.machine, self.configuration, self.error = machine, microseconds, error

    def infer(self, x, addresses):
        if self.error:
            raise self.error
        self.machine.now += 20e-6
        self.machine.idle = max(self.machine.idle, self.machine.now) + self.configuration * 1e-6
        return x


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(now=0.0, idle=0.0)
    stream = SimpleNamespace(
        synchronize=lambda: setattr(machine, "now", max(machine.now, machine.idle))
    )
    monkeypatch.setattr(timing, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(timing, "_device_seconds", lambda call, count: 0.0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(race.Reference, "like_kernels", lambda *_: Queued(machine, 50).infer(0, 0))
    monkeypatch.setattr(
        race,
        "time_calls",
        lambda calls, _, seconds: timing.time_calls(calls, torch.device("cuda", 0), seconds),
    )
    return machine


def test_kernels_that_are_quicker_than_the_host_are_told_apart(machine):
    times = race.times(1, [Queued(machine, each) for each in (15, 5, 10)]).latencies
    assert times == pytest.approx([35, 25, 30, 70]) and race.winner(times) == 1


def test_device_time_leaves_out_a_host_that_is_slower_than_the_kernels(machine, monkeypatch):
    class Event:
        def __init__(self, enable_timing):
            self.at = None

        def record(self):
            self.at = machine.idle = max(machine.idle, machine.now)

        def synchronize(self):
            machine.now = max(machine.now, self.at)

        def elapsed_time(self, end):
            return 1e3 * (end.at - self.at)

    def spin(cycles):
        machine.idle = max(machine.idle, machine.now) + cycles / 2.9e9

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(compat, "spin", spin)
    monkeypatch.setattr(race, "perf_counter", lambda: machine.now)
    nine_launches = lambda: [Queued(machine, 2).infer(0, 0) for _ in range(9)]  # noqa: E731
    assert race._queued(nine_launches) == pytest.approx(18)


def test_an_entrant_that_runs_out_of_memory_loses_and_one_that_fails_is_named(machine):
    times = race.times(1, [Queued(machine, 1, torch.OutOfMemoryError()), Queued(machine, 5)])
    assert times.latencies == pytest.approx([math.inf, 25, 70]) and times.on_device[0] == math.inf
    with pytest.raises(race.EntrantFailed) as failure:
        race.times(1, [Queued(machine, 5), Queued(machine, 7, torch.AcceleratorError(FAULT))])
    assert failure.value.program.configuration == 7
