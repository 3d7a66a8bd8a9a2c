"""Products and a converted network on a GPU, beside bfloat16, XLA's int8 and PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxquant as jq
from benchmarks.gpu import CALLS, LOWERING, ours, queued, queued_in_torch
from benchmarks.timing import FLOAT, OURS, Contenders, Row

BFLOAT16, INT8 = "XLA bfloat16", "XLA int8"
# A chain has so many different matrices, so that none stays in the L2 cache.
SIDE, LINKS, BLOCK_SIZE = 8192, 8, 128


def laps(rows: int) -> int:
    """One lap of few rows is over before JAX has dispatched the next call, so a call makes more."""
    return 4 if rows <= 64 else 1


def chain(link: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, weights: functools.reduce(link, weights * laps(len(x)), x)


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape)


def in_int8(x: jax.Array, w: tuple[jax.Array, jax.Array]) -> jax.Array:
    scale = jnp.abs(x).max(-1, keepdims=True).astype(np.float32) / 127
    codes = jnp.round(x / scale).astype(np.int8)
    sums = jnp.einsum("mk,nk->mn", codes, w[0], preferred_element_type=np.int32)
    return (sums * scale * w[1]).astype(x.dtype)


def in_torch(rows: int, bits: int) -> Callable[[], Any]:
    """Its kernel for 4-bit weights, or its bare int8 product, replayed as a CUDA graph."""
    if bits == 4:
        x = torch.randn(rows, SIDE, dtype=torch.bfloat16, device="cuda")
        scales = torch.randn(SIDE // BLOCK_SIZE, SIDE, 2, dtype=torch.bfloat16, device="cuda")
        pairs = (torch.randint(256, (SIDE, SIDE // 2), device="cuda").byte() for _ in range(LINKS))
        weights = [torch._convert_weight_to_int4pack(w, 8) for w in pairs]

        def link(w: Any) -> Any:
            return torch._weight_int4pack_mm(x, w, BLOCK_SIZE, scales)
    else:
        x = torch.randint(-127, 128, (max(rows, 32), SIDE), device="cuda").char()  # It needs 17.
        weights = [
            torch.randint(-127, 128, (SIDE, SIDE), device="cuda").char().T for _ in range(LINKS)
        ]
        link = functools.partial(torch._int_mm, x)
    link(weights[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for w in weights * laps(rows):
            link(w)
    return queued_in_torch(lambda *kept: graph.replay(), x, weights, link)


def float_rows(rows: int, bits: int) -> Contenders:
    x = normal(0, rows, SIDE).astype(jnp.bfloat16)
    weights = [normal(seed, SIDE, SIDE) * SIDE**-0.5 for seed in range(1, LINKS + 1)]
    granularity = {"axis": 0, "block_size": BLOCK_SIZE} if bits == 4 else {"axis": 1}
    quantize = jax.jit(
        lambda w: jq.quantize_dynamic(w, jq.QType(bits, symmetric=True), **granularity)
    )
    quantized = list(map(quantize, weights))
    packed = list(map(jax.jit(jq.ops.pack), quantized))
    found = {
        OURS: queued(chain(lambda x, w: jq.ops.matmul(x, w, to=x.dtype)), x, packed),
        BFLOAT16: queued(chain(jnp.matmul), x, [w.astype(x.dtype) for w in weights]),
        "PyTorch": in_torch(rows, bits),
    }
    if bits == 8:
        found[INT8] = queued(chain(in_int8), x, [(q.values.T, q.scale) for q in quantized])
    return found


def resnet(weights: Any, x: jax.Array) -> jax.Array:
    """A 7×7 stem of stride 4, then four stages of three 3×3 convolutions and a residual add."""

    def conv(x: jax.Array, layer: Any, stride: int = 1) -> jax.Array:
        axes = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(
            x, layer["w"], (stride,) * 2, "SAME", dimension_numbers=axes
        )
        return y + layer["b"][None, None, None]

    x = jax.nn.relu(conv(x, weights["stem"], 4))
    for index, (first, second, third) in enumerate(weights["stages"]):
        x = jax.nn.relu(conv(x, first, 2 if index else 1))
        x = jax.nn.relu(x + conv(jax.nn.relu(conv(x, second)), third))
    return x.mean((1, 2)) @ weights["head"]


@functools.cache
def network() -> tuple[Any, Any, jax.Array]:
    """Its weights, their scales, and a batch."""
    rng = np.random.default_rng(0)

    def layer(*shape: int) -> Any:
        return {
            "w": rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape),
            "b": rng.normal(0, 0.1, shape[-1]),
        }

    stages = [[layer(3, 3, c, n) for c in (max(n // 2, 64), n, n)] for n in (64, 128, 256, 512)]
    weights = {"stem": layer(7, 7, 3, 64), "stages": stages, "head": layer(512, 1000)["w"]}
    weights, x = jax.device_put(weights), normal(0, 128, 224, 224, 3)
    return weights, jq.calibrate(resnet, weights, [x[:2]], progress=False), x


def inference() -> Contenders:
    weights, scales, x = network()
    model = jq.convert(resnet, scales, weights, x[:1])
    halved = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), (weights, x))
    return {
        OURS: queued(lambda x: model(x).dequantize(), x),
        LOWERING: queued(lambda x: model(x).dequantize(), x, backend="jnp"),
        FLOAT: queued(resnet, weights, x),
        BFLOAT16: queued(resnet, *halved),
    }


def training() -> Contenders:
    def loss(weights: Any, scales: Any, x: jax.Array) -> jax.Array:
        function = resnet if scales is None else jq.simulate(resnet, scales)
        return -jax.nn.log_softmax(function(weights, x))[:, 0].mean()

    (weights, scales, x), step = network(), jax.grad(loss, (0, 1))
    return {OURS: queued(step, weights, scales, x), FLOAT: queued(step, weights, None, x)}


def layer_of_codes(
    x_shape: tuple[int, ...], w_shape: tuple[int, ...], groups: int = 1
) -> Contenders:
    x, w = normal(0, *x_shape), normal(1, *w_shape)
    packed = jq.ops.pack(jq.quantize_dynamic(w, jq.QSYMM8, axis=-1), groups)
    if len(w_shape) == 2:
        operator, in_float = jq.ops.matmul, jnp.matmul
    else:
        operator = functools.partial(jq.ops.conv, groups=groups)
        in_float = functools.partial(
            jax.lax.conv_general_dilated,
            window_strides=(1, 1),
            padding="SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
    to = jq.QParams(0.03 * np.prod(w_shape[:-1]) ** 0.5)
    found = ours(lambda x, w, to: operator(x, w, to=to).values, jq.quantize_dynamic(x), packed, to)
    return found | {BFLOAT16: queued(in_float, x.astype(jnp.bfloat16), w.astype(jnp.bfloat16))}


def rows() -> Iterator[Row]:
    row = functools.partial(Row, checks_results=False, calls=CALLS)
    for bits, kind in (8, "8 bits per channel"), (4, f"4 bits in blocks of {BLOCK_SIZE}"):
        for count in 1, 16, 64, 2048:
            make = functools.partial(float_rows, count, bits)
            yield row(kind, f"{count}×{SIDE}×{SIDE}", make, calls=CALLS * LINKS * laps(count))
    for case, shapes in {
        "8192×8192×8192": ((SIDE, SIDE), (SIDE, SIDE)),
        "8192×1024×4096": ((SIDE, 1024), (1024, 4096)),
        "3×3, 512×56×56×64 to 64": ((512, 56, 56, 64), (3, 3, 64, 64)),
        "3×3, 512×14×14×256 to 256": ((512, 14, 14, 256), (3, 3, 256, 256)),
        "depthwise 3×3, 128×56×56×144": ((128, 56, 56, 144), (3, 3, 1, 144), 144),
    }.items():
        yield row("codes", case, functools.partial(layer_of_codes, *shapes))
    yield row("ResNet, batch 128", "converted", inference)
    yield row("ResNet, batch 128", "training step", training)
