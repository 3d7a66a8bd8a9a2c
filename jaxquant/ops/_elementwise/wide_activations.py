"""Sigmoid and tanh of 16-bit codes, as LiteRT and Micro interpolate them from tables.

Integers are int64 arrays. Each result has 15 bits after the point.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import centre, to_codes
from jaxquant._types.qtype import QType


@functools.cache
def _sigmoid_knots() -> np.ndarray:
    """Returns `sigmoid(i / 24)` in 16 bits, each raised by half the sag of the chord from it."""
    start, middle, end = (2**16 / (1 + np.exp(-(np.arange(255) + i) / 24)) for i in (0, 0.5, 1))
    return np.array([*np.round(start + (middle - (start + end) / 2) / 2), 2**16 - 1], np.int64)


def _between_knots(magnitude: Any, bits: int, beyond: int, xp: Any) -> Any:
    """Interpolates the sigmoid between knots `2**bits` apart. Past the last one it is `beyond`."""
    knots, index = xp.asarray(_sigmoid_knots()), xp.minimum(magnitude >> bits, 254)
    inside = (knots[index] << bits) + magnitude % 2**bits * (knots[index + 1] - knots[index])
    return xp.where(magnitude >> bits < 255, inside, beyond << bits)


def sigmoid_of_steps(steps: Any, xp: Any = jnp) -> Any:
    """Returns the sigmoid of a number that is given in quantization steps of `2**-12 / 3`."""
    upper = _between_knots(abs(steps), 9, 2**16 - 2, xp) + 512 >> 10
    return xp.where(steps >= 0, upper, 2**15 - upper)


def tanh_of_steps(steps: Any, xp: Any = jnp) -> Any:
    """Returns the tanh of a number that is given in quantization steps of `2**-12 / 3`."""
    return xp.sign(steps) * ((_between_knots(abs(steps), 8, 2**16 - 1, xp) + 128 >> 8) - 2**15)


def define_wide_gate(*operands: jax.Array, qtype: QType, is_tanh: bool) -> jax.Array:
    """Computes the sigmoid or tanh of 16-bit codes, from the operands that `on_codes` gives."""
    codes, input_scale, input_zero_point, _, zero_point = operands
    # A scale that is nearly one of these powers of two is treated as that power.
    step = input_scale.astype(np.float64)
    for power in (-12, -11) if is_tanh else (-12,):
        step = jnp.where(abs(jnp.log2(step) - power) < 1e-3, 2.0**power, step)
    fraction, exponent = jnp.frexp(step * (3 * 2**12))
    carry = (fraction > 1 - 2.0**-15).astype(np.int64)
    shift = (15 - exponent.astype(np.int64) - carry).clip(0, 31)
    multiplier = jnp.minimum(step * (3 * 2**12) * (1 << shift).astype(np.float64), 2.0**31)
    product = centre(codes, input_zero_point).astype(np.int64) * multiplier.astype(np.int64)
    steps = product + (1 << shift >> 1) >> shift
    return to_codes((tanh_of_steps if is_tanh else sigmoid_of_steps)(steps), zero_point, qtype)
