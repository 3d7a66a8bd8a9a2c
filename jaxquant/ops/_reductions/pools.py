"""Max and average pooling."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._primitives.checks import check_qarray, staged
from jaxquant._primitives.requantize import requantize
from jaxquant._runtime.primitive import Operation
from jaxquant._types.arguments import as_choice, as_flag
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.rounding import MODES
from jaxquant.ops._shared.operands import check_optional, require_shared
from jaxquant.ops._shared.sums import MAX_SUMMANDS, round_sums, sum_codes
from jaxquant.ops._shared.windows import (
    Padding,
    Sizes,
    Windows,
    as_windows,
    axes_missing_from_nhwc,
    spatial_rank,
)


def max_pool(
    q: QArray,
    window: Sizes | None = None,
    *,
    to: QParams | None = None,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    rounding: str = "half_even",
) -> QArray:
    """Returns the greatest element of each window, ignoring the padding.

    Args:
        q: NHWC or NWC codes. Parameters may vary by example and by channel.
        window: (height, width) or (width,). An integer is a square, or a width if `q` is NWC.
            None is the whole image, whose axes stay with size 1.
        to: The parameters of the result; by default those of `q`.
        strides: Sizes in the form of `window`, which is their default.
        padding: "SAME", "VALID", an integer, or an integer or (before, after) per spatial axis.
        rounding: The mode of the requantization to `to`.

    Example:
        >>> ops.max_pool(QArray([[[1], [5], [4], [2]]], QParams(1)), 2).values.tolist()
        [[[5], [4]]]
    """
    rank, windows = _as_pooling(q, to, window, strides, padding)
    rounding = as_choice("rounding", rounding, MODES)
    result = q._replace(values=_pooled(q.values, windows=windows, rank=rank, dtype=q.qtype.dtype))
    return result if to is None else requantize(result, to, rounding=rounding)


def avg_pool(
    q: QArray,
    window: Sizes | None = None,
    *,
    to: QParams | None = None,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = False,
    rounding: str = "half_away",
) -> QArray:
    """Returns the mean of each window, rounded once, by default as LiteRT does; see `max_pool`.

    With `count_include_pad`, padding counts as real zeros.
    """
    rank, windows = _as_pooling(q, to, window, strides, padding)
    return _avg_pool(
        q,
        to,
        windows=windows,
        rank=rank,
        counts_padding=as_flag("count_include_pad", count_include_pad),
        rounding=as_choice("rounding", rounding, MODES),
    )


def _as_pooling(q: QArray, to: Any, window: Any, strides: Any, padding: Any) -> tuple[int, Windows]:
    """Checks a pool's arguments, and returns the number of spatial axes and the windows."""
    check_qarray("q", q)
    check_optional(to)
    rank = spatial_rank(q.shape, window)
    require_shared("q", q, range(-rank - 1, -1), "alike over each image")
    sizes = q.shape[-rank - 1 : -1]
    window = sizes if window is None else window
    windows = as_windows(sizes, window, window if strides is None else strides, padding)
    if 0 in sizes or any(pad >= windows.window[i // 2] for i, pad in enumerate(windows.padding)):
        raise ValueError(
            f"each window must hold a pixel, got window {window} and padding {padding} "
            f"for shape {q.shape}"
        )
    limit = MAX_SUMMANDS >> 8 if q.qtype.bits > 8 else MAX_SUMMANDS
    if math.prod(windows.window) > limit:
        raise ValueError(
            f"window must have at most 2**{limit.bit_length() - 1} elements, got {window}"
        )
    return rank, windows


@staged("windows", "rank", "dtype")
def _pooled(codes: jax.Array, *, windows: Windows, rank: int, dtype: np.dtype) -> jax.Array:
    """Returns the sum of each window if `dtype` is int32, and otherwise its maximum."""
    missing_axes = axes_missing_from_nhwc(codes.ndim, rank)
    images = jnp.expand_dims(codes, missing_axes)
    pooled = _pool(images, dtype=dtype, are_bytes=codes.dtype.itemsize == 1, **windows._asdict())
    return pooled.squeeze(missing_axes)


@staged("windows", "rank", "counts_padding", "rounding")
def _avg_pool(
    q: QArray,
    to: QParams | None,
    *,
    windows: Windows,
    rank: int,
    counts_padding: bool,
    rounding: str,
) -> QArray:
    sizes = (1,) * (2 - rank) + q.shape[-rank - 1 : -1]
    size = math.prod(windows.window)
    summands: Any = size
    if sizes == windows.window and not any(windows.padding):
        axes = tuple(range(q.ndim - rank - 1, q.ndim - 1))
        sums = sum_codes(q.values, axes).sum(axes, np.int32, keepdims=True)
    else:
        sums = _pooled(q.values, windows=windows, rank=rank, dtype=np.dtype(np.int32))
    if any(windows.padding):
        rows, columns = (_pixels_per_window(windows, *item) for item in enumerate(sizes))
        summands = jnp.outer(rows, jnp.asarray(columns)).reshape(*sums.shape[-rank - 1 : -1], 1)
    divisor = size if counts_padding else summands
    return round_sums(
        sums, q, to, summands=summands, divisor=divisor, max_divisor=size, rounding=rounding
    )


def _pixels_per_window(windows: Windows, axis: int, size: int) -> np.ndarray:
    indices = np.arange(windows.fitting(axis, size))
    starts = indices * windows.strides[axis] - windows.padding[2 * axis]
    counts = np.minimum(starts + windows.window[axis], size) - np.maximum(starts, 0)
    return counts.astype(np.int32)


def _definition(
    images: jax.Array, *, dtype: np.dtype, window: Any, strides: Any, padding: Any, **_: Any
) -> jax.Array:
    """Returns the sum of each window if `dtype` is int32, and otherwise its maximum."""
    start, combine = (0, lax.add) if dtype == np.int32 else (np.iinfo(dtype).min, lax.max)
    lead = images.ndim - 3
    return lax.reduce_window(
        images.astype(dtype),
        dtype.type(start),
        combine,
        (1,) * lead + (*window, 1),
        (1,) * lead + (*strides, 1),
        [(0, 0)] * lead + [padding[:2], padding[2:], (0, 0)],
    )


_pool = Operation(
    "pool",
    _definition,
    roles="##.->##.",
    has_kernel=lambda are_bytes, **_: are_bytes,
    implied=("are_bytes",),
)
