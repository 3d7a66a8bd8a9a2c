"""The steps of the jnp definitions, written so that XLA cannot change their rounding.

They run inside a lowering, with 64-bit types enabled.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES, STOCHASTIC

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
MIN_SHIFT, MAX_SHIFT = -30, 31


def opaque(x: jax.Array) -> jax.Array:
    """Floats whose last rounding XLA cannot drop, or fuse with what is done with them next.

    The minimum only turns one NaN into another, but the compiler cannot see through it.
    """
    integers = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = jnp.minimum(lax.bitcast_convert_type(x, integers), np.iinfo(integers).max - 1)
    return lax.bitcast_convert_type(bits, x.dtype)


def widen(x: jax.Array) -> jax.Array:
    """Converts to float32, in a way that keeps XLA from undoing an earlier rounding to 16 bits."""
    return x if x.dtype == np.float32 else opaque(x).astype(np.float32)


def narrow(x: jax.Array, dtype: Any = np.float32) -> jax.Array:
    """Rounds to a narrower float, in a way that keeps XLA from retaining the excess precision."""
    return x if x.dtype == dtype else opaque(x.astype(dtype))


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies and rounds, in a way that keeps XLA from fusing the product with an addition."""
    return opaque(a * b)


def divide(x: jax.Array, scale: jax.Array) -> jax.Array:
    """The IEEE float32 quotient, which XLA's own division gives on neither CPU nor GPU.

    A quotient of float32s is at least 2**-49 away, relatively, from where its rounding changes.
    The two float64 steps here err by at most 2**-52.
    """
    return narrow(x.astype(np.float64) * (1 / scale.astype(np.float64)))


def scale_ratio(numerator: jax.Array, scale: jax.Array) -> jax.Array:
    """The IEEE float64 quotient. The barrier stops XLA from multiplying by a reciprocal."""
    above, below = lax.optimization_barrier(
        tuple(jnp.broadcast_arrays(numerator, scale.astype(np.float64)))
    )
    return above / below


def round_float(x: jax.Array, rounding: str, *noise: jax.Array) -> jax.Array:
    if rounding == STOCHASTIC:
        floor = jnp.floor(x)
        return jnp.where(noise[0] < x - floor, floor + 1, floor)
    if rounding == "half_even":
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    if rounding == "half_away":
        return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)
    return jnp.trunc(x)


def centre(codes: jax.Array, zero_point: jax.Array) -> jax.Array:
    """`codes - zero_point` in int32, where no zero point can make it overflow."""
    return codes.astype(np.int32) - jnp.clip(zero_point, -(2**15), 2**16 - 1)


def saturating_add(a: jax.Array, b: jax.Array) -> jax.Array:
    """Adds int32 arrays, and saturates where the sum would overflow."""
    return jnp.clip(a, INT32_MIN - jnp.minimum(b, 0), INT32_MAX - jnp.maximum(b, 0)) + b


def to_codes(steps: jax.Array, zero_point: jax.Array, qtype: QType) -> jax.Array:
    """Adds the zero point to whole numbers of any dtype, and saturates. NaN counts as 0."""
    if jnp.issubdtype(steps.dtype, jnp.floating):
        steps = jnp.where(jnp.isnan(steps), 0, steps)
    else:
        steps = saturate(steps, 18).astype(np.int32)  # past every range, and quicker than int64
    shifted = steps + zero_point.astype(steps.dtype)
    return jnp.clip(shifted, qtype.qmin, qtype.qmax).astype(qtype.dtype)


def saturate(a: jax.Array, bits: int = 32) -> jax.Array:
    """Clamps wider integers to the range of a signed type."""
    return a.clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def rescale(a: jax.Array, multiplier: jax.Array, shift: jax.Array, rounding: str) -> jax.Array:
    """Returns the int32 `a` times `multiplier * 2**(-31 - shift)`, rounded to whole numbers.

    The result is float32 in a float mode, and int64 in a fixed-point mode.
    """
    if rounding in FLOAT_MODES:
        power_of_two = lax.bitcast_convert_type((127 - 31 - shift) << 23, np.float32)
        factor = multiplier.astype(np.float32) * power_of_two
        return round_float(multiply(a.astype(np.float32), factor), rounding)
    multiplier = multiplier.astype(np.int64)
    if rounding == "single":
        shift = shift.astype(np.int64)
        return (a.astype(np.int64) * multiplier + (1 << 30 + shift)) >> 31 + shift
    # Only the product is int64, which is slow on a GPU. Masking the shift counts with 31 lets XLA
    # drop its checks for counts that are out of range.
    a, shift = a.astype(np.int32), shift.astype(np.int32)
    left = jnp.maximum(-shift, 0) & 31
    a = jnp.where(a << left >> left == a, a << left, a >> 31 ^ INT32_MAX)
    product = ((a.astype(np.int64) * multiplier + (1 << 30)) >> 31).astype(np.int32)
    nudged = product + (product >> 31) if rounding == "double" else product
    rounded = ((nudged >> (shift - 1 & 31)) + 1) >> 1
    return jnp.where(shift > 0, rounded, product).astype(np.int64)
