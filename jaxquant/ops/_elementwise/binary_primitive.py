"""The primitives of the operators on two quantized arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import centre, divide, multiply, narrow, saturate, to_codes
from jaxquant._primitives.dequantize import define_dequantize
from jaxquant._primitives.multiplier import rescale_by_ratio
from jaxquant._primitives.quantize import define_quantize
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.qparams import MAX_SCALE, MIN_SCALE, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES
from jaxquant.ops._products.cuda import ADDITION
from jaxquant.ops._products.primitive import rescale_product
from jaxquant.ops._shared.clamp import bound_code

_IN_FLOAT: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": multiply,
    "divide": divide,
    "minimum": jnp.minimum,
    "maximum": jnp.maximum,
    "squared_difference": lambda a, b: multiply(a - b, a - b),
    "power": lambda a, b: narrow(a.astype(np.float64) ** b.astype(np.float64)),
    "prelu": lambda a, b: jnp.where(a > 0, a, multiply(a, b)),
}


def _definition(
    a: jax.Array,
    a_scale: jax.Array,
    a_zero_point: jax.Array,
    b: jax.Array,
    b_scale: jax.Array,
    b_zero_point: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    factor: jax.Array,
    low: jax.Array,
    high: jax.Array,
    *,
    operation: str,
    qtype: QType,
    rounding: str,
    are_uniform: bool,
) -> jax.Array:
    divisor = jnp.clip(divide(scale, factor), MIN_SCALE, MAX_SCALE)
    if rounding in FLOAT_MODES:
        reals = _IN_FLOAT[operation](
            define_dequantize(a, a_scale, a_zero_point), define_dequantize(b, b_scale, b_zero_point)
        )
        codes = define_quantize(reals, divisor, zero_point, qtype=qtype, rounding=rounding)
    else:
        shift = 20 if a.dtype.itemsize == b.dtype.itemsize == 1 else 15
        x, y = centre(a, a_zero_point), centre(b, b_zero_point)
        plain = operation.removeprefix("xnnpack_")
        steps = _in_fixed_point(plain, x, a_scale, y, b_scale, divisor, shift, rounding)
        if operation == "xnnpack_multiply":
            steps = rescale_product(x * y, a_scale, b_scale, scale, "half_even")
        elif operation != plain:
            signed = y if plain == "add" else -y
            steps = _xnnpack_sum(x, divide(a_scale, scale), signed, divide(b_scale, scale), steps)
        codes = to_codes(steps, nearest_zero_point(zero_point, qtype), qtype)
    limits = (bound_code(bound, scale, zero_point, qtype, rounding) for bound in (low, high))
    return jnp.clip(codes, *limits)


def _in_fixed_point(
    operation: str,
    a: jax.Array,
    a_scale: jax.Array,
    b: jax.Array,
    b_scale: jax.Array,
    scale: jax.Array,
    shift: int,
    rounding: str,
) -> jax.Array:
    """Applies `operation` to centred codes as LiteRT does, in quantization steps of `scale`."""
    if operation in ("add", "subtract"):
        greater = jnp.maximum(a_scale, b_scale)
        a = rescale_by_ratio(a << shift, (a_scale, 0.5), greater, rounding)
        b = rescale_by_ratio(b << shift, (b_scale, 0.5), greater, rounding)
        total = a + b if operation == "add" else a - b
        return rescale_by_ratio(total, (greater, 2.0 ** (1 - shift)), scale, rounding)
    exact = saturate(a.astype(np.int64) * b.astype(np.int64))
    product = rescale_by_ratio(exact, (a_scale, b_scale), scale, rounding)
    if operation == "multiply":
        return product
    return jnp.where(a < 0, product, rescale_by_ratio(a, (a_scale,), scale, rounding))


def _xnnpack_sum(
    a: jax.Array, a_ratio: jax.Array, b: jax.Array, b_ratio: jax.Array, builtin: jax.Array
) -> jax.Array:
    """Adds centred codes as XNNPACK does, with 21 bits for the greater multiplier."""
    greater = jnp.maximum(a_ratio, b_ratio)
    # XNNPACK leaves extreme ratios to LiteRT's own kernel, whose result is `builtin`.
    fits = (jnp.minimum(a_ratio, b_ratio) >= 2.0**-10) & (greater < 256)
    shift = jnp.where(fits, 127 + 20 - (jax.lax.bitcast_convert_type(greater, np.int32) >> 23), 1)
    a_factor, b_factor = (
        jnp.round(ratio * (1 << shift).astype(np.float32)).astype(np.int32)
        for ratio in (a_ratio, b_ratio)
    )
    steps = a * a_factor + b * b_factor + (1 << shift - 1) >> shift
    return jnp.where(fits, steps.astype(builtin.dtype), builtin)


def _sketch(*operands: Any, qtype: QType, **options: Any) -> Any:
    return jnp.broadcast_shapes(*(operand.shape for operand in operands)), qtype.dtype


def _has_kernel(*, operation: str, rounding: str, are_uniform: bool, qtype: QType) -> bool:
    is_rare = operation == "power" or (operation == "prelu" and rounding not in FLOAT_MODES)
    return are_uniform and not is_rare


def _define_comparison(*operands: Any, operation: str) -> jax.Array:
    a, b = define_dequantize(*operands[:3]), define_dequantize(*operands[3:])
    return getattr(jnp, operation)(a, b)


binary = Operation(
    "binary",
    _definition,
    sketch=_sketch,
    has_kernel=_has_kernel,
    cuda_kernel=ADDITION,
    implied=("are_uniform",),
)
binary.refuse_gradients("ops")
comparison = Operation("comparison", _define_comparison, has_kernel=no_kernel)
comparison.refuse_gradients("ops")
