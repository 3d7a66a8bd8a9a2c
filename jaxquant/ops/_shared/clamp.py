"""The activation that an operator fuses: a clamp between two real numbers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.quantize import define_quantize
from jaxquant._types.arguments import as_real
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES

Activation = str | tuple[float | None, float | None] | None
Bounds = tuple[float, float]

UNBOUNDED = (-math.inf, math.inf)
NAMED_BOUNDS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def as_bounds(activation: Any, name: str = "activation") -> Bounds:
    """Checks an activation, and returns its real bounds (low, high), rounded to float32."""
    if activation is None:
        return UNBOUNDED
    if isinstance(activation, str) and activation.lower() in NAMED_BOUNDS:
        return NAMED_BOUNDS[activation.lower()]
    rule = "activation must be None, 'relu', 'relu6' or real bounds (low, high) with low <= high"
    if not isinstance(activation, tuple | list | np.ndarray) or np.shape(activation) != (2,):
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(f"{rule}, got {activation!r}")
    with np.errstate(over="ignore"):
        low, high = (
            default if bound is None else float(np.float32(as_real(name, bound)))
            for bound, default in zip(activation, UNBOUNDED, strict=True)
        )
    if not low <= high:
        raise ValueError(f"{name} must be real bounds with low <= high, got {activation!r}")
    return low, high


def clamp_codes(
    codes: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    bounds: Bounds,
    qtype: QType,
    rounding: str,
) -> jax.Array:
    """Clamps `codes` to between the codes of the real `bounds`."""
    for bound, unbounded, limit in zip(bounds, UNBOUNDED, (jnp.maximum, jnp.minimum), strict=True):
        if bound != unbounded:
            codes = limit(codes, bound_code(jnp.float32(bound), scale, zero_point, qtype, rounding))
    return codes


def bound_code(
    real: jax.Array, scale: jax.Array, zero_point: jax.Array, qtype: QType, rounding: str
) -> jax.Array:
    """Returns the code of a real bound. The fixed-point modes round it as LiteRT does."""
    rounding = rounding if rounding in FLOAT_MODES else "half_away"
    return define_quantize(real, scale, zero_point, qtype=qtype, rounding=rounding)
