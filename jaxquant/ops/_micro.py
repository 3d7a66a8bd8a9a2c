"""The recipes of TensorFlow Lite Micro that are not LiteRT's. See `_recipes.on_codes`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import centre, rescale, saturate, to_codes
from jaxquant._primitives.multiplier import split_multiplier
from jaxquant._types.qtype import QType
from jaxquant.ops._fixed_point import exp_of_negative, shift_right, two_over_one_plus


def define_gate(*operands: jax.Array, qtype: QType, is_tanh: bool) -> jax.Array:
    """Sigmoid or tanh of bytes, from an argument with 27 bits after the point."""
    codes, input_scale, input_zero_point, _, zero_point = operands
    x, real = (
        centre(codes, input_zero_point).astype(np.int64),
        input_scale.astype(np.float64) * 2**27,
    )
    radius = 15 << 32 >> (jnp.frexp(real)[1].astype(np.int64) + 5).clip(0, 63)
    a = rescale(jnp.where(abs(x) < radius, x, 0), *split_multiplier(real), "double")
    doubled = two_over_one_plus(exp_of_negative(-abs(a), 4 + is_tanh))
    if is_tanh:
        steps, ends = shift_right(jnp.sign(a) * saturate(4 * (doubled - 2**29)), 24), (-128, 128)
    else:
        upper = saturate(2 * doubled)
        share = jnp.where(a == 0, 2**30, jnp.where(a > 0, upper, 2**31 - 1 - upper))
        steps, ends = shift_right(share, 23), (0, 256)
    steps = jnp.where(x <= -radius, ends[0], jnp.where(x >= radius, ends[1], steps))
    return to_codes(steps, zero_point, qtype)
