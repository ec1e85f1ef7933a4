"""Paths as users type them, and writing so that a reader sees the old content or the new."""

import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from fusedmlp.errors import InputError


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` and `~name` expanded. As in a shell, a name that is no user's stays as it is."""
    return Path(os.path.expanduser(path))


def write_atomically(path: Path, content: bytes) -> None:
    scratch = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:  # which names the scratch file, or for a full disk none
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def prepare_folder(folder: Path) -> None:
    """Create an output folder and prove it writable, before work that would otherwise be lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise InputError(f"cannot write to the folder {folder}: it is a file") from None
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None
