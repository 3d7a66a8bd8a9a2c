"""The fixed-point functions with which integer devices compute softmax and LSTM gates.

Numbers are int64 arrays, NumPy's or JAX's, that hold signed values of `bits` bits. A number with
`k` integer bits has `bits - 1 - k` bits after the point. Every rounding is gemmlowp's.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import saturate


def high_multiply(a: Any, b: Any, bits: int = 32) -> Any:
    """Multiplies two numbers. The product has as many integer bits as both together."""
    return (a * b + (1 << bits - 2)) >> bits - 1


def shift_right(a: Any, count: Any) -> Any:
    """Divides by `2**count`, and rounds ties away from zero."""
    return (2 * a + (1 << count) - (a < 0).astype(a.dtype)) >> count + 1


def truncating_divide(a: jax.Array, divisor: int) -> jax.Array:
    if divisor.bit_count() > 1:
        return jax.lax.div(a, jnp.asarray(divisor, a.dtype))
    # XLA would shift the magnitude and negate it, and that came out wrong on a GPU in hard_swish.
    return jnp.where(a < 0, a + (divisor - 1), a) >> divisor.bit_length() - 1


def _constant(real: float, bits: int, integer_bits: int = 0) -> int:
    """Returns `real` in fixed point. A narrow constant is rounded from the 32-bit one."""
    return int(shift_right(np.int64(round(real * 2 ** (31 - integer_bits))), 32 - bits))


def exp_of_negative(a: Any, integer_bits: int, bits: int = 32, xp: Any = jnp) -> Any:
    """Returns exp(a) with no integer bits: a Taylor series at -1/8 times a factor per high bit."""
    multiply = functools.partial(high_multiply, bits=bits)
    point = bits - 1 - integer_bits
    quarter = 1 << point - 2
    fraction = (a & quarter - 1) - quarter
    x = (fraction << integer_bits) + (1 << bits - 4)
    square = multiply(x, x)
    higher = shift_right(multiply(square, square), 2) + multiply(square, x)
    series = x + shift_right(multiply(higher, _constant(1 / 3, bits)) + square, 1)
    centre = _constant(math.exp(-1 / 8), bits)
    result = saturate(centre + multiply(centre, series), bits)
    for power in range(-2, min(integer_bits, 5)):
        factor = _constant(math.exp(-(2.0**power)), bits)
        result = xp.where((fraction - a) & 1 << point + power, multiply(result, factor), result)
    return xp.where(a == 0, 2 ** (bits - 1) - 1, xp.where(a < -32 << point, 0, result))


def two_over_one_plus(a: Any, bits: int = 32) -> Any:
    """Returns 2 / (1 + a) with two integer bits, for `a` from 0 to 1, in three Newton steps."""
    multiply = functools.partial(high_multiply, bits=bits)
    half = (a + 2 ** (bits - 1)) >> 1
    x = _constant(48 / 17, bits, 2) + multiply(half, _constant(-32 / 17, bits, 2))
    for _ in range(3):
        x += 4 * multiply(x, (1 << bits - 3) - multiply(half, x))
    return x


def one_over_one_plus(a: Any, bits: int = 32) -> Any:
    """Returns 1 / (1 + a) with no integer bits, for `a` from 0 to 1."""
    return saturate(2 * two_over_one_plus(a, bits), bits)


def inverse_square_root(n: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the multiplier and right shift of `n ** -0.5`, for int32 `n` > 0, by Newton steps."""
    pairs = (jax.lax.clz(n) - 33) // 2 - 1
    scaled = jnp.where(pairs < 0, n >> -2 * jnp.minimum(pairs, 0), n << 2 * jnp.maximum(pairs, 0))
    half, x = shift_right(scaled >> 1, 1), jnp.full_like(n, 1 << 28)
    for _ in range(5):
        cube = saturate(high_multiply(high_multiply(x, x), x) << 6)
        x = saturate(high_multiply(3 << 27, x) - high_multiply(half, cube) << 3)
    shift = 11 - pairs
    multiplier = high_multiply(x, _constant(0.5**0.5, 32)) << jnp.maximum(-shift, 0)
    return jnp.where(n > 1, multiplier, 2**31 - 1), jnp.where(n > 1, jnp.maximum(shift, 0), 0)


@functools.cache
def sigmoid_table() -> np.ndarray:
    """Returns the sigmoid of every 16-bit number with 3 integer bits, in ascending order."""
    a = np.arange(-(2**15), 2**15)
    upper = one_over_one_plus(exp_of_negative(-abs(a), 3, 16, np), 16)
    return np.select([a > 0, a < 0], [upper, 2**15 - 1 - upper], 2**14).astype(np.int16)


@functools.cache
def tanh_table(integer_bits: int) -> np.ndarray:
    """Returns the tanh of every 16-bit number with `integer_bits`, in ascending order."""
    a = np.arange(-(2**15), 2**15)
    doubled = two_over_one_plus(exp_of_negative(-abs(a), integer_bits + 1, 16, np), 16)
    return (np.sign(a) * saturate(4 * (doubled - 2**13), 16)).astype(np.int16)
