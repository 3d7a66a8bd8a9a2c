"""Bilinear and nearest resizing of images."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import multiply, round_float
from jaxquant._primitives.checks import check_qarray, staged
from jaxquant._primitives.requantize import requantize
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.arguments import as_choice, as_flag
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.rounding import FLOAT_MODES
from jaxquant.ops._shared.operands import check_optional, require_shared, to_rank
from jaxquant.ops._shared.sums import round_sums
from jaxquant.ops._shared.windows import Sizes, as_sizes

# The weight of a whole pixel along one axis.
WHOLE = 2**11


class Sampling(NamedTuple):
    """Where the `pixels` of a result lie on an axis of `size` pixels."""

    size: int
    pixels: int
    align_corners: bool
    half_pixel_centers: bool

    def step(self) -> tuple[int, int]:
        """Returns the distance between the result's pixels, as a numerator and a denominator."""
        margin = 1 if self.align_corners and self.pixels > 1 else 0
        return self.size - margin, self.pixels - margin

    def centres(self) -> np.ndarray:
        """Returns the positions of the result's pixels in float32, as LiteRT computes them."""
        extent, intervals = map(np.float32, self.step())
        half = np.float32(0.5 if self.half_pixel_centers else 0.0)
        return (np.arange(self.pixels, dtype=np.float32) + half) * (extent / intervals)

    def nearest(self) -> np.ndarray:
        """Returns the index of the nearest input pixel for each pixel of the result."""
        places = np.floor(np.float64(self.centres()) + (0.5 if self.align_corners else 0.0))
        return np.minimum(places, self.size - 1).astype(np.int32)

    def places(self) -> np.ndarray:
        """Returns the exact positions at which bilinear resizing samples, within the input."""
        (extent, intervals), half = self.step(), 0.5 if self.half_pixel_centers else 0.0
        return ((np.arange(self.pixels) + half) * extent / intervals - half).clip(0, self.size - 1)

    def blends(self, is_fixed_point: bool) -> np.ndarray:
        """Returns, for each pixel of the result, two input indices and the second's weight."""
        extent, intervals = self.step()
        if is_fixed_point:
            step = (1024 * extent + intervals // 2) // intervals
            start = step // 2 - 512 if self.half_pixel_centers else 0
            places = 2 * (np.arange(self.pixels) * step + start)
        else:
            places = np.rint(self.places() * WHOLE)
        first, weight = np.divmod(np.clip(places, 0, (self.size - 1) * WHOLE), WHOLE)
        return np.stack([first, first + (weight > 0), weight], -1).astype(np.int32)


def resize(
    q: QArray,
    size: Sizes,
    method: str = "bilinear",
    *,
    to: QParams | None = None,
    align_corners: bool = False,
    half_pixel_centers: bool | None = None,
    rounding: str = "half_even",
) -> QArray:
    """Resizes images, with no antialiasing.

    Args:
        q: NHWC or HWC codes. Parameters may vary by example and by channel.
        size: The result's (height, width).
        method: "bilinear" or "nearest".
        to: The parameters of the result; by default those of `q`.
        align_corners: Whether the centres of the corner pixels coincide.
        half_pixel_centers: Whether the outer edges coincide, as in `jax.image.resize`. That is the
            default without `align_corners`. With neither, the top left pixels coincide.
        rounding: A float mode, or "double" for LiteRT's integers.

    Example:
        >>> ops.resize(QArray([[[0], [8]]], QParams(1)), (1, 4)).values.ravel()
        Array([0, 2, 6, 8], dtype=int8)
    """
    check_qarray("q", q)
    check_optional(to)
    if q.ndim < 3 or 0 in q.shape[-3:-1]:
        raise ValueError(f"q must be NHWC or HWC images with pixels, got shape {q.shape}")
    require_shared("q", q, (-3, -2), "alike over each image")
    corners = as_flag("align_corners", align_corners)
    half = not corners if half_pixel_centers is None else half_pixel_centers
    half = as_flag("half_pixel_centers", half)
    if corners and half:
        raise ValueError(
            "at most one of align_corners and half_pixel_centers may be True, got both"
        )
    sizes = zip(q.shape[-3:-1], as_sizes("size", size, 2), strict=True)
    return _resized(
        q,
        to,
        samplings=tuple(Sampling(*pair, corners, half) for pair in sizes),
        method=as_choice("method", method, ("bilinear", "nearest")),
        rounding=as_choice("rounding", rounding, (*FLOAT_MODES, "double")),
    )


@staged("samplings", "method", "rounding")
def _resized(
    q: QArray, to: QParams | None, *, samplings: Any, method: str, rounding: str
) -> QArray:
    is_fixed_point = rounding == "double"
    blends = [to_rank(sampling.blends(is_fixed_point), q.ndim) for sampling in samplings]
    if method == "nearest":
        rows, columns = (sampling.nearest() for sampling in samplings)
        codes = _pick(_pick(q.values, columns, -2), rows, -3)
    elif q.qtype.bits > 8:
        mode = "half_away" if is_fixed_point else rounding
        codes = _wide_resize(q.values, *blends, rounding=mode)
    elif is_fixed_point and not q.qtype.signed:
        codes = _resize_in_float(q.values, samplings=samplings)
    elif is_fixed_point or to is None:
        codes = _resize(q.values, *blends, rounding="half_away" if is_fixed_point else rounding)
    else:
        sums, count = _blend(q.values, *blends), WHOLE**2
        return round_sums(sums, q, to, summands=count, divisor=count, rounding=rounding)
    result = q._replace(values=codes)
    return result if to is None else requantize(result, to, rounding=rounding)


def resize_floats(images: jax.Array, *, size: Any, method: str, **flags: bool) -> jax.Array:
    """Resizes float NHWC images, and so gives the real numbers that `resize` approximates."""
    for axis, pixels in zip((-3, -2), size, strict=True):
        sampling = Sampling(images.shape[axis], pixels, **flags)
        if method == "nearest":
            images = _pick(images, sampling.nearest(), axis)
        else:
            first = np.floor(places := sampling.places())
            a, b = (_take(images, i.astype(np.int32), axis) for i in (first, np.ceil(places)))
            weight = np.float32(places - first).reshape(-1, *[1] * (-axis - 1))
            images = a + (b - a) * to_rank(weight, images.ndim)
    return images


def blend(images: jax.Array, blends: list[np.ndarray], rounding: str) -> jax.Array:
    """Resizes 8-bit images bilinearly, given the `Sampling.blends` of their rows and columns."""
    return _resize(images, *(to_rank(each, images.ndim) for each in blends), rounding=rounding)


def _pick(array: jax.Array, indices: np.ndarray, axis: int) -> jax.Array:
    """Takes `indices` along `axis`. Even repeats are a broadcast, which a model's plan can run."""
    repeats = len(indices) // array.shape[axis]
    if np.array_equal(indices, np.arange(array.shape[axis]).repeat(repeats)):
        return jnp.repeat(array, repeats, axis)
    return _take(array, indices, axis)


def _take(array: jax.Array, indices: Any, axis: int) -> jax.Array:
    return array.at[(..., indices, *[slice(None)] * (-axis - 1))].get(mode="promise_in_bounds")


def _blend(images: jax.Array, row_blends: jax.Array, column_blends: jax.Array) -> jax.Array:
    """Returns the exact bilinear interpolation of `images`, times `WHOLE**2`."""
    wide = np.int32 if images.dtype.itemsize == 1 else np.int64
    for axis, blends in ((-2, column_blends), (-3, row_blends)):
        first, second, weight = blends.reshape(-1, 3).T
        a, b = (_take(images, indices, axis).astype(wide) for indices in (first, second))
        weight = weight.astype(wide)
        images = a * WHOLE + (b - a) * to_rank(weight.reshape(-1, *[1] * (-axis - 1)), images.ndim)
    return images


def _definition(images: jax.Array, *blends: jax.Array, rounding: str) -> jax.Array:
    blended = _blend(images, *blends).astype(np.float64) / WHOLE**2
    return round_float(blended, rounding).astype(images.dtype)


def _define_in_float(images: jax.Array, *, samplings: tuple[Sampling, Sampling]) -> jax.Array:
    """Resizes as LiteRT does for uint8: with four float32 products, summed in this order."""

    def neighbours(sampling: Sampling, axis: int) -> list[tuple[np.ndarray, jax.Array]]:
        places = sampling.centres() - np.float32(0.5 if sampling.half_pixel_centers else 0.0)
        first, second = (np.clip(f(places), 0, sampling.size - 1) for f in (np.floor, np.ceil))
        weight = (places - first).reshape(-1, *[1] * (-axis - 1))
        pairs = [(first, 1 - weight), (second, weight)]
        return [(i.astype(np.int32), to_rank(w, images.ndim)) for i, w in pairs]

    terms = [
        multiply(
            multiply(_take(_take(images, xs, -2), ys, -3).astype(np.float32), y_weight), x_weight
        )
        for xs, x_weight in neighbours(samplings[1], -2)
        for ys, y_weight in neighbours(samplings[0], -3)
    ]
    return jnp.clip(sum(terms[1:], terms[0]) + 0.5, 0, 255).astype(images.dtype)


_resize = Operation("resize", _definition, roles="##.,###->##.")
_wide_resize = Operation("wide_resize", _definition, has_kernel=no_kernel, roles="##.,###->##.")
_resize_in_float = Operation(
    "resize_in_float", _define_in_float, has_kernel=no_kernel, roles="##.->##."
)
