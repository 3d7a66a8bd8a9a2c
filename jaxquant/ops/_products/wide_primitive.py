"""The primitive of products whose input has 16-bit codes. Its sums need up to 48 bits.

It takes the operands of `product`, and then the high half of the bias. Float64 holds the sums.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import opaque, round_float
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import cast, in_range, is_concrete
from jaxquant._types.rounding import FLOAT64, FLOAT_MODES
from jaxquant.ops._products.primitive import (
    finish_sums,
    ratio_in_float64,
    rescale_product,
    roles,
    sketch,
    weights_by_column,
)
from jaxquant.ops._shared.windows import Windows, patches
from jaxquant.ops.formats.quad_panels import has_panels

MAX_WIDE_DEPTH = 2**16
# The fixed-point modes map to LiteRT's two roundings: its dense layer's, and its other layers'.
WIDE_MODES = {"single": FLOAT64, "double_up": "double"}


class WideBias(NamedTuple):
    """A bias of `low + 2**32 * high`, as two int32 arrays, since JAX has no int64 by default."""

    low: jax.Array
    high: jax.Array

    @classmethod
    def of(cls, bias: Any) -> "WideBias":
        if bias.dtype.itemsize < 4 or bias.dtype == np.int32:
            return cls(cast(bias, np.int32), cast(np.zeros((1,) * bias.ndim), np.int32))
        if is_concrete(bias):
            in_range("bias", -(2**47), 2**47 - 1, "48 bits").enforce(bias)
            bias = np.asarray(bias, np.int64)
        low = bias.astype(np.int32)
        high = (bias.astype(np.int64) - low.astype(np.int64)) >> 32
        return cls(cast(low, np.int32), cast(high, np.int32))


def _definition(
    *operands: jax.Array, groups: int, packed: bool, columns: int, **finish: Any
) -> jax.Array:
    x, x_scale, _, w, w_scale, w_zero_point, bias, scale, zero_point, bias_high = operands
    taps = patches(x, jnp.int16(0), Windows(*map(finish.pop, Windows._fields))).astype(np.float64)
    *places, height, width, channels = taps.shape
    limits = np.iinfo(w.dtype)
    w_zero_point = w_zero_point.clip(limits.min, limits.max).astype(np.float64)
    by_column = weights_by_column(w, taps, groups, packed, columns)
    rows = taps.reshape(*places, height * width, groups, channels // groups)
    if packed or has_panels(w.shape, groups):
        sums = jnp.einsum("...nhwtgc,...gotc->...nhwgo", rows, by_column.astype(np.float64))
    else:
        factors = jnp.moveaxis(by_column[..., 0], -1, -3)[..., None, None, None, :, :, :]
        sums = (rows * factors.astype(np.float64)).sum(-3)
    row_sums = rows.sum((-3, -1))
    row_sums = jnp.repeat(row_sums, sums.shape[-1], -1) if groups > 1 else row_sums
    sums = sums.reshape(*sums.shape[:-2], groups * sums.shape[-1]) - w_zero_point * row_sums
    biased = sums + (bias_high.astype(np.float64) * 2.0**32 + bias.astype(np.float64))
    return finish_sums(biased, x_scale, w_scale, scale, zero_point, _rescale, **finish)


def _rescale(
    sums: jax.Array, a_scale: jax.Array, b_scale: jax.Array, scale: jax.Array, rounding: str
) -> jax.Array:
    """Returns the float64 `sums * a_scale * b_scale / scale`, rounded to whole numbers."""
    if rounding in FLOAT_MODES:
        return rescale_product(sums, a_scale, b_scale, scale, rounding)
    ratio = ratio_in_float64(a_scale, b_scale, scale)
    if rounding == FLOAT64:
        return round_float(opaque(sums * ratio), "half_away")
    multiplier, shift = (part.astype(np.int64) for part in split_multiplier(ratio))
    short = jnp.minimum(multiplier + 2**15 >> 16, 2**15 - 1).astype(np.float64)
    unit = jax.lax.bitcast_convert_type(1023 - 15 - shift << 52, np.float64)
    return jnp.floor(opaque(sums * (short * unit)) + 0.5)


wide_product = Operation(
    "wide_product", _definition, sketch=sketch, roles=roles, implied=("columns",)
)
wide_product.refuse_gradients("ops")
