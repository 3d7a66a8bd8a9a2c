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
    """Returns whether one CPU is the only device. Others may shard a batch, or want it whole."""
    return jax.device_count() == 1 and jax.default_backend() == "cpu"


def in_chunks(
    run: Callable[[list[jax.Array]], list[jax.Array]], layers: Sequence[Layer], xs: list[jax.Array]
) -> list[jax.Array]:
    """Returns `run(xs)` for a resizable graph, a few examples at a time if that is faster."""
    batch = xs[0].shape[0]
    largest = max(math.prod(x.shape) for x in varying_layers(layers).values())
    max_examples = max(_CHUNK_BYTES * layers[0].shape[0] // largest, 1)
    if not isinstance(batch, int) or batch < 2 * max_examples or not _has_only_one_cpu():
        return run(xs)
    count = -(-batch // max_examples)
    size = -(-batch // count)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, count * size - batch)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(count, size, *x.shape[1:])

    results = jax.lax.map(run, list(map(split, xs)))
    return [y.reshape(-1, *y.shape[2:])[: y.shape[1] // size * batch] for y in results]
