"""Exact sums of codes, and the one rounding that makes them a result."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import rescale, round_float, saturate, scale_ratio, to_codes
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.arguments import ArrayLike
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES
from jaxquant.ops._operands import as_result, operands_of, result_operands, to_rank

# The most bytes whose sum is sure to fit in an int32.
MAX_SUMMANDS = 2**23


def sum_codes(codes: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Sums as many of `axes` as the kernel can, from the last one back, and keeps them."""
    taken: list[int] = []
    for axis in reversed(axes):
        count = math.prod(codes.shape[i] for i in (*taken, axis))
        fits = isinstance(count, int) and 0 < count <= MAX_SUMMANDS and codes.dtype.itemsize == 1
        if not fits or (taken and axis != taken[0] - 1):
            break
        if count > 2**12 and count >= 64 * codes.shape[axis]:
            break  # the threads can share these sums, which are few enough for XLA to finish
        taken.insert(0, axis)
    return _sum(codes, axes=tuple(taken)) if taken else codes


def round_sums(
    sums: jax.Array,
    q: QArray,
    to: QParams | None,
    *,
    summands: ArrayLike,
    divisor: ArrayLike | None,
    rounding: str,
    axes: tuple[int, ...] = (),
    most: int | None = None,
) -> QArray:
    """Finishes sums of `summands` codes of `q` each, along `axes`.

    A `divisor` makes averages. If it is an array, `most` bounds it.
    """
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(sums.shape))
    counts = (
        jnp.asarray(count, np.int32) for count in (summands, 1 if divisor is None else divisor)
    )
    if to is None and rounding in FLOAT_MODES and _are_few(most or divisor, q):
        sums = sums.sum(axes, np.int32, keepdims=True)
        operands = (sums, *(to_rank(count, q.ndim) for count in counts), operands_of(q)[2])
        return q._replace(values=_small_average(*operands, dtype=q.qtype.dtype, rounding=rounding))
    codes = _round_sums(
        sums,
        *(to_rank(count, q.ndim) for count in counts),
        *operands_of(q)[1:],
        *result_operands(q, to, shape),
        axes=axes,
        is_average=divisor is not None,
        qtype=(to or q).qtype,
        rounding=rounding,
    )
    return as_result(codes, q, to)


def _are_few(divisor: Any, q: QArray) -> bool:
    """Whether this is an average that float32, which is twice as fast, gets right."""
    return isinstance(divisor, int) and divisor <= 2**11 and q.qtype.bits <= 8


def _define_small_average(
    sums: jax.Array,
    summands: jax.Array,
    divisor: jax.Array,
    zero_point: jax.Array,
    *,
    dtype: np.dtype,
    rounding: str,
) -> jax.Array:
    total = (sums + (divisor - summands) * zero_point).astype(np.float32)
    if rounding == "half_even":
        return jnp.round(_quotient(total, divisor.astype(np.float32))).astype(dtype)
    # A quotient is on a boundary or 2**-12 away from it, and these steps err by less than 2**-13.
    nudge = np.float32(2.0**-13 + 0.5 * (rounding == "half_away"))
    steps = total * (1 / divisor.astype(np.float32)) + jnp.where(total < 0, -nudge, nudge)
    return steps.astype(np.int32).astype(dtype)


def _define_round_sums(
    sums: jax.Array,
    summands: jax.Array,
    divisor: jax.Array,
    input_scale: jax.Array,
    input_zero_point: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    *,
    axes: tuple[int, ...],
    is_average: bool,
    qtype: QType,
    rounding: str,
) -> jax.Array:
    zero_point = nearest_zero_point(zero_point, qtype)
    sums = sums.sum(axes, np.int64, keepdims=True) if axes else sums
    total, summands, count, offset = (
        n.astype(np.float64) for n in (sums, summands, divisor, input_zero_point)
    )
    centred = total - summands * offset
    if rounding not in FLOAT_MODES:
        multiplier, shift = split_multiplier(scale_ratio(input_scale.astype(np.float64), scale))
        # The multiplier takes in the division, and is shifted so as to keep its bits.
        extra = jnp.minimum(31 - jax.lax.clz(divisor), 31 - shift)
        multiplier = (multiplier.astype(np.int64) << extra.astype(np.int64)) // divisor.astype(
            np.int64
        )
        steps = rescale(saturate(centred).astype(np.int32), multiplier, shift + extra, rounding)
        return to_codes(steps, zero_point, qtype)
    # An average with unchanged parameters is that of the raw codes.
    is_raw = is_average & (input_scale == scale) & (input_zero_point == zero_point)
    above, below = (jnp.where(is_raw, 1, s).astype(np.float64) for s in (input_scale, scale))
    steps = _quotient((centred + jnp.where(is_raw, count * offset, 0)) * above, count * below)
    return to_codes(round_float(steps, rounding), jnp.where(is_raw, 0, zero_point), qtype)


def _quotient(above: jax.Array, below: jax.Array) -> jax.Array:
    """Exact where it is a multiple of one half, and so where a rounding could tell."""
    estimate = above * (1 / below)
    nearest = jnp.round(2 * estimate) / 2
    return jnp.where(nearest * below == above, nearest, estimate)


_sum = Operation("sum", lambda codes, axes: codes.sum(axes, np.int32, keepdims=True))
_small_average = Operation("small_average", _define_small_average, has_kernel=no_kernel)
_round_sums = Operation("round_sums", _define_round_sums, has_kernel=no_kernel)
_round_sums.refuse_gradients("ops")
