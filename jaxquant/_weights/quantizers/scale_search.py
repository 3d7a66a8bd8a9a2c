"""Searches each block for the scale that gives the least weighted squared error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import MAX_SCALE, MIN_SCALE, QParams
from jaxquant._types.qtype import QType
from jaxquant.ops.formats.parameter_lines import ScaleType

# A block tries the scales that put its extreme weight this many codes past the last code.
_OVERSHOOTS = np.linspace(-1, 1, 9)


def quantize_blocks(
    w: jax.Array, start: QParams, scale_type: ScaleType, importance: jax.Array | None
) -> QArray:
    """Quantizes a matrix of whole blocks, with scales of `scale_type` near those of `start`."""
    scale, zero_point = start.scale, jnp.broadcast_to(start.zero_point, start.scale.shape)
    if scale_type.zero_points:
        clipped = jnp.clip(zero_point, *scale_type.zero_points)
        scale, zero_point = scale * _widening(zero_point, clipped, start.qtype), clipped
    by_block = None if importance is None else importance.reshape(len(scale), -1, 1)
    codes, scale = jax.lax.map(
        lambda block: _quantize_block(start.qtype, scale_type.fraction_bits, *block),
        (w.reshape(len(scale), -1, w.shape[1]), scale, zero_point, by_block),
    )
    values, zero_point = codes.reshape(w.shape), zero_point.astype(np.int32)
    return QArray._unchecked(values=values, scale=scale, zero_point=zero_point, qtype=start.qtype)


def trial_factors(qtype: QType) -> jax.Array:
    """Returns the factors by which the search divides a block's first scale."""
    return jnp.asarray(1 + _OVERSHOOTS / 2 ** (qtype.bits - 1), np.float32)


def error_costs(w: jax.Array, steps: jax.Array, importance: jax.Array | None) -> jax.Array:
    """Returns the cost of a squared error in each weight. `steps` is `w` over its scale."""
    if importance is not None:
        return importance / importance.max()
    # An error costs more in a large weight, and at a depth whose weights are large. The plain
    # squared error gives worse language models.
    magnitude = (jnp.abs(w) / w.shape[1]).sum(1, keepdims=True)
    return (steps**2 + (steps**2).mean(0, keepdims=True)) * (magnitude / magnitude.max())


def _widening(zero_point: jax.Array, clipped: jax.Array, qtype: QType) -> jax.Array:
    """Returns the factor that lets a scale cover its range with a new zero point."""
    above = (qtype.qmax - zero_point) / (qtype.qmax - clipped + 0.5)
    below = (zero_point - qtype.qmin) / (clipped - qtype.qmin + 0.5)
    return jnp.maximum(jnp.maximum(above, below), 1)


def _quantize_block(
    qtype: QType,
    fraction_bits: int,
    w: jax.Array,
    start: jax.Array,
    zero_point: jax.Array,
    importance: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the codes of one block of every column, and the best scale for each column."""

    def rounded(scale: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(jnp.clip(scale, MIN_SCALE, MAX_SCALE), 8, fraction_bits)

    low, high = qtype.qmin - zero_point[None], qtype.qmax - zero_point[None]
    steps = w / start[None]
    cost = error_costs(w, steps, importance)

    def try_factor(best: tuple[jax.Array, jax.Array], factor: jax.Array) -> Any:
        codes = jnp.clip(jnp.round(steps * factor), low, high)
        cross, square = (cost * codes * steps).sum(0), (cost * codes * codes).sum(0)
        scale = rounded(start * (cross / square))  # by least squares
        error = (fit := scale / start) * (fit * square - 2 * cross)  # up to a constant
        is_better = error < best[0]
        return (jnp.where(is_better, error, best[0]), jnp.where(is_better, scale, best[1])), None

    first = jnp.full_like(start, np.inf), rounded(start)
    (_, scale), _ = jax.lax.scan(try_factor, first, trial_factors(qtype))
    codes = jnp.clip(jnp.round(w / scale[None]), low, high) + zero_point[None]
    return codes.astype(qtype.dtype), scale
