"""Converts between GGUF's metadata and Python's values.

A number that has the type which llama.cpp expects is plain: uint32 or float32, and in a list int32
or float32. Any other is a NumPy scalar or array, which keeps its type.
"""

from typing import Any

import numpy as np

from jaxquant.gguf._package import import_gguf

_PLAIN_SCALARS, _PLAIN_LISTS = ("uint32", "float32", "bool"), ("int32", "float32", "bool")


def from_field(field: Any) -> Any:
    """Returns the Python or NumPy value of a field of metadata that the gguf package has read."""
    kind, content = field.types[0].name, field.parts[-1]
    if kind == "STRING":
        return as_text(content)
    if kind != "ARRAY":
        return content.item() if content.dtype.name in _PLAIN_SCALARS else content[0]
    if isinstance(content, list):
        return content
    return content.tolist() if content.dtype.name in _PLAIN_LISTS else content.copy()


def as_text(data: Any) -> str:
    """Decodes UTF-8, and keeps the invalid bytes that some vocabularies have in their tokens."""
    return str(data, "utf-8", "surrogateescape")


def to_entry(key: str, value: Any) -> tuple[Any, ...] | None:
    """Returns a value with its type and that of its items, or None for an empty list."""
    types = import_gguf().GGUFValueType
    if isinstance(value, str):
        return value.encode(errors="surrogateescape"), types.STRING
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        encoded = [item.encode(errors="surrogateescape") for item in value]
        return (encoded, types.ARRAY, types.STRING) if encoded else None
    items = value if isinstance(value, list | tuple) else [value]
    is_numeric = hasattr(value, "dtype") or all(np.isscalar(item) for item in items)
    array = np.asarray(value if is_numeric else None)
    if not hasattr(value, "dtype") and array.dtype.kind in "if":
        array = array.astype(_plain_type(array))
    if array.ndim > 1 or not hasattr(types, name := array.dtype.name.upper()):
        raise TypeError(
            f"metadata[{key!r}] must be a string, a number or a list of either, got {value!r:.80}"
        )
    if array.ndim == 0:
        return array.item(), types[name]
    return (array.tolist(), types.ARRAY, types[name]) if array.size else None


def _plain_type(array: np.ndarray) -> Any:
    if array.dtype.kind == "f":
        return np.float32
    choices = (np.int32, np.int64) if array.ndim else (np.uint32, np.int32, np.int64)
    return next(dtype for dtype in choices if np.array_equal(array.astype(dtype), array))
