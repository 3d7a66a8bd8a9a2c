"""How far the finite values reach above and below zero, and the parameters that span that."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import divide, narrow, widen
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.qparams import MAX_SCALE, MIN_SCALE, nearest_zero_point
from jaxquant._types.qtype import QType

_FLOAT32 = np.finfo(np.float32)
_ALMOST_MAX = np.nextafter(_FLOAT32.max, np.float32(0))


class Extent(NamedTuple):
    """How far values reach above and below zero. Neither is negative, so the range holds zero."""

    above: jax.Array
    below: jax.Array


def measure(x: jax.Array, axes: tuple[int, ...]) -> Extent:
    """The extent of `x` over `axes`, which stay with size 1."""
    return Extent(*_measure(jax.lax.stop_gradient(x), axes=axes))


def span(extent: Extent, qtype: QType) -> tuple[jax.Array, jax.Array]:
    """The scale and the float32 zero point whose codes cover `extent`."""
    return _span(*jax.lax.stop_gradient(extent), qtype=qtype)


def define_measure(x: jax.Array, *, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    x = widen(x)
    finite = jnp.where(jnp.isfinite(x), x, 0)
    return finite.max(axes, keepdims=True, initial=0), (-finite).max(axes, keepdims=True, initial=0)


def define_span(above: jax.Array, below: jax.Array, *, qtype: QType) -> tuple[jax.Array, jax.Array]:
    above, below = jnp.broadcast_arrays(above, below)
    if qtype.symmetric:
        width, count = jnp.maximum(above, below) if qtype.signed else above, qtype.qmax
    else:
        width, count = above + below, qtype.qmax - qtype.qmin
    steps = jnp.asarray(count, np.float32)
    # A width that overflows float32 is rounded as a wider exponent would have rounded it.
    halves = (above.astype(np.float64) + below.astype(np.float64)) / 2
    scale = jnp.where(jnp.isfinite(width), divide(width, steps), divide(narrow(halves), steps / 2))
    scale = jnp.where(width < _FLOAT32.smallest_normal, 1, jnp.clip(scale, MIN_SCALE, MAX_SCALE))
    zero_point = nearest_zero_point(qtype.qmin + divide(below, scale), qtype).astype(np.float32)
    # Every code must stand for a finite number.
    reach = jnp.maximum(qtype.qmax - zero_point, zero_point - qtype.qmin)
    return jnp.minimum(scale, divide(jnp.asarray(_ALMOST_MAX), reach)), zero_point


_measure = Operation("extent", define_measure, multiple_results=True)
_span = Operation("span", define_span, has_kernel=no_kernel, multiple_results=True)
