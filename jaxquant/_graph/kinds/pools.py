"""Max and average pooling."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxquant import ops
from jaxquant._graph.kind import Kind, always, on_any_target
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams


def _pool(
    operator: Any, x: QArray, *, to: QParams, activation: Any = None, **window: Any
) -> QArray:
    pooled = QArray(operator(x, **window).values, to)
    return pooled if activation is None else ops.clip(pooled, *activation, rounding="double")


def _reduce_window(
    x: Any, start: float, combine: Any, *, window: Any, strides: Any, padding: Any
) -> Any:
    sizes, steps = (1, *window, 1), (1, *strides, 1)
    widths = padding if isinstance(padding, str) else ((0, 0), *padding, (0, 0))
    return lax.reduce_window(x, start, combine, sizes, steps, widths)


def _average(x: jax.Array, **window: Any) -> jax.Array:
    ones = np.ones((1, *x.shape[1:3], 1), np.float32)
    return _reduce_window(x, 0.0, lax.add, **window) / _reduce_window(ones, 0.0, lax.add, **window)


def _maximum(x: jax.Array, **window: Any) -> jax.Array:
    return _reduce_window(x, -np.inf, lax.max, **window)


KINDS = [
    Kind(
        name=name,
        in_integers=on_any_target(functools.partial(_pool, getattr(ops, name))),
        in_float=in_float,
        result_params="kept",
        input_widths=("any",),
        keeps_examples_apart=always,
    )
    for name, in_float in [("max_pool", _maximum), ("avg_pool", _average)]
]
