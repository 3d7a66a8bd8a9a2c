"""A detector with the layers of YOLOv8n, and random weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant._graph.layer import Graph

SIZE, CLASSES, BOX_BINS = 192, 80, 64


def detector(weights: list[Any], x: jax.Array) -> list[jax.Array]:
    """Makes the weights that the list still lacks."""
    rng, used = np.random.default_rng(0), 0

    def conv(x: jax.Array, channels: int, window: int = 1, stride: int = 1) -> jax.Array:
        nonlocal used
        if used == len(weights):
            shape = window, window, x.shape[-1], channels
            w = rng.normal(0, 1.4 * np.prod(shape[:-1]) ** -0.5, shape)
            weights.append((np.float32(w), np.float32(rng.normal(0, 0.3, channels))))
        (w, bias), used = weights[used], used + 1
        padding, axes = [(window // 2, window // 2)] * 2, ("NHWC", "HWIO", "NHWC")
        sums = jax.lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=axes)
        return sums + bias[None, None, None]

    def block(x: jax.Array, *sizes: int) -> jax.Array:
        y = conv(x, *sizes)
        return y * jax.nn.sigmoid(y)

    def split_stage(x: jax.Array, channels: int, depth: int, adds: bool) -> jax.Array:
        y, half = block(x, channels), channels // 2
        parts = [y[..., :half], y[..., half:]]
        for _ in range(depth):
            y = block(block(parts[-1], half, 3), half, 3)
            parts.append(parts[-1] + y if adds else y)
        return block(jnp.concatenate(parts, -1), channels)

    def pyramid_pool(x: jax.Array) -> jax.Array:
        parts, window = [block(x, x.shape[-1] // 2)], (1, 5, 5, 1)
        for _ in range(3):
            parts.append(
                jax.lax.reduce_window(parts[-1], -np.inf, jax.lax.max, window, (1,) * 4, "SAME")
            )
        return block(jnp.concatenate(parts, -1), x.shape[-1])

    def doubled(x: jax.Array) -> jax.Array:
        _, height, width, channels = x.shape
        wide = jnp.concatenate([x, x], -1).reshape(-1, height, 1, 2 * width * channels)
        return jnp.concatenate([wide, wide], -1).reshape(-1, 2 * height, 2 * width, channels)

    def join(a: jax.Array, b: jax.Array, channels: int) -> jax.Array:
        return split_stage(jnp.concatenate([a, b], -1), channels, 1, adds=False)

    def head(x: jax.Array) -> jax.Array:
        branches = [conv(block(block(x, n, 3), n, 3), n) for n in (BOX_BINS, CLASSES)]
        return jnp.concatenate(branches, -1)

    levels = [block(x, 16, 3, 2)]
    for channels, depth in (32, 1), (64, 2), (128, 2), (256, 1):
        levels.append(split_stage(block(levels[-1], channels, 3, 2), channels, depth, adds=True))
    coarse = pyramid_pool(levels[4])
    middle = join(doubled(coarse), levels[3], 128)
    fine = join(doubled(middle), levels[2], 64)
    middle = join(block(fine, 64, 3, 2), middle, 128)
    coarse = join(block(middle, 128, 3, 2), coarse, 256)
    return [head(level) for level in (fine, middle, coarse)]


def converted() -> jq.Model:
    x, weights = np.random.default_rng(1).random((4, SIZE, SIZE, 3), np.float32), []
    jax.eval_shape(lambda x: detector(weights, x), x)
    # It is timed as an int8 model, and its weights are random, so its accuracy does not matter.
    scales = jq.calibrate(detector, weights, [x], recipe=jq.Recipe(activations=8, min_snr=0))
    return _with_silu_spelled_out(jq.convert(detector, scales, weights, x[:1]))


def _with_silu_spelled_out(model: jq.Model) -> jq.Model:
    """A saved table is a GATHER, which XNNPACK lacks. Exporters write LOGISTIC and MUL."""
    graph = Graph()
    for layer in model.layers:
        if layer.kind == "table":
            x = graph.layers[layer.inputs[0]]
            gate = graph.add("gate", "sigmoid", [x], {"to": jq.QParams(1 / 256, -128)})
            graph.add(layer.name, "multiply", [x, gate], {"to": layer.params}, activation=None)
        else:
            graph.layers[layer.name] = layer
    return model._replace(layers=tuple(graph.layers.values()))
