"""The named activation functions. Transcendental steps are in float64, so that platforms agree."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import centre, divide, multiply, narrow, saturate, to_codes
from jaxquant._primitives.checks import check_qarray, staged
from jaxquant._primitives.dequantize import define_dequantize
from jaxquant._primitives.multiplier import rescale_by_ratio, split_multiplier
from jaxquant._primitives.quantize import define_quantize
from jaxquant._primitives.requantize import define_requantize, requantize
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.arguments import as_choice, as_flag, as_int, as_real
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES, MODES
from jaxquant.ops._shared.clamp import as_bounds, clamp_codes
from jaxquant.ops._shared.fixed_point import high_multiply, shift_right, truncating_divide
from jaxquant.ops._shared.operands import check_bytes, check_optional, operands_of, target_operands
from jaxquant.ops._shared.tables import apply, through_table


def clip(
    q: QArray,
    min: float | None = None,
    max: float | None = None,
    *,
    to: QParams | None = None,
    rounding: str = "half_even",
) -> QArray:
    """Clamps between real bounds. The other activations take `to` and `rounding` alike.

    Args:
        q: A quantized array of any type and granularity.
        min: The lower bound, or None.
        max: The upper bound, or None.
        to: The parameters of the result; by default those of `q`.
        rounding: A float mode quantizes the float32 result. "double" gives LiteRT's integers.

    Example:
        >>> ops.clip(QArray([-3, 1, 9], QParams(0.5)), 0, 2).values
        Array([0, 1, 4], dtype=int8)
    """
    return _activate("clip", q, to, rounding, MODES, as_bounds((min, max), "(min, max)"))


def relu(q: QArray, *, to: QParams | None = None, rounding: str = "half_even") -> QArray:
    """Replaces negative numbers by zero, as `clip(q, 0)` does."""
    return clip(q, 0, to=to, rounding=rounding)


def relu6(q: QArray, *, to: QParams | None = None, rounding: str = "half_even") -> QArray:
    """Clamps between 0 and 6, as `clip(q, 0, 6)` does."""
    return clip(q, 0, 6, to=to, rounding=rounding)


def leaky_relu(
    q: QArray,
    negative_slope: float = 0.01,
    *,
    to: QParams | None = None,
    rounding: str = "half_even",
) -> QArray:
    """Computes `jax.nn.leaky_relu`, in any mode; see `clip`."""
    if not abs(slope := as_real("negative_slope", negative_slope)) < 2.0**127:
        raise ValueError(f"negative_slope must be a finite float32, got {negative_slope}")
    return _activate("leaky_relu", q, to, rounding, MODES, (float(np.float32(slope)),))


def hard_swish(q: QArray, *, to: QParams | None = None, rounding: str = "half_even") -> QArray:
    """Computes `jax.nn.hard_swish`, in a float mode or, for 8 bits, in "double"; see `clip`."""
    if (rounding := as_choice("rounding", rounding, (*FLOAT_MODES, "double"))) == "double":
        check_bytes("q", q)
    return _activate("hard_swish", q, to, rounding, MODES)


def gelu(
    q: QArray, approximate: bool = True, *, to: QParams | None = None, rounding: str = "half_even"
) -> QArray:
    """Computes `jax.nn.gelu`, in a float mode; see `clip`."""
    return _activate("gelu", q, to, rounding, FLOAT_MODES, (as_flag("approximate", approximate),))


def sigmoid(q: QArray, *, to: QParams | None = None, rounding: str = "half_even") -> QArray:
    """Computes the logistic function, in a float mode. By default its codes span 0 to 1."""
    check_qarray("q", q)
    return _activate("sigmoid", q, spanning(q.qtype, 0, 1) if to is None else to, rounding)


def tanh(q: QArray, *, to: QParams | None = None, rounding: str = "half_even") -> QArray:
    """Computes the hyperbolic tangent, in a float mode. By default its codes span -1 to 1."""
    check_qarray("q", q)
    return _activate("tanh", q, spanning(q.qtype, -1, 1) if to is None else to, rounding)


def yolo(
    q: QArray, classes: int, *, to: QParams | None = None, fn: Callable[..., Any] = jax.nn.sigmoid
) -> QArray:
    """Applies `fn` to every channel of each box except its width and height.

    The last axis holds boxes of x, y, width, height, confidence and `classes` scores.
    """
    check_qarray("q", q)
    size, to = 5 + as_int("classes", classes), q.params if to is None else to
    if size < 5 or q.ndim == 0 or q.shape[-1] % size:
        raise ValueError(f"q must end in boxes of 5 + classes = {size} channels, got {q.shape}")
    is_extent = np.broadcast_to(np.isin(np.arange(q.shape[-1]) % size, (2, 3)), q.shape)
    return QArray(jnp.where(is_extent, requantize(q, to).values, apply(fn, q, to=to).values), to)


def spanning(qtype: QType, low: float, high: float) -> QParams:
    """Returns the customary parameters for results from `low` to `high`, stored like `qtype`."""
    if qtype.bits > 8:
        return QParams(max(-low, high) / 2**15, 0, "QSYMM16")
    qtype, scale = QType(8, qtype.signed), (high - low) / 256
    return QParams(scale, min(qtype.qmin - low / scale, qtype.qmax), qtype)


def _activate(
    function: str,
    q: QArray,
    to: QParams | None,
    rounding: str,
    modes: Sequence[str] = FLOAT_MODES,
    constants: tuple[Any, ...] = (),
) -> QArray:
    check_qarray("q", q)
    check_optional(to)
    rounding = as_choice("rounding", rounding, modes)
    return _activated(q, to, function=function, constants=constants, rounding=rounding)


@staged("function", "constants", "rounding")
def _activated(q: QArray, to: QParams | None, **options: Any) -> QArray:
    def compute(q: QArray, to: QParams) -> QArray:
        operands = (*operands_of(q), *target_operands(to, q.shape))
        return QArray(_activation(*operands, qtype=to.qtype, **options), to)

    if to is None and options["function"] == "clip":  # "clamp" skips the requantization.
        options["function"] = "clamp"
    # A table of 16-bit codes pays off only for an array with more elements than the table.
    is_small = q.qtype.bits > 8 and isinstance(q.values.size, int) and q.values.size <= 2**16
    is_direct = is_small or options["function"] == "clamp"
    run = compute if is_direct else functools.partial(through_table, compute)
    return run(q, q.params if to is None else to)


def _in_float64(function: Callable[..., jax.Array], x: jax.Array, *constants: Any) -> jax.Array:
    return narrow(function(x.astype(np.float64), *constants))


_IN_FLOAT: dict[str, Callable[..., jax.Array]] = {
    "leaky_relu": lambda x, slope: jnp.where(x < 0, multiply(x, jnp.float32(slope)), x),
    "hard_swish": lambda x: multiply(x, divide(jnp.clip(x + 3, 0, 6), jnp.float32(6))),
    "gelu": functools.partial(_in_float64, jax.nn.gelu),
    "sigmoid": lambda x: divide(jnp.float32(1), 1 + _in_float64(jnp.exp, -x)),
    "tanh": functools.partial(_in_float64, jnp.tanh),
}


def _definition(
    *operands: jax.Array, function: str, constants: Any, qtype: QType, rounding: str
) -> jax.Array:
    codes, input_scale, input_zero_point, scale, zero_point = operands
    if function in ("clip", "clamp"):
        if function == "clip":
            codes = define_requantize(*operands, qtype=qtype, rounding=rounding)
        codes = jnp.broadcast_arrays(codes, *operands)[0]
        return clamp_codes(codes, scale, zero_point, constants, qtype, rounding)
    if rounding in FLOAT_MODES:
        reals = _IN_FLOAT[function](define_dequantize(*operands[:3]), *constants)
        return define_quantize(reals, scale, zero_point, qtype=qtype, rounding=rounding)
    x = centre(codes, input_zero_point)
    if function == "leaky_relu":
        (slope,) = constants
        negative = rescale_by_ratio(
            x * int(math.copysign(1, slope)), (input_scale, abs(slope)), scale, rounding
        )
        steps = jnp.where(x < 0, negative, rescale_by_ratio(x, (input_scale,), scale, rounding))
    else:
        steps = _hard_swish_in_16_bits(x.astype(np.int64) << 7, input_scale / 128, scale)
    return to_codes(steps, nearest_zero_point(zero_point, qtype), qtype)


def _hard_swish_in_16_bits(x: jax.Array, input_scale: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns hard swish in quantization steps of `scale`, by LiteRT's 16-bit arithmetic."""

    def ratio_to(divisor: jax.Array) -> tuple[jax.Array, jax.Array]:
        parts = split_multiplier(divide(input_scale, divisor).astype(np.float64))
        multiplier, shift = (part.astype(np.int64) for part in parts)
        return saturate(shift_right(multiplier, 16), 16), shift

    # The gate is x / 3, saturated to between -1 and 1, and then mapped to between 0 and 1.
    multiplier, shift = ratio_to(jnp.float32(3 / 2**15))
    gate = high_multiply(saturate(x << jnp.maximum(-shift - 1, 0), 16), multiplier, 16)
    gate = jnp.where(shift < 0, saturate(2 * gate, 16), shift_right(gate, jnp.maximum(shift, 0)))
    multiplier, shift = ratio_to(scale)
    product = ((gate + 2**15) >> 1) * high_multiply(x, multiplier, 16)
    truncated = truncating_divide(product, 2**15)
    return shift_right(truncated << jnp.maximum(-shift, 0), jnp.maximum(shift, 0))


_activation = Operation("activation", _definition, has_kernel=no_kernel)
_activation.refuse_gradients("ops")
