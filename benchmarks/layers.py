"""Dense layers and convolutions from int8 to int8, with packed per-channel weights and a bias."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from onnx.helper import make_node

import jaxquant as jq
from benchmarks import peak
from benchmarks.peers import lite_rt, onnx_runtime
from benchmarks.timing import (
    EMPTY,
    FLOAT,
    IN_MODEL,
    OURS,
    Contenders,
    Row,
    empty_call,
    in_model,
    jitted,
)
from tests.support import litert

DENSE = [(1, 4096, 4096), (1, 1280, 1000), (128, 768, 3072), (1024, 1024, 1024)]
# Size, input channels, output channels, window and stride. No output channels means depthwise.
CONVOLUTIONS = {
    "conv": [(56, 64, 64, 3, 1), (14, 256, 256, 3, 1), (224, 3, 32, 3, 2)],
    "pointwise": [
        (112, 16, 96, 1, 1),
        (56, 144, 24, 1, 1),
        (14, 384, 96, 1, 1),
        (7, 320, 1280, 1, 1),
    ],
    "depthwise": [(56, 128, 0, 3, 1), (112, 32, 0, 3, 1), (112, 96, 0, 3, 2), (14, 576, 0, 3, 1)],
}
X_SCALE, X_ZERO_POINT = np.float32(0.02), -5


class Layer:
    def __init__(self, x_shape: tuple, w_shape: tuple, groups: int = 1, stride: int = 1) -> None:
        rng, columns = np.random.default_rng(0), w_shape[-1]
        self.groups, self.stride, self.is_dense = groups, stride, len(w_shape) == 2
        self.codes = rng.integers(-128, 128, x_shape, np.int8)
        self.weights = rng.integers(-127, 128, w_shape, np.int8)
        self.w_scale = np.float32(rng.uniform(0.005, 0.01, columns))
        self.bias = rng.integers(-999, 999, columns, np.int32)
        self.scale = np.float32(0.025 * math.prod(w_shape[:-1]) ** 0.5)
        total = max(w_shape[0] - stride, 0)
        self.padding = total // 2, total - total // 2

    def contenders(self) -> Contenders:
        x = jq.QArray(self.codes, jq.QParams(X_SCALE, X_ZERO_POINT))
        w = jq.QArray(self.weights, jq.QParams(self.w_scale, qtype=jq.QSYMM8, axis=-1))
        to, strides = jq.QParams(self.scale), (self.stride,) * 2
        window = {} if self.is_dense else {"strides": strides, "groups": self.groups}
        operator = functools.partial(jq.ops.matmul if self.is_dense else jq.ops.conv, **window)
        shape = operator(x, w, to=to).shape
        floats = np.float32(self.codes), np.float32(self.weights), np.float32(self.bias)
        factor = X_SCALE * self.w_scale / self.scale
        ours = (
            lambda x, w, bias, to: operator(x, w, bias=bias, to=to).values,
            *(x, jq.ops.pack(w, self.groups), self.bias, to),
        )
        return {
            OURS: jitted(*ours),
            IN_MODEL: in_model(*ours),
            "jaxquant, unpacked": jitted(ours[0], x, w, self.bias, to),
            "jnp": jitted(self.in_jnp, self.codes, self.weights, self.folded_bias(), factor),
            FLOAT: jitted(lambda x, w, bias: self.sums(x, w, 0, np.float32) + bias, *floats),
            "ONNX Runtime": self.in_onnx_runtime(np.int8),
            "ONNX Runtime, uint8 weights": self.in_onnx_runtime(np.uint8),
            "LiteRT": lite_rt(litert.layer(x, w, self.bias, to, shape, **window), self.codes),
            "PyTorch": self.in_torch(),
            EMPTY: empty_call(),
        }

    def folded_bias(self) -> np.ndarray:
        columns = self.weights.reshape(-1, len(self.bias))
        return self.bias - X_ZERO_POINT * columns.sum(0, np.int32)

    def sums(self, x: jax.Array, w: jax.Array, fill: int, dtype: Any) -> jax.Array:
        if self.is_dense:
            return jnp.dot(x, w, preferred_element_type=dtype)
        padding = [self.padding] * 2
        if fill:
            x, padding = jnp.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill), [(0, 0)] * 2
        return jax.lax.conv_general_dilated(
            *(x, w, (self.stride,) * 2, padding),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
            preferred_element_type=dtype,
        )

    def in_jnp(self, x: jax.Array, w: jax.Array, bias: jax.Array, factor: jax.Array) -> jax.Array:
        steps = jnp.round((self.sums(x, w, X_ZERO_POINT, np.int32) + bias) * factor)
        return jnp.clip(steps, -128, 127).astype(np.int8)

    def in_onnx_runtime(self, w_dtype: Any) -> Callable[[], Any]:
        w_zero_point = np.full(len(self.bias), 128 * (w_dtype == np.uint8), w_dtype)
        w = self.weights.view(w_dtype) ^ w_zero_point
        operands = {"xs": X_SCALE, "xz": np.uint8(X_ZERO_POINT + 128), "w": w}
        operands |= {"ws": self.w_scale, "wz": w_zero_point}
        target = {"s": self.scale, "z": np.uint8(128)}
        if self.is_dense:
            operator, attributes = "QGemm", {}
            operands |= {"bias": self.bias} | target
        else:
            operator, attributes = "QLinearConv", {"channels_last": 1, "group": self.groups}
            attributes |= {"strides": [self.stride] * 2, "pads": np.repeat(self.padding, 2)}
            operands |= {"w": w.transpose(3, 2, 0, 1)} | target | {"bias": self.bias}
        node = make_node(operator, ["x", *operands], ["y"], domain="com.microsoft", **attributes)
        return onnx_runtime([node], {"x": self.codes.view(np.uint8) ^ 128}, **operands)

    def in_torch(self) -> Callable[[], Any]:
        quantized, scale = torch.ops.quantized, float(self.scale)
        codes = torch.tensor(self.codes.view(np.uint8) ^ 128)
        x = torch._make_per_tensor_quantized_tensor(codes, float(X_SCALE), X_ZERO_POINT + 128)
        weights = self.weights.T if self.is_dense else self.weights.transpose(3, 2, 0, 1)
        w = torch._make_per_channel_quantized_tensor(
            torch.tensor(weights.copy()),
            torch.tensor(self.w_scale, dtype=torch.float64),
            torch.zeros(len(self.bias), dtype=torch.int64),
            0,
        )
        bias = torch.tensor(np.float32(self.bias) * X_SCALE * self.w_scale)
        if self.is_dense:
            packed = quantized.linear_prepack(w, bias)
            return lambda: quantized.linear(x, packed, scale, 128)
        # It pads both sides alike, so uneven padding takes one more row and column in front.
        before, after = self.padding
        extra = after - before
        x = torch.nn.functional.pad(x.permute(0, 3, 1, 2), (extra, 0) * 2)
        x = x.contiguous(memory_format=torch.channels_last)
        packed = quantized.conv2d_prepack(
            w, bias, [self.stride] * 2, [after] * 2, [1, 1], self.groups
        )
        return lambda: quantized.conv2d(x, packed, scale, 128).permute(0, 2, 3, 1)[
            :, extra:, extra:
        ]


def _row(group: str, case: str, products: int, *layer: Any) -> Row:
    rate = peak.products_per_microsecond()
    limit = None if rate is None else lambda: products / rate
    return Row(group, case, lambda: Layer(*layer).contenders(), tolerance=1, limit=limit)


def rows() -> Iterator[Row]:
    for m, k, n in DENSE:
        yield _row("matmul", f"{m}×{k}×{n}", m * k * n, (m, k), (k, n))
    for group, layers in CONVOLUTIONS.items():
        for size, channels, columns, window, stride in layers:
            case = f"{window}×{window}, {size}×{size}×{channels}" + f" to {columns}" * (columns > 0)
            w_shape = (window, window, *((channels, columns) if columns else (1, channels)))
            products = (size // stride) ** 2 * math.prod(w_shape)
            layer = (1, size, size, channels), w_shape, 1 if columns else channels, stride
            yield _row(group, case + f", stride {stride}" * (stride > 1), products, *layer)
