"""Graphs that take any number of examples as they stand."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxquant._model.layer import Layer

_BROADCASTING = ("add", "subtract", "multiply", "prelu", "matmul")

# Past this size a tensor leaves the cache between one layer and the next.
_CHUNK_BYTES = 6 * 2**20


def varying_layers(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Those that depend on an input."""
    found: dict[str, Layer] = {}
    for layer in layers:
        if layer.kind == "input" or any(name in found for name in layer.inputs):
            found[layer.name] = layer
    return found


def is_resizable(layers: Sequence[Layer]) -> bool:
    """True if examples lie one after another on axis 0 of each tensor, and never meet."""
    varying, shapes = varying_layers(layers), {layer.name: layer.shape for layer in layers}
    batches = {layer.shape[:1] for layer in layers if layer.kind == "input"}
    if len(batches) != 1 or not all(layer.shape for layer in varying.values()):
        return False
    ((batch,),) = batches

    def keeps_examples_apart(layer: Layer) -> bool:
        options, rank = dict(layer.options), len(layer.shape)
        if layer.kind in _BROADCASTING:
            return rank > 2 * (layer.kind == "matmul") and all(
                len(shapes[name]) == rank and shapes[name][0] == layer.shape[0]
                if name in varying
                else len(shapes[name]) < rank or shapes[name][0] == 1
                for name in layer.inputs
            )
        match layer.kind:
            case "softmax" | "dense":
                return rank > 1
            case "mean" | "sum" | "max":
                return 0 not in options["axis"]
            case "concatenate":
                return options["axis"] != 0 and all(name in varying for name in layer.inputs)
            case "transpose":
                return options["axes"][0] == 0
            case "pad":
                return options["widths"][0] == (0, 0)
            case "slice":
                return options["bounds"][0] == (None, None, 1)
            case "lstm":
                return not options["time_major"]
        return True

    return all(
        layer.shape[0] % batch == 0 and keeps_examples_apart(layer) for layer in varying.values()
    )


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
