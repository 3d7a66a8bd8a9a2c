"""Quantization-aware training in two processes over jax.distributed, beside the same in one."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import jaxquant as jq

WEIGHTS = jq.QType(4, symmetric=True)
STEPS, TRAINING_SIZE = 300, 1536


def logits(model: Any, x: jax.Array) -> jax.Array:
    for index, (w, bias, w_params, x_params) in enumerate(model):
        x = jq.fake_quantize(jax.nn.relu(x) if index else x, x_params, lsq_scaling=True)
        x = x @ jq.fake_quantize(w, w_params, lsq_scaling=True) + bias
    return x


@jax.jit
def train(images: jax.Array, labels: jax.Array) -> Any:
    """Written as for one device. The sharding of the arguments makes it data-parallel."""
    model, x = [], images
    for m, n in [(64, 48), (48, 10)]:
        w = jax.random.normal(jax.random.key(n), (m, n)) / m**0.5
        x_params = jq.MinMaxObserver().update(4 * x).choose_params("uint8")
        model.append((w, jnp.zeros(n), jq.choose_params(4 * w, WEIGHTS, axis=1), x_params))
        x = jax.nn.relu(x @ w)

    def loss(model: Any) -> jax.Array:
        return optax.softmax_cross_entropy(logits(model, images), labels).mean()

    def step(model: Any, rate: jax.Array) -> Any:
        value, gradient = jax.value_and_grad(loss)(model)
        updates = jq.limit_updates(jax.tree.map(lambda g: -rate * g, gradient), model)
        return optax.apply_updates(model, updates), value

    return jax.lax.scan(step, model, jnp.linspace(0.4, 0, STEPS))


def work(address: str, count: int, index: int, output: Path) -> None:
    jax.distributed.initialize(address, count, index, coordinator_bind_address=address)
    images, labels = load_digits(return_X_y=True)
    data = np.float32(images / 16), np.eye(10, dtype=np.float32)[labels]
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    shards = [np.split(array[:TRAINING_SIZE], count)[index] for array in data]
    placed = jax.make_array_from_process_local_data(
        NamedSharding(mesh, PartitionSpec("batch")), shards
    )
    with jax.set_mesh(mesh):
        model, losses = jax.device_get(train(*placed))
    if index == 0:
        guesses = np.argmax(logits(model, data[0][TRAINING_SIZE:]), 1)
        np.savez(output, losses=losses, accuracy=np.mean(guesses == labels[TRAINING_SIZE:]))
    jax.distributed.shutdown()


def run(count: int) -> dict[str, np.ndarray]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        output, environment = f"{folder}/result.npz", os.environ | {"JAX_PLATFORMS": "cpu"}
        command = [sys.executable, __file__, "--worker", address, str(count)]
        workers = [
            subprocess.Popen([*command, str(i), output], env=environment) for i in range(count)
        ]
        if any([worker.wait() for worker in workers]):  # noqa: C419 (waits for all)
            sys.exit("a worker failed")
        return dict(np.load(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    if worker := parser.parse_args().worker:
        return work(worker[0], int(worker[1]), int(worker[2]), Path(worker[3]))
    one, two = results = [run(count) for count in (1, 2)]
    for label, result in zip(("one process  ", "two processes"), results, strict=True):
        print(f"{label}  last loss {result['losses'][-1]:.4f}  accuracy {result['accuracy']:.1%}")
    # Floats are summed in another order. Once that flips a weight's code, the paths part a little.
    difference = abs(one["losses"] - two["losses"])
    print(f"the losses differ by {difference[:5].max():.1e} at first, {difference[-1]:.1e} at last")


if __name__ == "__main__":
    main()
