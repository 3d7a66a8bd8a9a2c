"""Windows that slide over the height and width of NHWC images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._types.arguments import as_choice, as_int
from jaxquant._types.qparams import Shape

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

MAX_OPTION = 2**20


class Windows(NamedTuple):
    """The options of a window, under the native handlers' names. A 1-D window has height 1."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # top, bottom, left, right

    def span(self, axis: int) -> int:
        return (self.window[axis] - 1) * self.dilation[axis] + 1

    def fitting(self, axis: int, size: Any) -> Any:
        """Returns how many windows fit along an axis of `size` pixels, once it is padded."""
        padded = size + sum(self.padding[2 * axis : 2 * axis + 2])
        return (padded - self.span(axis)) // self.strides[axis] + 1

    def places(self, shape: Shape, rank: int) -> Shape:
        """Returns the result's shape less its channels, for images with `rank` spatial axes."""
        counts = (self.fitting(axis, shape[axis - 3]) for axis in range(2 - rank, 2))
        return (*shape[: -rank - 1], *counts)


POINTWISE = Windows((1, 1), (1, 1), (1, 1), (0, 0, 0, 0))


def as_sizes(name: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """Checks an option that is one integer or `count` of them, and returns `count` integers."""
    items = list(value) if is_sequence(value) else [value] * count
    sizes = tuple(as_int(name, item) for item in items)
    if len(sizes) != count or not all(least <= size <= MAX_OPTION for size in sizes):
        raise ValueError(
            f"{name} must be an integer from {least} to 2**20, or a sequence of {count}, "
            f"got {value!r}"
        )
    return sizes


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def padding_by_axis(padding: Any, count: int) -> list[Any]:
    """Returns an integer or a (before, after) pair for each of `count` axes of explicit padding."""
    items = list(padding) if is_sequence(padding) else [padding] * count
    if len(items) != count:
        raise ValueError(
            f"padding must be 'SAME', 'VALID', an integer, or {count} integers or "
            f"(before, after) pairs, got {padding!r}"
        )
    return items


def spatial_rank(shape: Shape, window: Any) -> int:
    """Counts the spatial axes: the length of `window`, or for an integer, 1 if NWC and else 2."""
    rank = len(window) if is_sequence(window) else 1 if len(shape) <= 3 else 2
    if rank not in (1, 2) or len(shape) <= rank:
        raise ValueError(
            "the input must be NHWC for a window of two sizes, or NWC for one, "
            f"got shape {shape} and window {window!r}"
        )
    return rank


def axes_missing_from_nhwc(ndim: int, rank: int) -> tuple[int, ...]:
    """Returns the batch and height axes that `ndim` axes, of which `rank` are spatial, lack."""
    batch_axis = (-4,) if ndim == rank + 1 else ()
    return (*batch_axis, -3) if rank == 1 else batch_axis


def as_windows(sizes: Shape, window: Any, strides: Any, padding: Any, dilation: Any = 1) -> Windows:
    """Checks and returns the options of windows over images with one or two spatial `sizes`."""
    count, lead = len(sizes), (1,) * (2 - len(sizes))
    options = {"window": window, "strides": strides, "dilation": dilation}
    window, strides, dilation = (lead + as_sizes(*item, count) for item in options.items())
    windows, sizes = Windows(window, strides, dilation, ()), (*lead, *sizes)
    if isinstance(padding, str):
        is_same = as_choice("padding", padding, ("same", "valid")) == "same"
        pairs: list[Any] = [_same_padding(windows, i, sizes[i]) if is_same else 0 for i in range(2)]
    else:
        pairs = [0] * len(lead) + padding_by_axis(padding, count)
    windows = windows._replace(padding=sum((as_sizes("padding", p, 2, 0) for p in pairs), ()))
    for axis, size in enumerate(sizes):
        if isinstance(size, int) and windows.fitting(axis, size) < 1:
            raise ValueError(
                f"a window must fit in the padded input, but it spans {windows.span(axis)} on an "
                f"axis of size {size} with padding {windows.padding[2 * axis : 2 * axis + 2]}"
            )
    return windows


def _same_padding(windows: Windows, axis: int, size: Any) -> tuple[int, int]:
    total = max(windows.span(axis) - 1 - (size - 1) % windows.strides[axis], 0)
    return total // 2, total - total // 2


def pad_images(images: jax.Array, code: jax.Array, windows: Windows) -> jax.Array:
    """Pads the height and width of `images` with `code`, which may differ between images."""
    if not any(windows.padding):
        return images
    top, bottom, left, right = windows.padding
    widths = [(0, 0)] * (images.ndim - 3) + [(top, bottom), (left, right), (0, 0)]
    code = code.astype(images.dtype)
    return jnp.pad(images - code, widths) + code  # both steps may wrap


def taps_along(padded: jax.Array, windows: Windows, axis: int, dimension: int) -> list[jax.Array]:
    """Returns the slice of `dimension` that each tap of the height (axis 0) or width (1) reads."""
    reach = padded.shape[dimension] - windows.span(axis) + 1
    starts = range(0, windows.span(axis), windows.dilation[axis])
    return [
        lax.slice_in_dim(padded, start, start + reach, windows.strides[axis], dimension)
        for start in starts
    ]


def patches(images: jax.Array, code: jax.Array, windows: Windows) -> jax.Array:
    """Extracts the windows of (..., H, W, C) as (..., H', W', window height, window width, C)."""
    padded, height = pad_images(images, code, windows), images.ndim - 3
    lines = jnp.stack(taps_along(padded, windows, 1, height + 1), -2)
    return jnp.stack(taps_along(lines, windows, 0, height), -3)
