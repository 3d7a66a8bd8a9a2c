"""Codes to real numbers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._primitives.arithmetic import centre, multiply, narrow
from jaxquant._primitives.blocks import apply_by_block
from jaxquant._primitives.checks import check_qarray, staged
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import as_float_dtype
from jaxquant._types.qarray import QArray


def dequantize(q: QArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Computes `(values - zero_point) * scale` in float32. It is differentiable in the scale.

    Args:
        q: The quantized array.
        dtype: Float32, float16 or bfloat16, to which the product is rounded.
    """
    check_qarray("q", q)
    return _dequantize(q, dtype=as_float_dtype("dtype", dtype))


@staged("dtype")
def _dequantize(q: QArray, *, dtype: np.dtype) -> jax.Array:
    return apply_by_block(_operation, q.values, q.scale, q.zero_point, dtype=dtype)


def define_dequantize(
    codes: jax.Array, scale: jax.Array, zero_point: jax.Array, *, dtype: DTypeLike = np.float32
) -> jax.Array:
    return narrow(multiply(centre(codes, zero_point).astype(np.float32), scale), np.dtype(dtype))


def _tangent(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], *, dtype: np.dtype
) -> jax.Array:
    codes, _, zero_point = operands
    return (centre(codes, zero_point).astype(np.float32) * tangents[1]).astype(dtype)


_operation = Operation("dequantize", define_dequantize)
_operation.define_jvp(_tangent)
QArray._dequantize = dequantize
