"""Where trials run: in this process, or on Ray's workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusedmlp.compat import uses_tf32
from fusedmlp.errors import InputError
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.trials.cluster import connect
from fusedmlp.selection.trials.training import Outcome, Trainer, Trial

# Starts no trial after the first deadline, and abandons those under way at the second.
Runner = Callable[[Sequence[Trial], Deadline, Deadline], Iterator[tuple[Trial, Outcome]]]

_POLL_SECONDS = 1.0  # Ctrl-C is noticed between waits
_RETRIES = 3  # after a node is lost


@contextmanager
def open_runner(trainer: Trainer, address: str | None) -> Iterator[Runner]:
    if address is None:
        yield partial(_in_process, trainer)
        return
    with connect(address) as ray, closing(_Pool(ray, trainer)) as pool:
        yield pool.run


def _in_process(
    trainer: Trainer, trials: Sequence[Trial], last_start: Deadline, deadline: Deadline
) -> Iterator[tuple[Trial, Outcome]]:
    for trial in trials:
        outcome = None if last_start.passed else trainer.train(trial, deadline)
        if outcome is None:
            return
        yield trial, outcome


class _Worker:
    """An actor, since a process stays on the first GPU that it uses, whatever a task is given."""

    def __init__(self, trainer: Trainer, tf32: bool) -> None:
        if trainer.device.type == "cuda":
            torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"  # the driver's
        # Ray shows an actor only the GPU that it was given, whatever index the driver uses.
        self._trainer = replace(trainer, device=torch.device(trainer.device.type))

    def train(self, trial: Trial | None) -> Outcome | None:
        """Without a trial, the answer says only that this worker has started."""
        return None if trial is None else self._trainer.train(trial, Deadline())


class _Pool:
    """One worker to a GPU, or to a core, for the whole run."""

    def __init__(self, ray: Any, trainer: Trainer) -> None:
        on_gpu = trainer.device.type == "cuda"
        if on_gpu and not ray.cluster_resources().get("GPU"):
            raise InputError("the Ray cluster has no GPU; pass --device cpu, or use one that has")
        actor = ray.remote(
            num_cpus=1, num_gpus=int(on_gpu), max_restarts=_RETRIES, max_task_retries=_RETRIES
        )(_Worker)
        self._start = partial(actor.remote, ray.put(trainer), uses_tf32(trainer.device))
        self._ray, self._resource = ray, "GPU" if on_gpu else "CPU"
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Trial | None]] = {}

    def run(
        self, trials: Sequence[Trial], last_start: Deadline, deadline: Deadline
    ) -> Iterator[tuple[Trial, Outcome]]:
        ray, waiting = self._ray, list(reversed(trials))
        try:
            while not deadline.passed:
                waiting = [] if last_start.passed else waiting
                while waiting and self._idle:
                    self._give(self._idle.pop(), waiting.pop())
                running = sum(trial is not None for _, trial in self._busy.values())
                if not running and not waiting:
                    return
                # One more than there are places lets a cluster grow. It gets no trial until it has.
                places = int(ray.cluster_resources().get(self._resource, 0)) + 1
                while waiting and len(self._busy) < min(places, running + len(waiting)):
                    self._give(self._start(), None)
                done, _ = ray.wait(list(self._busy), timeout=min(deadline.left, _POLL_SECONDS))
                for reference in done:
                    outcome = ray.get(reference)
                    worker, trial = self._busy.pop(reference)
                    self._idle.append(worker)
                    if trial is not None:
                        yield trial, outcome
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(
                f"a Ray worker failed ({cause}); each node needs this version of fusedmlp and torch"
            ) from error

    def close(self) -> None:
        # After Ctrl-C this can run once Ray is gone, and any call would start a new instance.
        if self._ray.is_initialized():
            for worker in [*self._idle, *(worker for worker, _ in self._busy.values())]:
                self._ray.kill(worker)

    def _give(self, worker: Any, trial: Trial | None) -> None:
        self._busy[worker.train.remote(trial)] = worker, trial
