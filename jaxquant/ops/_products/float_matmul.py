"""`matmul` of float rows and packed weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.checks import staged
from jaxquant._types.arguments import as_floats, as_numbers, is_integer
from jaxquant._types.qparams import Shape
from jaxquant.ops._products.block_product import Multiplier, block_products
from jaxquant.ops._products.float_rows import ROW_TYPE
from jaxquant.ops._products.layer import check_bias_shape, check_depth
from jaxquant.ops._shared.clamp import UNBOUNDED, Bounds
from jaxquant.ops.formats.block_panels import BLOCK_PANELS
from jaxquant.ops.formats.pack import pack
from jaxquant.ops.formats.packed import (
    COLUMN,
    DEPTH,
    FORMATS,
    PackedWeights,
    arrangement_of,
    check_packed,
    stack_of,
)


def as_matrix(name: str, w: PackedWeights) -> PackedWeights:
    """Checks the weights that multiply float rows, and repacks a format that the kernel lacks."""
    check_packed(name, w)
    if [role for role, _ in arrangement_of(w) or ()] != [DEPTH, COLUMN] or len(w.shape) != 2:
        raise ValueError(
            f"{name} must be packed from a matrix (K, N) that is not empty, with groups=1, got "
            f"{w}; jaxquant.dynamic takes weights that were packed along other axes"
        )
    check_depth(w.block_size or w.shape[0], ROW_TYPE, w.qtype)
    return w if FORMATS[w.format].as_matrices else pack(w.unpack(), format=BLOCK_PANELS)


def as_float_bias(bias: Any, shape: Shape) -> jax.Array | None:
    if bias is None:
        return None
    if hasattr(bias, "dtype") and is_integer(as_numbers("bias", bias)):
        raise TypeError(f"for float rows, bias must be floats too, got {bias.dtype}")
    check_bias_shape((floats := as_floats("bias", bias)).shape, shape)
    return floats


@staged("dtype", "bounds")
def float_matmul(
    a: jax.Array, b: PackedWeights, bias: jax.Array | None, *, dtype: np.dtype, bounds: Bounds
) -> jax.Array:
    stack, columns, as_matrices = stack_of(b), b.shape[-1], FORMATS[b.format].as_matrices
    assert as_matrices is not None
    choice = np.arange(math.prod(stack)).reshape((*stack, 1) if a.ndim > 1 else stack)
    if bias is not None:
        bias = jnp.broadcast_to(bias.astype(np.float32), (*bias.shape[:-1], columns))
    (result,) = block_products(a, [Multiplier(as_matrices(b), choice, bias)], dtype)
    return result if bounds == UNBOUNDED else jnp.clip(result, *bounds)
