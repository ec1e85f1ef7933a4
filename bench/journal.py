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
_FORMAT_VERSION = 2  # in version 1, each stage had a file of records under its own name
RECORDS, HOST_RECORDS = "records.json", "host.json"
SUMMARY, PLOT, LOG = "summary.md", "headline.png", "log.txt"
FILES = (RECORDS, HOST_RECORDS, SUMMARY, PLOT, LOG, _FILE)
KEPT_CHARACTERS = 20_000  # of a stage's output

UNFINISHED = "unfinished"  # the kind of failure that these three are
# Saved before a case starts. If the process dies, the next one tries again, and then moves on.
STARTED = f"{UNFINISHED}: the process ended during this case"
GIVEN_UP = f"{STARTED} twice"
HUNG = f"{UNFINISHED}: this case hung"  # it gets no second try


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


def source_digest(root: Path = ROOT) -> str:
    """Of every module, by name and content. fusedmlp/kernels is a link, and counts once."""
    packages = (root / name for name in ("kernels", "fusedmlp", "bench"))
    paths = {path.relative_to(root).as_posix() for each in packages for path in each.rglob("*.py")}
    digest = hashlib.sha256()
    for name in sorted(name for name in paths if not name.startswith("fusedmlp/kernels/")):
        digest.update(name.encode() + hashlib.sha256((root / name).read_bytes()).digest())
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
