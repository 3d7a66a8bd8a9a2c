"""The embedding layer, which looks up rows of a table by their ids."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._graph.kind import Kind, always, on_any_target
from jaxquant._primitives.quantize import quantize
from jaxquant._runtime.sharding import explicit_mesh


def _rows(ids: jax.Array, *, table: jax.Array, to: Any = None) -> jax.Array:
    """Returns the table's row for each id. An id out of range takes the nearest row."""
    sharding, ids_type = None, jax.typeof(ids)
    if explicit_mesh([ids_type]) is not None:
        spec = jax.P(*ids_type.sharding.spec, *[None] * (table.ndim - 1))
        sharding = ids_type.sharding.update(spec=spec)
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
