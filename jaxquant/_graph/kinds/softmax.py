"""Softmax along the last axis, with an optional attention mask, and log-softmax."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import ops
from jaxquant._graph.kind import Kind, unless_broadcast
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops._elementwise.file_operators import define_log_softmax
from jaxquant.ops._rows.by_floats import MASKED, masked_softmax
from jaxquant.ops._rows.wide_softmax import wide_softmax
from jaxquant.ops._shared.formulas import on_rows


def _softmax(
    target: Any, x: QArray, *mask: jax.Array, to: QParams, beta: float, **tables: Any
) -> QArray:
    """Computes the softmax of `beta * x`, plus the float attention mask if there is one."""
    if mask:
        return masked_softmax(x, *mask, to=to, beta=beta)
    if x.qtype.bits > 8:
        return wide_softmax(x, to=to, beta=beta, **tables)
    return ops.softmax(x, beta=beta, rounding="double")


def _softmax_in_float(x: jax.Array, *mask: jax.Array, beta: float) -> jax.Array:
    return jax.nn.softmax(beta * x + jnp.maximum(mask[0], MASKED) if mask else beta * x)


def _log_softmax(target: Any, x: QArray, *, to: QParams, beta: float | None = None) -> Any:
    """Computes log-softmax. Without `beta` it is a file's operator, whose results end at -16."""
    if beta is None:
        return on_rows(define_log_softmax, x, to=to)
    return ops.log_softmax(x, to=to, beta=beta, rounding="half_away")


KINDS = [
    Kind(
        name="softmax",
        in_integers=_softmax,
        in_float=_softmax_in_float,
        result_params=(0, 1),
        input_widths=("same",),
        keeps_examples_apart=lambda use: len(use.shape) > 1 and unless_broadcast(use),
    ),
    Kind(
        name="log_softmax",
        in_integers=_log_softmax,
        in_float=lambda x, beta=1.0: jax.nn.log_softmax(beta * x),
        input_widths=("any",),
        keeps_examples_apart=lambda use: len(use.shape) > 1,
    ),
]
