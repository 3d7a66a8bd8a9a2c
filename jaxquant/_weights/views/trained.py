"""Pairs a view with the floats that it was packed from, which take its gradient."""

from typing import Any, NamedTuple

import jax

from jaxquant._runtime.sharding import with_type
from jaxquant._tracing.program import Var
from jaxquant._weights.views.base import View


class Trained(NamedTuple):
    """A view for the values, and floats for the derivatives. XLA drops the floats' own values."""

    view: View
    floats: jax.Array


@jax.custom_jvp
def straight_through(value: jax.Array, of_floats: jax.Array) -> jax.Array:
    """Returns `value`, to whose derivative that of `of_floats` is added."""
    return value


@straight_through.defjvp
def _add_tangents(primals: Any, tangents: Any) -> Any:
    return straight_through(*primals), tangents[0] + tangents[1]


def view_in(value: Any) -> Any:
    return value.view if isinstance(value, Trained) else value


def with_floats(value: Any, floats: jax.Array | None) -> Any:
    """Gives a view, or an array that was computed from one, the derivative of `floats`."""
    if floats is None:
        return value
    return Trained(value, floats) if isinstance(value, View) else straight_through(value, floats)


def floats_in(value: Any) -> jax.Array | None:
    return value.floats if isinstance(value, Trained) else None


def as_array(value: Any, var: Var) -> Any:
    """Decodes the value of a tensor if it is a view, trained or not."""
    if not isinstance(view := view_in(value), View):
        return value
    return with_floats(with_type(view.decode(), var.aval), floats_in(value))
