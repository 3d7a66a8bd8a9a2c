"""Single operators on tensors without codes: ids, masks, and the floats computed from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Kind, Usage, on_any_target, unless_broadcast
from jaxquant._primitives.arithmetic import divide, multiply, narrow, opaque
from jaxquant.ops._shared.formulas import by_element

_ELEMENTWISE: dict[str, Callable[..., jax.Array]] = {
    **{
        name: getattr(jnp, name)
        for name in (
            *("add", "subtract", "multiply", "divide", "floor_divide", "maximum", "minimum"),
            *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
            *("logical_and", "logical_or", "logical_not", "where", "negative", "abs"),
            *("floor", "round", "sqrt", "log", "ceil", "exp", "sin", "cos", "sign", "square"),
            *("power", "arctan2", "mod"),
        )
    },
    "rsqrt": jax.lax.rsqrt,
    "elu": jax.nn.elu,
    "take": lambda x, places: jnp.take_along_axis(x, places, -1, mode="clip"),
}
_ALONG_AXES: dict[str, Callable[..., jax.Array]] = {
    "sum": lambda x, axis: x.sum(axis, x.dtype),
    "cumsum": lambda x, axis: x.cumsum(*axis, x.dtype),
    **{name: getattr(jnp, name) for name in ("max", "min", "any", "all", "prod")},
}
# These float operators round as a device does, which XLA's own versions do not.
_ROUNDED_AS_ON_DEVICE: dict[str, Callable[..., jax.Array]] = {
    "add": lambda a, b: opaque(a) + opaque(b),
    "subtract": lambda a, b: opaque(a) - opaque(b),
    "multiply": multiply,
    "divide": divide,
    "sqrt": lambda x: narrow(jnp.sqrt(x.astype(np.float64))),
    "rsqrt": lambda x: divide(jnp.float32(1), narrow(jnp.sqrt(x.astype(np.float64)))),
    "log": lambda x: narrow(jnp.log(x.astype(np.float64))),
}


def _apply(
    *xs: jax.Array, operation: str, axis: Any = None, dtype: Any = None, count: int = 0
) -> jax.Array:
    if operation == "top_k":  # It gives the places of the greatest elements of each row.
        return jax.lax.top_k(xs[0], count)[1]
    if operation == "cast":
        return getattr(xs[0], "values", xs[0]).astype(dtype)  # A file may cast codes as they are.
    if axis is not None:
        return _ALONG_AXES[operation](*xs, axis)
    rank = max(x.ndim for x in xs)
    return _ELEMENTWISE[operation](*(jax.lax.broadcast_to_rank(x, rank) for x in xs))


def _as_on_a_device(*xs: jax.Array, operation: str, **options: Any) -> jax.Array:
    if operation in _ROUNDED_AS_ON_DEVICE and xs[0].dtype == np.float32:
        return by_element(_ROUNDED_AS_ON_DEVICE[operation], *xs)
    return _apply(*xs, operation=operation, **options)


def _keeps_examples_apart(use: Usage) -> bool:
    return 0 not in use.options["axis"] if "axis" in use.options else unless_broadcast(use)


KINDS = [
    Kind(
        name="plain",
        in_integers=on_any_target(_as_on_a_device),
        in_float=_apply,
        has_one_form=True,
        input_widths=("any",),
        keeps_examples_apart=_keeps_examples_apart,
    )
]
