"""Runs a large batch a few examples at a time."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxquant._graph.layer import Layer
from jaxquant._graph.passes import varying_layers

# Past this size a tensor leaves the cache between one layer and the next.
_CHUNK_BYTES = 6 * 2**20


def _has_only_one_cpu() -> bool:
    """Otherwise a batch may be sharded, or on a device that wants all of it at once."""
    return jax.device_count() == 1 and jax.default_backend() == "cpu"


def in_chunks(
    run: Callable[[list[jax.Array]], list[jax.Array]], layers: Sequence[Layer], xs: list[jax.Array]
) -> list[jax.Array]:
    """Gives `run(xs)` for a resizable graph, a few examples at a time if that is faster."""
    batch, largest = (
        xs[0].shape[0],
        max(math.prod(x.shape) for x in varying_layers(layers).values()),
    )
    most = max(_CHUNK_BYTES * layers[0].shape[0] // largest, 1)
    if not isinstance(batch, int) or batch < 2 * most or not _has_only_one_cpu():
        return run(xs)
    count = -(-batch // most)
    size = -(-batch // count)

    def cut(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, count * size - batch)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(count, size, *x.shape[1:])

    results = jax.lax.map(run, list(map(cut, xs)))
    return [y.reshape(-1, *y.shape[2:])[: y.shape[1] // size * batch] for y in results]
