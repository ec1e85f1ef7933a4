"""The one timing loop. docs/reference/benchmarking.md describes the method."""

import gc
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from time import perf_counter

import torch

Call = Callable[[], object]

_ROUNDS = 28
_FEWEST_SAMPLES = 7
_MOST_SAMPLES = 10_000
_WARM_UP_CALLS = 3
# After another variant's turn, a short call finds cold caches; for a long one they do not matter.
_SHORT_CALL_SECONDS = 0.005
_LONGEST_SET_UP_SECONDS = 0.2  # in a later call, such as one that is compared with float64


@dataclass(frozen=True)
class Timing:
    """Microseconds per call. All but `device_us` are wall time, until the result is ready."""

    median_us: float
    p25_us: float
    p75_us: float
    p99_us: float
    samples: int
    device_us: float | None = None


def time_calls(
    calls: Sequence[Call],
    device: torch.device,
    seconds: float,
    on_progress: Callable[[float], None] | None = None,
) -> list[Timing]:
    """Time each call for about `seconds`, in turns, so that drift falls on all of them alike."""
    on_gpu = device.type == "cuda"
    # Waiting on the stream skips the device guard that torch.cuda.synchronize pays in Python.
    wait = torch.cuda.current_stream(device).synchronize if on_gpu else lambda: None
    walls: list[list[float]] = [[] for _ in calls]
    on_device: list[list[float]] = [[] for _ in calls]
    with torch.cuda.device(device) if on_gpu else nullcontext(), _collector_paused():
        costs = [_warm_up(call, wait, seconds / 10) for call in calls]
        totals = [max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, int(seconds / cost))) for cost in costs]
        for round_number in range(_ROUNDS):
            # No call always follows the same other one, even if it runs in every second round.
            direction = -1 if round_number.bit_count() % 2 else 1
            for index in range(len(calls))[::direction]:
                call = calls[index]
                count = totals[index] * (round_number + 1) // _ROUNDS - len(walls[index])
                if count == 0:
                    continue  # a long call sits out some rounds
                if costs[index] < _SHORT_CALL_SECONDS:
                    _wall_seconds(call, wait)
                walls[index] += [_wall_seconds(call, wait) for _ in range(count)]
                if on_gpu:
                    on_device[index].append(_device_seconds(call, math.ceil(count / 4)))
            if on_progress:
                on_progress((round_number + 1) / _ROUNDS)
    return [summarise(wall, events) for wall, events in zip(walls, on_device, strict=True)]


def summarise(wall_seconds: Sequence[float], device_seconds: Sequence[float] = ()) -> Timing:
    ordered = sorted(wall_seconds)

    def percentile(percent: int) -> float:
        # By nearest rank: a time that some call really took, and the slowest of under 100 calls.
        return _microseconds(ordered[math.ceil(len(ordered) * percent / 100) - 1])

    return Timing(
        median_us=_microseconds(statistics.median(ordered)),
        p25_us=percentile(25),
        p75_us=percentile(75),
        p99_us=percentile(99),
        samples=len(ordered),
        device_us=_microseconds(statistics.median(device_seconds)) if device_seconds else None,
    )


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


def _warm_up(call: Call, wait: Call, seconds: float) -> float:
    """Run until set-up is paid for, and return the seconds that a call then takes."""
    _wall_seconds(call, wait)  # may compile, so it says nothing about the rest
    costs = [_wall_seconds(call, wait)]
    if _SHORT_CALL_SECONDS <= costs[0] < _LONGEST_SET_UP_SECONDS:
        costs = [min(costs[0], _wall_seconds(call, wait))]
    if costs[0] < _SHORT_CALL_SECONDS:
        count = max(_WARM_UP_CALLS, min(_MOST_SAMPLES, int(seconds / costs[0])))
        costs = [_wall_seconds(call, wait) for _ in range(count)]
    return statistics.median(costs)


def _wall_seconds(call: Call, wait: Call) -> float:
    start = perf_counter()
    call()
    wait()
    return max(perf_counter() - start, 1e-9)  # a coarse clock can show no time at all


def _device_seconds(call: Call, count: int) -> float:
    """Calls back to back between two events, apart from the wall samples that events would slow."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # keeps the device busy while the first timed call is being launched
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / count


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection's cost depends on the rest of the process, not on the call that meets it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
