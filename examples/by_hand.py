"""Runs a small classifier in integers with the primitives alone, and times it beside jnp."""

import statistics
import timeit
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxquant as jq

FloatLayers = list[tuple[jax.Array, jax.Array]]


class IntegerLayer(NamedTuple):
    weights: jax.Array  # int8, with one scale per output channel
    bias: jax.Array  # int32, with the input's zero point folded in
    multiplier: jax.Array
    shift: jax.Array
    output: jq.QParams


def activations(layers: FloatLayers, x: jax.Array) -> list[jax.Array]:
    (w1, b1), (w2, b2) = layers
    hidden = jax.nn.relu(x @ w1 + b1)
    return [hidden, hidden @ w2 + b2]


@jax.jit
def train(images: jax.Array, labels: jax.Array) -> FloatLayers:
    def loss(layers: FloatLayers) -> jax.Array:
        log_probabilities = jax.nn.log_softmax(activations(layers, images)[-1])
        return -log_probabilities[jnp.arange(len(labels)), labels].mean()

    def step(_: int, layers: FloatLayers) -> FloatLayers:
        return jax.tree.map(lambda w, g: w - 0.3 * g, layers, jax.grad(loss)(layers))

    layers = [
        (jax.random.normal(jax.random.key(n), (m, n)) / m**0.5, jnp.zeros(n))
        for m, n in [(64, 256), (256, 10)]
    ]
    return jax.lax.fori_loop(0, 500, step, layers)


def spanning(x: jax.Array) -> jq.QParams:
    low, high = min(x.min(), 0), max(x.max(), 0)
    scale = (high - low) / 255
    return jq.QParams(scale, jnp.round(-128 - low / scale))


def to_integers(layers: FloatLayers, images: jax.Array) -> tuple[jq.QParams, list[IntegerLayer]]:
    params = [spanning(x) for x in (images, *activations(layers, images))]
    converted = []
    for (w, b), source, output in zip(layers, params, params[1:], strict=False):
        per_channel = jq.QParams(abs(w).max(0) / 127, qtype=jq.QSYMM8, axis=1)
        weights, sum_scale = jq.quantize(w, per_channel).values, source.scale * per_channel.scale
        bias = (jnp.round(b / sum_scale) - source.zero_point * weights.sum(0)).astype(jnp.int32)
        multiplier, shift = jq.quantize_multiplier(sum_scale / output.scale)
        converted.append(IntegerLayer(weights, bias, multiplier, shift, output))
    return params[0], converted


def classify(source: jq.QParams, layers: list[IntegerLayer], image: jax.Array) -> jax.Array:
    """One image's logits. The hidden layer's codes start at real zero, so its clamp is the ReLU."""
    codes = jq.quantize(image, source).values
    for weights, bias, multiplier, shift, output in layers:
        acc = jnp.dot(codes, weights, preferred_element_type=jnp.int32)
        codes = jq.output_stage(acc, multiplier, shift, bias=bias, zero_point=output.zero_point)
    return jq.dequantize(jq.QArray(codes, layers[-1].output))


def classify_in_jnp(source: jq.QParams, layers: list[IntegerLayer], image: jax.Array) -> jax.Array:
    """The same arithmetic, as one would write it without the library."""
    codes = jnp.clip(jnp.round(image / source.scale) + source.zero_point, -128, 127)
    for weights, bias, multiplier, shift, output in layers:
        acc = jnp.dot(codes.astype(jnp.int8), weights, preferred_element_type=jnp.int32) + bias
        with jax.enable_x64(True):
            high = ((acc.astype(jnp.int64) * multiplier + 2**30) >> 31).astype(jnp.int32)
        rounded = (high + (1 << shift - 1) - (high < 0)) >> shift
        codes = jnp.clip(rounded + output.zero_point.astype(jnp.int32), -128, 127)
    return (codes - layers[-1].output.zero_point) * layers[-1].output.scale


def microseconds(function: Callable[..., jax.Array], *arguments: object) -> float:
    times = timeit.repeat(lambda: function(*arguments).block_until_ready(), number=1, repeat=300)
    return statistics.median(times) * 1e6


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    split = train_test_split(np.float32(pixels / 16), digits, test_size=0.3, random_state=0)
    train_images, images, train_labels, labels = map(jnp.asarray, split)
    layers = train(train_images, train_labels)
    arguments = (*to_integers(layers, train_images), images)
    ours, plain = (jax.jit(jax.vmap(f, (None, None, 0))) for f in (classify, classify_in_jnp))

    print(f"Accuracy on {len(labels)} held-out digits")
    for name, logits in [("float32", activations(layers, images)[-1]), ("int8", ours(*arguments))]:
        print(f"  {name:<10}{(logits.argmax(-1) == labels).mean():.2%}")

    print(f"Custom calls in the compiled model (best back end here: {jq.backends()[0]})")
    program = ours.lower(*arguments).compile().as_text()
    for name in ("quantize", "output_stage", "dequantize"):
        print(f"  {name:<13}", program.count(f'custom_call_target="jaxquant_{name}_'))

    print("Time for all of them, matrix products included")
    for name, function in [("jaxquant", ours), ("plain jnp", plain)]:
        print(f"  {name:<10}{microseconds(function, *arguments):,.0f} microseconds")


if __name__ == "__main__":
    main()
