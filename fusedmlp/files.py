"""Writing files so that a reader sees the old content or the new, never a part."""

import os
import tempfile
import uuid
from pathlib import Path

from fusedmlp.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def prepare_folder(folder: Path) -> None:
    """Create an output folder and prove it writable, before work that would otherwise be lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise InputError(f"cannot write to the folder {folder}: it is a file") from None
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None
