"""A Flax CNN on Fashion-MNIST: train, calibrate, report, fine-tune, convert, save, run in LiteRT.

The data is Zalando Research's. On Debian: apt install dataset-fashion-mnist
"""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from digits import run_in_litert
from flax import nnx
from tqdm import tqdm

import jaxquant as jq

BATCH = 128


class Conv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, rngs: nnx.Rngs, **options: Any):
        self.conv = nnx.Conv(inputs, outputs, (size, size), use_bias=False, rngs=rngs, **options)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Residual(nnx.Module):
    def __init__(self, channels: int, rngs: nnx.Rngs):
        self.depthwise = Conv(channels, channels, 3, rngs, feature_group_count=channels)
        self.pointwise = Conv(channels, channels, 1, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(x + self.pointwise(nnx.relu(self.depthwise(x))))


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.stem = Conv(1, 24, 5, rngs, strides=2)
        self.early = Residual(24, rngs)
        self.middle = Conv(24, 48, 3, rngs, strides=2)
        self.late = Residual(48, rngs)
        self.hidden = nnx.Linear(7 * 7 * 48, 96, rngs=rngs)
        self.head = nnx.Linear(96, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.early(nnx.relu(self.stem(x)))
        x = self.late(nnx.relu(self.middle(x)))
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), -1))))


def forward(network: Network, x: jax.Array) -> jax.Array:
    return network(x)


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8)
        for kind in ("images-idx3", "labels-idx1")
    )
    return np.float32(images[16:].reshape(-1, 28, 28, 1) / 255), np.int32(labels[8:])


def train(
    apply: Callable[..., Any], trained: Any, carried: Any, data: Any, steps: int, optimizer: Any
) -> tuple[Any, Any]:
    """`apply(trained, carried, x)` gives logits, and what to carry to the next step."""

    def loss(trained: Any, carried: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        logits, carried = apply(trained, carried, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), carried

    @jax.jit
    def step(trained: Any, carried: Any, state: Any, *batch: jax.Array) -> Any:
        gradients, carried = jax.grad(loss, has_aux=True)(trained, carried, *batch)
        updates, state = optimizer.update(gradients, state, trained)
        return optax.apply_updates(trained, updates), carried, state

    state, rng = optimizer.init(trained), np.random.default_rng(0)
    for _ in tqdm(range(steps), "training"):
        chosen = rng.integers(len(data[0]), size=BATCH)
        batch = (part[chosen] for part in data)
        trained, carried, state = jax.block_until_ready(step(trained, carried, state, *batch))
    return trained, carried


def train_in_float(data: Any, steps: int) -> Network:
    graph, *state = nnx.split(Network(nnx.Rngs(0)), nnx.Param, nnx.BatchStat)

    def apply(params: Any, statistics: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        network = nnx.merge(graph, params, statistics, copy=True)
        return network(x), nnx.state(network, nnx.BatchStat)

    optimizer = optax.adamw(optax.cosine_onecycle_schedule(steps, 6e-3), weight_decay=0.05)
    network = nnx.merge(graph, *train(apply, *state, data, steps, optimizer))
    network.eval()
    return network


def fine_tune(network: Network, scales: Any, data: Any, steps: int) -> tuple[Network, Any]:
    graph, params, statistics = nnx.split(network, nnx.Param, nnx.BatchStat)

    def apply(trained: Any, statistics: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        params, scales = trained
        return jq.simulate(forward, scales)(nnx.merge(graph, params, statistics), x), statistics

    # Adam's steps have one size whatever the gradient, and scales are far smaller than weights.
    of_params, of_scales = (optax.adam(optax.cosine_decay_schedule(r, steps)) for r in (3e-4, 3e-5))
    optimizer = optax.chain(
        optax.partition({"params": of_params, "scales": of_scales}, ("params", "scales")),
        optax.stateless(jq.limit_updates),
    )
    (params, scales), _ = train(apply, (params, scales), statistics, data, steps, optimizer)
    return nnx.merge(graph, params, statistics), scales


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=1500, help="of training in float")
    parser.add_argument("--output", type=Path, default="fashion_mnist.tflite")
    arguments = parser.parse_args()
    if arguments.steps < 10:
        parser.error(f"--steps must be at least 10, got {arguments.steps}")
    try:
        data, (test_x, test_y) = (read(arguments.data, part) for part in ("train", "t10k"))
    except OSError as error:
        parser.error(f"--data must be a folder with Fashion-MNIST's four .gz files: {error}")

    def on_test_set(function: Callable[[np.ndarray], Any]) -> np.ndarray:
        return np.concatenate([function(x) for x in np.array_split(test_x, 20)])

    def logits_of(model: jq.Model) -> np.ndarray:
        return on_test_set(lambda x: model(x).dequantize())

    network, batches = train_in_float(data, arguments.steps), np.array_split(data[0][:2048], 16)
    results = {"float32": on_test_set(jax.jit(lambda x: network(x)))}
    model = jq.convert(forward, jq.calibrate(forward, network, batches), network, test_x[:1])
    results["int8"] = logits_of(model)
    print(jq.report(forward, model, network, test_x[:500]))
    float_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(network))
    print(f"Weights: {float_bytes:,} bytes in float32, {model.nbytes:,} in int8")

    scales = jq.calibrate(forward, network, batches, recipe=jq.Recipe(weights=4))
    results["4-bit weights"] = logits_of(jq.convert(forward, scales, network, test_x[:1]))
    network, scales = fine_tune(network, scales, data, arguments.steps // 4)
    model = jq.convert(forward, scales, network, test_x[:1])
    results["the same, fine-tuned"] = found = logits_of(model)
    print(f"Accuracy on {len(test_y):,} test images")
    for name, logits in results.items():
        print(f"  {name:<22}{(logits.argmax(-1) == test_y).mean():.2%}")

    jq.tflite.save(model, arguments.output)
    codes = np.asarray(jq.quantize(test_x, model.inputs[0].params).values)
    deployed = jq.QArray(run_in_litert(arguments.output, codes), model.layers[-1].params)
    simulated = on_test_set(lambda x: jq.simulate(forward, scales)(network, x))
    print(f"Of {found.size:,} results of the fine-tuned model, these differ:")
    print(f"  {'from simulate':<22}{(found != simulated).sum()}")
    print(f"  {'from LiteRT':<22}{(found != deployed.dequantize()).sum()}, on {arguments.output}")


if __name__ == "__main__":
    main()
