"""Convolution in one and two dimensions."""

import math
from typing import Any

import jax.numpy as jnp

from jaxquant._primitives.checks import check_qarray, staged
from jaxquant._types.arguments import ArrayLike
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape
from jaxquant.ops._products.layer import (
    ResultType,
    as_bias,
    as_finish,
    check_depth,
    check_room,
    check_rows,
    run_layer,
)
from jaxquant.ops._shared.clamp import Activation
from jaxquant.ops._shared.operands import operands_of, require_shared, to_rank
from jaxquant.ops._shared.windows import (
    Padding,
    Sizes,
    Windows,
    as_windows,
    axes_missing_from_nhwc,
    patches,
    spatial_rank,
)
from jaxquant.ops.formats.pack import as_weights
from jaxquant.ops.formats.packed import Weights, as_groups


def conv(
    x: QArray,
    w: Weights,
    *,
    to: ResultType,
    bias: ArrayLike | None = None,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = None,
    rounding: str = "double",
) -> Any:
    """Convolves exactly in integers, with bias, rescaling and activation. Padding is real zero.

    Args:
        x: NHWC or NWC codes of at most 8 bits or of QSYMM16, per tensor or per example. There may
            be any number of batch axes, or none.
        w: HWIO or WIO weights, per tensor or per output channel, or what `pack` made of them.
        to: The QParams of the result; or a float dtype; or int32 for the sums themselves.
        bias: Int32, one per output channel, as `quantize_bias` gives it. For a 16-bit `x`,
            also int64.
        strides: An integer, or one per spatial axis.
        padding: "SAME", "VALID", an integer, or an integer or (before, after) per spatial axis.
        dilation: The spacing of the window's taps, in the form of `strides`.
        groups: The number of groups, of `w.shape[-2]` input channels each. One each is depthwise.
        activation: "relu", "relu6", or real bounds (low, high) of which either may be None.
        rounding: Any fixed-point or float mode, or "float64".

    Example:
        >>> x, w = QArray([[[1], [2], [3]]], QParams(1)), QArray([[[1]], [[10]]], QParams(1))
        >>> ops.conv(x, w, to=jnp.int32).tolist()
        [[[21], [32], [3]]]
    """
    check_rows("x", x)
    w = as_weights("w", w)
    rank = len(w.shape) - 2
    if rank not in (1, 2) or x.ndim <= rank or 0 in w.shape[:-1]:
        raise ValueError(
            f"x and w must be NHWC and HWIO, or NWC and WIO, got shapes {x.shape} and {w.shape}"
        )
    groups = as_groups(groups, w.shape[-1])
    if x.shape[-1] != groups * w.shape[-2]:
        raise ValueError(
            f"x must have {groups * w.shape[-2]} channels, for w of shape {w.shape} and "
            f"groups={groups}, got shape {x.shape}"
        )
    require_shared("x", x, range(-rank - 1, 0), "per tensor or per example")
    if isinstance(w, QArray):
        require_shared("w", w, range(rank + 1), "per tensor or per output channel")
    elif w.groups != groups:
        raise ValueError(f"groups must be {w.groups}, as when w was packed, got {groups}")
    elif w.values.ndim != 4:
        raise ValueError(f"w must be one layer, got a stack of {w.values.shape[:-4]}; use jax.vmap")
    check_depth(math.prod(w.shape[:-1]), x.qtype, w.qtype)
    windows = as_windows(x.shape[-rank - 1 : -1], w.shape[:rank], strides, padding, dilation)
    params, finish = as_finish(to, activation, rounding)
    biases = as_bias(bias, _result_shape(x, w, windows), x)
    check_room(biases, x, w, rank + 1)
    return _conv(x, w, biases, params, windows=windows, groups=groups, finish=finish)


def _result_shape(x: QArray, w: Weights, windows: Windows) -> Shape:
    return (*windows.places(x.shape, len(w.shape) - 2), w.shape[-1])


@staged("windows", "groups", "finish")
def _conv(x: QArray, w: Weights, bias: Any, to: QParams | None, **options: Any) -> Any:
    missing_axes = axes_missing_from_nhwc(x.ndim, len(w.shape) - 2)
    return run_layer(
        [jnp.expand_dims(operand, missing_axes) for operand in operands_of(x)],
        w,
        bias,
        to,
        shape=_result_shape(x, w, options["windows"]),
        missing_axes=missing_axes,
        as_hwio=lambda operand: to_rank(operand, 4),
        **options,
    )


def im2col(
    x: QArray, window: Sizes, *, strides: Sizes = 1, padding: Padding = "SAME", dilation: Sizes = 1
) -> QArray:
    """Lays each window out along the last axis, in the order of HWIO weights. Padding is real zero.

    `matmul(im2col(x, (H, W)), w.reshape(-1, O))` equals `conv(x, w)`, which needs no such copy.

    Args:
        x: NHWC codes, or NWC for a window of one size, per tensor or per example.
        window: (height, width) or (width,). An integer is a square, or a width if `x` is NWC.
        strides: As in `conv`.
        padding: As in `conv`.
        dilation: As in `conv`.

    Example:
        >>> ops.im2col(QArray([[[1], [2], [3]]], QParams(1, 9)), 2).values.tolist()
        [[[1, 2], [2, 3], [3, 9]]]
    """
    check_qarray("x", x)
    rank = spatial_rank(x.shape, window)
    require_shared("x", x, range(-rank - 1, 0), "per tensor or per example")
    windows = as_windows(x.shape[-rank - 1 : -1], window, strides, padding, dilation)
    return _im2col(x, windows=windows, rank=rank)


@staged("windows", "rank")
def _im2col(x: QArray, *, windows: Windows, rank: int) -> QArray:
    codes, _, zero_point = (jnp.expand_dims(o, -3 if rank == 1 else ()) for o in operands_of(x))
    shape = (*windows.places(x.shape, rank), math.prod(windows.window) * x.shape[-1])
    return x._replace(values=patches(codes, zero_point, windows).reshape(shape))
