"""Quantizes timm's pretrained ResNet-18, written in plain JAX, and compares it with float.

It downloads timm/resnet18.a1_in1k from Hugging Face. By default the photographs are those that
come with scikit-image and scikit-learn. Every other one calibrates, and the rest are the test.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax

import jaxquant as jq

CROPS = 16


def resnet18(weights: dict[str, Any], x: jax.Array) -> jax.Array:
    """From NHWC images. The weights are PyTorch's, with HWIO kernels."""

    def layer(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        w, axes = weights[f"{conv}.weight"], ("NHWC", "HWIO", "NHWC")
        padding = [(len(w) // 2,) * 2] * 2
        y = lax.conv_general_dilated(x, w, (stride,) * 2, padding, dimension_numbers=axes)
        gain = weights[f"{norm}.weight"] * lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        return (y - weights[f"{norm}.running_mean"]) * gain + weights[f"{norm}.bias"]

    x = jax.nn.relu(layer(x, "conv1", "bn1", 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        y = jax.nn.relu(layer(x, f"{name}.conv1", f"{name}.bn1", stride))
        if stride == 2:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = jax.nn.relu(x + layer(y, f"{name}.conv2", f"{name}.bn2"))
    return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


def download() -> dict[str, jax.Array]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    arrays = {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for name, w in stored.items()}
    return jax.device_put({name: w for name, w in arrays.items() if w.dtype == np.float32})


def photographs(paths: list[Path]) -> list[np.ndarray]:
    """For each, a batch of random crops."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    images, rng = [Image.open(path) for path in paths], np.random.default_rng(0)
    if not images:
        names = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "clock")
        arrays = [getattr(data, name)() for name in names] + [data.stereo_motorcycle()[0]]
        images = list(map(Image.fromarray, arrays + load_sample_images().images))

    def crop(image: Any) -> np.ndarray:
        side = min(image.size) * rng.uniform(0.7, 1)
        left, top = (rng.uniform(0, size - side) for size in image.size)
        pixels = image.convert("RGB").resize((224, 224), box=(left, top, left + side, top + side))
        return (np.asarray(pixels) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)

    return [np.float32([crop(image) for _ in range(CROPS)]) for image in images]


def milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    times = timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=30)
    return statistics.median(times) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="*", help="two or more image files")
    parser.add_argument("--method", default="mse", help="of calibration, for the activations")
    arguments = parser.parse_args()
    try:
        batches, recipe = photographs(arguments.photographs), jq.Recipe(method=arguments.method)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(batches) < 2:
        parser.error("it needs two or more photographs, got 1")

    weights, in_float = download(), jax.jit(resnet18)
    scales = jq.calibrate(resnet18, weights, batches[::2], recipe=recipe, strict=True)
    model = jq.convert(resnet18, scales, weights, one := batches[1][:1])
    print(jq.report(resnet18, model, weights, batches[1]))

    expected = np.concatenate([in_float(weights, x) for x in batches[1::2]])
    found = np.concatenate([model(x).dequantize() for x in batches[1::2]])
    best_five = np.argsort(found)[:, -5:]
    print(
        f"\nOn {len(found)} crops of {len(batches[1::2])} other photographs, float's best class is"
    )
    print(f"  the best in int8:     {(found.argmax(1) == expected.argmax(1)).mean():.1%}")
    print(f"  among the best five:  {(best_five == expected.argmax(1)[:, None]).any(1).mean():.1%}")
    for name, size, time in [
        ("float32", sum(w.nbytes for w in weights.values()), milliseconds(in_float, weights, one)),
        ("int8", model.nbytes, milliseconds(model, one)),
    ]:
        print(f"{name:<8}{size / 1e6:5.1f} MB of weights, {time:5.1f} ms an image")


if __name__ == "__main__":
    main()
