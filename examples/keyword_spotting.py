"""Trains a streaming keyword spotter, and ships it as C++ sources for Micro and as ONNX.

The words are synthetic, so that nothing is downloaded: each is three tones in an order of its own,
spoken at any pitch, speed and time, in noise. Only a model with a memory can tell them apart.
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax

import jaxquant as jq

WORDS = [(), *itertools.permutations((600, 1400, 2600))]  # The first has no tones, in hertz.
RATE, FRAME, FRAMES, BANDS, UNITS = 8000, 256, 32, 16, 32
STATE = {"memory": "next_memory"}
Function = Callable[[Any, dict[str, Any]], dict[str, Any]]


def recordings(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns spectra, as (frames, recordings, bands), and the word in each recording."""
    rng = np.random.default_rng(seed)
    labels, sound = rng.integers(len(WORDS), size=count), rng.normal(0, 1, (count, FRAMES * FRAME))
    for samples, label in zip(sound, labels, strict=True):
        length, start, pitch = rng.integers(900, 1800), rng.integers(2500), rng.uniform(0.85, 1.15)
        for place, tone in enumerate(WORDS[label]):
            wave = np.sin(2 * np.pi * pitch * tone / RATE * np.arange(length))
            samples[start + place * length :][:length] += rng.uniform(0.6, 1.5) * wave
    power = abs(np.fft.rfft(sound.reshape(count, FRAMES, FRAME))[..., 1:]) ** 2 / FRAME
    return np.log(power.reshape(count, FRAMES, BANDS, -1).mean(-1), dtype=np.float32).swapaxes(
        0, 1
    ), labels


def spot(weights: dict[str, Any], x: dict[str, Any]) -> dict[str, Any]:
    """Takes one frame and the memory of those before it, and scores each word."""

    def dense(name: str, h: jax.Array) -> jax.Array:
        return h @ weights[name]["kernel"] + weights[name]["bias"]

    both = jnp.concatenate([jax.nn.relu(dense("features", x["spectrum"])), x["memory"]], -1)
    gate, new = jax.nn.sigmoid(dense("gate", both)), jnp.tanh(dense("new", both))
    memory = x["memory"] + gate * (new - x["memory"])
    return {"scores": dense("head", memory), "next_memory": memory}


def first_frame(spectra: Any) -> dict[str, Any]:
    return {"spectrum": spectra[0], "memory": np.zeros((spectra.shape[1], UNITS), np.float32)}


def last_scores(fn: Function, weights: Any, spectra: Any) -> jax.Array:
    def step(memory: jax.Array, spectrum: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = fn(weights, {"spectrum": spectrum, "memory": memory})
        return result["next_memory"], result["scores"]

    return jax.lax.scan(step, first_frame(spectra)["memory"], spectra)[1][-1]


def train(
    fn: Function, weights: Any, spectra: np.ndarray, labels: np.ndarray, rate: float, steps: int
) -> Any:
    optimizer, rng = optax.adam(optax.cosine_decay_schedule(rate, steps)), np.random.default_rng(0)

    def loss(weights: Any, spectra: jax.Array, labels: jax.Array) -> jax.Array:
        scores = last_scores(fn, weights, spectra)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    @jax.jit
    def update(weights: Any, state: Any, *batch: jax.Array) -> Any:
        changes, state = optimizer.update(jax.grad(loss)(weights, *batch), state)
        return optax.apply_updates(weights, changes), state

    state = optimizer.init(weights)
    for chosen in rng.integers(len(labels), size=(steps, 64)):
        weights, state = update(weights, state, spectra[:, chosen], labels[chosen])
    return weights


def first_weights() -> dict[str, Any]:
    rng, twice = np.random.default_rng(0), 2 * UNITS
    shapes = {
        "features": (BANDS, UNITS),
        "gate": (twice, UNITS),
        "new": (twice, UNITS),
        "head": (UNITS, len(WORDS)),
    }
    return {
        name: {
            "kernel": jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape)),
            "bias": jnp.full(shape[1], -2.0 * (name == "gate")),
        }
        for name, shape in shapes.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("keywords"), help="a folder")
    folder, (spectra, labels), (unseen, answers) = (
        parser.parse_args().output,
        recordings(2000, 0),
        recordings(500, 1),
    )

    def show(name: str, scores: Any) -> None:
        print(f"{name:<28}{(np.argmax(scores, -1) == answers).mean():6.1%}")

    weights = train(spot, first_weights(), spectra, labels, 1e-2, 600)
    show("float32", last_scores(spot, weights, unseen))

    # The batches are consecutive frames. Only the first needs the state.
    batches = [first_frame(spectra[:, :256]), *({"spectrum": x} for x in spectra[1:, :256])]
    scales = jq.calibrate(spot, weights, batches, recipe=jq.Recipe(state=STATE), target="micro")
    weights = train(jq.simulate(spot, scales), weights, spectra, labels, 5e-4, 100)

    model, state = jq.convert(spot, scales, weights, first_frame(spectra[:, :1])), None
    for spectrum in unseen:
        scores, state = model.step(spectrum, state)
    show("quantized, as on Micro", scores.dequantize())
    jq.tflite.save_sources(model, folder, name="keywords")

    for_onnx = jq.convert(spot, scales, weights, first_frame(spectra[:, :1]), target="onnxruntime")
    jq.onnx.save(for_onnx, folder / "keywords.onnx")
    session, memory = (
        onnxruntime.InferenceSession(folder / "keywords.onnx"),
        first_frame(unseen)["memory"],
    )
    for spectrum in unseen:
        scores, memory = session.run(
            ["scores", "next_memory"], {"spectrum": spectrum, "memory": memory}
        )
    show("quantized, in ONNX Runtime", scores)
    print("wrote", *sorted(map(str, folder.glob("keywords*"))))


if __name__ == "__main__":
    main()
