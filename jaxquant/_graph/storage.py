"""Saves and loads any tree of arrays and jaxquant's types, as one safetensors file."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxquant._graph.description import describe, restore
from jaxquant._graph.files import as_path, write_atomically

VERSION = 1  # raised whenever an older release would misread a new file
_DESCRIPTION, _CHECKSUM = "jaxquant", "sha256"
_MAX_DESCRIPTION = 2**26  # safetensors reads no header above 100 MB


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """Writes a file from which `load` gives the same tree, types included.

    The file appears whole or not at all, and an existing one keeps its permissions.

    Args:
        tree: Scales, a Model, or any nest of dicts, lists and tuples of arrays, numbers, strings,
            None and jaxquant's types.
        path: The file. By custom its name ends in ".safetensors".

    Raises:
        PermissionError: If the file exists and is read-only.
    """
    target, arrays = as_path(path), dict[str, np.ndarray]()
    try:
        description = json.dumps({"version": VERSION, "tree": describe(tree, "tree", arrays)})
    except RecursionError:
        raise ValueError("tree must not hold itself, nor be nested hundreds deep") from None
    if len(description) > _MAX_DESCRIPTION:
        raise ValueError(
            f"all of tree but its arrays must fit in 2**26 bytes, got {len(description)}; "
            "make arrays of its long lists"
        )
    metadata = {_DESCRIPTION: description, _CHECKSUM: _checksum(description, arrays)}
    write_atomically(target, safetensors.numpy.save(arrays, metadata))


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote. It needs no template, and unpickles nothing.

    Raises:
        ValueError: If the file is damaged, is not from `save`, or needs a newer release.
    """
    source = as_path(path)
    # It is opened here first, since the errors of safetensors for a missing file are vague.
    with source.open("rb") as stream:
        if stream.read(4) == b"GGUF":
            raise ValueError(f"cannot load {os.fspath(path)!r}: use jaxquant.gguf.load for GGUF")
    try:
        with safetensors.safe_open(source, "numpy") as file:
            return _read(file)
    except (safetensors.SafetensorError, json.JSONDecodeError, RecursionError) as error:
        problem = f"it is damaged, or is not from jaxquant.save ({error})"
    except (LookupError, TypeError, AttributeError) as error:
        problem = f"it is damaged, or needs a newer jaxquant ({error!r})"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"cannot load {os.fspath(path)!r}: {problem}")


def _read(file: Any) -> Any:
    metadata = file.metadata() or {}
    if _DESCRIPTION not in metadata:
        raise ValueError("it is a safetensors file, but is not from jaxquant.save, or is damaged")
    description = json.loads(metadata[_DESCRIPTION])
    if (version := description["version"]) != VERSION:
        raise ValueError(
            f"its format must have version {VERSION}, got {version!r}; a newer jaxquant may read it"
        )
    arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    if _checksum(metadata[_DESCRIPTION], arrays) != metadata.get(_CHECKSUM):
        raise ValueError("it is damaged: its checksum does not match")
    return restore(description["tree"], arrays)


def _checksum(description: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
