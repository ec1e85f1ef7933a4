"""report.json: which code a report measured, and how each of its stages ended."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fusedmlp.errors import InputError
from fusedmlp.files import write_atomically

ROOT = Path(__file__).resolve().parents[1]
_FILE = "report.json"
_FORMAT = "fusedmlp-gpu-report"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
    status: str  # "passed", "failed", "unfinished" or "skipped"
    seconds: float = 0
    command: str = ""
    output: str = ""  # its end


@dataclass(frozen=True)
class Journal:
    machine: str  # hardware and versions
    source: str  # a digest of the code, which a commit does not give for an edited or copied tree
    rehearsal: bool
    stages: dict[str, Entry] = field(default_factory=dict)


def source_digest() -> str:
    digest = hashlib.sha256()
    for pattern in ("kernels/*.py", "fusedmlp/*.py", "fusedmlp/nn/*.py", "fusedmlp/latency/*.py"):
        for path in sorted(ROOT.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def has_journal(folder: Path) -> bool:
    return (folder / _FILE).exists()


def write_journal(folder: Path, journal: Journal) -> None:
    document = {"format": _FORMAT, "format_version": _FORMAT_VERSION, **asdict(journal)}
    write_atomically(folder / _FILE, (json.dumps(document, indent=1) + "\n").encode())


def read_journal(folder: Path) -> Journal:
    path = folder / _FILE
    try:
        document = json.loads(path.read_bytes())
        if document["format"] == _FORMAT and document["format_version"] <= _FORMAT_VERSION:
            stages = {name: Entry(**entry) for name, entry in document["stages"].items()}
            return Journal(document["machine"], document["source"], document["rehearsal"], stages)
        problem = "it has another format, or a later version of this one"
    except OSError as error:
        problem = str(error.strerror).lower()
    except (ValueError, KeyError, TypeError, AttributeError):
        problem = "it is damaged, or `make gpu-report` did not write it"
    raise InputError(f"cannot read {path}: {problem}")
