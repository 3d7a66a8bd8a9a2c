"""Softmax along the last axis, perhaps under a mask, and its logarithm."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import ops
from jaxquant._graph.kind import MICRO, XNNPACK, Kind, by_target, no_arrays, unless_broadcast
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops import _reference, _xnnpack
from jaxquant.ops._float_rows import NEVER, masked_softmax
from jaxquant.ops._recipes import on_rows
from jaxquant.ops._wide_softmax import wide_softmax

# A constant of this size may stand for "never", as a mask's -1e4 does. Masks are mostly negative,
# so a positive value must be greater to count as one.
LEAST_NEVER, LEAST_POSITIVE_NEVER = 2**9, 2**13


def _softmax(target: str, x: QArray, *mask: jax.Array, to: QParams, beta: float) -> QArray:
    """A mask is floats, which are added to `beta * x`."""
    if mask:
        return masked_softmax(x, *mask, to=to, beta=beta)
    if x.qtype.bits > 8:
        return wide_softmax(x, to=to, beta=beta, is_float32=target == MICRO)
    if target == XNNPACK:
        return on_rows(_xnnpack.define_softmax, x, to=to, beta=beta)
    return ops.softmax(x, beta=beta, rounding="double")


def _softmax_in_float(x: jax.Array, *mask: jax.Array, beta: float) -> jax.Array:
    return jax.nn.softmax(beta * x + jnp.maximum(mask[0], NEVER) if mask else beta * x)


def _log_softmax(target: str, x: QArray, *, to: QParams, beta: float | None = None) -> Any:
    """One without `beta` is a file's integer operator, whose results end at -16."""
    if beta is None:
        return on_rows((_xnnpack if target == XNNPACK else _reference).define_log_softmax, x, to=to)
    return ops.log_softmax(x, to=to, beta=beta, rounding="half_away")


KINDS = [
    Kind(
        name="softmax",
        in_integers=by_target(_softmax),
        in_float=_softmax_in_float,
        integer_arrays=no_arrays,
        result_params=(0, 1),
        has_weights=False,
        input_widths=("same",),
        keeps_examples_apart=lambda use: len(use.shape) > 1 and unless_broadcast(use),
    ),
    Kind(
        name="log_softmax",
        in_integers=by_target(_log_softmax),
        in_float=lambda x, beta: jax.nn.log_softmax(beta * x),
        integer_arrays=no_arrays,
        result_params="own",
        has_weights=False,
        input_widths=("any",),
        keeps_examples_apart=lambda use: len(use.shape) > 1,
    ),
]
