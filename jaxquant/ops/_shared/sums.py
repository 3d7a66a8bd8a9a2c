"""Exact sums of codes, and the single rounding that turns them into quantized results."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import rescale, round_float, saturate, scale_ratio, to_codes
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import ArrayLike
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT_MODES
from jaxquant.ops._shared.operands import as_result, operands_of, result_operands, to_rank

# The sum of at most this many bytes is sure to fit in an int32.
MAX_SUMMANDS = 2**23
# Float32, which is twice as fast in jnp, gets an average of at most this many bytes right.
_MAX_SMALL_DIVISOR = 2**11


def sum_codes(codes: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Sums over as many of `axes` as the kernel can, last first, and keeps them with size 1."""
    taken: list[int] = []
    for axis in reversed(axes):
        count = math.prod(codes.shape[i] for i in (*taken, axis))
        fits = isinstance(count, int) and 0 < count <= MAX_SUMMANDS and codes.dtype.itemsize == 1
        if not fits or (taken and axis != taken[0] - 1):
            break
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
    max_divisor: int | None = None,
) -> QArray:
    """Adds up `sums` along `axes`, and rounds each total of `summands` codes of `q` to a code.

    With a `divisor` the results are averages. If it is an array, `max_divisor` bounds it.
    """
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(sums.shape))
    counts = [
        to_rank(jnp.asarray(count, np.int32), q.ndim)
        for count in (summands, 1 if divisor is None else divisor)
    ]
    if isinstance(summands, int) and summands * 256**q.values.itemsize <= 256 * MAX_SUMMANDS:
        sums, axes = sums.sum(axes, np.int32, keepdims=True), ()
    bound, is_raw = max_divisor or divisor, to is None and rounding in FLOAT_MODES
    # An average with unchanged parameters is that of the raw codes. The scales drop out, and the
    # zero point matters only where padding is counted.
    if is_raw:
        one = jnp.ones((1,) * q.ndim, np.float32)
        any_zero_point = jnp.full(one.shape, max(q.qtype.qmin, 0), np.int32)
        offset = any_zero_point if divisor is summands else operands_of(q)[2]
        parameters = one, offset, one, offset.astype(np.float32)
    else:
        parameters = *operands_of(q)[1:], *result_operands(q, to, shape)
    is_few = isinstance(bound, int) and bound <= _MAX_SMALL_DIVISOR
    is_small = is_raw and is_few and q.qtype.bits <= 8
    options = {"axes": axes, "is_small": is_small, "qtype": (to or q).qtype, "rounding": rounding}
    return as_result(_round_sums(sums, *counts, *parameters, **options), q, to)


def _small_average(total: jax.Array, divisor: jax.Array, rounding: str) -> jax.Array:
    """Returns the rounded float32 `total / divisor`, for a divisor up to `_MAX_SMALL_DIVISOR`."""
    if rounding == "half_even":
        return jnp.round(_quotient(total, divisor.astype(np.float32)))
    # A quotient is on a boundary or 2**-12 away from it, and these steps err by less than 2**-13.
    nudge = np.float32(2.0**-13 + (0.5 if rounding == "half_away" else 0.0))
    steps = total * (1 / divisor.astype(np.float32)) + jnp.where(total < 0, -nudge, nudge)
    return steps.astype(np.int32)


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
    is_small: bool,
    qtype: QType,
    rounding: str,
) -> jax.Array:
    if is_small:
        raw = sums + (divisor - summands) * input_zero_point
        return _small_average(raw.astype(np.float32), divisor, rounding).astype(qtype.dtype)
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
        multiplier = multiplier.astype(np.int64) << extra.astype(np.int64)
        multiplier //= divisor.astype(np.int64)
        steps = rescale(saturate(centred).astype(np.int32), multiplier, shift + extra, rounding)
        return to_codes(steps, zero_point, qtype)
    # An average with unchanged parameters is that of the raw codes.
    is_raw = (input_scale == scale) & (input_zero_point == zero_point)
    above, below = (jnp.where(is_raw, 1, s).astype(np.float64) for s in (input_scale, scale))
    steps = _quotient((centred + jnp.where(is_raw, count * offset, 0)) * above, count * below)
    return to_codes(round_float(steps, rounding), jnp.where(is_raw, 0, zero_point), qtype)


def _quotient(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """Divides, exactly at the multiples of 1/2, where an error could change the rounding."""
    estimate = numerator * (1 / denominator)
    nearest = jnp.round(2 * estimate) / 2
    return jnp.where(nearest * denominator == numerator, nearest, estimate)


def _sketch(sums: Any, *others: Any, axes: tuple[int, ...], qtype: QType, **options: Any) -> Any:
    summed = tuple(1 if axis in axes else size for axis, size in enumerate(sums.shape))
    return jnp.broadcast_shapes(summed, *(other.shape for other in others)), qtype.dtype


_sum = Operation("sum", lambda codes, axes: codes.sum(axes, np.int32, keepdims=True))
# The kernel takes whole int32 sums. Axes are left only where a sum might need int64.
_round_sums = Operation(
    "round_sums",
    _define_round_sums,
    sketch=_sketch,
    has_kernel=lambda axes, **_: not axes,
    implied=("is_small",),
)
_round_sums.refuse_gradients("ops")


def sum_in_order(terms: jax.Array) -> jax.Array:
    """Sums floats along the last axis from left to right, as a runtime's plain loop does."""
    columns = jnp.moveaxis(terms, -1, 0)
    return jax.lax.scan(lambda total, x: (total + x, None), columns[0], columns[1:], unroll=16)[0]
