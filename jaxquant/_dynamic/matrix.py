"""Quantizes and packs one matrix of weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.choose import choose_params
from jaxquant._convert.recipe import Recipe
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import MAX_SCALE, MIN_SCALE
from jaxquant._types.qtype import QType
from jaxquant.ops._block_panels import (
    JOINT_FRACTION_BITS,
    JOINT_ZERO_POINTS,
    has_zero_points,
    join_parameters,
    stored_depth,
)
from jaxquant.ops._packing import block_leaves

# A block tries the scales that take its extreme weight so many codes past the last one.
_REACHES = np.linspace(-1, 1, 9)


def _has_joint_parameters(recipe: Recipe) -> bool:
    """A small zero point fits in a scale's 16 bits, and takes a sixth off a model's loss."""
    return (
        bool(recipe.block_size) and recipe.weights.bits <= 4 and not has_zero_points(recipe.weights)
    )


def code_type(recipe: Recipe) -> QType:
    """Blocks use the lowest code too, which is one in sixteen at 4 bits."""
    if _has_joint_parameters(recipe):
        return QType(recipe.weights.bits)
    return (
        dataclasses.replace(recipe.weights, narrow=False) if recipe.block_size else recipe.weights
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def pack_matrix(w: jax.Array, recipe: Recipe, block_size: int | None) -> tuple[Any, jax.Array]:
    """The leaves of block panels, and whether all of `w` was finite."""
    w = w.astype(np.float32)
    options: dict[str, Any] = {"method": recipe.weight_method, "percentile": recipe.percentile}
    if recipe.block_size is None:
        params = choose_params(w, recipe.weights, axis=1 if recipe.per_channel else None, **options)
        return block_leaves(quantize(w, params)), jnp.isfinite(w).all()
    padded = jnp.pad(w, [(0, stored_depth(len(w), block_size) - len(w)), (0, 0)])
    qtype, size = code_type(recipe), block_size or len(padded)
    start = choose_params(padded, qtype, axis=0, block_size=size, **options)
    scale, zero_point = start.scale, jnp.broadcast_to(start.zero_point, start.scale.shape)
    if is_joint := _has_joint_parameters(recipe):
        scale, zero_point = _with_small_zero_point(scale, zero_point, qtype)
    fraction_bits = JOINT_FRACTION_BITS if is_joint else jnp.finfo(jnp.bfloat16).nmant
    codes, scale = jax.lax.map(
        lambda block: _quantize_block(qtype, fraction_bits, *block),
        (padded.reshape(-1, size, w.shape[1]), scale, zero_point),
    )
    zero_point = zero_point.astype(np.int32)
    values, scale, zero_point = block_leaves(
        QArray._unchecked(
            values=codes.reshape(padded.shape), scale=scale, zero_point=zero_point, qtype=qtype
        )
    )
    if is_joint:
        return (values, join_parameters(scale, zero_point), None), jnp.isfinite(w).all()
    return (values, scale.astype(jnp.bfloat16), zero_point), jnp.isfinite(w).all()


def _with_small_zero_point(
    scale: jax.Array, zero_point: jax.Array, qtype: QType
) -> tuple[jax.Array, jax.Array]:
    """Parameters that still cover the same range, to half a code."""
    small = jnp.clip(zero_point, *JOINT_ZERO_POINTS)
    above = (qtype.qmax - zero_point) / (qtype.qmax - small + 0.5)
    below = (zero_point - qtype.qmin) / (small - qtype.qmin + 0.5)
    return scale * jnp.maximum(jnp.maximum(above, below), 1), small


def _quantize_block(
    qtype: QType, fraction_bits: int, w: jax.Array, start: jax.Array, zero_point: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Gives the codes of some depths of every column, and each column's scale."""

    def rounded(scale: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(jnp.clip(scale, MIN_SCALE, MAX_SCALE), 8, fraction_bits)

    low, high = qtype.qmin - zero_point[None], qtype.qmax - zero_point[None]
    steps = w / start[None]

    # An error costs more in a large weight, and at a depth whose weights are large. Language
    # models lose by the plain squared error.
    typical = (jnp.abs(w) / w.shape[1]).sum(1, keepdims=True)
    cost = (steps**2 + (steps**2).mean(0, keepdims=True)) * (typical / typical.max())

    def try_stretch(best: tuple[jax.Array, jax.Array], stretch: jax.Array) -> Any:
        codes = jnp.clip(jnp.round(steps * stretch), low, high)
        along, square = (cost * codes * steps).sum(0), (cost * codes * codes).sum(0)
        scale = rounded(start * (along / square))  # by least squares
        error = (fit := scale / start) * (fit * square - 2 * along)  # less a constant
        is_better = error < best[0]
        return (jnp.where(is_better, error, best[0]), jnp.where(is_better, scale, best[1])), None

    stretches = jnp.asarray(1 + _REACHES / 2 ** (qtype.bits - 1), np.float32)
    first = jnp.full_like(start, np.inf), rounded(start)
    (_, scale), _ = jax.lax.scan(try_stretch, first, stretches)
    codes = jnp.clip(jnp.round(w / scale[None]), low, high) + zero_point[None]
    return codes.astype(qtype.dtype), scale
