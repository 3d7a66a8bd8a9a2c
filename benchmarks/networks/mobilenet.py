"""timm's MobileNetV3, small, from NHWC images to the logits of ImageNet."""

from typing import Any

import jax
import numpy as np
from jax import lax, nn
from pretrained import download
from resnet18 import photographs

MODEL = "timm/mobilenetv3_small_100.lamb_in1k"
_BLOCKS_BY_STAGE = 1, 2, 3, 2, 3


def fn(weights: dict[str, Any], x: jax.Array) -> jax.Array:
    def conv(x: jax.Array, name: str, stride: int = 1) -> jax.Array:
        w = weights[f"{name}.weight"]
        padding, groups = [(len(w) // 2,) * 2] * 2, x.shape[-1] // w.shape[2]
        y = lax.conv_general_dilated(
            x, w, (stride,) * 2, padding, None, None, ("NHWC", "HWIO", "NHWC"), groups
        )
        return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y

    def normalize(x: jax.Array, name: str) -> jax.Array:
        gain = weights[f"{name}.weight"] * lax.rsqrt(weights[f"{name}.running_var"] + 1e-5)
        return (x - weights[f"{name}.running_mean"]) * gain + weights[f"{name}.bias"]

    def excite(x: jax.Array, name: str) -> jax.Array:
        if f"{name}.conv_reduce.weight" not in weights:
            return x
        squeezed = nn.relu(conv(x.mean((1, 2), keepdims=True), f"{name}.conv_reduce"))
        return x * nn.hard_sigmoid(conv(squeezed, f"{name}.conv_expand"))

    x = nn.hard_swish(normalize(conv(x, "conv_stem", 2), "bn1"))
    x = nn.relu(normalize(conv(x, "blocks.0.0.conv_dw", 2), "blocks.0.0.bn1"))
    x = normalize(conv(excite(x, "blocks.0.0.se"), "blocks.0.0.conv_pw"), "blocks.0.0.bn2")
    for stage in range(1, 5):
        for block in range(_BLOCKS_BY_STAGE[stage]):
            name, activation = f"blocks.{stage}.{block}", nn.relu if stage == 1 else nn.hard_swish
            stride = 2 if block == 0 and stage != 3 else 1
            y = activation(normalize(conv(x, f"{name}.conv_pw"), f"{name}.bn1"))
            y = activation(normalize(conv(y, f"{name}.conv_dw", stride), f"{name}.bn2"))
            y = normalize(conv(excite(y, f"{name}.se"), f"{name}.conv_pwl"), f"{name}.bn3")
            x = x + y if block else y
    x = nn.hard_swish(normalize(conv(x, "blocks.5.0.conv"), "blocks.5.0.bn1"))
    x = nn.hard_swish(conv(x.mean((1, 2), keepdims=True), "conv_head"))
    return x[:, 0, 0] @ weights["classifier.weight"] + weights["classifier.bias"]


def load() -> tuple[Any, list[np.ndarray], list[np.ndarray]]:
    """The photographs that calibrate are others than those that judge."""
    batches = photographs([])
    return download(MODEL, ""), batches[::2], batches[1::2]
