"""The formulas of LiteRT's reference kernels that only loaded files need. Micro shares them.

Each takes the operands that `formulas.on_codes` gives.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import (
    centre,
    divide,
    multiply,
    narrow,
    opaque,
    rescale,
    round_float,
    saturate,
    scale_ratio,
    to_codes,
)
from jaxquant._primitives.multiplier import rescale_by_ratio, split_multiplier
from jaxquant._types.qtype import QType
from jaxquant.ops._shared.fixed_point import (
    exp_of_negative,
    high_multiply,
    inverse_square_root,
    one_over_one_plus,
    shift_right,
)


def _bit_length(a: jax.Array) -> jax.Array:
    return 64 - jax.lax.clz(a)


def _split(real: jax.Array) -> tuple[jax.Array, jax.Array]:
    multiplier, shift = split_multiplier(real)
    return multiplier.astype(np.int64), shift.astype(np.int64)


def _logarithm(total: jax.Array) -> jax.Array:
    """Returns the logarithm, with 26 bits after the point, of a `total` that has 19."""
    # It counts whole octaves, and takes a rational function for the rest.
    half_root, quarter_root = (round(2 ** (31 - power)) for power in (0.5, 0.25))
    room, other_room = (31 - _bit_length(a) for a in (total, high_multiply(total, half_root)))
    r = jnp.minimum(
        saturate(2 * high_multiply(total << room, half_root)), saturate(total << other_room)
    )
    octaves = jnp.maximum((11 - room << 25) + 2**23, (12 - other_room << 25) - 2**23)
    p, q = r + quarter_root + 1 >> 1, 2 * (r - quarter_root)
    square = high_multiply(q, q)
    above = high_multiply(q, r) + high_multiply(high_multiply(q, square), 117049297)
    below = high_multiply(p, 1057819769 + q + high_multiply(127690142, square))
    rest = high_multiply(
        shift_right(above, 6), one_over_one_plus(below + high_multiply(638450708, q))
    )
    return 2 * (high_multiply(octaves, round(math.log(2) * 2**31)) + rest)


def define_log_softmax(*operands: jax.Array, qtype: QType) -> jax.Array:
    """Computes log-softmax along the last axis, in quantization steps of 1/16."""
    codes, input_scale, _, _, zero_point = operands
    multiplier, shift = _split(jnp.minimum(input_scale.astype(np.float64) * 2**26, 2.0**31 - 1))
    left = jnp.maximum(-shift, 0)
    differences = codes.astype(np.int64) - codes.max(-1, keepdims=True).astype(np.int64)
    least = -(31 << 26 >> left)
    exponents = high_multiply(jnp.maximum(differences, least) << left, multiplier)
    entries = jnp.where(differences >= least, exp_of_negative(exponents, 5), 0)
    logarithm = _logarithm(shift_right(entries, 12).sum(-1, keepdims=True))
    inverse = _split(scale_ratio((1 << 31 - left).astype(np.float64), multiplier))
    floor = jnp.maximum(least - 1, rescale(logarithm - 2**31, *inverse, "double"))
    steps = jnp.where(differences > floor, shift_right(exponents - logarithm, 22), -255)
    return to_codes(steps, zero_point, qtype)


def define_divide(*operands: jax.Array, qtype: QType) -> jax.Array:
    """Divides. A quotient below half a step, where LiteRT's shift is undefined, gives zero."""
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, scale, zero_point = operands
    a, b = (centre(*pair).astype(np.int64) for pair in ((a, a_zero_point), (b, b_zero_point)))
    denominator = b_scale.astype(np.float64) * scale.astype(np.float64)
    multiplier, shift = _split(scale_ratio(a_scale.astype(np.float64), denominator))
    signed, divisor = jnp.where(b < 0, -a, a), jnp.maximum(abs(b), 1)
    bits, room = _bit_length(divisor), 31 - _bit_length(signed ^ signed >> 63)
    quotient = high_multiply(signed << room, one_over_one_plus((divisor << 32 - bits) - 2**31))
    steps = shift_right(high_multiply(quotient, multiplier), (room + bits - 1 + shift).clip(0, 40))
    return to_codes(jnp.where(b == 0, a << 20, steps), zero_point, qtype)


def define_squared_difference(*operands: jax.Array, qtype: QType) -> jax.Array:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, scale, zero_point = operands
    greater, shift = jnp.maximum(a_scale, b_scale), 7 if a.dtype.itemsize == 1 else 0
    a = rescale_by_ratio(centre(a, a_zero_point) << shift, (a_scale, 0.5), greater, "double")
    b = rescale_by_ratio(centre(b, b_zero_point) << shift, (b_scale, 0.5), greater, "double")
    factors = greater, greater, 4.0 ** (1 - shift)
    steps = rescale_by_ratio(saturate((a - b) ** 2), factors, scale, "double")
    return to_codes(steps, zero_point, qtype)


def define_rsqrt(*operands: Any, qtype: QType) -> jax.Array:
    """Computes `x ** -0.5`. Zero gives the greatest code, as do negatives, which LiteRT refuses."""
    codes, input_scale, input_zero_point, scale, zero_point = operands
    x = centre(codes, input_zero_point).astype(np.int64)
    multiplier, shift = inverse_square_root(jnp.maximum(x, 1))
    root = rescale(jnp.ones_like(x), multiplier, shift - 20, "double")
    denominator = jnp.sqrt(input_scale.astype(np.float64)) * scale.astype(np.float64)
    ratio = scale_ratio(jnp.float64(2.0**-20), denominator)
    steps = rescale(root, *split_multiplier(ratio), "double")
    return to_codes(jnp.where(x > 0, steps, 2**17), zero_point, qtype)


def define_requantize_sums(*operands: jax.Array, qtype: QType) -> jax.Array:
    """Requantizes int32 values that have a scale and a zero point."""
    sums, input_scale, input_zero_point, scale, zero_point = operands
    centred = saturate(sums.astype(np.int64) - input_zero_point.astype(np.int64))
    return to_codes(rescale_by_ratio(centred, (input_scale,), scale, "double"), zero_point, qtype)


def define_wide_rsqrt(*operands: jax.Array, qtype: QType) -> jax.Array:
    """Computes `x ** -0.5` in 16 bits, between 513 knots that LiteRT finds in float32."""
    codes, input_scale, _, scale, zero_point = operands
    low, high = (multiply(input_scale, jnp.float32(n)) for n in (-(2**15), 2**15 - 1))
    step, greatest = (high - low) / 512, multiply(scale, jnp.float32(2**15 - 1))
    per_unit = divide(jnp.float32(2**16), greatest + multiply(scale, jnp.float32(2**15)))

    def nearest(x: jax.Array) -> jax.Array:
        return round_float(x, "half_away")

    def steps(x: jax.Array) -> jax.Array:
        root = narrow(jnp.sqrt(abs(x).astype(np.float64)))
        return multiply(jnp.where(x > 0, divide(jnp.float32(1), root), greatest), per_unit)

    def knot(index: jax.Array) -> jax.Array:
        """Returns the table's knots, each shifted by half its segment's interpolation error."""
        start, end = (
            opaque(low + multiply(i.astype(np.float32), step)) for i in (index, index + 1)
        )
        value = nearest(steps(start))
        error = nearest((steps(end) + value) / 2) - nearest(steps(start + opaque(step / 2)))
        moved = jnp.where(index < 512, value - nearest(error / 2), nearest(steps(high)))
        return moved.clip(-(2**15), 2**15 - 1).astype(np.int32)

    index, part = jnp.divmod(codes.astype(np.int32) + 2**15, 128)
    rise = (knot(index + 1) - knot(index)).astype(np.int16).astype(np.int32)
    return to_codes(knot(index) + (rise * part + 64 >> 7), zero_point, qtype)
