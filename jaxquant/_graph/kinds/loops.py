"""The layers that frame a loop. `_graph/loops.py` runs what lies between them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Kind, always, by_target, no_arrays, on_targets
from jaxquant._graph.kinds.tensors import requantized
from jaxquant._runtime.sharding import vary_alike, with_rows_like
from jaxquant._types.qarray import QArray


def _values(x: Any) -> jax.Array:
    return x.values if isinstance(x, QArray) else x


def _first_value(initial: jax.Array, like: Any) -> jax.Array:
    """A constant serves each example of `like`."""
    first = jnp.broadcast_to(initial, (_values(like).shape[0], *initial.shape[1:]))
    return vary_alike([with_rows_like(first, _values(like)), _values(like)])[0]


def _carry(target: str, initial: Any, like: Any, *, to: Any = None) -> jax.Array:
    return _first_value(initial if to is None else requantized(target, initial, to=to).values, like)


def _count(x: Any, *_: Any, length: int, **options: Any) -> jax.Array:
    return jnp.full(_values(x).shape[:1], length, np.int32)


def _first_step(x: Any, **_: Any) -> jax.Array:
    return _values(x)[:, 0]


def _collect(x: Any, loop: Any, *, index: int | None, **_: Any) -> jax.Array:
    return _values(x) if index is None else _values(x)[:, index]


def _frame(name: str, in_integers: Any, in_float: Any, result_params: Any) -> Kind:
    return Kind(
        name=name,
        in_integers=in_integers,
        in_float=in_float,
        integer_arrays=no_arrays,
        result_params=result_params,
        has_weights=False,
        input_widths=("any",),
        keeps_examples_apart=always,
    )


KINDS = [
    # It starts as its first input, and then is what the step before it gave.
    _frame("carry", by_target(_carry), _first_value, "own"),
    # Each step sees one place on axis 1 of its input.
    _frame("step", on_targets(_first_step), _first_step, "kept"),
    # It reads each of its `carries` with what replaces it, and then what is collected. It holds
    # its `length`, and may run in `reverse`.
    _frame("loop", on_targets(_count), _count, "own"),
    # A tensor of a loop at the place `index`, or at all of them along axis 1.
    _frame("collect", on_targets(_collect), _collect, "kept"),
]
