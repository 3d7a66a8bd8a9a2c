"""Sigmoid, tanh and softmax of 16-bit codes, as LiteRT and Micro interpolate them from tables.

Integers are int64 arrays. Each result has 15 bits after the point.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import centre, rescale, saturate, scale_ratio, to_codes
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._types.qtype import QType


@functools.cache
def _sigmoid_knots() -> np.ndarray:
    """`sigmoid(i / 24)` in 16 bits, each raised by half the sag of the chord that starts there."""
    start, middle, end = (2**16 / (1 + np.exp(-(np.arange(255) + i) / 24)) for i in (0, 0.5, 1))
    return np.array([*np.round(start + (middle - (start + end) / 2) / 2), 2**16 - 1], np.int64)


def _between_knots(magnitude: Any, bits: int, beyond: int, xp: Any) -> Any:
    knots, index = xp.asarray(_sigmoid_knots()), xp.minimum(magnitude >> bits, 254)
    inside = (knots[index] << bits) + magnitude % 2**bits * (knots[index + 1] - knots[index])
    return xp.where(magnitude >> bits < 255, inside, beyond << bits)


def sigmoid_of_steps(steps: Any, xp: Any = jnp) -> Any:
    """A step is `2**-12 / 3`."""
    upper = _between_knots(abs(steps), 9, 2**16 - 2, xp) + 512 >> 10
    return xp.where(steps >= 0, upper, 2**15 - upper)


def tanh_of_steps(steps: Any, xp: Any = jnp) -> Any:
    return xp.sign(steps) * ((_between_knots(abs(steps), 8, 2**16 - 1, xp) + 128 >> 8) - 2**15)


def define_wide_gate(*operands: jax.Array, qtype: QType, is_tanh: bool) -> jax.Array:
    codes, input_scale, input_zero_point, _, zero_point = operands
    # A scale that is nearly one of these powers of two is taken for it.
    step = input_scale.astype(np.float64)
    for power in (-12, -11)[: 1 + is_tanh]:
        step = jnp.where(abs(jnp.log2(step) - power) < 1e-3, 2.0**power, step)
    fraction, exponent = jnp.frexp(step * (3 * 2**12))
    shift = (15 - exponent.astype(np.int64) - (fraction > 1 - 2.0**-15).astype(np.int64)).clip(
        0, 31
    )
    multiplier = jnp.minimum(step * (3 * 2**12) * (1 << shift).astype(np.float64), 2.0**31)
    product = centre(codes, input_zero_point).astype(np.int64) * multiplier.astype(np.int64)
    steps = product + (1 << shift >> 1) >> shift
    return to_codes((tanh_of_steps if is_tanh else sigmoid_of_steps)(steps), zero_point, qtype)


@functools.cache
def _softmax_knots(is_float32: bool) -> tuple[np.ndarray, np.ndarray]:
    """`exp(x)` from -10 to 0, and `1 / (1 + x)` from 0 to 1. Micro makes them in float32."""
    real: Any = np.float32 if is_float32 else np.float64

    def nearest(x: Any) -> Any:
        return real(np.trunc(np.float64(x) + np.copysign(0.5, x)))

    def knots(function: Callable[[Any], Any], width: float, zero_point: int) -> np.ndarray:
        low, high = (
            real(width) / real(2**16 - 1) * real(n - zero_point) for n in (-(2**15), 2**15 - 1)
        )
        step = (high - low) / 512
        places = np.append(low + np.arange(512, dtype=real) * step, high)
        exact, middles = (real(function(x)) * 2**15 for x in (places, places[:-1] + step / 2))
        sags = nearest((exact[1:] + nearest(exact[:-1])) / 2) - nearest(middles)
        return saturate(np.int64(nearest(exact) - np.append(nearest(sags / 2), 0)), 16)  # type: ignore[arg-type,return-value]

    exponentials = knots(lambda x: np.exp(np.float64(x)), 10, 2**15 - 1)
    return exponentials, knots(lambda x: 1 / (1 + x), 1, -(2**15))


def _interpolated(knots: np.ndarray, place: jax.Array) -> jax.Array:
    index, part = jnp.divmod(place.clip(0, 2**16 - 1), 128)
    start, rise = (
        jnp.asarray(k).at[index].get(mode="promise_in_bounds") for k in (knots, np.diff(knots))
    )
    return start + (rise * part + 64 >> 7)


def define_wide_softmax(
    *operands: jax.Array, qtype: QType, beta: float, is_float32: bool = False
) -> jax.Array:
    codes, input_scale, _, _, zero_point = operands
    exponentials, reciprocals = _softmax_knots(is_float32)
    ratio = scale_ratio(
        input_scale.astype(np.float64) * float(np.float32(beta)), jnp.float64(10 / 65535)
    )
    below = codes.astype(np.int32) - codes.max(-1, keepdims=True).astype(np.int32)
    entries = _interpolated(
        exponentials, rescale(below, *split_multiplier(ratio), "double") + 65535
    )
    total = entries.sum(-1, keepdims=True)
    bits = 64 - jax.lax.clz(total)
    reciprocal = _interpolated(reciprocals, ((total << 47 - bits) + 2**29 >> 30) - 2**16)
    return to_codes(entries * reciprocal + (1 << bits - 2) >> bits - 1, zero_point, qtype)
