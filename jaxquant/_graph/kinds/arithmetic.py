"""Elementwise operators on two tensors that broadcast."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import ops
from jaxquant._graph.kind import Kind, on_any_target, unless_broadcast
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops._elementwise.file_operators import define_divide, define_squared_difference
from jaxquant.ops._shared.clamp import as_bounds
from jaxquant.ops._shared.formulas import on_codes
from jaxquant.ops._shared.operands import to_rank


def _maximum_or_minimum(
    name: str, target: Any, a: QArray, b: QArray, *, to: QParams, of_codes: bool = False
) -> QArray:
    """Returns the maximum or minimum. Runtimes compare raw codes, so it requantizes them first."""
    pair = (
        QArray((x if of_codes else target.compute("requantize", x, to=to)).values, to)
        for x in (a, b)
    )
    return getattr(ops, name)(*pair, to=to)


def _divide(a: QArray, b: QArray, *, to: QParams, activation: Any) -> QArray:
    quotient = on_codes(define_divide, a, b, to=to)
    return ops.clip(quotient, *as_bounds(activation), rounding="double")


def _select(target: Any, which: jax.Array, a: QArray, b: QArray, *, to: QParams) -> jax.Array:
    """Takes the code of `a` or of `b` as it is, whatever their parameters."""
    rank = max(which.ndim, a.ndim, b.ndim)
    return jnp.where(to_rank(which, rank), to_rank(a.values, rank), to_rank(b.values, rank))


def _binary(name: str, in_integers: Callable[..., QArray], in_float: Any) -> Kind:
    def at_one_rank(*xs: jax.Array) -> jax.Array:
        return in_float(*(to_rank(x, max(x.ndim for x in xs)) for x in xs))

    return Kind(
        name=name,
        in_integers=in_integers,
        in_float=at_one_rank,
        input_widths=("same",),
        keeps_examples_apart=unless_broadcast,
    )


KINDS = [
    *(
        _binary(name, on_any_target(getattr(ops, name), rounding="double"), getattr(jnp, name))
        for name in ("add", "subtract", "multiply")
    ),
    _binary("maximum", functools.partial(_maximum_or_minimum, "maximum"), jnp.maximum),
    _binary("minimum", functools.partial(_maximum_or_minimum, "minimum"), jnp.minimum),
    _binary(
        "prelu",
        on_any_target(ops.prelu, rounding="double"),
        lambda x, slope: jnp.where(x < 0, x * slope, x),
    ),
    _binary("divide", on_any_target(_divide), jnp.divide),
    _binary(
        "squared_difference",
        on_any_target(functools.partial(on_codes, define_squared_difference)),
        lambda a, b: jnp.square(a - b),
    ),
    Kind(
        name="select",
        in_integers=_select,
        input_widths=("any", "same"),
        keeps_examples_apart=unless_broadcast,
    ),
]
