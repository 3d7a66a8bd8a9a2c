"""Quantizes a digit classifier to 8, 4, 3 and 2 bits: after training, and with further training."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import jaxquant as jq

WIDTHS, SEEDS, SIZES = (8, 4, 3, 2), 5, (64, 32, 16, 10)
STEPS, BATCH = 1500, 64
AFTER, AWARE = "post-training", "quantization-aware"


class Layer(NamedTuple):
    weights: jax.Array
    bias: jax.Array
    of_input: jq.QParams | None = None  # None while the layer is in float
    of_weights: jq.QParams | None = None


Model = list[Layer]
Data = tuple[jax.Array, jax.Array]


def activations(model: Model, x: jax.Array) -> list[jax.Array]:
    """Each layer's input, and then the logits."""
    found = []
    for weights, bias, of_input, of_weights in model:
        found.append(x := jax.nn.relu(x) if found else x)
        if of_input is not None:
            x = jq.fake_quantize(x, of_input, lsq_scaling=True)
            weights = jq.fake_quantize(weights, of_weights, lsq_scaling=True)
        x = x @ weights + bias
    return [*found, x]


def initial(key: jax.Array) -> Model:
    return [
        Layer(jax.random.normal(jax.random.fold_in(key, n), (m, n)) * (2 / m) ** 0.5, jnp.zeros(n))
        for m, n in itertools.pairwise(SIZES)
    ]


def calibrated(model: Model, images: jax.Array, bits: int) -> Model:
    return [
        layer._replace(
            of_input=jq.choose_params(x, jq.QType(bits, signed=False), method="mse"),
            of_weights=jq.choose_params(
                layer.weights, jq.QType(bits, symmetric=True), method="mse"
            ),
        )
        for layer, x in zip(model, activations(model, images), strict=False)
    ]


def trained(model: Model, data: Data, key: jax.Array) -> Model:
    optimizer = optax.chain(
        optax.sgd(optax.cosine_decay_schedule(0.05, STEPS), momentum=0.9),
        optax.stateless(jq.limit_updates),
    )

    def loss(model: Model, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = activations(model, images)[-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry: tuple, chosen: jax.Array) -> tuple:
        model, state = carry
        gradient = jax.grad(loss)(model, data[0][chosen], data[1][chosen])
        updates, state = optimizer.update(gradient, state, model)
        return (optax.apply_updates(model, updates), state), None

    batches = jax.random.randint(key, (STEPS, BATCH), 0, len(data[1]))
    return jax.lax.scan(step, (model, optimizer.init(model)), batches)[0][0]


def for_each_seed(function: Callable, *arguments: object) -> object:
    return jax.jit(jax.vmap(function))(*arguments)


def plot(in_float: np.ndarray, accuracies: dict[str, list[np.ndarray]], path: Path) -> None:
    figure, panel = plt.subplots(figsize=(6, 3.6), layout="constrained")
    panel.axhline(in_float.mean(), color="0.6", linestyle="--", label="float32")
    labels = [str(bits) for bits in WIDTHS]
    for name, rows in accuracies.items():
        panel.plot(labels, np.mean(rows, 1), "o-", label=name)
        panel.fill_between(labels, np.min(rows, 1), np.max(rows, 1), alpha=0.2)
    panel.set(xlabel="bits of weights and activations", ylabel="test accuracy, %")
    panel.set_title(f"Digits: mean and range over {SEEDS} seeds")
    panel.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("bit_widths.png"), help="a file to write")
    path = parser.parse_args().plot

    pixels, digits = load_digits(return_X_y=True)
    split = train_test_split(np.float32(pixels / 16), digits, test_size=0.3, random_state=0)
    images, test_images, labels, test_labels = map(jnp.asarray, split)

    def accuracy(model: Model) -> jax.Array:
        return 100 * (activations(model, test_images)[-1].argmax(-1) == test_labels).mean()

    keys = jax.random.split(jax.random.key(0), SEEDS)
    models = for_each_seed(lambda key: trained(initial(key), (images, labels), key), keys)
    in_float, accuracies = for_each_seed(accuracy, models), {AFTER: [], AWARE: []}
    for bits in tqdm(WIDTHS, desc="widths"):

        def compare(model: Model, key: jax.Array, bits: int = bits) -> list[jax.Array]:
            start = calibrated(model, images[:256], bits)
            return [accuracy(start), accuracy(trained(start, (images, labels), key))]

        for name, found in zip(accuracies, for_each_seed(compare, models, keys), strict=True):
            accuracies[name].append(np.asarray(found))

    print(f"Test accuracy in %, over {SEEDS} seeds. Float32: {in_float.mean():.1f}")
    print(f"bits{AFTER:>20}{AWARE:>20}")
    for bits, *rows in zip(WIDTHS, *accuracies.values(), strict=True):
        print(f"{bits:>4}" + "".join(f"{row.mean():>13.1f} +- {row.std():.1f}" for row in rows))
    plot(in_float, accuracies, path)
    print("The plot is in", path)


if __name__ == "__main__":
    main()
