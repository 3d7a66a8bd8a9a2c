"""Reductions over axes: mean, sum, max, min, argmax and argmin."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import ops
from jaxquant._graph.kind import Kind, on_any_target
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams


def _mean_or_sum(name: str, target: Any, x: QArray, **options: Any) -> QArray:
    return getattr(ops, name)(x, rounding="double", **options)


def _max_or_min(name: str, target: Any, x: QArray, *, to: QParams, **options: Any) -> QArray:
    return getattr(ops, name)(x, **options)


def _index(name: str, x: Any, *, axis: Any, stored_as: str = "int32") -> jax.Array:
    """Returns the first index of the extreme as int32. A file may hold it as `stored_as`."""
    return getattr(jnp, name)(x.values if isinstance(x, QArray) else x, *axis).astype(np.int32)


def _reduction(name: str, in_integers: Any, result_params: Any, in_float: Any = None) -> Kind:
    return Kind(
        name=name,
        in_integers=in_integers,
        in_float=in_float or getattr(jnp, name),
        result_params=result_params,
        has_one_form=in_float is not None,
        input_widths=("same",) if name in ("mean", "sum") else ("any",),
        keeps_examples_apart=lambda use: 0 not in use.options["axis"],
    )


KINDS = [
    *(_reduction(n, functools.partial(_mean_or_sum, n), "own") for n in ("mean", "sum")),
    *(_reduction(n, functools.partial(_max_or_min, n), "kept") for n in ("max", "min")),
    *(
        _reduction(
            n, on_any_target(functools.partial(_index, n)), "own", functools.partial(_index, n)
        )
        for n in ("argmax", "argmin")
    ),
]
