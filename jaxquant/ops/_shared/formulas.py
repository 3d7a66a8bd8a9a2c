"""Runs a runtime's formula: a jnp function that needs 64-bit types and has no kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._runtime.primitive import Operation, no_kernel
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant.ops._shared.operands import operands_of, target_operands, to_rank
from jaxquant.ops._shared.tables import through_table


def _definition(*operands: jax.Array, function: Callable[..., Any], options: Any) -> jax.Array:
    result = function(*operands, **dict(options))
    # Under vmap, an operand that the formula ignores may be the only one that is mapped.
    others = (x.shape for x in operands if x.shape[-1:] == (1,))
    return jnp.broadcast_to(result, jnp.broadcast_shapes(result.shape, *others))


_by_element = Operation("formula", _definition, has_kernel=no_kernel)
_by_row = Operation("row_formula", _definition, has_kernel=no_kernel, roles="#->#")


def by_element(function: Callable[..., Any], *operands: jax.Array, **options: Any) -> jax.Array:
    """Returns `function(*operands, **options)`, for an elementwise function that broadcasts."""
    rank = max(operand.ndim for operand in operands)
    aligned = (to_rank(operand, rank) for operand in operands)
    return _by_element(*aligned, function=function, options=tuple(options.items()))


def _operands(qs: tuple[QArray, ...], to: QParams) -> list[jax.Array]:
    scale, zero_point = target_operands(to, jnp.broadcast_shapes(*(q.shape for q in qs)))
    given = [operand for q in qs for operand in operands_of(q)]
    return [*given, scale, nearest_zero_point(zero_point, to.qtype)]


def on_codes(function: Callable[..., Any], *qs: QArray, to: QParams, **options: Any) -> QArray:
    """Applies an elementwise formula to quantized arrays, for a result with the parameters `to`.

    It gets each input's codes, scale and zero point, the scale and zero point of `to`, and `qtype`.
    """
    return QArray(by_element(function, *_operands(qs, to), qtype=to.qtype, **options), to)


def as_table(function: Callable[..., Any], q: QArray, *, to: QParams, **options: Any) -> QArray:
    """Computes `on_codes` for one input, through a table if all parameters are per tensor."""
    compute = functools.partial(on_codes, function, **options)
    return through_table(lambda codes, params: compute(codes, to=params), q, to)


def on_rows(function: Callable[..., Any], q: QArray, *, to: QParams, **options: Any) -> QArray:
    """Applies a formula along the last axis of `q`. It gets the operands that `on_codes` gives."""
    listed = (("qtype", to.qtype), *options.items())
    return QArray(_by_row(*_operands((q,), to), function=function, options=listed), to)
