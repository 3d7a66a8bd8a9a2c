"""The layers that frame a loop. `_graph/loops.py` runs what lies between them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kind import Kind, always, on_any_target
from jaxquant._runtime.sharding import vary_alike, with_rows_like
from jaxquant._types.qarray import QArray


def _values(x: Any) -> jax.Array:
    return x.values if isinstance(x, QArray) else x


def _first_value(initial: jax.Array, like: Any) -> jax.Array:
    """Broadcasts the initial value of a carry to the batch size and the sharding of `like`."""
    first = jnp.broadcast_to(initial, (_values(like).shape[0], *initial.shape[1:]))
    return vary_alike([with_rows_like(first, _values(like)), _values(like)])[0]


def _carry(target: Any, initial: Any, like: Any, *, to: Any = None) -> jax.Array:
    first = initial if to is None else target.compute("requantize", initial, to=to).values
    return _first_value(first, like)


def _count(x: Any, *_: Any, length: int, **options: Any) -> jax.Array:
    return jnp.full(_values(x).shape[:1], length, np.int32)


def _first_step(x: Any, **_: Any) -> jax.Array:
    return _values(x)[:, 0]


def _collect(x: Any, loop: Any, *, index: int | None, **_: Any) -> jax.Array:
    return _values(x) if index is None else _values(x)[:, index]


def _loop_kind(name: str, in_integers: Any, in_float: Any, result_params: Any) -> Kind:
    return Kind(
        name=name,
        in_integers=in_integers,
        in_float=in_float,
        result_params=result_params,
        has_one_form=True,
        input_widths=("any",),
        keeps_examples_apart=always,
    )


KINDS = [
    # A carry starts as its first input, and then holds what the previous time step gave.
    _loop_kind("carry", _carry, _first_value, "own"),
    # A step holds the slice of its input, along axis 1, for the current time step.
    _loop_kind("step", on_any_target(_first_step), _first_step, "kept"),
    # A loop's inputs are each of its `carries` with its next value, and then the tensors to
    # collect. Its own tensor holds its `length`. It may run in `reverse`.
    _loop_kind("loop", on_any_target(_count), _count, "own"),
    # A collect holds a tensor of the body at the time step `index`, or at all along axis 1.
    _loop_kind("collect", on_any_target(_collect), _collect, "kept"),
]
