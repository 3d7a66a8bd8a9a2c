"""Computes the equations `dot_general` and `ragged_dot_general` where an operand is a view."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._runtime.sharding import on_automatic_mesh
from jaxquant._tracing.program import Equation
from jaxquant._weights.views.base import Product, Terms, View
from jaxquant._weights.views.products import compute, terms_of

PRODUCTS = {"dot_general", "ragged_dot_general"}


class Dot(NamedTuple):
    """An equation that multiplies a view."""

    eqn: Equation
    position: int  # of the view among the operands: 0 or 1
    view: View
    further: Sequence[Any]  # A ragged product also has the sizes of its groups.


def multiply(rows: jax.Array, dots: Sequence[Dot]) -> list[jax.Array | None]:
    """Computes equations that multiply the same rows. Gives None where no kernel fits."""

    def results_of(rows: jax.Array, operands: Any) -> list[jax.Array | None]:
        transposed: dict[Any, jax.Array] = {}
        found = []
        for dot, (view, further) in zip(dots, operands, strict=True):
            own, is_plain = dot._replace(view=view, further=further), dot.eqn.name == "dot_general"
            found.append(_terms(own, rows, transposed) if is_plain else _ragged_terms(own, rows))
        results = iter(compute([terms for terms in found if terms is not None]))
        return [None if terms is None else next(results) for terms in found]

    specs = [dot.eqn.output.aval.sharding.spec for dot in dots]
    return on_automatic_mesh(results_of, specs, rows, [(dot.view, dot.further) for dot in dots])


def _terms(dot: Dot, rows: jax.Array, transposed: dict[Any, jax.Array]) -> Terms | None:
    """Returns the terms of a `dot_general`. Equal transpositions of the rows are made once."""

    def axes_of(position: int) -> tuple[tuple[int, ...], ...]:
        contracted, batch = (tuple(xs[position]) for xs in dot.eqn.params["dimension_numbers"])
        axes = range(len(dot.eqn.inputs[position].shape))
        return batch, contracted, tuple(axis for axis in axes if axis not in batch + contracted)

    batch, contracted, free = axes_of(1 - dot.position)
    if (view := dot.view.transpose(sum(axes_of(dot.position), ()))) is None:
        return None
    order = batch + free + contracted
    rows = transposed.setdefault(order, jnp.transpose(rows, order))
    terms = terms_of(Product(rows, view, len(batch), len(contracted), dot.eqn.output.dtype))
    if terms is None or dot.position == 1:
        return terms
    of_rows = range(len(batch), len(batch) + len(free))
    return terms.then(lambda y: jnp.moveaxis(y, of_rows, range(-len(free), 0)))


def _ragged_terms(dot: Dot, rows: jax.Array) -> Terms | None:
    """Returns the terms of a `ragged_dot_general`, in which each row takes its group's matrix."""
    numbers, (sizes, *_) = dot.eqn.params["ragged_dot_dimension_numbers"], dot.further
    (of_rows, of_view), (batch, _) = numbers.dot_dimension_numbers
    groups = tuple(numbers.rhs_group_dimensions)
    fits = dot.position == 1 and rows.ndim == 2 and tuple(of_rows) == (1,) and sizes.ndim == 1
    if not fits or batch or len(groups) != 1 or dot.eqn.params.get("group_offset") is not None:
        return None
    free = (axis for axis in range(len(dot.view.shape)) if axis not in (*groups, *of_view))
    view = dot.view.transpose((*groups, *of_view, *free))
    if view is None or len(rows) == 0 or (view := _by_shard(view)) is None:
        return None
    ends, places = jnp.cumsum(sizes.astype(np.int32)), jnp.arange(len(rows), dtype=np.int32)
    group = jnp.searchsorted(ends, places, "right", method="compare_all")
    (shards, count), free_axes = view.shape[:2], range(3, len(view.shape))
    if (view := view.take(1, group % count).transpose((1, 2, 0, *free_axes))) is None:
        return None
    terms = terms_of(Product(rows, view, 1, 1, dot.eqn.output.dtype))
    # Each shard gives zeros for the rows of other shards' groups, and for those after the last one.
    is_held = jnp.expand_dims(
        group[:, None] // count == jnp.arange(shards)[None], range(2, 2 + len(free_axes))
    )
    return terms and terms.then(lambda y: jnp.where(is_held, y, 0).sum(1))


def _by_shard(view: View) -> Any:
    """Splits the axis of groups into an axis of shards, usually of size 1, and a stacked axis."""
    groups, *others = view.shape
    shapes = (
        (count, groups // count, *others) for count in range(1, groups + 1) if groups % count == 0
    )
    return next((x for x in map(view.reshape, shapes) if x is not None and x.is_stacked(1)), None)
