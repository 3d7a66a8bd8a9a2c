"""Turns the parameters of a float layer into what `matmul` and `conv` take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import INT32_MAX, INT32_MIN, divide, multiply, widen
from jaxquant._primitives.checks import check, check_params
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.arguments import ArrayLike, Rule, as_floats, as_real, is_concrete
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops._products.layer import check_rows
from jaxquant.ops._shared.operands import operands_of, to_rank
from jaxquant.ops.formats.pack import as_weights
from jaxquant.ops.formats.packed import PackedWeights

_FITS_RULE = Rule(
    "bias / (scale of x * scale of w)", "within int32", lambda v: (v >= -(2.0**31)) & (v < 2.0**31)
)
_FITS_WIDE_RULE = Rule(_FITS_RULE.name, "within 48 bits", lambda v: abs(v) < 2.0**47)
_VARIANCE_RULE = Rule("variance + epsilon", "positive", lambda v: v > 0)


def quantize_bias(bias: ArrayLike, x: QArray | QParams, w: QArray | QParams | PackedWeights) -> Any:
    """Computes `round(bias / (scale of x * scale of w))` as int32, with ties to even.

    For a 16-bit `x`, a concrete bias that int32 cannot hold comes as NumPy's int64.

    Args:
        bias: Floats, one per output channel.
        x: The layer's input, or its per-tensor parameters. If the input's scale varies by row or
            by example, so does the result.
        w: The layer's weights, or their parameters.

    Example:
        >>> ops.quantize_bias([1.0, 1.0], QParams(0.5), QParams([0.25, 0.1], axis=-1))
        Array([ 8, 20], dtype=int32)
        >>> wide = QArray([900], QParams(2.0**-16, 0, "QSYMM16"))
        >>> ops.quantize_bias([1.0], wide, QParams(2.0**-16))
        array([4294967296])
    """
    operands = [as_floats("bias", bias), _scale_of("x", x), _scale_of("w", w)]
    if isinstance(x, QParams) and x.scale.size != 1:
        raise ValueError(f"x must be a QArray if its scale varies, got {x}")
    shapes = [operand.shape for operand in operands]
    if shapes[1][-1:] not in ((), (1,)) or shapes[2][-1:] not in ((), (1,), shapes[0][-1:]):
        raise ValueError(
            "bias and the scale of w must have one entry per output channel, and the scale of x "
            f"none, got shapes {shapes[0]}, {shapes[2]} and {shapes[1]}"
        )
    rank = max(map(len, shapes))
    steps = _bias_steps(*(to_rank(operand, rank) for operand in operands))
    if x.qtype.bits > 8 and is_concrete(steps) and not _FITS_RULE.holds(np.asarray(steps)).all():
        _FITS_WIDE_RULE.enforce(steps)
        return np.asarray(steps).astype(np.int64)
    check(_FITS_RULE, steps)
    codes = jnp.clip(jnp.nan_to_num(steps), INT32_MIN, 2.0**31 - 128).astype(np.int32)
    return jnp.where(steps >= 2.0**31, INT32_MAX, codes)


def _scale_of(name: str, source: Any) -> jax.Array:
    """Returns the scale of `source`, without leading axes of size 1."""
    if isinstance(source, PackedWeights):
        source = as_weights(name, source)  # This unpacks some formats.
    if isinstance(source, QParams):
        check_params(name, source)
        scale = jnp.asarray(source.scale, np.float32)
    elif isinstance(source, PackedWeights):
        scale = jnp.expand_dims(source.scale, -2)
    else:
        check_rows(name, source)
        scale = operands_of(source)[1]
    while scale.shape[:1] == (1,):
        scale = scale.squeeze(0)
    return scale


def define_bias_steps(bias: jax.Array, x_scale: jax.Array, w_scale: jax.Array) -> jax.Array:
    """Returns the bias in whole quantization steps of `x_scale * w_scale`, as floats."""
    steps = jnp.round(divide(widen(bias), multiply(x_scale, w_scale)))
    return jnp.where(bias == 0, 0, steps)  # the product of the scales may vanish


_bias_steps = Operation("bias_steps", define_bias_steps, has_kernel=no_kernel)
_bias_steps.refuse_gradients("ops.quantize_bias")


def fold_batch_norm(
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mean: ArrayLike,
    variance: ArrayLike,
    scale: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
    epsilon: float = 1e-5,
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 weights and bias of a layer merged with the normalization after it.

    The normalization is `(y - mean) / sqrt(variance + epsilon) * scale + offset`. Output channels
    lie on the last axis of `w`, and each other array is a scalar or has one entry per channel.

    Example:
        >>> ops.fold_batch_norm([[2.0]], mean=[1.0], variance=[4.0], epsilon=0)
        (Array([[1.]], dtype=float32), Array([-0.5], dtype=float32))
    """
    weights = as_floats("w", w).astype(np.float32)
    if weights.ndim == 0:
        raise ValueError("w must have an axis of output channels, got a scalar")

    def per_channel(name: str, value: ArrayLike) -> jax.Array:
        vector = as_floats(name, value).astype(np.float32)
        if vector.shape not in ((), weights.shape[-1:]):
            raise ValueError(
                f"{name} must be a scalar or have shape {weights.shape[-1:]}, one entry per output "
                f"channel, got shape {vector.shape}"
            )
        return jnp.broadcast_to(vector, weights.shape[-1:])

    spread = per_channel("variance", variance) + as_real("epsilon", epsilon)
    check(_VARIANCE_RULE, spread)
    factor = per_channel("scale", scale) / jnp.sqrt(spread)
    centred = per_channel("bias", 0.0 if bias is None else bias) - per_channel("mean", mean)
    return weights * to_rank(factor, weights.ndim), centred * factor + per_channel("offset", offset)
