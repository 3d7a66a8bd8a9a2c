"""The key and the noise of stochastic rounding.

The noise is one more operand of a jnp definition. There is no kernel, since drawing random bits
takes far longer than rounding with them.
"""

from typing import Any

import jax
import numpy as np

from jaxquant._types.arguments import as_choice
from jaxquant._types.qparams import Shape
from jaxquant._types.rounding import FLOAT_MODES, STOCHASTIC


def as_rounding_and_key(rounding: Any, key: Any) -> tuple[str, jax.Array | None]:
    """Checks and returns a float mode with None, or "stochastic" with its key."""
    rounding = as_choice("rounding", rounding, (*FLOAT_MODES, STOCHASTIC))
    if rounding != STOCHASTIC:
        return rounding, None
    wanted = "key must be one key from jax.random.key for rounding='stochastic'"
    if key is None:
        raise ValueError(f"{wanted}, got None")
    if not hasattr(key, "dtype"):
        raise TypeError(f"{wanted}, got {key!r}")
    if key.dtype == np.uint32 and key.ndim > 0:
        key = jax.random.wrap_key_data(key)
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or key.shape != ():
        raise TypeError(f"{wanted}, got {key.dtype} of shape {key.shape}")
    return rounding, key


def draw_noise(key: jax.Array | None, shape: Shape) -> list[jax.Array]:
    return [] if key is None else [jax.random.uniform(key, shape, np.float32)]


def is_deterministic(*, rounding: str, **options: Any) -> bool:
    return rounding != STOCHASTIC
