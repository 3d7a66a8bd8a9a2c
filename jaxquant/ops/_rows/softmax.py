"""Softmax and log-softmax, from a table of integer exponentials whose sum is exact."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import multiply, narrow, rescale, scale_ratio, to_codes
from jaxquant._primitives.checks import check_qarray, staged
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._primitives.quantize import define_quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.arguments import as_axis, as_choice, as_real
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES
from jaxquant.ops._elementwise.activations import spanning
from jaxquant.ops._rows.wide_softmax import wide_softmax
from jaxquant.ops._shared.fixed_point import (
    exp_of_negative,
    high_multiply,
    one_over_one_plus,
    shift_right,
)
from jaxquant.ops._shared.formulas import on_rows
from jaxquant.ops._shared.operands import (
    check_optional,
    operands_of,
    require_shared,
    target_operands,
)


def softmax(
    q: QArray,
    *,
    to: QParams | None = None,
    axis: int = -1,
    beta: float = 1.0,
    rounding: str = "half_even",
) -> QArray:
    """Returns `softmax(beta * q)` along `axis`.

    Args:
        q: Codes whose parameters do not vary along `axis`.
        to: The parameters of the result. By default its codes span 0 to 1 in steps of 1/256, or
            for a 16-bit `q` of 2**-15.
        axis: Any axis.
        beta: The factor of the logits, which must not be negative.
        rounding: A float mode, or "double" for LiteRT's integers, which are then requantized to
            `to`.

    Example:
        >>> ops.softmax(QArray([0, 0, 7], QParams(0.1))).dequantize().tolist()
        [0.25, 0.25, 0.5]
    """
    rounding = as_choice("rounding", rounding, (*FLOAT_MODES, "double"))
    if rounding == "double" and to is not None:
        check_optional(to)
        result = softmax(q, axis=axis, beta=beta, rounding=rounding)
        return requantize(result, to, rounding=rounding)
    return _checked_softmax(q, to, axis, beta, rounding, logarithm=False)


def log_softmax(
    q: QArray,
    *,
    to: QParams | None = None,
    axis: int = -1,
    beta: float = 1.0,
    rounding: str = "half_even",
) -> QArray:
    """Returns the logarithm of `softmax`, in a float mode. By default its codes span -16 to 0."""
    rounding = as_choice("rounding", rounding, FLOAT_MODES)
    return _checked_softmax(q, to, axis, beta, rounding, logarithm=True)


def _checked_softmax(
    q: QArray, to: QParams | None, axis: int, beta: float, rounding: str, logarithm: bool
) -> QArray:
    """Checks the arguments, and returns the softmax or, with `logarithm`, the log-softmax."""
    check_qarray("q", q)
    check_optional(to)
    axis = as_axis("axis", axis, q.ndim)
    require_shared("q", q, [axis], "alike along the axis of the softmax")
    if not 0 <= (beta := as_real("beta", beta)) < 2.0**127:
        raise ValueError(f"beta must be finite and not negative, got {beta}")
    if to is None:
        to = spanning(q.qtype, -16, 0) if logarithm else spanning(q.qtype, 0, 1)
    beta = float(np.float32(beta))
    return _staged_softmax(q, to, axis=axis, beta=beta, rounding=rounding, logarithm=logarithm)


@staged("axis", "beta", "rounding", "logarithm")
def _staged_softmax(q: QArray, to: QParams, *, axis: int, beta: float, **options: Any) -> QArray:
    operands = (*operands_of(q)[:2], *target_operands(to, q.shape))
    codes, input_scale, *target = (jnp.moveaxis(operand, axis, -1) for operand in operands)
    if any(parameter.shape[-1] != 1 for parameter in target):
        raise ValueError(f"to must be alike along the axis of the softmax, {axis}, got {to}")
    if q.qtype.bits > 8:
        rows = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, -1), q)
        row_params = to._replace(scale=target[0], zero_point=target[1], axis=None, block_size=None)
        if options["rounding"] == "double":
            result = wide_softmax(rows, to=row_params, beta=beta).values
        else:
            result = on_rows(_define_in_float64, rows, to=row_params, beta=beta, **options).values
        return QArray(jnp.moveaxis(result, -1, axis), to)
    table = _exponentials(input_scale, beta=beta, is_fixed_point=options["rounding"] == "double")
    result = _softmax(codes, *table, *target, qtype=to.qtype, **options)
    return QArray(jnp.moveaxis(result, -1, axis), to)


def _define_exponentials(
    scale: jax.Array, *, beta: float, is_fixed_point: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns a table of exponentials, and the exponent of one quantization step.

    Entry 255 - d of the table is for a code that is d below the greatest.
    """
    step = jnp.minimum(scale.astype(np.float64) * beta, 2.0**100)
    differences = np.arange(-255, 1).reshape((1,) * (scale.ndim - 1) + (-1,))
    if is_fixed_point:
        multiplier, shift = split_multiplier(step * 2**26)
        exponents = rescale(jnp.asarray(differences), multiplier, shift, "double")
        reach = (31 << 26) >> jnp.maximum(-shift, 0).astype(np.int64)
        table = jnp.where(differences < -reach, 0, exp_of_negative(exponents, 5))
    else:
        table = jnp.round(jnp.exp(step * np.float64(differences)) * 2**30)
    return table.astype(np.int32), narrow(step)


def _definition(
    codes: jax.Array,
    table: jax.Array,
    exponent_step: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    *,
    qtype: QType,
    rounding: str,
    logarithm: bool,
) -> jax.Array:
    codes = codes.astype(np.int32)
    differences = codes - codes.max(-1, keepdims=True, initial=-128)
    entries = jnp.take_along_axis(table, differences + 255, -1, mode="promise_in_bounds")
    if rounding == "double":
        steps = _divide_in_fixed_point(entries.astype(np.int64))
        return to_codes(steps, nearest_zero_point(zero_point, qtype), qtype)
    total = entries.sum(-1, np.int64, keepdims=True).astype(np.float64)
    if logarithm:
        exponents = multiply(differences.astype(np.float32), exponent_step)
        reals = exponents - jnp.log(total * 2.0**-30).astype(np.float32)
    else:
        reciprocal = scale_ratio(jnp.float64(1), total).astype(np.float32)
        reals = multiply(entries.astype(np.float32), reciprocal)
    return define_quantize(reals, scale, zero_point, qtype=qtype, rounding=rounding)


def _define_in_float64(
    *operands: jax.Array, qtype: QType, beta: float, rounding: str, logarithm: bool
) -> jax.Array:
    """Computes softmax or log-softmax of 16-bit codes, for which a table would be too large."""
    codes, input_scale, _, scale, zero_point = operands
    greatest = codes.max(-1, keepdims=True, initial=np.iinfo(codes.dtype).min)
    differences = codes.astype(np.int32) - greatest.astype(np.int32)
    exponents = multiply(differences.astype(np.float64), input_scale.astype(np.float64) * beta)
    entries = jnp.round(jnp.exp(exponents) * 2**30)
    total = entries.sum(-1, keepdims=True)
    reals = exponents - jnp.log(total * 2.0**-30) if logarithm else scale_ratio(entries, total)
    return define_quantize(
        narrow(reals), scale, zero_point.astype(np.float32), qtype=qtype, rounding=rounding
    )


def _divide_in_fixed_point(entries: jax.Array) -> jax.Array:
    """Divides each entry by the sum of its row, and returns the quotients in 256ths."""
    # The sum has 19 bits after the point, and is then scaled to between 1 and 2.
    total = shift_right(entries, 12).sum(-1, keepdims=True)
    zeros = jax.lax.clz(total)
    fraction = (total << zeros - 1 >> 31) - 2**31
    reciprocal = one_over_one_plus(fraction)
    return shift_right(high_multiply(entries, reciprocal), 67 - zeros)


_exponentials = Operation(
    "exponentials", _define_exponentials, has_kernel=no_kernel, multiple_results=True, roles="#->#"
)
_exponentials.refuse_gradients("ops")
_softmax = Operation("softmax", _definition, roles="#->#")
_softmax.refuse_gradients("ops")
