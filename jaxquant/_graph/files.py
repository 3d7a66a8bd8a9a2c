"""Writes a file whole or not at all."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The bytes of a file, or a function that writes them to a path.
Content = bytes | Callable[[Path], None]


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    return Path(path)


def write_atomically(path: Path, data: Content) -> None:
    """Writes `data` to a temporary file beside `path`, and then renames that file to `path`.

    An existing file keeps its permissions, and a link stays a link. Every OSError names `path`.
    """
    try:
        target = Path(os.path.realpath(path))
        _check_replaceable(target, path)
        _replace(target, data)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None


def _check_replaceable(target: Path, given: Path) -> None:
    """Refuses a folder, a special file or a read-only file, which a rename could replace."""
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not target.is_file():
        raise ValueError(f"path must name a regular file, got {str(given)!r}")
    # The superuser has access to every file, so the mode is checked too.
    if not (mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(
            errno.EACCES, "The file is read-only; make it writable, or choose another path"
        )


def _replace(target: Path, data: Content) -> None:
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            if target.is_file():
                shutil.copymode(target, temporary)  # This comes first, as the data may be private.
            if callable(data):
                data(temporary)
            else:
                stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):  # It was renamed, or could not be created.
            temporary.unlink()
