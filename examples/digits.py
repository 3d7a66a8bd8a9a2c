"""The whole way on scikit-learn's digits: train, calibrate, fine-tune, convert, save and deploy."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxquant as jq


def network(weights: dict[str, Any], x: jax.Array) -> jax.Array:
    """Plain JAX, which knows nothing of quantization."""
    conv, hidden, head = (weights[name] for name in ("conv", "hidden", "head"))
    axes = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, conv["w"], (2, 2), "SAME", dimension_numbers=axes)
    x = jax.nn.relu(x + conv["b"]).reshape(len(x), -1)
    return jax.nn.relu(x @ hidden["w"] + hidden["b"]) @ head["w"] + head["b"]


def train(logits: Callable[[Any], jax.Array], start: Any, labels: Any, rate: float) -> Any:
    optimizer = optax.chain(optax.adam(rate), optax.stateless(jq.limit_updates))

    def loss(trained: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(trained), labels).mean()

    @jax.jit
    def step(trained: Any, state: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(trained), state, trained)
        return optax.apply_updates(trained, updates), state

    trained, state = start, optimizer.init(start)
    for _ in trange(150, desc="training", leave=False, disable=None):
        trained, state = step(trained, state)
    return trained


def run_in_litert(path: Path, codes: np.ndarray) -> np.ndarray:
    reference = OpResolverType.BUILTIN_REF
    interpreter = Interpreter(str(path), experimental_op_resolver_type=reference)
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(source["index"], codes.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(source["index"], codes)
    interpreter.invoke()
    return interpreter.get_tensor(result["index"])


def main() -> None:
    digits = load_digits()
    pixels = np.float32(digits.images[..., None] / 16)
    x, test_x, y, test_y = train_test_split(pixels, digits.target, test_size=0.3, random_state=0)
    shapes = {"conv": (3, 3, 1, 16), "hidden": (256, 64), "head": (64, 10)}
    initialize = jax.nn.initializers.he_normal()
    weights = {
        name: {"w": initialize(jax.random.key(seed), shape), "b": jnp.zeros(shape[-1])}
        for seed, (name, shape) in enumerate(shapes.items())
    }
    print("Training in float32, then quantizing to int8", flush=True)
    weights = train(lambda weights: network(weights, x), weights, y, 5e-3)
    results = {"float32": network(weights, test_x)}

    batches = np.array_split(x, 10)
    scales = jq.calibrate(network, weights, batches)
    model = jq.convert(network, scales, weights, x[:1])
    results["int8"] = model(test_x).values
    print(jq.report(network, model, weights, test_x))

    print("\nQuantizing the weights to 2 bits, then fine-tuning", flush=True)
    with warnings.catch_warnings(action="ignore"):  # it rightly says that 2 bits need training
        scales = jq.calibrate(network, weights, batches, recipe=jq.Recipe(weights=2))
    results["2-bit weights"] = jq.simulate(network, scales)(weights, test_x)
    scales, weights = train(
        lambda both: jq.simulate(network, both[0])(both[1], x), (scales, weights), y, 1e-3
    )
    results["the same, fine-tuned"] = simulated = jq.simulate(network, scales)(weights, test_x)
    print(f"\nAccuracy on {len(test_y)} held-out digits, with the back end {jq.backends()[0]}")
    for name, logits in results.items():
        print(f"  {name:<22}{(logits.argmax(-1) == test_y).mean():.1%}")

    model = jq.convert(network, scales, weights, x[:1])
    with tempfile.TemporaryDirectory() as folder:
        jq.tflite.save(model, path := Path(folder, "digits.tflite"))
        codes = jq.quantize(test_x, model.inputs[0].params).values
        deployed = run_in_litert(path, np.asarray(codes))
    found = model(test_x)
    print(f"\nOf {deployed.size} results of the fine-tuned model, these differ:")
    print(f"  {'from simulate':<22}{(found.dequantize() != simulated).sum()}")
    print(f"  {'from LiteRT':<22}{(found.values != deployed).sum()}")


if __name__ == "__main__":
    main()
