"""Writes windows into an array in place, which XLA does for only some dtypes and spellings."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._runtime.primitive import BatchAxes, Operation, tangent_of
from jaxquant.ops.formats.quantized_cache import QuantizedCache, decoded, encoded_like


def write_windows(array: Any, windows: Any, starts: jax.Array, clips: bool) -> Any:
    """Returns an array or a quantized cache with some windows replaced.

    Args:
        array: What is written into.
        windows: What is written, with a leading axis of windows and then the axes of `array`.
        starts: The int32 index of each window's first element, of shape (windows, array.ndim).
        clips: Whether a window that reaches outside is moved inside, instead of being dropped.
    """
    if not isinstance(array, QuantizedCache):
        return _operation(array, decoded(windows), starts, clips=clips)
    if windows.shape[-1] != array.width:  # Such windows change parts of blocks.
        return encoded_like(array, write_windows(decoded(array), windows, starts, clips))
    blocks = encoded_like(array, windows).blocks
    return array._replace(blocks=_operation(array.blocks, blocks, starts, clips=clips))


def _definition(array: jax.Array, windows: jax.Array, starts: jax.Array, *, clips: bool) -> Any:
    if clips and len(windows) == 1:
        return jax.lax.dynamic_update_slice(
            array, windows[0], list(starts[0]), allow_negative_indices=False
        )
    axes = tuple(range(array.ndim))
    numbers = jax.lax.ScatterDimensionNumbers(tuple(axis + 1 for axis in axes), (), axes)
    return jax.lax.scatter(array, starts, windows, numbers, mode="clip" if clips else "drop")


def _batch(operands: Sequence[jax.Array], axes: BatchAxes, *, clips: bool) -> jax.Array:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    array, windows, starts = (
        jax.lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    )
    count = size * windows.shape[1]
    examples = jax.lax.broadcasted_iota(np.int32, (*starts.shape[:2], 1), 0)
    starts = jnp.concatenate([examples, starts], -1).reshape(count, array.ndim)
    return _operation(array, windows.reshape(count, 1, *windows.shape[2:]), starts, clips=clips)


_operation = Operation(
    "write_windows",
    _definition,
    sketch=lambda array, *_, clips: (array.shape, array.dtype),
    in_place=True,
)
_operation.define_jvp(tangent_of(_definition))
_operation.define_batching(_batch)
