"""Where trials run: in this process, or on Ray's workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusedmlp.compat import uses_tf32
from fusedmlp.errors import InputError
from fusedmlp.selection.cluster import connect
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.training import Outcome, Trainer, Trial

# Starts no trial after the first deadline, and abandons those under way at the second.
Runner = Callable[[Sequence[Trial], Deadline, Deadline], Iterator[tuple[Trial, Outcome]]]

_POLL_SECONDS = 1.0  # Ctrl-C is noticed between waits


@contextmanager
def open_runner(trainer: Trainer, address: str | None) -> Iterator[Runner]:
    if address is None:
        yield partial(_in_process, trainer)
        return
    with connect(address) as ray:
        on_gpu = trainer.device.type == "cuda"
        if on_gpu and not ray.cluster_resources().get("GPU"):
            raise InputError("the Ray cluster has no GPU; pass --device cpu, or use one that has")
        # Ray would otherwise start a new process for each GPU task, and compile again.
        task = ray.remote(num_cpus=1, num_gpus=int(on_gpu), max_calls=0)(_on_worker)
        submit = partial(task.remote, ray.put(trainer), uses_tf32(trainer.device))
        yield partial(_on_ray, ray, submit, on_gpu)


def _in_process(
    trainer: Trainer, trials: Sequence[Trial], last_start: Deadline, deadline: Deadline
) -> Iterator[tuple[Trial, Outcome]]:
    for trial in trials:
        outcome = None if last_start.passed else trainer.train(trial, deadline)
        if outcome is None:
            return
        yield trial, outcome


def _on_worker(trainer: Trainer, tf32: bool, trial: Trial) -> Outcome | None:
    if trainer.device.type == "cuda":
        torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"  # as in the driver
    # Ray shows a task only the GPU that it was given, whatever index the driver uses.
    return replace(trainer, device=torch.device(trainer.device.type)).train(trial, Deadline())


def _on_ray(
    ray: Any,
    submit: Callable[[Trial], Any],
    on_gpu: bool,
    trials: Sequence[Trial],
    last_start: Deadline,
    deadline: Deadline,
) -> Iterator[tuple[Trial, Outcome]]:
    waiting = list(reversed(trials))
    running: dict[Any, Trial] = {}
    try:
        while not deadline.passed:
            # One more than there are places keeps them full, and lets a cluster grow.
            places = int(ray.cluster_resources().get("GPU" if on_gpu else "CPU", 0)) + 1
            while waiting and len(running) < places and not last_start.passed:
                trial = waiting.pop()
                running[submit(trial)] = trial
            if not running:
                return
            done, _ = ray.wait(list(running), timeout=min(deadline.left, _POLL_SECONDS))
            for reference in done:
                yield running.pop(reference), ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(
            f"a Ray worker failed ({cause}); each node needs this version of fusedmlp and torch"
        ) from error
    finally:
        # After Ctrl-C this can run once Ray is gone, and any call would start a new instance.
        for reference in running if ray.is_initialized() else ():
            ray.cancel(reference, force=True)
