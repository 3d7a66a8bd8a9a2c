"""DINOv2, a vision transformer, in plain JAX, as a quantized model and as a .tflite file.

It downloads facebook/dinov2-small from Hugging Face.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from pretrained import compare, download
from resnet18 import photographs

MODEL = "facebook/dinov2-small"


def dinov2(weights: dict[str, Any], x: jax.Array) -> jax.Array:
    """From NHWC images of 224x224 to their embeddings."""

    def dense(name: str, h: jax.Array) -> jax.Array:
        return h @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalize(name: str, h: jax.Array) -> jax.Array:
        return (
            jax.nn.standardize(h, epsilon=1e-6) * weights[f"{name}.weight"]
            + weights[f"{name}.bias"]
        )

    name, axes = "embeddings.patch_embeddings.projection", ("NHWC", "HWIO", "NHWC")
    h = jax.lax.conv_general_dilated(
        x, weights[f"{name}.weight"], (14, 14), "VALID", None, None, axes
    )
    h = (h + weights[f"{name}.bias"]).reshape(len(x), 256, 384)
    h = jnp.concatenate([jnp.tile(weights["embeddings.cls_token"], (len(x), 1, 1)), h], 1)
    h += weights["embeddings.position_embeddings"]
    for layer in (f"encoder.layer.{i}" for i in range(12)):
        y, names = normalize(f"{layer}.norm1", h), ("query", "key", "value")
        heads = (dense(f"{layer}.attention.attention.{name}", y) for name in names)
        y = jax.nn.dot_product_attention(*(a.reshape(-1, 257, 6, 64) for a in heads)).reshape(
            h.shape
        )
        h += dense(f"{layer}.attention.output.dense", y) * weights[f"{layer}.layer_scale1.lambda1"]
        y = jax.nn.gelu(
            dense(f"{layer}.mlp.fc1", normalize(f"{layer}.norm2", h)), approximate=False
        )
        h += dense(f"{layer}.mlp.fc2", y) * weights[f"{layer}.layer_scale2.lambda1"]
    return normalize("layernorm", h[:, 0])


def for_224_pixels(weights: dict[str, Any]) -> dict[str, Any]:
    """The model was trained on a grid of 37x37 patches."""
    token, grid = jnp.split(weights["embeddings.position_embeddings"], [1], 1)
    grid = jax.image.resize(grid.reshape(37, 37, -1), (16, 16, 384), "cubic", antialias=False)
    return weights | {
        "embeddings.position_embeddings": jnp.concatenate([token, grid.reshape(1, 256, -1)], 1)
    }


def load() -> tuple[Any, list[Any], list[Any]]:
    """Returns the weights, a batch that calibrates, and one of other photographs that judges."""
    crops = photographs([])
    seen, unseen = ([jnp.stack([each[0] for each in crops[start::2]])] for start in (0, 1))
    return for_224_pixels(download(MODEL, "")), seen, unseen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("dinov2.tflite"))
    compare(dinov2, *load(), parser.parse_args().output)


if __name__ == "__main__":
    main()
