"""The scale with which a layer quantizes its weights, and its bias in steps of that scale.

The scale is mostly the one that the layer was given. But weights that are all zero say nothing of a
scale, and a coarse one would lose the bias. Theirs is at most the one with which the last code
takes the input's range to about that of the result, which also suits a channel that comes to life
in training. Then any scale is raised that would make the bias overflow int32.

It is a kernel because XLA makes ten of these steps for each layer, and takes long to compile them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Quantization
from jaxquant._primitives.arithmetic import divide, opaque
from jaxquant._runtime.primitive import Operation
from jaxquant._runtime.sharding import vary_alike
from jaxquant._tracing.reproducible import with_gradient_of
from jaxquant.ops._preparation import define_bias_steps

_MAX_STEPS = 2.0**31 - 128  # the greatest float32 in an int32


def settle(w: jax.Array, bias: jax.Array, params: Quantization) -> tuple[Quantization, jax.Array]:
    """Also gives a scalar that is NaN if a weight or a bias is not finite, and else zero."""
    assert params.weights is not None
    given = params.weights.scale
    rows = (x.reshape(1, -1) for x in (bias, params.inputs[0].scale, given, params.result.scale))
    operands = jax.lax.stop_gradient([w.reshape(-1, w.shape[-1]), *rows])
    scale, steps, check = _operation(*operands, axes=(0,))
    scale = with_gradient_of(*vary_alike([scale.reshape(given.shape), given]))
    settled = params._replace(weights=params.weights._replace(scale=scale), bias=steps.ravel())
    return settled, check.reshape(())


def _definition(
    w: jax.Array,
    bias: jax.Array,
    input_scale: jax.Array,
    scale: jax.Array,
    result_scale: jax.Array,
    *,
    axes: tuple[int, ...],
) -> tuple[jax.Array, ...]:
    shared = (-2,) if scale.shape[-1] == w.shape[-1] else (-2, -1)
    greatest, greatest_bias = (abs(x).max(shared, keepdims=True) for x in (w, bias))
    fitting = divide(result_scale, opaque(128 * input_scale))
    scale = jnp.where(greatest == 0, jnp.minimum(scale, fitting), scale)
    least = divide(opaque(greatest_bias * 2.0**-30), input_scale)
    is_finite = (jnp.isfinite(w) & jnp.isfinite(bias)).all((-2, -1), keepdims=True)
    scale = jnp.where(scale < least, least, scale)
    check = jnp.where(is_finite, np.float32(0), np.float32(np.nan))
    steps = jnp.nan_to_num(define_bias_steps(bias, input_scale, scale))
    codes = jnp.clip(steps, -_MAX_STEPS, _MAX_STEPS).astype(np.int32)
    return scale, codes, jnp.broadcast_to(check, (*scale.shape[:-1], 1))


# `axes` are those of the rows. Under `vmap` they move, and the definition serves.
_operation = Operation(
    "weight_scale",
    _definition,
    has_kernel=lambda axes: axes == (0,),
    multiple_results=True,
    roles="##->##",
    is_exported=False,
)
