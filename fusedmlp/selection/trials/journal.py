"""Finished measurements on disk, so that an interrupted run resumes.

A folder holds run.json (the data and settings, and the latencies) and one safetensors file for
each trial. A later format version may add fields. It never changes or drops one.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch

from fusedmlp.deployment.scaling import Weights
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, write_atomically
from fusedmlp.selection.scoring.costs import Cost
from fusedmlp.selection.trials.training import OUT_OF_MEMORY, Outcome, Trial
from fusedmlp.shapes.shape import Shape

FORMAT = "fusedmlp-trials"
FORMAT_VERSION = 1
_RUN = "run.json"
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
_AFRESH = "pass --overwrite to start afresh, or choose another --out"


class Journal:
    """With no folder it keeps nothing beyond this process.

    A run resumes only under the same `identity`. Latencies are kept only under the same `timing`.
    """

    def __init__(
        self,
        folder: Path | None = None,
        identity: Mapping[str, Any] | None = None,
        timing: str = "",
    ):
        self.folder = folder
        self.costs: dict[Shape, Cost] = {}
        self.resumed = 0
        self._identity = json.loads(json.dumps(identity or {}))  # as it will read back
        self._timing = timing

    def save_cost(self, shape: Shape, cost: Cost) -> None:
        self.costs[shape] = cost
        self._write_run()

    def save_trial(self, trial: Trial, outcome: Outcome) -> None:
        if self.folder is None or outcome.failure == OUT_OF_MEMORY:  # which may pass
            return
        finished = outcome.failure is None
        record = {
            "error": outcome.error if finished else None,
            "loss": outcome.loss if finished else None,
            "seconds": outcome.seconds,
            "failure": outcome.failure,
            "noise": outcome.noise,
        }
        weights, metadata = (
            outcome.weights or {},
            {"trial": _key(trial), "outcome": json.dumps(record)},
        )
        metadata["sha256"] = _checksum(trial, metadata["outcome"], weights)
        write_atomically(self.folder / _file_name(trial), safetensors.torch.save(weights, metadata))

    def load_trial(
        self, trial: Trial, score: Callable[[Shape, Weights], Outcome] | None = None
    ) -> Outcome | None:
        """None also for a damaged file, since the trial can simply run again.

        Weights without a checksum, as release 0.1.0 saved them, must `score` what is on record.
        """
        if self.folder is None:
            return None
        path = self.folder / _file_name(trial)
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
            weights = safetensors.torch.load(path.read_bytes())
            outcome = _outcome(json.loads(metadata["outcome"]), weights)
            whole = metadata.get("sha256") == _checksum(trial, metadata["outcome"], weights)
            if "sha256" not in metadata:
                whole = not weights
                if weights and score is not None:
                    again = score(trial.shape, weights)
                    whole = math.isclose(again.loss, outcome.loss, rel_tol=1e-6)
                    outcome = replace(outcome, noise=again.noise)
        except (OSError, safetensors.SafetensorError, *_MALFORMED, RuntimeError):
            return None
        if not whole or outcome.failure == OUT_OF_MEMORY:
            return None
        self.resumed += 1
        return outcome

    def clear(self) -> None:
        """Remove this journal's own files, and no others."""
        self.costs = {}
        if self.folder is not None:
            for path in [*self._trial_files(), *self.folder.glob(".trial-*.tmp")]:
                path.unlink()
            (self.folder / _RUN).unlink(missing_ok=True)

    def clear_unless_trained(self) -> None:
        """Latencies alone are cheap, and must not make a run with other limits refuse."""
        if not self._trial_files():
            self.clear()

    def resume(self, *, overwrite: bool) -> None:
        try:
            self.costs = self._read_run()
        except InputError:
            if not overwrite:
                raise
            self.clear()
        self._write_run()

    def _trial_files(self) -> list[Path]:
        return [] if self.folder is None else list(self.folder.glob("trial-*.safetensors"))

    def _write_run(self) -> None:
        if self.folder is not None:
            costs = [{"sizes": shape.sizes, **asdict(cost)} for shape, cost in self.costs.items()]
            head = {"format": FORMAT, "format_version": FORMAT_VERSION}
            document = {**head, "identity": self._identity, "timing": self._timing, "costs": costs}
            write_atomically(self.folder / _RUN, json.dumps(document, indent=1).encode())

    def _read_run(self) -> dict[Shape, Cost]:
        assert self.folder is not None
        path = self.folder / _RUN
        if not path.exists() and not self._trial_files():
            return {}
        try:
            document = json.loads(path.read_bytes())
            newer = document["format"] != FORMAT or document["format_version"] > FORMAT_VERSION
            # A setting that an earlier release did not have is not a change.
            changed = [k for k, v in document["identity"].items() if self._identity.get(k) != v]
            costs = {Shape(row["sizes"]): _cost(row) for row in document["costs"]}
        except (OSError, *_MALFORMED):
            raise InputError(f"cannot resume: {path} is missing or damaged; {_AFRESH}") from None
        if newer:
            raise InputError(f"{path} is from a newer release; upgrade fusedmlp, or {_AFRESH}")
        if changed:
            raise InputError(
                f"{self.folder} holds an unfinished run, but its {', '.join(changed)} changed; "
                f"repeat the first command to resume, {_AFRESH}"
            )
        if document.get("timing", "") != self._timing:
            return {}
        return {shape: cost for shape, cost in costs.items() if cost.failure is None}


@contextmanager
def open_journal(
    folder: Path, identity: Mapping[str, Any], *, overwrite: bool, timing: str = ""
) -> Iterator[Journal]:
    prepare_folder(folder)
    lock = filelock.FileLock(folder / "lock")  # the system frees it when a process is killed
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another run is using {folder}; choose another --out") from None
    try:
        journal = Journal(folder, identity, timing)
        journal.resume(overwrite=overwrite)
        try:
            yield journal
        except InputError:
            journal.clear_unless_trained()
            raise
    finally:
        with suppress(OSError):  # while it is held, so that it cannot be another run's
            (folder / "lock").unlink()
        lock.release()
        with suppress(OSError):  # unless it holds an unfinished run
            folder.rmdir()


def _cost(row: Mapping[str, Any]) -> Cost:
    if row["failure"] is not None or row["median_us"] is None:
        return Cost(failure="to be measured again")
    times = float(row["median_us"]), float(row["p99_us"])
    if not all(0 < time < math.inf for time in times):
        raise ValueError("not a latency")
    return Cost(*times, int(row["memory_bytes"]), row["path"])


def _outcome(record: Mapping[str, Any], weights: Weights) -> Outcome:
    seconds, noise = float(record["seconds"]), float(record.get("noise", 0))
    if record["failure"] is not None:
        return Outcome(math.inf, math.inf, seconds, failure=str(record["failure"]))
    return Outcome(
        float(record["error"]), float(record["loss"]), seconds, weights or None, None, noise
    )


def _checksum(trial: Trial, outcome: str, weights: Weights) -> str:
    digest = hashlib.sha256(f"{_key(trial)}{outcome}".encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def _key(trial: Trial) -> str:
    return json.dumps([trial.shape.sizes, trial.learning_rate, trial.steps, trial.seed])


def _file_name(trial: Trial) -> str:
    return f"trial-{hashlib.sha256(_key(trial).encode()).hexdigest()[:20]}.safetensors"
