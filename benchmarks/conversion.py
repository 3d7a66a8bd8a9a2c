"""The examples' networks, converted and simulated, beside the same function in float32.

Time does not depend on the weights, so they are random.
"""

import functools
from collections.abc import Iterator
from typing import Any

import fashion_mnist
import jax
import numpy as np
import resnet18
from flax import nnx

import jaxquant as jq
from benchmarks.timing import FLOAT, OURS, Contenders, Row, jitted


def resnet_weights() -> dict[str, np.ndarray]:
    rng, shapes = np.random.default_rng(0), {("conv1", "bn1"): (7, 7, 3, 64)}
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block, inputs in enumerate((max(width // 2, 64), width)):
            name = f"layer{stage}.{block}"
            shapes[f"{name}.conv1", f"{name}.bn1"] = 3, 3, inputs, width
            shapes[f"{name}.conv2", f"{name}.bn2"] = 3, 3, width, width
            if inputs != width:
                shapes[f"{name}.downsample.0", f"{name}.downsample.1"] = 1, 1, inputs, width
    weights = {"fc.weight": rng.normal(0, 0.05, (1000, 512)), "fc.bias": np.zeros(1000)}
    for (conv, norm), shape in shapes.items():
        weights[f"{conv}.weight"] = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = rng.uniform(0.5, 1, shape[-1])
    return jax.tree.map(np.float32, weights)


@functools.cache
def network(name: str) -> tuple[Any, Any, Any, np.ndarray]:
    """The function, its weights, its scales and an input."""
    if name == "ResNet-18":
        fn, weights, shape = resnet18.resnet18, resnet_weights(), (224, 224, 3)
    else:
        fn, weights, shape = fashion_mnist.forward, fashion_mnist.Network(nnx.Rngs(0)), (28, 28, 1)
        weights.eval()
    x = np.random.default_rng(1).random((1, *shape), np.float32)
    return fn, weights, jq.calibrate(fn, weights, [x], progress=False), x


def inference(name: str, batch: int) -> Contenders:
    fn, weights, scales, x = network(name)
    model, xs = jq.convert(fn, scales, weights, x), np.repeat(x, batch, 0)
    return {
        OURS: jitted(lambda x: model(x).dequantize(), xs),
        FLOAT: jitted(functools.partial(fn, weights), xs),
    }


def training(name: str, batch: int) -> Contenders:
    fn, weights, scales, x = network(name)
    (leaves, structure), xs = jax.tree.flatten(weights), np.repeat(x, batch, 0)

    def loss(leaves: Any, scales: Any, x: jax.Array) -> jax.Array:
        function = fn if scales is None else jq.simulate(fn, scales)
        return -jax.nn.log_softmax(function(structure.unflatten(leaves), x))[:, 0].mean()

    step = jax.grad(loss, (0, 1))
    return {OURS: jitted(step, leaves, scales, xs), FLOAT: jitted(step, leaves, None, xs)}


def rows() -> Iterator[Row]:
    cases = {
        inference: [
            ("depthwise CNN", 1),
            ("depthwise CNN", 128),
            ("ResNet-18", 1),
            ("ResNet-18", 16),
        ],
        training: [("depthwise CNN", 128), ("ResNet-18", 4)],
    }
    for make, listed in cases.items():
        for name, batch in listed:
            contenders = functools.partial(make, name, batch)
            yield Row(make.__name__, f"{name}, batch {batch}", contenders, checks_results=False)
