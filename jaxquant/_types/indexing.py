"""Applies an index to a parameter that has the rank of the indexed array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.arguments import is_concrete
from jaxquant._types.qparams import Shape, without_blocks


def normalize_index(index: Any, shape: Shape) -> tuple[Any, ...]:
    """Returns `index` as a tuple with positions in place of masks, and checks concrete bounds."""
    entries: list[Any] = []
    for entry in index if isinstance(index, tuple) else (index,):
        if isinstance(entry, str):
            raise TypeError(
                f"a QArray takes the indices of an array, got {entry!r}; a Model with only one "
                "result returns it without its key"
            )
        entry = np.asarray(entry) if isinstance(entry, list) else entry
        if isinstance(entry, bool) or getattr(entry, "dtype", None) == np.bool_:
            if np.ndim(entry) == 0:
                raise TypeError(f"a mask must have at least one axis, got {entry!r}")
            entries += [_Mask(*part) for part in zip(jnp.nonzero(entry), entry.shape, strict=True)]
        else:
            entries.append(entry)
    for entry, axis in _with_axes(entries, len(shape)):
        if axis is None or isinstance(entry, slice):
            continue
        size = shape[axis]
        if isinstance(entry, _Mask):
            if entry.size != size:
                raise IndexError(f"a mask must have size {size} on axis {axis}, got {entry.size}")
        elif is_concrete(entry) and np.any(
            (np.asarray(entry) < -size) | (np.asarray(entry) >= size)
        ):
            raise IndexError(
                f"an index on axis {axis} must be from {-size} to {size - 1}, got {entry}"
            )
    return tuple(entry.positions if isinstance(entry, _Mask) else entry for entry in entries)


class _Mask:
    """One axis of a boolean mask: the positions that it selects, and its size."""

    def __init__(self, positions: jax.Array, size: int) -> None:
        self.positions, self.size = positions, size


def _with_axes(entries: Any, ndim: int) -> list[tuple[Any, int | None]]:
    """Each entry with the axis that it indexes, if it indexes one."""
    count = sum(entry is not None and entry is not ... for entry in entries)
    if count > ndim or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"an index must name at most {ndim} axes and one ellipsis, got {entries}")
    pairs, axis = [], 0
    for entry in entries:
        pairs.append((entry, None if entry is None or entry is ... else axis))
        axis += ndim - count if entry is ... else entry is not None
    return pairs


def index_parameter(parameter: jax.Array, shape: Shape, entries: tuple[Any, ...]) -> jax.Array:
    """Indexes a scale or zero point of an array of `shape`. Its shared axes keep the size 1."""
    parameter = without_blocks(jnp.asarray(parameter), shape)

    def for_parameter(entry: Any, axis: int | None) -> Any:
        if axis is None or parameter.shape[axis] != 1:
            return entry
        return slice(None) if isinstance(entry, slice) else np.zeros((1,) * np.ndim(entry), int)[()]

    return parameter[tuple(for_parameter(*pair) for pair in _with_axes(entries, len(shape)))]
