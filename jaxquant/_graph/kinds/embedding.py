"""Rows of a table, by their ids."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._graph.kind import Kind, always, on_any_target
from jaxquant._primitives.quantize import quantize
from jaxquant._runtime.sharding import explicit_mesh


def _rows(ids: jax.Array, *, table: jax.Array, to: Any = None) -> jax.Array:
    """An id beyond the table takes the nearest row."""
    sharding, of_ids = None, jax.typeof(ids)
    if explicit_mesh([of_ids]) is not None:
        sharding = of_ids.sharding.update(
            spec=jax.P(*of_ids.sharding.spec, *[None] * (table.ndim - 1))
        )
    rows = jnp.asarray(table).at[ids]
    return rows.get(mode="clip", wrap_negative_indices=False, out_sharding=sharding)


KINDS = [
    Kind(
        name="embedding",
        in_integers=on_any_target(_rows),
        in_float=_rows,
        integer_arrays=lambda given, _, params: {
            "table": quantize(given["table"], params.result).values
        },
        input_widths=("any",),
        keeps_examples_apart=always,
    )
]
