"""How a product with packed weights quantizes its float rows, block by block.

These are steps of a jnp definition, and so run with 64-bit types enabled.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.extent import define_span
from jaxquant._primitives.arithmetic import multiply
from jaxquant._primitives.quantize import define_quantize
from jaxquant._types.qparams import MIN_SCALE
from jaxquant._types.qtype import QType

ROW_TYPE = QType(8, symmetric=True, narrow=True)
# An outlier exceeds the mean magnitude of the rest of its block by this factor. The first is for a
# row that is one block, and the second for a row of several, as in native/kernels/blocks/api.h.
_OUTLIER_RATIO_OF_ROWS, _OUTLIER_RATIO_OF_BLOCKS = 10, 20


def as_blocks(x: jax.Array, blocks: int, size: int) -> jax.Array:
    """Pads rows with zeros, and gives them the shape (..., blocks, size)."""
    *lead, depth = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(lead) + [(0, blocks * size - depth)])
    return padded.reshape(*lead, blocks, size)


def quantize_blocks(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the codes and the scale of each block. A block that is not finite gets NaN."""
    reach = jnp.abs(x).max(-1, keepdims=True)
    scale, zero_point = define_span(reach, reach, qtype=ROW_TYPE)
    codes = define_quantize(x, scale, zero_point, qtype=ROW_TYPE, rounding="half_even")
    return codes, jnp.where(jnp.isfinite(x).all(-1, keepdims=True), scale, np.nan)


def split_outliers(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns what is left of each block without its rounded outliers, and those outliers."""
    codes, scale = quantize_blocks(x)
    magnitudes = jnp.abs(codes.astype(np.int32))
    is_nonzero = jnp.abs(x) >= np.finfo(np.float32).smallest_normal
    count, total = (a.sum(-1, np.int32, keepdims=True) for a in (is_nonzero, magnitudes))
    ratio = _OUTLIER_RATIO_OF_ROWS if x.shape[-2] == 1 else _OUTLIER_RATIO_OF_BLOCKS
    is_far = magnitudes * (count - 1) > ratio * (total - ROW_TYPE.qmax)
    is_outlier = is_far & (scale > MIN_SCALE)
    rest = jnp.where(is_outlier, x - multiply(codes.astype(np.float32), scale), x)
    return rest, jnp.where(is_outlier, x, 0)
