"""`quantize_cache`, which stores keys and values in 8 or 4 bits."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._tracing.functions import path_name
from jaxquant._types.arguments import as_floats, as_int
from jaxquant._types.stored import is_stored
from jaxquant.ops.formats.quantized_cache import QuantizedCache, encoded


def quantize_cache(cache: Any, bits: int = 8) -> Any:
    """Returns `cache` in fewer bits, for `dynamic(fn)`, where `fn` reads and writes it as floats.

    A write quantizes only the new entries, and attention reads the codes. What `fn` returns of an
    updated cache is quantized again, so it can be passed to the next call.

    Args:
        cache: Any pytree. Each array of floats with several axes is quantized in blocks along its
            last one, which should be the width of a head. Other leaves, such as a position, stay.
        bits: 8 or 4.

    Example:
        >>> cache = quantize_cache({"keys": jnp.zeros((128, 2, 64))})
        >>> write = dynamic(lambda cache, new: cache["keys"].at[5].set(new))
        >>> keys = write(cache, jnp.full((2, 64), 127.0))
        >>> print(keys, dequantize_weights(keys)[5, 0, 0])
        QuantizedCache(float32(128, 2, 64), bits=8) 127.0
    """
    if (bits := as_int("bits", bits)) not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, got {bits}")

    def quantized(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, QuantizedCache):
            raise TypeError(f"cache must not be quantized yet, got {leaf} at {path_name(path)!r}")
        if getattr(leaf, "ndim", 0) < 2 or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        floats = as_floats("cache", leaf)
        return encoded(floats, bits, 16 if floats.shape[-1] % 32 else 32)

    found = jax.tree.map_with_path(quantized, cache, is_leaf=is_stored)
    leaves = jax.tree.leaves(found, is_leaf=is_stored)
    if not any(isinstance(leaf, QuantizedCache) for leaf in leaves):
        raise TypeError(
            f"cache must hold an array of floats with several axes, got {type(cache).__name__} "
            "with none in it"
        )
    return found
