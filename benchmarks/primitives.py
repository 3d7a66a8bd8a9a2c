"""Quantize, dequantize, requantize and the output stage, with int8 codes."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
from onnx.helper import make_node

import jaxquant as jq
from benchmarks.limit import limit
from benchmarks.peers import onnx_runtime
from benchmarks.timing import EMPTY, LIMIT, OURS, Contenders, Row, empty_call, jitted

SIZES = {"4K": 2**12, "64K": 2**16, "1M": 2**20, "16M": 2**24}
CHANNELS = 256


class Data:
    """Arrays of `size` elements, whose channels are the last axis."""

    def __init__(self, size: int, per_channel: bool) -> None:
        rng, shape = np.random.default_rng(0), (size // CHANNELS, CHANNELS)
        held, self.axis = ((CHANNELS,), -1) if per_channel else ((), None)
        self.x = rng.standard_normal(shape, np.float32)
        self.codes = rng.integers(-128, 128, shape, np.int8)
        self.acc = rng.integers(-30000, 30000, shape, np.int32)
        self.bias = rng.integers(-999, 999, CHANNELS, np.int32)
        self.scale, self.new_scale = rng.uniform(0.02, 0.04, (2, *held)).astype(np.float32)
        self.zero_point = rng.integers(-9, 9, held, np.int32)
        self.affine = (self.scale, self.zero_point)
        self.onnx_constants = {"s": self.scale, "z": self.zero_point.astype(np.int8)}

    def params(self, scale: jax.Array, zero_point: jax.Array) -> jq.QParams:
        return jq.QParams(scale, zero_point, axis=self.axis)

    def torch_quantize(self, x: np.ndarray, scale: np.ndarray) -> functools.partial:
        if self.axis is None:
            arguments = (float(scale), int(self.zero_point), torch.qint8)
            return functools.partial(torch.quantize_per_tensor, torch.tensor(x), *arguments)
        tensors = map(torch.tensor, (x, scale, self.zero_point))
        return functools.partial(torch.quantize_per_channel, *tensors, 1, torch.qint8)


def plain_quantize(x: jax.Array, scale: jax.Array, zero_point: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(x / scale) + zero_point, -128, 127).astype(jnp.int8)


def plain_dequantize(codes: jax.Array, scale: jax.Array, zero_point: jax.Array) -> jax.Array:
    return (codes.astype(jnp.int32) - zero_point).astype(jnp.float32) * scale


def quantize(d: Data) -> Contenders:
    node = make_node("QuantizeLinear", ["x", "s", "z"], ["y"])
    return {
        OURS: jitted(lambda x, *p: jq.quantize(x, d.params(*p)).values, d.x, *d.affine),
        "jnp": jitted(plain_quantize, d.x, *d.affine),
        "ONNX Runtime": onnx_runtime([node], {"x": d.x}, **d.onnx_constants),
        "PyTorch": d.torch_quantize(d.x, d.scale),
        LIMIT: limit(d.x, np.int8),
    }


def dequantize(d: Data) -> Contenders:
    node = make_node("DequantizeLinear", ["q", "s", "z"], ["y"])
    reals = np.asarray(plain_dequantize(d.codes, *d.affine))
    return {
        OURS: jitted(lambda q, *p: jq.QArray(q, d.params(*p)).dequantize(), d.codes, *d.affine),
        "jnp": jitted(plain_dequantize, d.codes, *d.affine),
        "ONNX Runtime": onnx_runtime([node], {"q": d.codes}, **d.onnx_constants),
        "PyTorch": d.torch_quantize(reals, d.scale)().dequantize,
        LIMIT: limit(d.codes, np.float32),
    }


def requantize(d: Data) -> Contenders:
    def ours(codes: jax.Array, s: jax.Array, z: jax.Array, new_s: jax.Array) -> jax.Array:
        return jq.requantize(jq.QArray(codes, d.params(s, z)), d.params(new_s, z)).values

    def plain(codes: jax.Array, s: jax.Array, z: jax.Array, new_s: jax.Array) -> jax.Array:
        return plain_quantize(plain_dequantize(codes, s, z), new_s, z)

    nodes = [
        make_node("DequantizeLinear", ["q", "s", "z"], ["x"]),
        make_node("QuantizeLinear", ["x", "new_s", "z"], ["y"]),
    ]
    operands = (d.codes, *d.affine, d.new_scale)
    source = d.torch_quantize(np.asarray(plain_dequantize(d.codes, *d.affine)), d.scale)()
    again = d.torch_quantize(d.x[:1], d.new_scale)
    return {
        OURS: jitted(ours, *operands),
        "jnp": jitted(plain, *operands),
        "ONNX Runtime": onnx_runtime(nodes, {"q": d.codes}, new_s=d.new_scale, **d.onnx_constants),
        "PyTorch": lambda: again.func(source.dequantize(), *again.args[1:]),
        LIMIT: limit(d.codes, np.int8),
    }


def output_stage(d: Data) -> Contenders:
    def ours(acc: jax.Array, b: jax.Array, m: jax.Array, n: jax.Array, z: jax.Array) -> jax.Array:
        return jq.output_stage(acc, m, n, bias=b, zero_point=z)

    def plain(acc: jax.Array, b: jax.Array, m: jax.Array, n: jax.Array, z: jax.Array) -> jax.Array:
        with jax.enable_x64(True):
            high = (((acc + b).astype(jnp.int64) * m + (1 << 30)) >> 31).astype(jnp.int32)
        rounded = (high + (1 << n - 1) - (high < 0)) >> n
        return jnp.clip(rounded + z, -128, 127).astype(jnp.int8)

    operands = (d.acc, d.bias, *jq.quantize_multiplier(d.scale / 8), d.zero_point)
    return {
        OURS: jitted(ours, *operands),
        "jnp": jitted(plain, *operands),
        LIMIT: limit(d.acc, np.int8),
    }


def between(d: Data) -> Contenders:
    """XLA fuses the plain expression with its neighbours, and cannot fuse a custom call."""

    def ours(x: jax.Array, *p: jax.Array) -> jax.Array:
        return jnp.maximum(jq.quantize(x * 2 + 1, d.params(*p)).values, 0)

    def plain(x: jax.Array, *p: jax.Array) -> jax.Array:
        return jnp.maximum(plain_quantize(x * 2 + 1, *p), 0)

    return {OURS: jitted(ours, d.x, *d.affine), "jnp": jitted(plain, d.x, *d.affine)}


def _halves() -> Data:
    """Returns data of which every other element is a tie, or next to one."""
    data = Data(SIZES["1M"], False)
    data.x = np.round(data.x / data.scale * 2) / 2 * data.scale
    return data


def rows() -> Iterator[Row]:
    titles = {"output_stage": "output stage", "between": "quantize between jnp operations"}
    for make in (quantize, dequantize, requantize, output_stage, between):
        for granularity in ("tensor", "channel"):
            for label, size in SIZES.items():
                data = functools.partial(Data, size, granularity == "channel")
                yield Row(
                    titles.get(make.__name__, make.__name__),
                    f"{label} per {granularity}",
                    lambda make=make, data=data: make(data()) | {EMPTY: empty_call()},
                )
    yield Row(
        "quantize", "1M per tensor, with ties", lambda: quantize(_halves()) | {EMPTY: empty_call()}
    )
