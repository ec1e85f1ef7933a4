"""Which configuration, if any, runs a chain: the first that is trusted, or the race's winner."""

import bisect
import time
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fusedmlp.dispatch.backend import State
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.configurations import Configuration, candidates, last_resort
from fusedmlp.kernels.devices import Device
from fusedmlp.trust import race, trust, verdicts
from fusedmlp.trust.isolation import isolated

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

# Row counts up to each bound share a choice: bound by the host, by one wave of tiles, by a few
# waves, and by throughput. No measurement lies behind these yet.
ROW_BOUNDS = (0, 1024, 16384, 131072, 2**63)
_TORCH = "torch"

winners: dict[tuple[Call, Device, int], str] = {}


@dataclass(frozen=True)
class Choice:
    program: "Program | None"
    reason: str
    lasting: bool = True  # whether the same call will get the same answer


def row_class(rows: int) -> int:
    return bisect.bisect_left(ROW_BOUNDS, rows)


def offered(call: Call, device: Device, rows: int) -> list[Configuration]:
    """The likeliest winner first, and last the one for when all others are dropped."""
    first = candidates(call, device, few_rows=rows <= ROW_BOUNDS[1])
    return list(dict.fromkeys([*first, last_resort(call)]))


def choose(call: Call, device: Device, rows: int, state: State) -> Choice:
    if obstacle := trust.dtype_obstacle(call.dtype, device):
        return Choice(None, obstacle, lasting=False)
    configurations = offered(call, device, rows)
    if state.pinned:
        if (state.pinned.backward is not None) != call.training:
            return Choice(None, "the pinned configuration is for the other mode")
        configurations = [state.pinned]
    racing = (
        state.name == "auto"
        and state.racing
        and not state.pinned
        and device.kind != "absent"
        and not torch.are_deterministic_algorithms_enabled()
        and race.budget_seconds() > 0
    )
    key = (call, device, row_class(rows))
    if trust.capturing(device):
        return _under_capture(call, device, configurations, winners.get(key) if racing else None)
    try:
        if racing and (choice := _winner(key, rows, configurations)):
            return choice
        return _first_trusted(call, device, configurations)
    except torch.OutOfMemoryError:
        return Choice(None, "there was no memory left to check the kernel", lasting=False)


def _first_trusted(call: Call, device: Device, configurations: list[Configuration]) -> Choice:
    reasons = []
    for configuration in configurations:
        if not isinstance(program := trust.trusted(call, configuration, device), str):
            return Choice(program, f"passed its check [{configuration}]")
        reasons.append(program)
    return Choice(None, f"no kernel configuration passed its check: {reasons[-1]}")


def _under_capture(
    call: Call, device: Device, configurations: list[Configuration], winner: str | None
) -> Choice:
    """Nothing may load, synchronise or be timed now, so only what is ready can run."""
    if winner == _TORCH:
        return Choice(None, "PyTorch won the race", lasting=False)
    for configuration in sorted(configurations, key=lambda each: repr(each) != winner):
        program = trust.programs.get((call, configuration, device), "unknown")
        if not isinstance(program, str):
            return Choice(program, f"was ready before the capture [{configuration}]", lasting=False)
    return Choice(None, "no warm-up call came before this CUDA graph capture", lasting=False)


def _winner(
    key: tuple[Call, Device, int], rows: int, configurations: list[Configuration]
) -> Choice | None:
    call, device, rows_like = key
    question = ("race", call, rows_like)
    winner = winners.get(key) or verdicts.recall(device, question)
    if not (choice := _as_choice(winner, call, device, configurations)):
        if not (winner := _race(call, device, rows, configurations)):
            return None
        verdicts.remember(device, question, winner)
        choice = _as_choice(winner, call, device, configurations)
    winners[key] = str(winner)
    return choice


def _as_choice(
    winner: str | None, call: Call, device: Device, configurations: list[Configuration]
) -> Choice | None:
    if winner == _TORCH:
        return Choice(None, "PyTorch won the race")
    for configuration in configurations:
        if repr(configuration) == winner:
            program = trust.trusted(call, configuration, device)
            return (
                None
                if isinstance(program, str)
                else Choice(program, f"won the race [{configuration}]")
            )
    return None


def _race(call: Call, device: Device, rows: int, configurations: list[Configuration]) -> str | None:
    deadline = time.monotonic() + race.budget_seconds()
    entrants: list[Program] = []
    contenders = candidates(call, device, few_rows=False)  # the last resort need not be one
    for configuration in configurations:
        if entrants and (time.monotonic() > deadline or configuration not in contenders):
            break
        if not isinstance(program := trust.trusted(call, configuration, device), str):
            entrants.append(program)
    if not entrants:
        return None
    try:
        *ours, theirs = isolated(
            device, lambda: race.seconds_per_call(call, device, rows, entrants)
        )
    except RuntimeError as error:  # the entrants have passed their check, so the call can go on
        warnings.warn(f"fusedmlp could not time its kernels: {error}", stacklevel=2)
        return None
    if min(*ours, theirs) == float("inf"):
        return None
    return repr(entrants[ours.index(min(ours))].configuration) if min(ours) < theirs else _TORCH
