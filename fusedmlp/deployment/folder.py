"""The files of a saved result. A later format version may add fields; it never drops one."""

import hashlib
import json
from pathlib import Path

from fusedmlp.errors import InputError
from fusedmlp.files import prepare_file, whole_copy

FORMAT = "fusedmlp-select"
FORMAT_VERSION = 1
REPORT_FILE = "report.json"
MODEL_FILE = "model.safetensors"
SCALING_FILE = "scaling.json"
ENCODING_FILE = "encoding.json"
RESULT_FILES = (REPORT_FILE, MODEL_FILE, ENCODING_FILE, SCALING_FILE)
PLOT_FILE = "error-against-latency.png"
TRIALS_FOLDER = "trials"


def checksum(name: str, content: bytes) -> str:
    """Of JSON, whatever its line ends, which git may change."""
    if name.endswith(".json"):
        content = json.dumps(json.loads(content)).encode()
    return hashlib.sha256(content).hexdigest()


def part(folder: Path, name: str) -> Path:
    """The earlier result's file, if a run was killed while it replaced that result."""
    return whole_copy(folder / name, folder / REPORT_FILE)


def holds_result(folder: Path) -> bool:
    report = part(folder, REPORT_FILE)
    return report.is_file() and f'"{FORMAT}"'.encode() in report.read_bytes()


def prepare_output(path: Path, source: Path, *, overwrite: bool) -> None:
    """Refuse a part of any saved result, and what a link in the `source` result leads to."""
    parts, real = (*RESULT_FILES, PLOT_FILE), path.resolve()
    if real in [(source / name).resolve() for name in parts] or any(
        (one.name.lower() in parts and holds_result(one.parent))
        or (one.parent.name == TRIALS_FOLDER and (one.parent / "run.json").exists())
        for one in (path, real)
    ):
        raise InputError(f"--out {path} is a part of a saved result; choose another")
    prepare_file(path, overwrite=overwrite)
