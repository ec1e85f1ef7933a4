"""Finished measurements on disk, so that an interrupted run resumes.

A folder holds run.json (the data and settings, and the latencies) and one safetensors file for
each trial. A later format version may add fields. It never changes or drops one.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch

from fusedmlp import __version__
from fusedmlp.deployment.scaling import Weights
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, write_atomically
from fusedmlp.selection.scoring.costs import Cost
from fusedmlp.selection.trials.training import Outcome, Trial
from fusedmlp.shapes.shape import Shape

FORMAT = "fusedmlp-trials"
FORMAT_VERSION = 1
RUN_FILE = "run.json"
_RECORDED = ("error", "loss", "seconds", "failure", "noise")
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
_AS_READ = {"data", "inputs", "outputs"}  # of an identity: what depends on how a table is read
_SAME_LOSS = 1e-4  # the targets of `shrink` may differ by a module's rounding

Score = Callable[[Shape, Weights], Outcome]


class CannotResume(InputError):
    """The folder is as it was."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(
            f"{reason}; {remedy}pass --overwrite to start afresh, or choose another --out"
        )
        self.reason = reason


@dataclass
class Journal:
    """With no folder it keeps nothing beyond this process.

    A run resumes only under the same `identity`. Latencies are kept only under the same `timing`.
    Weights from another release must `score` what is on record, as it may scale inputs otherwise.
    """

    folder: Path | None = None
    identity: Mapping[str, Any] = field(default_factory=dict)
    timing: str = ""
    score: Score | None = None
    costs: dict[Shape, Cost] = field(default_factory=dict)
    resumed: int = 0
    refusal: str | None = None  # why an unfinished run was not resumed

    def save_cost(self, shape: Shape, cost: Cost) -> None:
        self.costs[shape] = cost
        self._write_run()

    def save_trial(self, trial: Trial, outcome: Outcome) -> None:
        if self.folder is None or not outcome.lasting:
            return
        record = {name: getattr(outcome, name) for name in _RECORDED}
        if outcome.failure is not None:  # JSON has no infinity
            record |= {"error": None, "loss": None}
        weights, key = outcome.weights or {}, _key(trial)
        metadata = {"trial": key, "outcome": json.dumps(record), "release": __version__}
        metadata["sha256"] = _checksum(metadata, weights)
        write_atomically(self.folder / _file_name(key), safetensors.torch.save(weights, metadata))

    def load_trial(self, trial: Trial) -> Outcome | None:
        if self.folder is None:
            return None
        outcome = self._read_trial(self.folder / _file_name(_key(trial)))
        self.resumed += outcome is not None
        return outcome

    def clear(self) -> None:
        """Remove this journal's own files, and no others."""
        self.costs = {}
        if self.folder is not None:
            for path in [*self.trial_files(), *self.folder.glob(".trial-*.tmp")]:
                path.unlink()
            (self.folder / RUN_FILE).unlink(missing_ok=True)

    def trial_files(self) -> list[Path]:
        return [] if self.folder is None else list(self.folder.glob("trial-*.safetensors"))

    @contextmanager
    def open(self, *, overwrite: bool) -> Iterator["Journal"]:
        """Take the folder for this run alone, and resume what it holds."""
        folder = self.folder
        assert folder is not None
        prepare_folder(folder)
        left_behind = (folder / "lock").exists()
        lock = filelock.FileLock(folder / "lock")  # the system frees it when a process is killed
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"another run is using {folder}; choose another --out") from None
        try:
            try:
                self._read_run(folder / RUN_FILE)
            except CannotResume as error:
                if not overwrite:
                    raise
                self.refusal = error.reason
                self.clear()
            self._write_run()
            try:
                yield self
            except InputError:
                # Latencies alone are cheap, and must not make a run with other limits refuse.
                if not self.trial_files():
                    self.clear()
                raise
        finally:
            with suppress(OSError):  # while it is held, so that it cannot be another run's
                if not (left_behind and (folder / RUN_FILE).exists()):
                    (folder / "lock").unlink()
            lock.release()
            with suppress(OSError):  # unless it holds an unfinished run
                folder.rmdir()

    def _read_trial(self, path: Path) -> Outcome | None:
        """None also for a damaged file, since the trial can simply run again."""
        with suppress(OSError, safetensors.SafetensorError, *_MALFORMED, RuntimeError):
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
            weights = safetensors.torch.load(path.read_bytes())
            outcome = _outcome(json.loads(metadata["outcome"]), weights)
            digest = _checksum(metadata, weights)  # the first release saved none
            misnamed = path.name != _file_name(metadata["trial"])
            if misnamed or metadata.get("sha256", digest) != digest:
                return None
            if self.score is None or metadata.get("release") == __version__:
                return outcome
            if weights:
                again = self.score(Shape(json.loads(metadata["trial"])[0]), weights)
                if math.isclose(again.loss, outcome.loss, rel_tol=_SAME_LOSS):
                    return replace(outcome, noise=again.noise)
        return None

    def _write_run(self) -> None:
        if self.folder is not None:
            costs = [{"sizes": shape.sizes, **asdict(cost)} for shape, cost in self.costs.items()]
            head = {"format": FORMAT, "format_version": FORMAT_VERSION, "release": __version__}
            document = {**head, "identity": self.identity, "timing": self.timing, "costs": costs}
            write_atomically(self.folder / RUN_FILE, json.dumps(document, indent=1).encode())

    def _read_run(self, path: Path) -> None:
        trials = self.trial_files()
        if not path.exists() and not trials:
            return
        try:
            document = json.loads(path.read_bytes())
            newer = document["format"] != FORMAT or document["format_version"] > FORMAT_VERSION
            changed = _changes(document, self.identity)
            costs = {Shape(row["sizes"]): _cost(row) for row in document["costs"]}
        except (OSError, *_MALFORMED):
            raise CannotResume(f"cannot resume: {path} is missing or damaged") from None
        if newer:
            raise CannotResume(f"{path} is from a newer release", "upgrade fusedmlp, or ")
        held, remedy = f"{self.folder} holds an unfinished run", "finish it with that release, or "
        shrinks = "original" in self.identity
        taught = ", or a module now gives the targets in its own dtype" if shrinks else ""
        if _may_be_read_otherwise(document, changed):
            raise CannotResume(
                f"{held} of an earlier release, with other inputs or another split than the data "
                "gives now. Unless the data changed, that is because identifiers, dates or "
                f"repeated rows are treated differently{taught}",
                remedy,
            )
        if changed:
            reason = f"{held}, but its {', '.join(changed)} changed"
            raise CannotResume(reason, "repeat the first command to resume, ")
        earlier = document.get("release") != __version__
        if earlier and trials and not any(map(self._read_trial, trials)):
            raise CannotResume(
                f"{held} of an earlier release, whose trials no longer score as recorded. Unless "
                "they are damaged, that is because flags and long tails are scaled "
                f"differently{taught}",
                remedy,
            )
        if document.get("timing", "") == self.timing:
            self.costs = {shape: cost for shape, cost in costs.items() if cost.failure is None}


def unfinished_runs(parent: Path, identity: Mapping[str, Any]) -> Iterator[Path]:
    """The folders that hold this run, or what an earlier release may have made of it."""
    for path in sorted(parent.glob(f"*/{RUN_FILE}")):
        with suppress(OSError, *_MALFORMED):
            document = json.loads(path.read_bytes())
            changed = _changes(document, identity)
            maybe = "outputs" not in changed and _may_be_read_otherwise(document, changed)
            if not changed or maybe:
                yield path.parent


def _changes(document: Mapping[str, Any], identity: Mapping[str, Any]) -> list[str]:
    """A setting that either release lacks is no change. Without a metric, it had the default."""
    earlier = {"metric": None, **document["identity"]}
    now = json.loads(json.dumps(identity))  # as it would read back
    return [name for name, value in earlier.items() if now.get(name, value) != value]


def _may_be_read_otherwise(document: Mapping[str, Any], changed: list[str]) -> bool:
    return document.get("release") != __version__ and "data" in changed and set(changed) <= _AS_READ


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
        return Outcome.failed(str(record["failure"]), seconds)
    error, loss = float(record["error"]), float(record["loss"])
    return Outcome(error, loss, seconds, weights or None, noise=noise)


def _checksum(metadata: Mapping[str, str], weights: Weights) -> str:
    digest = hashlib.sha256((metadata["trial"] + metadata["outcome"]).encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def _key(trial: Trial) -> str:
    return json.dumps([trial.shape.sizes, trial.learning_rate, trial.steps, trial.seed])


def _file_name(key: str) -> str:
    return f"trial-{hashlib.sha256(key.encode()).hexdigest()[:20]}.safetensors"
