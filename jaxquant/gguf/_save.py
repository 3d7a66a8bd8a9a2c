"""`save`, which writes arrays and packed weights to a GGUF file."""

import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.files import as_path, write_atomically
from jaxquant._types.arguments import is_concrete
from jaxquant._weights.views.of_weights import decode
from jaxquant.gguf._encoding import encode
from jaxquant.gguf._header import MAX_AXES
from jaxquant.gguf._load import PLAIN_TYPES
from jaxquant.gguf._metadata import to_entry
from jaxquant.gguf._package import import_gguf
from jaxquant.ops.formats.mixed_stack import MixedStack
from jaxquant.ops.formats.packed import PackedWeights, check_packed, stack_of

_MAX_NAME = 63  # llama.cpp refuses a tensor whose name has more bytes.


def save(
    tensors: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes a GGUF file whose tensors have exactly the values of these.

    The file appears whole or not at all, and an existing one keeps its permissions.

    Args:
        tensors: Arrays and PackedWeights by name. A packed matrix must have the shape (out, in). It
            gets the smallest type that holds it, which for one from `load` or from a recipe such as
            `Recipe(weights="Q4_0")` is its own. Vectors of floats and all float64 become float32.
        path: The file.
        metadata: Strings, numbers and lists of them by key, as `load` gives them. Plain numbers get
            the types that llama.cpp expects, and NumPy's keep their own. Empty lists are left out.

    Warns:
        UserWarning: If only float32 holds some packed weights exactly.
    """
    target, gguf = as_path(path), import_gguf()
    writer = gguf.GGUFWriter(None, "")
    for key, value in _as_mapping("metadata", {} if metadata is None else metadata).items():
        if key == "general.alignment":
            writer.add_custom_alignment(_as_alignment(value))
        elif not key.startswith(("split.", "GGUF.")) and (entry := to_entry(key, value)):
            writer.add_key_value(key, *entry)
    decoded = []
    for name, tensor in _as_mapping("tensors", tensors).items():
        kind, data = _as_stored(name, tensor)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
        if isinstance(tensor, PackedWeights) and kind in PLAIN_TYPES:
            decoded.append(name)
    if decoded:
        warnings.warn(
            f"no quantized type of GGUF holds the values of {', '.join(map(repr, decoded))}, so "
            "they are written as float32. Recipe(weights='Q4_0'), 'Q4_1' and 'Q8_0' fit a matrix "
            "if its last axis, and each shard of that, is a multiple of 32.",
            stacklevel=2,
        )
    write_atomically(target, functools.partial(_write, writer))


def _write(writer: Any, path: Path) -> None:
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _as_mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict by name, got {type(value).__name__}")
    for key in value:
        if not (isinstance(key, str) and key):
            raise TypeError(f"the keys of {name} must be strings that are not empty, got {key!r}")
    return value


def _as_alignment(value: Any) -> int:
    if not (
        isinstance(value, int | np.integer) and 8 <= value <= 2**20 and int(value).bit_count() == 1
    ):
        raise ValueError(f"general.alignment must be a power of two from 8 to 2**20, got {value!r}")
    return int(value)


def _as_stored(name: str, tensor: Any) -> tuple[str, np.ndarray]:
    """Returns the name of a tensor's type in the file, and its numbers or rows of bytes."""
    if not all(map(is_concrete, jax.tree.leaves(tensor))):
        raise TypeError(f"tensors[{name!r}] must be concrete and on this host; save outside jit")
    if isinstance(tensor, PackedWeights):
        check_packed(f"tensors[{name!r}]", tensor)
        _check_limits(name, shape := (*stack_of(tensor), *tensor.shape))
        if found := encode(name, tensor):
            return found[0], found[1].reshape(*shape[:-1], -1)
        return "F32", np.asarray(decode(jax.device_get(tensor)._replace(float_dtype="float32")))
    if isinstance(tensor, MixedStack | Mapping):
        raise TypeError(
            f"tensors[{name!r}] must be a single tensor, got a {type(tensor).__name__}. Give each "
            "weight and each layer a name of its own; jaxquant.unstack_weights splits a stack."
        )
    is_array = hasattr(tensor, "__array__") or isinstance(tensor, list | tuple)
    array = np.asarray(tensor if is_array else None, order="C")
    if jnp.issubdtype(array.dtype, jnp.floating) and (array.ndim < 2 or array.itemsize > 4):
        array = array.astype(np.float32)  # llama.cpp takes gains and biases only in that type.
    kinds = [kind for kind, dtype in PLAIN_TYPES.items() if dtype == array.dtype]
    if not kinds:
        raise TypeError(
            f"tensors[{name!r}] must be PackedWeights, or an array of floats or of signed "
            f"integers, got {array.dtype if is_array else type(tensor).__name__}"
        )
    _check_limits(name, array.shape)
    return kinds[0], array


def _check_limits(name: str, shape: tuple[int, ...]) -> None:
    if len(name.encode()) > _MAX_NAME or not 1 <= len(shape) <= MAX_AXES:
        raise ValueError(
            f"a tensor's name must have at most {_MAX_NAME} bytes, and its shape 1 to {MAX_AXES} "
            f"axes, got {name!r} of shape {shape}"
        )
