"""Real numbers to codes."""

import jax

from jaxquant._primitives.arithmetic import divide, round_float, to_codes, widen
from jaxquant._primitives.blocks import apply_by_block
from jaxquant._primitives.checks import check_params, staged
from jaxquant._primitives.stochastic import as_rounding_and_key, draw_noise, is_deterministic
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import ArrayLike, as_floats
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, lay_out, nearest_zero_point
from jaxquant._types.qtype import QType


def quantize(
    x: ArrayLike, params: QParams, *, rounding: str = "half_even", key: jax.Array | None = None
) -> QArray:
    """Computes `clamp(round(x / scale) + zero_point)`. Infinities saturate; NaN gives real zero.

    Args:
        x: Float32, float16 or bfloat16 of any shape. Float64 is rounded to float32 first.
        params: The parameters of the result.
        rounding: "half_even", "half_away", "toward_zero" or "stochastic".
        key: The `jax.random` key of stochastic rounding. Other modes ignore it.

    Example:
        >>> quantize([0.25, 1.7, 99.0], QParams(0.5, 1)).values
        Array([  1,   4, 127], dtype=int8)
    """
    x = as_floats("x", x)
    check_params("params", params)
    rounding, key = as_rounding_and_key(rounding, key)
    return _quantize(x, params, key, rounding=rounding)


@staged("rounding")
def _quantize(x: jax.Array, params: QParams, key: jax.Array | None, *, rounding: str) -> QArray:
    parameters = (*lay_out(params, x.shape), *draw_noise(key, x.shape))
    codes = apply_by_block(_operation, x, *parameters, qtype=params.qtype, rounding=rounding)
    return QArray(codes, params)


def define_quantize(
    x: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    *noise: jax.Array,
    qtype: QType,
    rounding: str,
) -> jax.Array:
    steps = round_float(divide(widen(x), scale), rounding, *noise)
    return to_codes(steps, nearest_zero_point(zero_point, qtype), qtype)


_operation = Operation("quantize", define_quantize, has_kernel=is_deterministic)
_operation.refuse_gradients("quantize")
