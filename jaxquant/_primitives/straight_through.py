"""The derivatives of fake quantization: a linear map and its transpose, as two primitives.

The first three operands of each are x, the scale and the zero point, and stochastic rounding's
noise comes last. Higher derivatives hold each element's rounding error constant. That leaves only
the mixed derivative in scale and zero point, which is -1 wherever an element is clipped.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import divide, round_float, widen
from jaxquant._primitives.stochastic import is_deterministic
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.qparams import nearest_zero_point
from jaxquant._types.qtype import QType

Axes = tuple[int, ...]
Tangents = Sequence[jax.Array | None]


def tangent(operands: Sequence[jax.Array], tangents: Tangents, **options: Any) -> jax.Array:
    """The tangent of the result, from those of x, the scale and the zero point."""
    given = [
        jnp.zeros((1,) * operand.ndim, operand.dtype) if t is None else t
        for operand, t in zip(operands[:3], tangents[:3], strict=True)
    ]
    return _forward(*operands[:3], *given, *operands[3:], **options)


def _slopes(
    x: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    *noise: jax.Array,
    qtype: QType,
    rounding: str,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Where an element is inside the range, where it is clipped, and its slope in the scale."""
    steps = divide(widen(x), scale)
    rounded = round_float(steps, rounding, *noise)
    centre = nearest_zero_point(zero_point, qtype).astype(np.float32)
    kept = jnp.clip(rounded, qtype.qmin - centre, qtype.qmax - centre)
    inside = rounded == kept
    return inside, ~inside & ~jnp.isnan(steps), jnp.where(inside, kept - steps, kept)


def _define_forward(*operands: jax.Array, **options: Any) -> jax.Array:
    x, scale, zero_point, of_x, of_scale, of_zero_point, *noise = operands
    inside, clipped, slope = _slopes(x, scale, zero_point, *noise, **options)
    rest = jnp.where(inside, of_x.astype(np.float32), -scale * of_zero_point)
    return jnp.where(inside | clipped, slope * of_scale + rest, 0).astype(x.dtype)


def _define_backward(
    *operands: jax.Array, scale_axes: Axes, zero_point_axes: Axes, **options: Any
) -> tuple[jax.Array, ...]:
    x, scale, zero_point, cotangent, *noise = operands
    inside, clipped, slope = _slopes(x, scale, zero_point, *noise, **options)
    wide = cotangent.astype(np.float32)
    return (
        jnp.where(inside, cotangent, 0),
        jnp.where(inside | clipped, wide * slope, 0).sum(scale_axes, keepdims=True),
        jnp.where(clipped, -wide * scale, 0).sum(zero_point_axes, keepdims=True),
    )


def _transpose_forward(cotangent: jax.Array, operands: Sequence[Any], **options: Any) -> Any:
    scale_axes, zero_point_axes = (
        tuple(axis for axis, size in enumerate(operand.shape) if size == 1)
        for operand in operands[4:6]
    )
    axes = {"scale_axes": scale_axes, "zero_point_axes": zero_point_axes}
    return None, None, None, *_backward(*operands[:3], cotangent, *operands[6:], **axes, **options)


def _transpose_backward(
    cotangents: Tangents, operands: Sequence[Any], *, qtype: QType, rounding: str, **axes: Axes
) -> Any:
    point = (*operands[:3], *operands[4:])
    return None, None, None, tangent(point, cotangents, qtype=qtype, rounding=rounding)


def _minus_clipped(point: Sequence[jax.Array], **options: Any) -> jax.Array:
    """-1 where an element is clipped, and 0 elsewhere."""
    x, scale, *rest = jax.lax.stop_gradient(list(point))
    slope = tangent(
        [x.astype(np.float32), scale, *rest], [None, None, jnp.ones_like(scale)], **options
    )
    return jnp.sign(slope)


def _jvp_forward(operands: Sequence[jax.Array], tangents: Tangents, **options: Any) -> jax.Array:
    point = (*operands[:3], *operands[6:])
    terms = []
    if any(t is not None for t in tangents[3:6]):
        terms.append(tangent(point, tangents[3:6], **options))
    for change, other in ((tangents[1], operands[5]), (tangents[2], operands[4])):
        if change is not None:
            terms.append(
                (_minus_clipped(point, **options) * (change * other)).astype(point[0].dtype)
            )
    return sum(terms, jnp.zeros_like(_forward(*operands, **options)))


def _jvp_backward(operands: Sequence[jax.Array], tangents: Tangents, **options: Any) -> Any:
    if tangents[3] is None:
        results = [jnp.zeros_like(result) for result in _backward(*operands, **options)]
    else:
        results = list(_backward(*operands[:3], tangents[3], *operands[4:], **options))
    scale_axes, zero_point_axes = options.pop("scale_axes"), options.pop("zero_point_axes")
    mixed = _minus_clipped((*operands[:3], *operands[4:]), **options) * operands[3].astype(
        np.float32
    )
    for index, change, axes in ((1, tangents[2], scale_axes), (2, tangents[1], zero_point_axes)):
        if change is not None:
            results[index] += (mixed * change).sum(axes, keepdims=True)
    return results


_forward = Operation("fake_quantize_tangent", _define_forward, has_kernel=no_kernel)
_forward.define_jvp(_jvp_forward)
_forward.define_transpose(_transpose_forward)

_backward = Operation(
    "fake_quantize_gradient", _define_backward, has_kernel=is_deterministic, multiple_results=True
)
_backward.define_jvp(_jvp_backward)
_backward.define_transpose(_transpose_backward)
