"""Float arithmetic on weights that gives the same bits in every program.

`simulate` and `convert` fold weights in different programs, where XLA would fuse, regroup and
constant-fold the equations differently, and the last bit can decide a code.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import narrow, widen
from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._runtime.sharding import vary_alike
from jaxquant._tracing.primitives import ELEMENTWISE
from jaxquant._tracing.program import Equation, bind

_EXACT = {"select_n", "stop_gradient", "copy", "max", "min", "clamp", "neg", "abs", "sign"}


@jax.custom_jvp
def with_gradient_of(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Returns `value` with the derivative of `surrogate`, whose value `jit` then skips."""
    return value


@with_gradient_of.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return with_gradient_of(*primals), tangents[1]


def _definition(*operands: jax.Array, function: Any, params: Any, dtype: Any) -> jax.Array:
    wide = jnp.broadcast_arrays(*(widen(operand).astype(np.float64) for operand in operands))
    result = wide[0] if function is None else function(*wide, **dict(params))
    return narrow(narrow(result), dtype)


_in_float64 = Operation("in_float64", _definition, has_kernel=no_kernel)
_sum = Operation(
    "sum_in_float64",
    lambda x, axes: narrow(widen(x).sum(axes, np.float64, keepdims=True)),
    has_kernel=no_kernel,
)


def _rounded_once(function: Any, params: Any, operands: Any, plain: jax.Array) -> jax.Array:
    """Applies `function` in float64 and rounds the result, with the derivative of `plain`."""
    frozen = [
        jax.lax.broadcast_to_rank(jax.lax.stop_gradient(operand), plain.ndim)
        for operand in operands
    ]
    value = _in_float64(*frozen, function=function, params=params, dtype=plain.dtype)
    return with_gradient_of(*vary_alike([value, plain]))


def bind_reproducibly(eqn: Equation, *operands: Any) -> Any:
    """Applies `eqn` like `bind`, but computes inexact arithmetic in float64 and rounds once."""
    plain = bind(eqn, *operands)
    if not all(var.is_float and var.dtype != np.float64 for var in eqn.inputs + eqn.outputs):
        return plain
    if eqn.name == "reduce_sum":
        sums = _sum(jax.lax.stop_gradient(operands[0]), axes=tuple(eqn.params["axes"]))
        return with_gradient_of(sums.reshape(plain.shape).astype(plain.dtype), plain)
    if eqn.name not in ELEMENTWISE - _EXACT:
        return plain
    function = None if eqn.name == "convert_element_type" else eqn.primitive.bind
    return _rounded_once(function, tuple(eqn.params.items()), operands, plain)


def combine(name: str, a: Any, b: Any) -> jax.Array:
    """Applies `lax.add`, `sub`, `mul` or `div` reproducibly to float32 arrays that broadcast."""
    operands = [
        jax.lax.broadcast_to_rank(jnp.asarray(x, np.float32), max(np.ndim(a), np.ndim(b)))
        for x in (a, b)
    ]
    function = getattr(jax.lax, name)
    return _rounded_once(function, (), operands, function(*operands))
