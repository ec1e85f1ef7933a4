"""Which program may run a call on a device.

The configurations on offer are put in order, and the first that is admitted runs. A race only
changes the order. During a CUDA graph capture, only what is loaded already is admitted.
"""

import bisect
import math
import threading
import time
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from fusedmlp.errors import Refusal
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.planning import higher_order_tilings
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.tilings import Configuration, candidates, last_resort
from fusedmlp.trust import admission, isolation, race, verdicts

if TYPE_CHECKING:
    from fusedmlp.kernels.program import Program

# Row counts up to each bound share a choice: bound by the host, by one wave of tiles, by a few
# waves, and by throughput. No measurement lies behind these yet.
ROW_BOUNDS = (0, 1024, 16384, 131072, 2**63)
_TORCH = "torch"  # as a winner; the others are the reprs of configurations

_lock = threading.RLock()  # one kernel is compiled and checked at a time


class Policy(NamedTuple):
    racing: bool = False  # whether a race may decide, which PyTorch can win
    pinned: Configuration | None = None


def row_class(rows: int) -> int:
    return bisect.bisect_left(ROW_BOUNDS, rows)


def contenders(call: Call, device: Device, rows: int) -> list[Configuration]:
    """Those that race, with the likeliest winner first."""
    if call.order:
        return higher_order_tilings.candidates(call, device)
    return candidates(call, device, few_rows=rows <= ROW_BOUNDS[1])


def offered(call: Call, device: Device, rows: int) -> list[Configuration]:
    """The likeliest winner first, and last the one for when all others are dropped."""
    last = (higher_order_tilings.last_resort if call.order else last_resort)(call)
    return list(dict.fromkeys([*contenders(call, device, rows), last]))


class Programs:
    """All that a process knows of one device's kernels. Get it from `programs_on`.

    Everything is kept by `Call.generic`, so a new value of an activation's constant adds nothing.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.obstacle: Refusal | None = None  # what keeps every kernel off the device
        self.tried: dict[tuple[Call, Configuration], Program | Refusal] = {}
        self._winners: dict[tuple[Call, int], str] = {}
        if obstacle := admission.obstacle(device):
            self._give_up(obstacle)

    def get(self, call: Call, rows: int, policy: Policy) -> "Program | Refusal":
        """May compile, check and race. What it returns during a capture must not be kept."""
        if refusal := self.obstacle or admission.dtype_obstacle(call.dtype, self.device):
            return refusal
        if policy.pinned and (policy.pinned.backward is not None) != call.training:
            return Refusal("the pinned configuration is for the other mode")
        order = [policy.pinned] if policy.pinned else offered(call, self.device, rows)
        capturing, winner = self.capturing(), None
        try:
            if self._races(policy):
                winner = self._known(call, rows) if capturing else self._winner(call, rows, order)
            if winner == _TORCH:
                return Refusal("PyTorch won the race")
            order.sort(key=lambda each: repr(each) != winner)
            if capturing and not policy.pinned:  # the warm-up may have had other rows
                order += [c for bound in ROW_BOUNDS[1:] for c in offered(call, self.device, bound)]
            found = self._first_loaded(call, order) if capturing else self._first(call, order)
        except torch.OutOfMemoryError:
            return Refusal("there was no memory left to check the kernel", lasting=False)
        return found if isinstance(found, Refusal) else found.for_call(call)

    def standing(self, program: "Program", rows: int) -> str:
        """Why a program that `get` gave may run, for people."""
        if self.device.kind == "absent":
            return f"is the first choice for {self.device.name} [{program.configuration}]"
        won = self._known(program.call, rows) == repr(program.configuration)
        return f"{'won the race' if won else 'passed its check'} [{program.configuration}]"

    def capturing(self) -> bool:
        if self.device.kind != "gpu":
            return False
        with torch.cuda.device(self.device.index):
            return torch.cuda.is_current_stream_capturing()

    def _first(self, call: Call, order: list[Configuration]) -> "Program | Refusal":
        for configuration in order:
            if not isinstance(found := self._admitted(call, configuration), Refusal):
                return found
        return self.obstacle or Refusal(f"no kernel configuration passed its check: {found}")

    def _first_loaded(self, call: Call, order: list[Configuration]) -> "Program | Refusal":
        for configuration in order:
            found = self.tried.get((call.generic, configuration))
            if found is not None and not isinstance(found, Refusal):
                return found
        return Refusal("no warm-up call came before this CUDA graph capture", lasting=False)

    def _admitted(self, call: Call, configuration: Configuration) -> "Program | Refusal":
        """It has the constants of the first call that asked for it."""
        key = call.generic, configuration
        with _lock:
            if key not in self.tried and not self.obstacle:
                try:
                    self.tried[key] = admission.admit(call, configuration, self.device)
                except admission.NoCompiler as error:
                    self._give_up(Refusal(str(error)))
            return self.obstacle or self.tried[key]

    def _give_up(self, obstacle: Refusal) -> None:
        self.obstacle = obstacle
        warnings.warn(f"fusedmlp takes PyTorch's path: {obstacle}", stacklevel=2)

    def _races(self, policy: Policy) -> bool:
        return (
            policy.racing
            and not policy.pinned
            and self.device.kind != "absent"
            and not torch.are_deterministic_algorithms_enabled()
            and race.budget_seconds() > 0
        )

    def _known(self, call: Call, rows: int) -> str | None:
        return self._winners.get((call.generic, row_class(rows)))

    def _winner(self, call: Call, rows: int, order: list[Configuration]) -> str | None:
        if winner := self._known(call, rows):
            return winner
        key = call.generic, row_class(rows)
        winner = verdicts.recall(self.device, ("race", *key))
        stands = winner == _TORCH or any(
            repr(each) == winner and not isinstance(self._admitted(call, each), Refusal)
            for each in order
        )
        if not stands:
            winner, fair = self._race(call, rows, order)
            if winner and fair:
                verdicts.remember(self.device, ("race", *key), winner)
        if winner:
            self._winners[key] = winner
        return winner

    def _race(self, call: Call, rows: int, order: list[Configuration]) -> tuple[str | None, bool]:
        """The winner, and whether all had the memory to take part."""
        deadline = time.monotonic() + race.budget_seconds()
        racing = contenders(call, self.device, rows)  # the last resort need not be one
        entrants: list[Program] = []
        for configuration in order:
            if entrants and (time.monotonic() > deadline or configuration not in racing):
                break
            if not isinstance(found := self._admitted(call, configuration), Refusal):
                entrants.append(found.for_call(call))
        # A step with derivatives also runs the programs of the orders below.
        below = [self.get(replace(call, order=k), rows, Policy(True)) for k in range(call.order)]
        lower = [each for each in below if not isinstance(each, Refusal)]
        if not entrants or any(isinstance(each, Refusal) and not each.lasting for each in below):
            return None, False
        if len(lower) < len(below):
            return _TORCH, True
        isolation.wait_for(self.device)
        try:
            seconds = isolation.isolated(
                self.device, lambda: race.latencies(rows, entrants, *lower)
            )
        except RuntimeError as error:
            if not isolation.is_lost(self.device):  # the entrants are sound, so the call can go on
                warnings.warn(f"fusedmlp could not time its kernels: {error}", stacklevel=2)
                return None, False
            if isinstance(error, race.EntrantFailed):
                raise admission.banned(call, error.configuration, self.device, error) from error
            raise
        names = [*(repr(entrant.configuration) for entrant in entrants), _TORCH]
        index = race.winner(seconds)
        return None if index is None else names[index], max(seconds) < math.inf


by_device: dict[Device, Programs] = {}


def programs_on(device: Device) -> Programs:
    return by_device.get(device) or by_device.setdefault(device, Programs(device))
