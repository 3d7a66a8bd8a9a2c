"""Fake quantization, forward and backward, and dynamic quantization."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from onnx.helper import make_node

import jaxquant as jq
from benchmarks.peers import onnx_runtime
from benchmarks.primitives import SIZES, Data, plain_quantize
from benchmarks.timing import OURS, Contenders, Row, jitted


def straight_through(x: jax.Array, scale: jax.Array, zero_point: jax.Array) -> jax.Array:
    steps = jnp.clip(x / scale + zero_point, -128, 127)
    return (steps + jax.lax.stop_gradient(jnp.round(steps) - steps) - zero_point) * scale


def fake_quantize(d: Data) -> Contenders:
    point, cotangent = (d.x, d.scale, np.float32(d.zero_point)), d.x[::-1].copy()

    def both_ways(function: Callable[..., jax.Array]) -> Callable[[], Any]:
        def run(point: tuple[jax.Array, ...], cotangent: jax.Array) -> Any:
            y, backward = jax.vjp(function, *point)
            return y, backward(cotangent)

        return jitted(run, point, cotangent)

    tensors = [torch.tensor(np.atleast_1d(array), requires_grad=True) for array in point]
    torch_cotangent = torch.tensor(cotangent)

    def in_torch() -> Any:
        if d.axis is None:
            y = torch._fake_quantize_learnable_per_tensor_affine(*tensors, -128, 127)
        else:
            y = torch._fake_quantize_learnable_per_channel_affine(*tensors, 1, -128, 127)
        return y, torch.autograd.grad(y, tensors, torch_cotangent)

    return {
        OURS: both_ways(lambda x, *p: jq.fake_quantize(x, d.params(*p))),
        "jnp": both_ways(straight_through),
        "PyTorch": in_torch,
    }


def quantize_dynamic(size: int, group: int | None) -> Contenders:
    """`group` neighbours share parameters, or else the whole tensor does."""
    x = np.random.default_rng(0).standard_normal((size // 1024, 1024), np.float32)
    granularity = {None: {}, 1024: {"axis": 0}}.get(group, {"axis": 1, "block_size": group})

    def plain(x: jax.Array) -> tuple[jax.Array, ...]:
        x = x.reshape(-1, group or size)
        low, high = (f(x, 1, keepdims=True, initial=0) for f in (jnp.min, jnp.max))
        scale = (high - low) / 255
        zero_point = jnp.round(-128 - low / scale)
        return plain_quantize(x, scale, zero_point), scale, zero_point

    contenders = {
        OURS: jitted(lambda x: jq.quantize_dynamic(x, **granularity), x),
        "jnp": jitted(plain, x),
    }
    if group is None:
        node = make_node("DynamicQuantizeLinear", ["x"], ["y", "s", "z"])
        contenders["ONNX Runtime"] = onnx_runtime([node], {"x": x})
    return contenders


def rows() -> Iterator[Row]:
    sizes = {label: SIZES[label] for label in ("1M", "16M")}
    for granularity in ("tensor", "channel"):
        for label, size in sizes.items():
            data = functools.partial(Data, size, granularity == "channel")
            yield Row(
                "fake_quantize, forward and backward",
                f"{label} per {granularity}",
                lambda data=data: fake_quantize(data()),
                checks_results=False,
            )
    for granularity, group in {"tensor": None, "row of 1024": 1024, "block of 32": 32}.items():
        for label, size in sizes.items():
            contenders = functools.partial(quantize_dynamic, size, group)
            yield Row("quantize_dynamic", f"{label} per {granularity}", contenders, False)
