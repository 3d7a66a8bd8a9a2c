"""Settles the scale with which a layer quantizes its weights, and quantizes its bias to match.

The layer keeps the scale that it was given, with two exceptions:

- Weights that are all zero fit any scale, but a coarse one would round the bias away. So their
  scale is lowered until the greatest code maps the input's range to about the result's range. That
  also suits a channel whose weights become nonzero in training.
- A scale is raised if the bias would overflow int32, alone or added to the greatest possible sum.

It is a kernel because XLA would make ten computations of it per layer, and be slow to compile them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Quantization
from jaxquant._primitives.arithmetic import divide, multiply, opaque
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._runtime.sharding import vary_alike
from jaxquant._tracing.reproducible import with_gradient_of
from jaxquant._types.qtype import reach_of
from jaxquant.ops._products.preparation import define_bias_steps

_MAX_STEPS = 2.0**31 - 128  # the greatest float32 in an int32
# This leaves a margin for the roundings of float32 in a scale and in a quantized bias.
_MAX_TOTAL = 2**31 - 2**12
_MAX_BIAS = 2**30  # The kernel keeps every bias within this many quantization steps.


def settle(w: jax.Array, bias: jax.Array, params: Quantization) -> tuple[Quantization, jax.Array]:
    """Returns `params` with the final scale of the weights and the int32 bias, and a check.

    The check is a scalar that is NaN if a weight or a bias is not finite, and else zero.
    """
    assert params.weights is not None
    given = params.weights.scale
    rows = (x.reshape(1, -1) for x in (bias, params.inputs[0].scale, given, params.result.scale))
    operands = jax.lax.stop_gradient([w.reshape(-1, w.shape[-1]), *rows])
    reaches = reach_of(params.inputs[0].qtype), reach_of(params.weights.qtype)
    has_int32_sums = params.inputs[0].qtype.bits <= 8
    if has_int32_sums and len(operands[0]) * math.prod(reaches) > _MAX_TOTAL - _MAX_BIAS:
        operands[3] = _with_room_for_bias(*operands[:4], reaches=reaches)
    scale, steps, check = _operation(*operands, axes=(0,))
    scale = with_gradient_of(*vary_alike([scale.reshape(given.shape), given]))
    settled = params._replace(weights=params.weights._replace(scale=scale), bias=steps.ravel())
    return settled, check.reshape(())


def _greatest_magnitudes(w: jax.Array, bias: jax.Array, scale: jax.Array) -> list[jax.Array]:
    """Returns the greatest magnitude of the weights, and of the biases, that share each scale."""
    shared = (-2,) if scale.shape[-1] == w.shape[-1] else (-2, -1)
    return [abs(x).max(shared, keepdims=True) for x in (w, bias)]


def _define_room(
    w: jax.Array,
    bias: jax.Array,
    input_scale: jax.Array,
    scale: jax.Array,
    *,
    reaches: tuple[int, int],
) -> jax.Array:
    """Raises a scale just enough that no sum overflows int32 when its bias is added.

    `reaches` are the greatest magnitudes of a centred code of the input and of the weights.
    """
    greatest, greatest_bias = _greatest_magnitudes(w, bias, scale)
    # A sum is at most `gain` times the greatest code of the weights.
    gain = jnp.float32(w.shape[-2] * reaches[0])
    scaled_bias = divide(greatest_bias, input_scale)  # This over the scale is the bias in steps.

    # One remedy is a scale that makes the bias small enough for any codes.
    room = max(_MAX_TOTAL - w.shape[-2] * reaches[0] * reaches[1], 1)
    for_any_codes = divide(scaled_bias, jnp.float32(room))
    # The other counts on the codes shrinking too. It puts the greatest weight exactly on a code.
    for_both = divide(multiply(greatest, gain) + scaled_bias, jnp.float32(_MAX_TOTAL))
    greatest_code = jnp.floor(divide(greatest, for_both))
    for_both = jnp.where(
        greatest_code >= 1, divide(greatest, greatest_code), jnp.maximum(for_both, 4 * greatest)
    )
    least = jnp.minimum(for_any_codes, for_both)
    return jnp.where(scale < least, least, scale)


_with_room_for_bias = Operation("room_for_bias", _define_room, has_kernel=no_kernel, roles="##->##")


def _definition(
    w: jax.Array,
    bias: jax.Array,
    input_scale: jax.Array,
    scale: jax.Array,
    result_scale: jax.Array,
    *,
    axes: tuple[int, ...],
) -> tuple[jax.Array, ...]:
    """Returns the settled scale, the int32 bias, and a check that is NaN unless all is finite."""
    greatest, greatest_bias = _greatest_magnitudes(w, bias, scale)
    fitting = divide(result_scale, opaque(128 * input_scale))
    scale = jnp.where(greatest == 0, jnp.minimum(scale, fitting), scale)
    least = divide(opaque(greatest_bias * 2.0**-30), input_scale)
    is_finite = (jnp.isfinite(w) & jnp.isfinite(bias)).all((-2, -1), keepdims=True)
    scale = jnp.where(scale < least, least, scale)
    check = jnp.where(is_finite, np.float32(0), np.float32(np.nan))
    steps = jnp.nan_to_num(define_bias_steps(bias, input_scale, scale))
    codes = jnp.clip(steps, -_MAX_STEPS, _MAX_STEPS).astype(np.int32)
    return scale, codes, jnp.broadcast_to(check, (*scale.shape[:-1], 1))


# `axes` are the axes of the rows. `vmap` shifts them, and then the definition replaces the kernel.
_operation = Operation(
    "weight_scale",
    _definition,
    has_kernel=lambda axes: axes == (0,),
    multiple_results=True,
    roles="##->##",
)
