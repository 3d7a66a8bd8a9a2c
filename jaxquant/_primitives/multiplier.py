"""A real multiplier as a Q0.31 integer and a right shift."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import INT32_MAX, MAX_SHIFT, MIN_SHIFT, rescale, scale_ratio
from jaxquant._primitives.checks import check
from jaxquant._types.arguments import ArrayLike, Rule, as_numbers, cast, is_concrete

_REAL_RULE = Rule("real", "finite and not negative", lambda r: (r >= 0) & (r < np.inf))


def quantize_multiplier(real: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Splits `real` into int32 arrays such that `real` is about `multiplier * 2**(-31 - shift)`.

    A concrete `real` is read in float64. A traced one has only the precision of its dtype, which
    is float32 unless x64 mode is on.

    Example:
        >>> [int(part) for part in quantize_multiplier(0.25)]
        [1073741824, 1]
    """
    reals = as_numbers("real", real)
    check(_REAL_RULE, reals)
    if is_concrete(reals):
        multiplier, shift = split_multiplier(np.asarray(reals, np.float64), np)
        return cast(np.asarray(multiplier), np.int32), cast(np.asarray(shift), np.int32)
    return split_multiplier(reals if reals.dtype == np.float64 else reals.astype(np.float32))


def split_multiplier(real: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """Computes `quantize_multiplier` without checks. What is not positive gives (0, 0)."""
    fraction, exponent = xp.frexp(xp.clip(xp.where(real > 0, real, 0), 2.0**-40, 2.0**40))
    rounded = xp.floor(fraction * 2.0**31 + 0.5)
    carries = rounded == 2.0**31
    multiplier = xp.where(carries, 2.0**30, rounded).astype(np.int32)
    shift = -exponent.astype(np.int32) - carries.astype(np.int32)
    multiplier = xp.where(shift < MIN_SHIFT, INT32_MAX, multiplier)
    vanishes = shift > MAX_SHIFT
    return xp.where(vanishes, 0, multiplier), xp.where(vanishes, 0, xp.maximum(shift, MIN_SHIFT))


def rescale_by_ratio(
    a: jax.Array, factors: tuple[Any, ...], scale: jax.Array, rounding: str
) -> jax.Array:
    """Rescales `a` by the product of `factors` over `scale`, with that ratio formed in float64."""
    numerator = math.prod(jnp.asarray(factor, np.float64) for factor in factors)
    return rescale(a, *split_multiplier(scale_ratio(jnp.asarray(numerator), scale)), rounding)
