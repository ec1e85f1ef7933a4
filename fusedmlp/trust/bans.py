"""Kernels that have cost a process its life or its GPU, and that no later one may try.

A ban is of a kernel's recipe. So it holds for every configuration that shares the kernel, and is
known before the compiler, which may be what failed, is started.
"""

import atexit
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Self

from fusedmlp.kernels.planning.devices import Device
from fusedmlp.trust import verdicts

if TYPE_CHECKING:
    from fusedmlp.kernels.launch import Launch

# Twelve times the slowest compile that was measured. Whoever interrupts after it has met a hang.
_PATIENCE_SECONDS = 120
_READING_SECONDS = 0.25  # for which another reader may hold a note's lock


def reason_against(launches: Iterable["Launch"], device: Device) -> str | None:
    """Why one of these kernels is banned, if one is."""
    for launch in launches:
        for question in (("ban", launch.recipe), ("begun", launch.recipe)):
            reason = verdicts.recall(device, question)
            if reason and question[0] == "begun":
                # The system frees the lock when its holder dies.
                with verdicts.locked(device, question, _READING_SECONDS) as ended:
                    reason = verdicts.recall(device, question) if ended else None
            if reason:
                path = verdicts.path_of(device, question)
                return f"its {launch.name} {reason}. To try it again, delete {path}"
    return None


def ban(launches: Iterable["Launch"], device: Device, reason: str) -> bool:
    """Whether that could be remembered."""
    return all(verdicts.remember(device, ("ban", each.recipe), reason) for each in launches)


class Watch:
    """Notes on disk what has begun, so that the next start knows if it never ended.

    Enter it in the thread that waits for the work, since Ctrl-C arrives there. Leaving it, or an
    orderly exit of the program, withdraws the notes.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._lock, self._over = device, threading.Lock(), False
        self._began: dict[object, float] = {}  # by question

    def __enter__(self) -> Self:
        atexit.register(self.__exit__)
        return self

    def __exit__(self, *error: object) -> None:
        atexit.unregister(self.__exit__)
        with self._lock:
            self._over = True
            for question, began in self._began.items():
                if time.monotonic() - began < _PATIENCE_SECONDS:
                    verdicts.forget(self._device, question)

    @contextmanager
    def noting(self, doing: str, *launches: "Launch") -> Iterator[None]:
        """For any thread. A kernel that another process has noted is left to that one."""
        with ExitStack() as stack:
            for question in (("begun", launch.recipe) for launch in launches):
                with self._lock:
                    if self._over or not stack.enter_context(
                        verdicts.locked(self._device, question, 0)
                    ):
                        continue
                    self._began[question] = time.monotonic()
                    stack.callback(self._end, question)
                    note = f"was being {doing} when an earlier process hung or died"
                    verdicts.remember(self._device, question, note)
            yield

    def _end(self, question: object) -> None:
        with self._lock:
            del self._began[question]
            verdicts.forget(self._device, question)
