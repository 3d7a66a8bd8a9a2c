"""Reductions. Parameters may vary along the axes that are not reduced, and keep to those axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import narrow
from jaxquant._primitives.checks import check_params, check_qarray, staged
from jaxquant._primitives.dequantize import define_dequantize
from jaxquant._primitives.quantize import define_quantize
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.arguments import as_axis, as_choice, as_flag
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES, MODES
from jaxquant.ops._shared.operands import (
    as_axes,
    check_optional,
    operands_of,
    require_shared,
    target_operands,
)
from jaxquant.ops._shared.sums import round_sums, sum_codes

Axes = int | Sequence[int] | None


def mean(
    q: QArray,
    axis: Axes = None,
    *,
    to: QParams | None = None,
    keepdims: bool = False,
    rounding: str = "half_even",
) -> QArray:
    """Returns the exact mean, rounded once. The other reductions take the same arguments.

    Args:
        q: The quantized array, whose parameters do not vary along `axis`.
        axis: One axis, several, or None for all.
        to: The parameters of the result; by default those of `q`.
        keepdims: Whether the reduced axes stay, with size 1.
        rounding: Any mode. "double" gives LiteRT's integers.

    Example:
        >>> ops.mean(QArray([[1, 2], [4, 9]], QParams(0.5)), 1).values
        Array([2, 6], dtype=int8)
    """
    return _reduce("mean", q, axis, to, keepdims, as_choice("rounding", rounding, MODES))


def sum(
    q: QArray,
    axis: Axes = None,
    *,
    to: QParams,
    keepdims: bool = False,
    rounding: str = "half_even",
) -> QArray:
    """Returns the exact sum, rounded once; see `mean`."""
    check_params("to", to)
    return _reduce("sum", q, axis, to, keepdims, as_choice("rounding", rounding, MODES))


def prod(
    q: QArray,
    axis: Axes = None,
    *,
    to: QParams,
    keepdims: bool = False,
    rounding: str = "half_even",
) -> QArray:
    """Returns the product, computed in float64 and quantized in a float mode; see `mean`."""
    check_params("to", to)
    return _reduce("prod", q, axis, to, keepdims, as_choice("rounding", rounding, FLOAT_MODES))


def min(q: QArray, axis: Axes = None, *, keepdims: bool = False) -> QArray:
    """Returns the least element, with the parameters of `q`."""
    return _reduce("min", q, axis, None, keepdims, None)


def max(q: QArray, axis: Axes = None, *, keepdims: bool = False) -> QArray:
    """Returns the greatest element, with the parameters of `q`."""
    return _reduce("max", q, axis, None, keepdims, None)


def argmin(q: QArray, axis: int | None = None, *, keepdims: bool = False) -> jax.Array:
    """Returns the index of the first least element."""
    return _locate(jnp.argmin, q, axis, keepdims)


def argmax(q: QArray, axis: int | None = None, *, keepdims: bool = False) -> jax.Array:
    """Returns the index of the first greatest element."""
    return _locate(jnp.argmax, q, axis, keepdims)


def _checked_axes(q: QArray, axis: Any, may_be_empty: bool = False) -> tuple[int, ...]:
    check_qarray("q", q)
    axes = as_axes(axis, q.ndim)
    require_shared("q", q, axes, "alike along the reduced axes")
    count = math.prod(q.shape[i] for i in axes)
    if isinstance(count, int) and not (0 if may_be_empty else 1) <= count < 2**31:
        raise ValueError(
            f"the reduced axes must hold from 1 to 2**31 - 1 elements, got axes {axes} of {q.shape}"
        )
    return axes


def _locate(function: Any, q: QArray, axis: Any, keepdims: Any) -> jax.Array:
    _checked_axes(q, axis)
    axis = None if axis is None else as_axis("axis", axis, q.ndim)
    return function(q.values, axis, keepdims=as_flag("keepdims", keepdims))


def _reduce(kind: str, q: QArray, axis: Any, to: Any, keepdims: Any, rounding: Any) -> QArray:
    axes = _checked_axes(q, axis, may_be_empty=kind in ("sum", "prod"))
    check_optional(to)
    dropped = () if as_flag("keepdims", keepdims) else axes
    return _reduced(q, to, kind=kind, axes=axes, dropped=dropped, rounding=rounding)


@staged("kind", "axes", "dropped", "rounding")
def _reduced(
    q: QArray, to: QParams | None, *, kind: str, axes: Any, dropped: Any, rounding: str
) -> QArray:
    if to is not None:
        shape = [1 if i in axes else size for i, size in enumerate(q.shape) if i not in dropped]
        scale, zero_point = (jnp.expand_dims(p, dropped) for p in target_operands(to, tuple(shape)))
        to = to._replace(scale=scale, zero_point=zero_point, axis=None, block_size=None)
    if kind in ("min", "max"):
        result = q._replace(values=getattr(jnp, kind)(q.values, axes, keepdims=True))
    elif kind == "prod" and to is not None:
        operands = (*operands_of(q), to.scale, to.zero_point)
        result = QArray(_prod(*operands, axes=axes, qtype=to.qtype, rounding=rounding), to)
    else:
        count = math.prod(q.shape[i] for i in axes)
        divisor = count if kind == "mean" else None
        sums = sum_codes(q.values, axes)
        result = round_sums(
            sums, q, to, summands=count, divisor=divisor, rounding=rounding, axes=axes
        )
    return jax.tree.map(lambda leaf: leaf.squeeze(dropped), result)


def _define_prod(
    *operands: jax.Array, axes: tuple[int, ...], qtype: QType, rounding: str
) -> jax.Array:
    """Multiplies in pairs, to fix the order, and sums the exponents apart, to avoid overflow."""
    fraction, exponent = jnp.frexp(define_dequantize(*operands[:3]).astype(np.float64))
    exponent = exponent.sum(axes, np.int64, keepdims=True)
    for axis in axes:
        while (size := fraction.shape[axis]) != 1:
            padding = 2 if size == 0 else size % 2
            widths = [(0, padding if i == axis else 0) for i in range(fraction.ndim)]
            first, second = jnp.split(jnp.pad(fraction, widths, constant_values=1), 2, axis)
            fraction, carry = jnp.frexp(first * second)
            exponent += carry.sum(axes, np.int64, keepdims=True)
    power = jax.lax.bitcast_convert_type(exponent.clip(-200, 200) + 1023 << 52, np.float64)
    reals = narrow(fraction * power)
    return define_quantize(reals, *operands[3:], qtype=qtype, rounding=rounding)


_prod = Operation("prod", _define_prod, has_kernel=no_kernel)
_prod.refuse_gradients("ops")
