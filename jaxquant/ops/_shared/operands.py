"""Checks and layouts that the operators share."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import check_params, check_qarray
from jaxquant._types.arguments import as_axis
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape, lay_out, without_blocks


def check_bytes(name: str, q: QArray) -> None:
    check_qarray(name, q)
    if q.qtype.bits > 8:
        raise TypeError(f"{name} must have codes of at most 8 bits, got {q.qtype}")


def require_shared(name: str, q: QArray, axes: Iterable[int], granularity: str) -> None:
    """Checks that the scale and zero point of `q` do not vary along any of `axes`."""
    for axis in axes:
        for field in ("scale", "zero_point"):
            if getattr(q, field).shape[axis] != 1:
                raise ValueError(
                    f"{name} must be quantized {granularity}, but its {field} varies along axis "
                    f"{axis % q.ndim} of shape {q.shape}"
                )


def operands_of(q: QArray) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the codes of `q`, and its scale and zero point laid out to broadcast to them."""
    return q.values, without_blocks(q.scale, q.shape), without_blocks(q.zero_point, q.shape)


def target_operands(to: QParams, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Returns the scale and float zero point of `to`, laid out for a result of `shape`."""
    scale, zero_point = lay_out(to, shape)
    return without_blocks(scale, shape), without_blocks(zero_point, shape)


def check_optional(to: QParams | None) -> None:
    if to is not None:
        check_params("to", to)


def result_operands(q: QArray, to: QParams | None, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Returns the `target_operands` of `to`, or else those of `q`, whose rank the result has."""
    if to is not None:
        return target_operands(to, shape)
    _, scale, zero_point = operands_of(q)
    return scale, zero_point.astype(np.float32)


def as_result(codes: jax.Array, q: QArray, to: QParams | None) -> QArray:
    """Returns `codes` as a QArray with the parameters `to`, or by default with those of `q`."""
    return q._replace(values=codes) if to is None else QArray(codes, to)


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Returns sorted axes, given one axis, several, or None for all."""
    items = range(ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted(as_axis("axis", item, ndim) for item in items)
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis must name each axis once, got {axis}")
    return tuple(axes)


def to_rank(array: Any, rank: int) -> jax.Array:
    """Adds leading axes of size 1 until `array` has `rank` axes."""
    return jnp.expand_dims(array, range(rank - array.ndim))
