"""Writing a file whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    return Path(path)


def write_atomically(path: Path, data: bytes) -> None:
    """An existing file keeps its permissions, and a link stays a link."""
    target = path.resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"path must name a regular file, got {str(path)!r}")
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            if target.is_file():
                shutil.copymode(target, temporary)  # first, since the data may be private
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
