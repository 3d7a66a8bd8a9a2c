"""Converts a tree to and from JSON and named arrays, in the format of docs/storage.md."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.float_function import UnexportedFunction
from jaxquant._graph.names import unused_name
from jaxquant._types.arguments import is_concrete
from jaxquant._types.stored import is_stored, rebuild

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict}
_CONTAINER_NAMES: dict[type, str] = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}


def describe(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """Returns `value` as JSON data, and adds its arrays to `arrays`, each under its path."""

    def inner(key: Any, item: Any) -> Any:
        return describe(item, f"{path}/{key}", arrays)

    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _describe_array(value, path, arrays)
    if isinstance(value, bytes):
        return {
            "type": "bytes",
            "data": _describe_array(np.frombuffer(value, np.uint8), path, arrays),
        }
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if is_stored(value):
        fields = {name: inner(name, item) for name, item in value._to_fields().items()}
        return {"type": type(value).__name__, "fields": fields}
    if (name := _CONTAINER_NAMES.get(type(value))) in _SEQUENCES:
        return {"type": name, "items": [inner(*pair) for pair in enumerate(value)]}
    if name in _MAPPINGS:
        return {"type": name, "items": [[inner(k, k), inner(k, v)] for k, v in value.items()]}
    if isinstance(value, UnexportedFunction):
        raise ValueError(value.refusal)
    raise TypeError(
        f"{path} must be a plain dict, list or tuple, an array, a number, a string, None or one of "
        f"jaxquant's types, got {type(value).__name__}"
    )


def _describe_array(array: Any, path: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if not is_concrete(array):
        raise TypeError(f"{path} must be concrete and on this host; save outside jit")
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _describe_array(jax.random.key_data(array), path, arrays)
        return {"type": "key", "generator": str(jax.random.key_impl(array)), "data": data}
    if np.ma.isMaskedArray(array) or not (
        array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)
    ):
        raise TypeError(
            f"{path} must be an array of numbers, got {type(array).__name__} of {array.dtype}"
        )
    dtype = jnp.dtype(array.dtype.name)  # in this machine's byte order
    values = np.asarray(array, dtype, order="C")
    name = unused_name(path.encode(errors="replace").decode(), arrays)
    # The reader of safetensors lacks bfloat16, int4 and the like, so those are stored as bytes.
    is_plain = dtype.kind in "biuf" and dtype.isbuiltin == 1 and dtype.itemsize <= 8
    arrays[name] = values if is_plain else values.reshape(-1).view(np.uint8)
    numpy_kind = "numpy" if isinstance(array, np.ndarray) else "numpy scalar"
    kind = "array" if isinstance(array, jax.Array) else numpy_kind
    return {"type": kind, "tensor": name, "dtype": dtype.name, "shape": list(values.shape)}


def restore(described: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Rebuilds the value that `describe` turned into this JSON data and these arrays."""
    if not isinstance(described, dict):
        return described

    def inner(item: Any) -> Any:
        return restore(item, arrays)

    name = described["type"]
    if name in _SEQUENCES:
        return _SEQUENCES[name](map(inner, described["items"]))
    if name in _MAPPINGS:
        return _MAPPINGS[name]((inner(key), inner(item)) for key, item in described["items"])
    if name == "float":
        return float(described["value"])
    if name == "bytes":
        return inner(described["data"]).tobytes()
    if name == "key":
        return jax.random.wrap_key_data(inner(described["data"]), impl=described["generator"])
    if "tensor" not in described:
        return rebuild(name, {key: inner(item) for key, item in described["fields"].items()})
    dtype = jnp.dtype(described["dtype"])
    array = arrays[described["tensor"]].view(dtype).reshape(described["shape"])
    # Without 64-bit mode JAX would round such an array, so it stays with NumPy.
    if name == "array" and jax.dtypes.canonicalize_dtype(dtype) == dtype:
        with jax.ensure_compile_time_eval():
            return jnp.asarray(array)
    return array[()] if name == "numpy scalar" else array
