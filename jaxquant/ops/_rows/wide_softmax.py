"""Softmax of 16-bit codes, as LiteRT and Micro interpolate it from tables."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import rescale, saturate, scale_ratio, to_codes
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant.ops._shared.operands import operands_of, target_operands, to_rank


def wide_softmax(q: QArray, *, to: QParams, beta: float, is_float32: bool = False) -> QArray:
    """Returns softmax along the last axis, with 15 bits after the point whatever `to.scale` is."""
    codes, scale, _ = operands_of(q)
    pieces = to_rank(jnp.asarray(_pieces(is_float32)), q.ndim)
    zero_point = nearest_zero_point(target_operands(to, q.shape)[1], to.qtype).astype(np.int32)
    to_place = _to_place(scale, beta=float(np.float32(beta)))
    return QArray(_wide_softmax(codes, pieces, *to_place, zero_point, qtype=to.qtype), to)


@functools.cache
def _pieces(is_float32: bool) -> np.ndarray:
    """Returns piecewise linear tables of `exp(x)` from -10 to 0 and `1 / (1 + x)` from 0 to 1.

    Each has 512 int32 pieces, with the start in the low half and the rise in the high one. Micro
    computes the tables in float32.
    """
    real: Any = np.float32 if is_float32 else np.float64

    def nearest(x: Any) -> Any:
        return real(np.trunc(np.float64(x) + np.copysign(0.5, x)))

    def knots(function: Callable[[Any], Any], width: float, zero_point: int) -> np.ndarray:
        low, high = (
            real(width) / real(2**16 - 1) * real(n - zero_point) for n in (-(2**15), 2**15 - 1)
        )
        step = (high - low) / 512
        places = np.append(low + np.arange(512, dtype=real) * step, high)
        exact, middles = (real(function(x)) * 2**15 for x in (places, places[:-1] + step / 2))
        sags = nearest((exact[1:] + nearest(exact[:-1])) / 2) - nearest(middles)
        return saturate(np.int64(nearest(exact) - np.append(nearest(sags / 2), 0)), 16)  # type: ignore[arg-type,return-value]

    exponentials = knots(lambda x: np.exp(np.float64(x)), 10, 2**15 - 1)
    both = np.stack([exponentials, knots(lambda x: 1 / (1 + x), 1, -(2**15))])
    return (both[:, :-1] + (np.diff(both) << 16)).astype(np.int32).ravel()


def _define_to_place(scale: jax.Array, *, beta: float) -> tuple[jax.Array, jax.Array]:
    """Returns the multiplier and shift that take codes to positions in the exponential table."""
    return split_multiplier(scale_ratio(scale.astype(np.float64) * beta, jnp.float64(10 / 65535)))


def _interpolated(pieces: jax.Array, place: jax.Array) -> jax.Array:
    index, part = jnp.divmod(place.clip(0, 2**16 - 1), 128)
    piece = jnp.take_along_axis(pieces, index, -1, mode="promise_in_bounds").astype(np.int64)
    return (piece & 0xFFFF) + ((piece >> 16) * part + 64 >> 7)


def _definition(*operands: jax.Array, qtype: QType) -> jax.Array:
    codes, pieces, multiplier, shift, zero_point = operands
    exponentials, reciprocals = jnp.split(pieces, 2, -1)
    codes = codes.astype(np.int32)
    differences = codes - codes.max(-1, keepdims=True, initial=-(2**15))
    entries = _interpolated(exponentials, rescale(differences, multiplier, shift, "double") + 65535)
    total = entries.sum(-1, keepdims=True)
    bits = 64 - jax.lax.clz(total)
    reciprocal = _interpolated(reciprocals, ((total << 47 - bits) + 2**29 >> 30) - 2**16)
    return to_codes(entries * reciprocal + (1 << bits - 2) >> bits - 1, zero_point, qtype)


_to_place = Operation("to_place", _define_to_place, has_kernel=no_kernel, multiple_results=True)
_to_place.refuse_gradients("ops")
_wide_softmax = Operation("wide_softmax", _definition, roles="#->#")
_wide_softmax.refuse_gradients("ops")
