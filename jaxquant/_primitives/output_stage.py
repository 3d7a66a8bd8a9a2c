"""The fixed-point output stage: int32 accumulators to codes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import (
    INT32_MAX,
    INT32_MIN,
    MAX_SHIFT,
    MIN_SHIFT,
    rescale,
    saturating_add,
    to_codes,
)
from jaxquant._primitives.checks import check, staged
from jaxquant._runtime.assertion import report_to_checkify
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import (
    ArrayLike,
    Rule,
    as_axis,
    as_choice,
    as_int,
    as_integers,
    as_numbers,
    cast,
    in_range,
    is_concrete,
    is_integer,
    saturate,
)
from jaxquant._types.qparams import at_rank, nearest_zero_point
from jaxquant._types.qtype import QASYMM8_SIGNED, QType, QTypeLike, as_qtype, zero_point_rule
from jaxquant._types.rounding import MODES

_PARAMETERS = ("bias", "multiplier", "shift", "zero_point", "min", "max")


def output_stage(
    acc: ArrayLike,
    multiplier: ArrayLike,
    shift: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    zero_point: ArrayLike = 0,
    qtype: QTypeLike = QASYMM8_SIGNED,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    axis: int = -1,
    rounding: str = "double",
) -> jax.Array:
    """Computes `clamp(rescale(acc + bias) + zero_point, min, max)`. Every step saturates.

    Each parameter is an integer scalar or a vector along `axis`, and may be traced.

    Args:
        acc: Int32 accumulators of any shape.
        multiplier: From 0 to `2**31 - 1`. With `shift`, as `quantize_multiplier` gives them.
        shift: A right shift from -30 to 31: the factor is `multiplier * 2**(-31 - shift)`.
        bias: Added before the rescaling.
        zero_point: Added after it. A float, as QParams holds it, is rounded.
        qtype: The type of the result's codes.
        min: The lowest code to give, or None for the type's.
        max: The highest code to give, or None for the type's.
        axis: The axis that vector parameters lie along.
        rounding: Any fixed-point or float mode.

    Example:
        >>> output_stage([100, -2], 2**30, 1, bias=[40, 0])
        Array([35, -1], dtype=int8)
    """
    acc, qtype = as_integers("acc", acc, np.int32), as_qtype(qtype)
    rounding = as_choice("rounding", rounding, MODES)
    parameters = (
        _as_int32(in_range("bias", INT32_MIN, INT32_MAX), 0 if bias is None else bias),
        _as_int32(in_range("multiplier", 0, INT32_MAX), multiplier),
        _as_int32(in_range("shift", MIN_SHIFT, MAX_SHIFT), shift),
        _as_zero_point(zero_point, qtype),
        _as_int32(in_range("min", INT32_MIN, qtype.qmax), qtype.qmin if min is None else min),
        _as_int32(in_range("max", qtype.qmin, INT32_MAX), qtype.qmax if max is None else max),
    )
    if min is not None and max is not None:
        _check_order(*parameters[-2:])
    is_unused = as_int("axis", axis) == -1 and acc.ndim == 0
    channel_axis = None if is_unused else as_axis("axis", axis, acc.ndim)
    return _output_stage(acc, *parameters, axis=channel_axis, qtype=qtype, rounding=rounding)


def _as_int32(rule: Rule, value: Any) -> jax.Array:
    array = as_numbers(rule.name, value)
    if not is_integer(array) and array.size != 0:
        raise TypeError(f"{rule.name} must be integers, {rule.must_be}, got {array.dtype}")
    # A traced array of a narrow dtype cannot be compared with bounds that the dtype lacks.
    if is_concrete(array) or array.dtype == np.int64:
        check(rule, array)
        return cast(saturate(array, np.int32), np.int32)
    converted = cast(saturate(array, np.int32), np.int32)
    check(rule, converted)
    return converted


def _as_zero_point(value: Any, qtype: QType) -> jax.Array:
    array = as_numbers("zero_point", value)
    if is_integer(array):
        return _as_int32(zero_point_rule(qtype), array)
    check(zero_point_rule(qtype), array)
    return cast(array, np.float32)


def _check_order(low: jax.Array, high: jax.Array) -> None:
    if low.size != high.size and 1 not in (low.size, high.size):
        return  # `at_rank` will refuse these shapes.
    if is_concrete(low) and is_concrete(high):
        bound = np.ravel(np.asarray(high))
        rule = Rule("min", f"at most max, {bound.squeeze()}", lambda values: values <= bound)
        rule.enforce(np.ravel(np.asarray(low)))
    else:
        report_to_checkify(low.ravel() <= high.ravel(), "jaxquant: min must be at most max")


@staged("axis", "qtype", "rounding")
def _output_stage(
    acc: jax.Array, *parameters: jax.Array, axis: int | None, qtype: QType, rounding: str
) -> jax.Array:
    operands = {
        name: at_rank(name, parameter, acc.shape, axis)
        for name, parameter in zip(_PARAMETERS, parameters, strict=True)
    }
    if qtype.symmetric or not is_integer(operands["zero_point"]):
        operands["zero_point"] = nearest_zero_point(
            operands["zero_point"].astype(np.float32), qtype
        )
    return _operation(acc, *operands.values(), qtype=qtype, rounding=rounding)


def _definition(
    acc: jax.Array,
    bias: jax.Array,
    multiplier: jax.Array,
    shift: jax.Array,
    zero_point: jax.Array,
    low: jax.Array,
    high: jax.Array,
    *,
    qtype: QType,
    rounding: str,
) -> jax.Array:
    multiplier, shift = jnp.maximum(multiplier, 0), jnp.clip(shift, MIN_SHIFT, MAX_SHIFT)
    steps = rescale(saturating_add(acc, bias), multiplier, shift, rounding)
    low, high = (jnp.clip(b, qtype.qmin, qtype.qmax).astype(qtype.dtype) for b in (low, high))
    codes = to_codes(steps, jnp.clip(zero_point, qtype.qmin, qtype.qmax), qtype)
    return jnp.minimum(jnp.maximum(codes, low), high)


_operation = Operation("output_stage", _definition)
