"""What each kind of node computes in float."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._model.analysis.nodes import Node
from jaxquant._model.analysis.plan import Plan
from jaxquant.ops._operands import to_rank


def _conv(x: jax.Array, *, w: jax.Array, bias: jax.Array, groups: int, **window: Any) -> jax.Array:
    sums = lax.conv_general_dilated(
        x,
        w,
        window["strides"],
        window["padding"],
        rhs_dilation=window["dilation"],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    return sums + to_rank(bias, x.ndim)


def _pool(x: Any, start: float, combine: Any, *, window: Any, strides: Any, padding: Any) -> Any:
    sizes, steps = (1, *window, 1), (1, *strides, 1)
    return lax.reduce_window(x, start, combine, sizes, steps, ((0, 0), *padding, (0, 0)))


def _avg_pool(x: jax.Array, **options: Any) -> jax.Array:
    ones = np.ones((1, *x.shape[1:3], 1), np.float32)
    return _pool(x, 0.0, lax.add, **options) / _pool(ones, 0.0, lax.add, **options)


_IN_FLOAT: dict[str, Callable[..., jax.Array]] = {
    **{kind: getattr(jnp, kind) for kind in ("add", "subtract", "multiply", "matmul", "tanh")},
    **{kind: getattr(jnp, kind) for kind in ("mean", "sum", "max", "reshape", "transpose")},
    **{kind: getattr(jax.nn, kind) for kind in ("sigmoid", "hard_swish", "leaky_relu", "gelu")},
    **dict.fromkeys(("table", "float"), lambda *xs, function, constants: function(constants, xs)),
    "constant": lambda values: values,
    "conv": _conv,
    "dense": lambda x, *, w, bias, flattens: x @ w + to_rank(bias, x.ndim),
    "clip": lambda x, min, max: clamp(x, (min, max)),
    "softmax": lambda x, beta: jax.nn.softmax(beta * x),
    "max_pool": functools.partial(_pool, start=-np.inf, combine=lax.max),
    "avg_pool": _avg_pool,
    "concatenate": lambda *xs, axis: jnp.concatenate(xs, axis),
    "pad": lambda x, widths: jnp.pad(x, widths),
    "slice": lambda x, bounds, shape: x[tuple(slice(*triple) for triple in bounds)],
    "stop_gradient": lax.stop_gradient,
}


def clamp(x: jax.Array, bounds: tuple[float, float] | None) -> jax.Array:
    """With no gradient at a bound, as `jax.nn.relu` has it."""
    if bounds is None:
        return x
    low, high = bounds
    return jnp.where(x <= low, low, x if high == np.inf else jnp.where(x >= high, high, x))


def before_clamp(node: Node, constants: dict[str, Any], xs: Sequence[jax.Array]) -> jax.Array:
    options = {name: value for name, value in node.options.items() if name != "activation"}
    return _IN_FLOAT[node.kind](*xs, **constants, **options)


def in_float(node: Node, constants: dict[str, Any], xs: Sequence[jax.Array]) -> jax.Array:
    return clamp(before_clamp(node, constants, xs), node.options.get("activation"))


def run_in_float(plan: Plan, constants: dict[str, Any], x: Any) -> dict[str, jax.Array]:
    """Every node's tensor."""
    found = plan.tensors(x)
    for node in plan.nodes[len(found) :]:
        found[node.name] = in_float(
            node, constants[node.name], [found[n.name] for n in node.inputs]
        )
    return found
