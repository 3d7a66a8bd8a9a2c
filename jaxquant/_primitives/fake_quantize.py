"""Quantization that stays in floats, and that can be trained through."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import narrow, widen
from jaxquant._primitives.blocks import apply_by_block
from jaxquant._primitives.checks import check_params, staged
from jaxquant._primitives.dequantize import define_dequantize
from jaxquant._primitives.quantize import define_quantize
from jaxquant._primitives.stochastic import as_rounding_and_key, draw_noise, is_deterministic
from jaxquant._primitives.straight_through import tangent
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import ArrayLike, as_flag, as_floats
from jaxquant._types.qparams import QParams, lay_out, nearest_zero_point
from jaxquant._types.qtype import QType


def fake_quantize(
    x: ArrayLike,
    params: QParams,
    *,
    rounding: str = "half_even",
    key: jax.Array | None = None,
    lsq_scaling: bool = False,
) -> jax.Array:
    """Computes `dequantize(quantize(x))` in the dtype of `x`, except that NaN stays NaN.

    Its gradient is straight-through in `x`, LSQ in the scale and LSQ+ in the zero point.

    Args:
        x: Floats of any shape.
        params: The parameters, which may be differentiated too.
        rounding: "half_even", "half_away", "toward_zero" or "stochastic".
        key: The `jax.random` key of stochastic rounding. Other modes ignore it.
        lsq_scaling: Whether to divide the gradients of `params` by `sqrt(n * qmax)`, where `n`
            elements share each scale, so that one learning rate suits weights and scales.

    Example:
        >>> fake_quantize([0.3, 1.7, 99.0], QParams(0.5)).tolist()
        [0.5, 1.5, 63.5]
    """
    floats = as_floats("x", x)
    check_params("params", params)
    rounding, key = as_rounding_and_key(rounding, key)
    lsq_scaling = as_flag("lsq_scaling", lsq_scaling)
    result = _fake_quantize(floats, params, key, rounding=rounding, lsq_scaling=lsq_scaling)
    is_float64 = isinstance(x, jax.Array) and x.dtype == np.float64 and not x.weak_type
    return result.astype(np.float64) if is_float64 else result


@staged("rounding", "lsq_scaling")
def _fake_quantize(
    x: jax.Array, params: QParams, key: jax.Array | None, *, rounding: str, lsq_scaling: bool
) -> jax.Array:
    scale, zero_point = lay_out(params, x.shape)
    if lsq_scaling and x.size != 0:
        factor = jax.lax.rsqrt(
            jnp.asarray(x.size // scale.size * 1.0 * params.qtype.qmax, np.float32)
        )
        scale, zero_point = (_scale_gradient(p, factor) for p in (scale, zero_point))

    def compute(x: jax.Array, *parameters: jax.Array) -> jax.Array:
        operands = (x, *parameters, *draw_noise(key, x.shape))
        return apply_by_block(_operation, *operands, qtype=params.qtype, rounding=rounding)

    # The backward pass draws the noise again, and so keeps only x.
    return (compute if key is None else jax.checkpoint(compute))(x, scale, zero_point)


@jax.custom_jvp
def _scale_gradient(parameter: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns `parameter` unchanged, but multiplies its gradient by `factor`."""
    return parameter


@_scale_gradient.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    return _scale_gradient(*primals), tangents[0] * primals[1]


def _definition(
    x: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    *noise: jax.Array,
    qtype: QType,
    rounding: str,
) -> jax.Array:
    wide = widen(x)
    codes = define_quantize(wide, scale, zero_point, *noise, qtype=qtype, rounding=rounding)
    real = define_dequantize(codes, scale, nearest_zero_point(zero_point, qtype))
    return narrow(jnp.where(jnp.isnan(wide), wide, real), x.dtype)


_operation = Operation("fake_quantize", _definition, has_kernel=is_deterministic)
_operation.define_jvp(tangent)
