"""The embedding layer, which looks up rows of a table by their ids."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Kind, always, on_any_target
from jaxquant._primitives.quantize import quantize
from jaxquant._runtime.sharding import explicit_mesh
from jaxquant._types.qarray import QArray


def _rows(ids: jax.Array, *, table: jax.Array, to: Any = None) -> jax.Array:
    """Returns the table's row for each id. An id out of range takes the nearest row."""
    sharding, ids_type = None, jax.typeof(ids)
    if explicit_mesh([ids_type]) is not None:
        spec = jax.P(*ids_type.sharding.spec, *[None] * (table.ndim - 1))
        sharding = ids_type.sharding.update(spec=spec)
    rows = jnp.asarray(table).at[ids]
    return rows.get(mode="clip", wrap_negative_indices=False, out_sharding=sharding)


def _float_rows(ids: jax.Array, *, table: Any) -> jax.Array:
    """Looks up rows of floats, or rows of codes that it then dequantizes, each by its own scale."""
    if not isinstance(table, QArray):
        return _rows(ids, table=table)
    shape = (len(table.values), *table.scale.shape[1:])
    scale, zero_point = (
        _rows(ids, table=jnp.broadcast_to(x, shape)) for x in (table.scale, table.zero_point)
    )
    return (_rows(ids, table=table.values).astype(np.int32) - zero_point).astype(np.float32) * scale


KINDS = [
    Kind(
        name="embedding",
        in_integers=on_any_target(_rows),
        in_float=_rows,
        float_layer=_float_rows,
        integer_arrays=lambda given, _, params: {
            "table": quantize(given["table"], params.result).values
        },
        input_widths=("any",),
        keeps_examples_apart=always,
    )
]
