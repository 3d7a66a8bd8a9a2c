"""Transposed convolution, as one ordinary convolution that multiplies no inserted zeros.

A phase is a position modulo the stride, and its results read only some of the taps. So the phases
become output channels of a smaller window, and are then transposed to their pixels.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._types.arguments import ArrayLike, as_choice, as_numbers, namespace_of
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape
from jaxquant.ops._products.conv import conv
from jaxquant.ops._products.layer import ResultType, check_rows
from jaxquant.ops._products.wide_primitive import WideBias
from jaxquant.ops._shared.clamp import Activation
from jaxquant.ops._shared.operands import operands_of, require_shared
from jaxquant.ops._shared.windows import Padding, Sizes, as_sizes, padding_by_axis
from jaxquant.ops.formats.pack import as_weights, pack
from jaxquant.ops.formats.packed import Weights, as_groups, unpacked


class Phases(NamedTuple):
    """The options of one spatial axis. `before` and `after` pad the input dilated by `stride`."""

    window: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def taps(self) -> int:
        """The size of the small window: the most input pixels that one result reads."""
        return -(-self.span // self.stride)

    def results(self, size: int) -> int:
        """Returns the size of the result along this axis, for an input of `size` pixels."""
        return (size - 1) * self.stride + self.before + self.after + 2 - self.span

    def sources(self) -> np.ndarray:
        """Returns the original tap for each (tap, phase), or `window` where there is none."""
        taps, phases = np.indices((self.taps, self.stride))
        source, rest = np.divmod(
            self.span - 1 - phases - (self.taps - 1 - taps) * self.stride, self.dilation
        )
        return np.where((source < 0) | (rest != 0), self.window, source)

    def cover(self, size: int) -> tuple[tuple[int, int], slice]:
        """Returns the small window's padding, and the slice of its results that is wanted."""
        first = self.span - 1 - self.before  # among all results that see a pixel
        skipped = min(first // self.stride, self.taps - 1)
        start = first - skipped * self.stride
        stop, front = start + self.results(size), self.taps - 1 - skipped
        back = max(-(-stop // self.stride) + self.taps - 1 - front - size, 0)
        return (front, back), slice(start, stop)


def conv_transpose(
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
    """Computes `jax.lax.conv_transpose` exactly: `conv` of `x` with zeros between its pixels.

    The arguments are those of `conv`, except for the following.

    Args:
        bias: Integers, one per output channel.
        strides: How far apart the input's pixels come to lie.
        padding: "SAME" gives `strides` times the size, and "VALID" every result that sees a pixel.
            Integers pad the input once it is spread out, and may be negative.

    Example:
        >>> x, w = QArray([[[1], [2]]], QParams(1)), QArray([[[1]], [[10]]], QParams(1))
        >>> ops.conv_transpose(x, w, strides=2, to=jnp.int32).ravel().tolist()
        [10, 1, 20, 2]
    """
    check_rows("x", x)
    w = unpacked(as_weights("w", w))
    rank = w.ndim - 2
    if rank not in (1, 2) or x.ndim <= rank or 0 in w.shape or 0 in x.shape[-rank - 1 : -1]:
        raise ValueError(
            f"x and w must be NHWC and HWIO, or NWC and WIO, got shapes {x.shape} and {w.shape}"
        )
    require_shared("w", w, range(rank + 1), "per tensor or per output channel")
    groups, sizes = as_groups(groups, w.shape[-1]), x.shape[-rank - 1 : -1]
    axes = as_phases(sizes, w.shape[:rank], strides, padding, dilation)
    count = math.prod(axis.stride for axis in axes)

    def by_phase(name: str, vector: Any) -> Any:
        """Repeats a vector over the output channels for each phase."""
        if vector.size == 1:
            return vector.reshape(1)
        if (vector.size, vector.shape[-1]) != (w.shape[-1],) * 2:
            raise ValueError(
                f"{name} must be one, or one per output channel, got shape {vector.shape}"
            )
        return vector.reshape(groups, 1, -1).repeat(count, 1).ravel()

    def spread(params: QParams) -> QParams:
        if params.axis not in (None, -1, x.ndim - 1) or params.block_size:
            raise ValueError(f"to must be per tensor or per output channel, got {params}")
        scale, zero_point = (by_phase("to", p) for p in (params.scale, params.zero_point))
        return params._replace(scale=scale, zero_point=zero_point, axis=-1)

    if bias is not None:
        parts = bias if isinstance(bias, WideBias) else as_numbers("bias", bias)
        bias = jax.tree.map(
            lambda part: by_phase("bias", part) if part.size > 1 else part.reshape(()), parts
        )
    paddings, kept = zip(*map(Phases.cover, axes, sizes), strict=True)
    phases = conv(
        x,
        pack(_small_window(w, axes, groups, by_phase), groups),
        to=spread(to) if isinstance(to, QParams) else to,
        bias=bias,
        padding=paddings,
        groups=groups,
        activation=activation,
        rounding=rounding,
    )
    y = _interleaved(phases.values if isinstance(to, QParams) else phases, axes, groups)
    y = y[(..., *kept, slice(None))]
    return QArray(y, to) if isinstance(to, QParams) else y


def as_phases(
    sizes: Shape, window: Shape, strides: Any, padding: Any, dilation: Any
) -> list[Phases]:
    """Checks the options of a transposed convolution, and returns each spatial axis's Phases."""
    count = len(sizes)
    steps = as_sizes("strides", strides, count), as_sizes("dilation", dilation, count)
    axes = [Phases(*triple, 0, 0) for triple in zip(window, *steps, strict=True)]
    if isinstance(padding, str):
        is_same = as_choice("padding", padding, ("same", "valid")) == "same"
        pairs: list[Any] = [_named_padding(axis.span, axis.stride, is_same) for axis in axes]
    else:
        pairs = padding_by_axis(padding, count)
    for index, pair in enumerate(pairs):
        axes[index] = Phases(*axes[index][:3], *as_sizes("padding", pair, 2, -(2**20)))
    if min(map(Phases.results, axes, sizes)) < 1:
        raise ValueError(f"padding must leave a result for a window of {window}, got {padding!r}")
    return axes


def _named_padding(span: int, stride: int, is_same: bool) -> tuple[int, int]:
    """Returns the (before, after) that `jax.lax.conv_transpose` uses for "SAME" or "VALID"."""
    total = span + stride - 2 + (0 if is_same else max(span - stride, 0))
    before = -(-total // 2) if is_same and stride < span else span - 1
    return before, total - before


def _small_window(w: QArray, axes: list[Phases], groups: int, by_phase: Any) -> QArray:
    """Returns the small window's weights, with output channels as (group, phases, channel)."""
    xp = namespace_of(w)
    codes, scale, zero_point = map(xp.asarray, operands_of(w))
    for place, axis in reversed(list(enumerate(axes))):
        real_zeros = xp.broadcast_to(zero_point.ravel().astype(codes.dtype), codes.shape)
        codes = xp.concatenate([codes, real_zeros], place).take(axis.sources(), place)
    spatial = 2 * len(axes)
    codes = codes.reshape(*codes.shape[:-1], groups, -1).transpose(
        *range(0, spatial, 2), spatial, spatial + 1, *range(1, spatial, 2), spatial + 2
    )
    params = QParams(by_phase("w", scale), by_phase("w", zero_point), w.qtype, axis=-1)
    return QArray(codes.reshape(*codes.shape[: len(axes) + 1], -1), params)


def _interleaved(y: jax.Array, axes: list[Phases], groups: int) -> jax.Array:
    """Transposes the phases from the channels of `y` to their pixels."""
    rank, strides = len(axes), [axis.stride for axis in axes]
    batch, places = y.shape[: -rank - 1], y.shape[-rank - 1 : -1]
    channels = y.shape[-1] // math.prod(strides)
    y = y.reshape(*batch, *places, groups, *strides, channels // groups)
    first = len(batch)
    pairs = [first + i + offset for i in range(rank) for offset in (0, rank + 1)]
    y = y.transpose(*range(first), *pairs, first + rank, y.ndim - 1)
    return y.reshape(
        *batch, *(n * stride for n, stride in zip(places, strides, strict=True)), channels
    )
