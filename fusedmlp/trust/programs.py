"""Which program may run a call on a device.

The configurations on offer are put in order, and the first that is admitted runs. A race only
changes the order. During a CUDA graph capture, only what is loaded already is admitted,
and the order is by device time.
"""

import bisect
import math
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fusedmlp.errors import Refusal
from fusedmlp.kernels import compat
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.encodings import Task
from fusedmlp.kernels.planning import higher_order_tilings
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.higher_order_buffers import HIGHEST_ORDER
from fusedmlp.kernels.planning.tilings import Configuration, candidates, last_resort
from fusedmlp.trust import admission, bans, isolation, race, verdicts

if TYPE_CHECKING:
    from fusedmlp.kernels.encoder import Encoder
    from fusedmlp.kernels.program import Program

# Row counts up to each bound share a choice: bound by the host, by one wave of tiles, by a few
# waves, and by throughput. No measurement lies behind these yet.
ROW_BOUNDS = (0, 1024, 16384, 131072, 2**63)
_TORCH = "torch"  # as a winner; the others are the reprs of configurations
_COLD = Refusal("no warm-up call came before this CUDA graph capture", lasting=False)
_NO_MEMORY = Refusal("there was no memory left to check the kernel", lasting=False)

_lock = threading.RLock()  # one kernel is compiled and checked at a time
_as_if_capturing: set[int] = set()  # threads


class Policy(NamedTuple):
    racing: bool = False  # whether a race may decide, which PyTorch can win
    pinned: Configuration | None = None


class Winners(NamedTuple):
    usual: str
    replayed: str  # in a CUDA graph


@contextmanager
def as_in_a_capture() -> Iterator[None]:
    """This thread's calls take the path that they would take in a CUDA graph capture."""
    _as_if_capturing.add(threading.get_ident())
    try:
        yield
    finally:
        _as_if_capturing.discard(threading.get_ident())


def row_class(rows: int) -> int:
    return bisect.bisect_left(ROW_BOUNDS, rows)


def contenders(call: Call, device: Device, rows: int) -> list[Configuration]:
    """Those that race, with the likeliest winner first."""
    if call.order:
        found = higher_order_tilings.candidates(call, device)
    else:
        found = candidates(call, device, few_rows=rows <= ROW_BOUNDS[1])
    return [each for each in found if not (each.split_fp32 and call.full_range)]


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
        self._encoders: dict[Task, Encoder | Refusal] = {}
        self._winners: dict[tuple[Call, int], Winners] = {}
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
            if self.races(policy):
                winner = self._replayed(call, rows) if capturing else self._usual(call, rows, order)
            if winner == _TORCH:
                return Refusal("PyTorch won the race")
            order.sort(key=lambda each: repr(each) != winner)
            if capturing and not policy.pinned:  # the warm-up may have had other rows
                order += [c for bound in ROW_BOUNDS[1:] for c in offered(call, self.device, bound)]
            found = self._first_loaded(call, order) if capturing else self._first(call, order)
        except torch.OutOfMemoryError:
            return _NO_MEMORY
        return found if isinstance(found, Refusal) else found.for_call(call)

    def encoder(self, task: Task) -> "Encoder | Refusal":
        """As `get`, for an encoding. It has one configuration, and no race."""
        if known := self.obstacle or self._encoders.get(task):
            return known
        if self.capturing():
            return _COLD
        try:
            return self._once(self._encoders, task, admission.admit_encoder, task)
        except torch.OutOfMemoryError:
            return _NO_MEMORY

    def standing(self, program: "Program", rows: int) -> str:
        """Why a program that `get` gave may run, for people."""
        if self.device.kind == "absent":
            return f"is the first choice for {self.device.name}"
        known = self._known(program.call, rows)
        if not known or repr(program.configuration) not in known:
            return "passed its check"
        in_graphs = ", but PyTorch is faster in a CUDA graph" if known.replayed == _TORCH else ""
        return f"won the race{in_graphs}"

    def capturing(self) -> bool:
        index = self.device.index
        if _as_if_capturing and threading.get_ident() in _as_if_capturing:
            return True
        # The default stream cannot be captured.
        if self.device.kind != "gpu" or (index >= 0 and not compat.current_stream(index)):
            return False
        with torch.cuda.device(index):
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
        return _COLD

    def _admitted(self, call: Call, configuration: Configuration) -> "Program | Refusal":
        """It has the constants of the first call that asked for it."""
        key = call.generic, configuration
        return self._once(self.tried, key, admission.admit, call, configuration)

    def _once(self, known: dict[Any, Any], key: object, admit: Any, *arguments: object) -> Any:
        with _lock:
            if key not in known and not self.obstacle:
                try:
                    known[key] = admit(*arguments, self.device)
                except admission.NoCompiler as error:
                    self._give_up(Refusal(str(error)))
            return self.obstacle or known[key]

    def _give_up(self, obstacle: Refusal) -> None:
        self.obstacle = obstacle
        warnings.warn(f"fusedmlp takes PyTorch's path: {obstacle}", stacklevel=2)

    def races(self, policy: Policy) -> bool:
        return (
            policy.racing
            and not policy.pinned
            and self.device.kind != "absent"
            and not torch.are_deterministic_algorithms_enabled()
            and race.budget_seconds() > 0
        )

    def _known(self, call: Call, rows: int) -> Winners | None:
        return self._winners.get((call.generic, row_class(rows)))

    def _replayed(self, call: Call, rows: int) -> str | None:
        """Where derivatives were taken, their race decides, since it timed the whole step."""
        if not (own := self._known(call, rows)):
            return None
        for order in range(HIGHEST_ORDER, call.order, -1):
            raced = replace(call, order=order)
            if higher := self._known(raced, rows) or self._known(raced.in_full_range(), rows):
                return _TORCH if higher.replayed == _TORCH else own.usual
        return own.replayed

    def _usual(self, call: Call, rows: int, order: list[Configuration]) -> str | None:
        """Also loads the winner for graphs, which a capture could not."""
        if winners := self._known(call, rows):
            return winners.usual

        def stands(winner: str) -> bool:
            return winner == _TORCH or any(
                repr(each) == winner and not isinstance(self._admitted(call, each), Refusal)
                for each in order
            )

        key = call.generic, row_class(rows)
        recalled = (verdicts.recall(self.device, ("race", *key)) or "").splitlines()
        if len(recalled) == len(Winners._fields) and all(map(stands, recalled)):
            winners = Winners(*recalled)
        else:
            winners, fair = self._race(call, rows, order)
            if not winners:
                return None
            if fair:
                verdicts.remember(self.device, ("race", *key), "\n".join(winners))
        if winners.replayed == _TORCH != winners.usual:
            isolation.start_cublas(self.device)
        self._winners[key] = winners
        return winners.usual

    def _race(
        self, call: Call, rows: int, order: list[Configuration]
    ) -> tuple[Winners | None, bool]:
        """The winners, and whether all had the memory to take part."""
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
            return Winners(_TORCH, _TORCH), True
        isolation.wait_for(self.device)
        try:
            with bans.Watch(self.device) as watch:
                times = isolation.isolated(
                    self.device,
                    lambda: race.times(
                        rows,
                        entrants,
                        *lower,
                        guard=lambda each: watch.noting(
                            "timed", *admission.suspects(each.launches)
                        ),
                    ),
                )
        except RuntimeError as error:
            if not isolation.is_lost(self.device):  # the entrants are sound, so the call can go on
                warnings.warn(f"fusedmlp could not time its kernels: {error}", stacklevel=2)
                return None, False
            if isinstance(error, race.EntrantFailed):
                raise admission.banned(error.program, error.error) from error
            raise
        configurations = [entrant.configuration for entrant in entrants]
        return _winners(call, configurations, times), max(times.latencies) < math.inf


def _winners(call: Call, entrants: list[Configuration], times: race.Times) -> Winners | None:
    if (usual := race.winner(times.latencies)) is None:
        return None
    names = [*map(repr, entrants), _TORCH]
    split = [*(each.split_fp32 or call.tf32 for each in entrants), False]
    # A capture can rely only on what ordinary calls have shown: that split products suit the
    # user's data, and which derivatives are taken.
    if names[usual] == _TORCH and call.input_gradient:
        return Winners(_TORCH, _TORCH)
    allowed = [
        math.inf if split[at] > split[usual] else us for at, us in enumerate(times.on_device)
    ]
    return Winners(names[usual], names[race.winner(allowed) or 0])


by_device: dict[Device, Programs] = {}


def programs_on(device: Device) -> Programs:
    return by_device.get(device) or by_device.setdefault(device, Programs(device))
