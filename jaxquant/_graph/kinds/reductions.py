"""Means, sums, extremes and their places, over axes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import ops
from jaxquant._graph.kind import XNNPACK, Kind, by_target, ignoring_to, no_arrays, on_targets
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant.ops import _xnnpack
from jaxquant.ops._recipes import by_element
from jaxquant.ops._sums import sum_codes


def _total(name: str, target: str, x: QArray, *, to: QParams, axis: Any, keepdims: bool) -> Any:
    if target != XNNPACK or (x.qtype.bits > 8 and name == "mean"):
        return getattr(ops, name)(x, axis, to=to, keepdims=keepdims, rounding="double")
    sums = sum_codes(x.values, axis).sum(axis, np.int32, keepdims=keepdims)
    parameters = x.scale, x.zero_point, to.scale, nearest_zero_point(to.zero_point, to.qtype)
    return by_element(
        _xnnpack.define_round_sums,
        sums,
        *(parameter.reshape(()) for parameter in parameters),
        qtype=to.qtype,
        count=math.prod(x.shape[i] for i in axis),
        is_mean=name == "mean",
    )


def _place(name: str, x: Any, *, axis: Any, stored_as: str = "int32") -> jax.Array:
    """The first place of the extreme, as int32. A file may hold it as another type."""
    return getattr(jnp, name)(x.values if isinstance(x, QArray) else x, *axis).astype(np.int32)


def _reduction(name: str, in_integers: Any, result_params: Any, in_float: Any = None) -> Kind:
    return Kind(
        name=name,
        in_integers=in_integers,
        in_float=in_float or getattr(jnp, name),
        integer_arrays=no_arrays,
        result_params=result_params,
        has_weights=False,
        input_widths=("same",) if name in ("mean", "sum") else ("any",),
        keeps_examples_apart=lambda use: 0 not in use.options["axis"],
    )


KINDS = [
    *(_reduction(n, by_target(functools.partial(_total, n)), "own") for n in ("mean", "sum")),
    *(_reduction(n, on_targets(ignoring_to(getattr(ops, n))), "kept") for n in ("max", "min")),
    *(
        _reduction(n, on_targets(functools.partial(_place, n)), "own", functools.partial(_place, n))
        for n in ("argmax", "argmin")
    ),
]
