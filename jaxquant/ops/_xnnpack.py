"""The recipes of LiteRT's default interpreter on x86-64: XNNPACK, and its own optimized kernels.

Most take the operands that `_recipes.on_codes` gives. Every float step is float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import centre, divide, multiply, narrow, round_float, to_codes
from jaxquant._primitives.dequantize import define_dequantize
from jaxquant._primitives.multiplier import rescale_by_ratio
from jaxquant._types.qtype import QType
from jaxquant.ops._resize import WHOLE, Sampling, blend
from jaxquant.ops._table import look_up

_IN_FLOAT64 = {"sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh, "square": jnp.square}


def _inverse(x: jax.Array) -> jax.Array:
    return divide(jnp.float32(1), x)


def _rounded_with(steps: jax.Array, zero_point: jax.Array, qtype: QType) -> jax.Array:
    """Adds the zero point first, and then rounds."""
    return to_codes(jnp.round(steps + zero_point.astype(np.float32)), jnp.int32(0), qtype)


def define_clamp(*operands: jax.Array, qtype: QType, bounds: tuple[float, float]) -> jax.Array:
    """A fused activation."""
    codes, _, _, scale, zero_point = operands
    return jnp.clip(
        codes, *(_rounded_with(divide(jnp.float32(b), scale), zero_point, qtype) for b in bounds)
    )


def define_function(*operands: jax.Array, qtype: QType, name: str) -> jax.Array:
    reals = narrow(_IN_FLOAT64[name](define_dequantize(*operands[:3]).astype(np.float64)))
    return _rounded_with(multiply(reals, _inverse(operands[3])), operands[4], qtype)


def define_quantize(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, *, qtype: QType
) -> jax.Array:
    return to_codes(jnp.round(multiply(x, _inverse(scale))), zero_point, qtype)


def define_leaky_relu(*operands: jax.Array, qtype: QType, slope: float) -> jax.Array:
    """With the slope 1, it requantizes. Its multipliers have 8 bits after the point."""
    codes, input_scale, input_zero_point, scale, zero_point = operands
    x, above = centre(codes, input_zero_point), divide(input_scale, scale)
    below = multiply(above, jnp.float32(slope))
    fits = (above >= 2.0**-8) & (above <= 128) & (abs(below) >= 2.0**-8) & (below <= 128)
    fits &= below >= -(2**15 - 1) / 256
    steps = x * jnp.round(256 * jnp.where(x > 0, above, below)).astype(np.int32) + 128 >> 8
    mode, sign = "double_up" if slope == 1 else "double", -1 if slope < 0 else 1
    builtin = jnp.where(
        x < 0,
        rescale_by_ratio(sign * x, (input_scale, abs(slope)), scale, mode),
        rescale_by_ratio(x, (input_scale,), scale, mode),
    )
    return to_codes(jnp.where(fits, steps.astype(np.int64), builtin), zero_point, qtype)


def define_round_sums(*operands: jax.Array, qtype: QType, count: int, is_mean: bool) -> jax.Array:
    """From the int32 sums of raw codes."""
    sums, input_scale, input_zero_point, scale, zero_point = operands
    factor = divide(input_scale, scale)
    if qtype.bits > 8:
        return to_codes(
            round_float(multiply(sums.astype(np.float32), factor), "half_away"), zero_point, qtype
        )
    factor = multiply(factor, jnp.float32(np.float32(1) / np.float32(count if is_mean else 1)))
    offsets = multiply(jnp.float32(-count), input_zero_point.astype(np.float32))
    offset = multiply(offsets, factor) + zero_point.astype(np.float32)
    return to_codes(
        jnp.round(multiply(sums.astype(np.float32), factor) + offset), jnp.int32(0), qtype
    )


def _exponentials(codes: jax.Array, scale: jax.Array, beta: float) -> tuple[jax.Array, jax.Array]:
    """Also gives their sum, which is taken from left to right."""
    distances: Any = np.arange(256, dtype=np.float32).reshape((1,) * (scale.ndim - 1) + (-1,))
    table = narrow(
        jnp.exp(multiply(multiply(-scale, jnp.float32(beta)), distances).astype(np.float64))
    )
    below = codes.max(-1, keepdims=True).astype(np.int32) - codes.astype(np.int32)
    entries = jnp.take_along_axis(table, below, -1, mode="promise_in_bounds")
    columns = jnp.moveaxis(entries, -1, 0)
    total, _ = jax.lax.scan(lambda total, x: (total + x, None), columns[0], columns[1:], unroll=16)
    return entries, total[..., None]


def define_softmax(*operands: jax.Array, qtype: QType, beta: float) -> jax.Array:
    codes, input_scale, _, scale, zero_point = operands
    entries, total = _exponentials(codes, input_scale, beta)
    steps = multiply(entries, _inverse(multiply(total, scale)))
    rounded = round_float(steps, "half_away") if qtype.signed else jnp.trunc(steps + 0.5)
    return to_codes(rounded, zero_point, qtype)


def define_log_softmax(*operands: jax.Array, qtype: QType) -> jax.Array:
    codes, input_scale, _, scale, zero_point = operands
    logarithm = narrow(jnp.log(_exponentials(codes, input_scale, 1)[1].astype(np.float64)))
    reals = codes.astype(np.float32)
    offset = divide(multiply(reals.max(-1, keepdims=True), input_scale) + logarithm, scale)
    return to_codes(
        jnp.round(multiply(reals, divide(input_scale, scale)) - offset), zero_point, qtype
    )


def _blends(sampling: Sampling) -> np.ndarray:
    above, below = map(np.float32, sampling.step())
    step, half = above / below, np.float32(0.5 * sampling.half_pixel_centers)
    places = (np.arange(sampling.pixels, dtype=np.float32) * step + (step * half - half)).clip(
        0, sampling.size - 1
    )
    first = np.floor(places)
    parts = first, np.minimum(first + 1, sampling.size - 1), np.rint((places - first) * WHOLE)
    return np.stack(parts, -1).astype(np.int32)


def resize_bilinear(images: jax.Array, samplings: Any) -> jax.Array:
    """It rounds ties up, which is away from zero once the codes are unsigned."""
    blends = [_blends(sampling) for sampling in samplings]
    if images.dtype == np.uint8:
        return blend(images, blends, "half_away")
    flipped = np.arange(256, dtype=np.uint8) ^ np.uint8(128)
    blended = blend(look_up(images, jnp.asarray(flipped)), blends, "half_away")
    return look_up(blended, jnp.asarray(flipped.view(np.int8)))
