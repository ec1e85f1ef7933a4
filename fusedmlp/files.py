"""Paths as users type them, and writing so that a reader sees the old content or the new."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusedmlp.errors import InputError, framed


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` and `~name` expanded. As in a shell, a name that is no user's stays as it is."""
    return Path(os.path.expanduser(path))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file becomes an InputError that names it."""
    try:
        with framed(f"cannot read {path}: "):
            yield
    except OSError as error:
        problem = error.strerror or error
        raise InputError(f"cannot read {error.filename or path}: {problem}") from None


def write_atomically(path: Path, content: bytes) -> None:
    scratch = _hidden(path, f"{uuid.uuid4().hex}.tmp")
    try:
        with _naming(path):
            _write(scratch, content)
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_new(wanted: Path, content: bytes) -> Path:
    """Write under a name that no earlier run, or one beside this, is using."""
    path, attempt = wanted, 1
    while True:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
        attempt += 1
        path = wanted.with_stem(f"{wanted.stem}-{attempt}")
    try:
        write_atomically(path, content)
    except BaseException:
        path.unlink()
        raise
    return path


def write_together(folder: Path, files: Mapping[str, bytes | None]) -> None:
    """Replace all of these files, or none. One without content is removed.

    The last is the first to go and the last to arrive, so that it marks the set as whole. Nothing
    is touched until all are written, and the earlier ones are put back if a rename fails. After a
    kill in between, `whole_copy` finds them, and the next call puts them back first.
    """
    paths = [folder / name for name in files]
    new, old = ({path: _hidden(path, ending) for path in paths} for ending in ("new", "old"))
    for path in paths:
        if (found := whole_copy(path, paths[-1])) != path:
            found.replace(path)
        old[path].unlink(missing_ok=True)
        new[path].unlink(missing_ok=True)
    with ExitStack() as scratch, ExitStack() as undo:
        for path, content in zip(paths, files.values(), strict=True):
            with _naming(path):
                if path.is_dir():
                    raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
                if content is not None:
                    scratch.callback(new[path].unlink, missing_ok=True)
                    _write(new[path], content)
        for path in filter(os.path.lexists, reversed(paths)):
            with _naming(path):
                path.replace(old[path])
            undo.callback(old[path].replace, path)
        for path in (path for path in paths if new[path].exists()):
            with _naming(path):
                new[path].replace(path)
            undo.callback(path.unlink)
        undo.pop_all()
    for path in old.values():
        path.unlink(missing_ok=True)


def whole_copy(path: Path, last: Path) -> Path:
    """Where to read a file of a set that `write_together` may have been killed in replacing."""
    aside = _hidden(path, "old")
    return aside if not last.exists() and aside.exists() else path


def _hidden(path: Path, ending: str) -> Path:
    return path.parent / f".{path.name[:50]}.{ending}"


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The system's error names a scratch file, or for a full disk none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def prepare_folder(folder: Path) -> None:
    """Create an output folder and prove it writable, before work that would otherwise be lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise InputError(f"cannot write to the folder {folder}: it is a file") from None
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None


def prepare_file(path: Path, *, overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"cannot write the file {path}: it is a folder")
    if path.exists() and not path.is_file():  # a rename would put a file in a device's place
        raise InputError(f"cannot write to {path}: it is not a regular file")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists already; pass --overwrite to replace it")
    prepare_folder(path.parent)
