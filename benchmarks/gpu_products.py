"""Products and a converted network on a GPU, beside bfloat16, XLA's int8 and PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxquant as jq
from benchmarks.gpu import BFLOAT16, CALLS, ours, queued, queued_in_torch
from benchmarks.timing import FLOAT, OURS, Contenders, Row

INT8 = "XLA int8"
# A chain has so many different matrices, so that none stays in the L2 cache.
SIDE, LINKS = 8192, 8
# For each stage of MobileNetV2, these are the expansion, the channels, the blocks and the stride.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
BLOCKS = [(t, c, 1 if i else stride) for t, c, count, stride in STAGES for i in range(count)]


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


def in_torch(rows: int, block_size: int | None) -> Callable[[], Any]:
    """Its kernel for 4-bit weights, or its bare int8 product, replayed as a CUDA graph."""
    if block_size:
        x = torch.randn(rows, SIDE, dtype=torch.bfloat16, device="cuda")
        scales = torch.randn(SIDE // block_size, SIDE, 2, dtype=torch.bfloat16, device="cuda")
        pairs = (torch.randint(256, (SIDE, SIDE // 2), device="cuda").byte() for _ in range(LINKS))
        weights = [torch._convert_weight_to_int4pack(w, 8) for w in pairs]

        def link(w: Any) -> Any:
            return torch._weight_int4pack_mm(x, w, block_size, scales)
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


def float_rows(rows: int, block_size: int | None) -> Contenders:
    """The weights have 4 bits in blocks of this size, or else the default's 8."""
    x = normal(0, rows, SIDE).astype(jnp.bfloat16)
    weights = [
        (normal(seed, SIDE, SIDE) * SIDE**-0.5).astype(x.dtype) for seed in range(1, LINKS + 1)
    ]
    recipe = jq.Recipe(weights=4 if block_size else 8, block_size=block_size)
    packed = [jq.quantize_weights(lambda w: x @ w, w, recipe=recipe) for w in weights]
    found = {
        OURS: queued(jq.dynamic(chain(jnp.matmul)), x, packed),
        BFLOAT16: queued(chain(jnp.matmul), x, weights),
        "PyTorch": in_torch(rows, block_size),
    }
    if not block_size:
        quantized = (jq.quantize_dynamic(w, jq.QSYMM8, axis=1) for w in weights)
        found[INT8] = queued(chain(in_int8), x, [(q.values.T, q.scale) for q in quantized])
    return found


def conv(x: jax.Array, layer: Any, stride: int = 1) -> jax.Array:
    groups, axes = x.shape[-1] // layer["w"].shape[2], ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, layer["w"], (stride,) * 2, "SAME", None, None, axes, groups)
    return y + layer["b"][None, None, None]


def resnet(weights: Any, x: jax.Array) -> jax.Array:
    """A 7×7 stem of stride 4, then four stages of three 3×3 convolutions and a residual add."""
    x = jax.nn.relu(conv(x, weights["stem"], 4))
    for index, (first, second, third) in enumerate(weights["stages"]):
        x = jax.nn.relu(conv(x, first, 2 if index else 1))
        x = jax.nn.relu(x + conv(jax.nn.relu(conv(x, second)), third))
    return x.mean((1, 2)) @ weights["head"]


def resnet_weights(layer: Callable[..., Any]) -> Any:
    stages = [[layer(3, 3, c, n) for c in (max(n // 2, 64), n, n)] for n in (64, 128, 256, 512)]
    return {"stem": layer(7, 7, 3, 64), "stages": stages, "head": layer(512, 1000)["w"]}


def mobilenet(weights: Any, x: jax.Array) -> jax.Array:
    """MobileNetV2, with its normalizations folded in."""
    x = jax.nn.relu6(conv(x, weights["stem"], 2))
    for (*expansion, depthwise, projection), (_, _, stride) in zip(
        weights["blocks"], BLOCKS, strict=True
    ):
        y = jax.nn.relu6(conv(x, *expansion)) if expansion else x
        y = conv(jax.nn.relu6(conv(y, depthwise, stride)), projection)
        x = x + y if x.shape == y.shape else y
    return jax.nn.relu6(conv(x, weights["last"])).mean((1, 2)) @ weights["head"]


def mobilenet_weights(layer: Callable[..., Any]) -> Any:
    blocks, before = [], 32
    for factor, channels, _ in BLOCKS:
        hidden = factor * before
        expansion = [layer(1, 1, before, hidden)] if factor > 1 else []
        blocks.append([*expansion, layer(3, 3, 1, hidden), layer(1, 1, hidden, channels)])
        before = channels
    ends = {
        "stem": layer(3, 3, 3, 32),
        "last": layer(1, 1, 320, 1280),
        "head": layer(1280, 1000)["w"],
    }
    return ends | {"blocks": blocks}


NETWORKS = {"ResNet": (resnet, resnet_weights), "MobileNetV2": (mobilenet, mobilenet_weights)}


@functools.cache
def network(name: str) -> tuple[Any, Any, jax.Array]:
    """Its weights, their scales for 8 bits throughout, and a batch."""
    (fn, make_weights), rng = NETWORKS[name], np.random.default_rng(0)

    def layer(*shape: int) -> Any:
        return {
            "w": rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape),
            "b": rng.normal(0, 0.1, shape[-1]),
        }

    weights, x = jax.device_put(make_weights(layer)), normal(0, 128, 224, 224, 3)
    return (
        weights,
        jq.calibrate(fn, weights, [x[:2]], recipe=jq.Recipe(activations=8), progress=False),
        x,
    )


def inference(name: str) -> Contenders:
    (fn, _), (weights, scales, x) = NETWORKS[name], network(name)
    model = jq.convert(fn, scales, weights, x[:1])
    halved = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), (weights, x))
    return {OURS: queued(lambda x: model(x).dequantize(), x), BFLOAT16: queued(fn, *halved)}


def training() -> Contenders:
    def loss(weights: Any, scales: Any, x: jax.Array) -> jax.Array:
        function = resnet if scales is None else jq.simulate(resnet, scales)
        return -jax.nn.log_softmax(function(weights, x))[:, 0].mean()

    (weights, scales, x), step = network("ResNet"), jax.grad(loss, (0, 1))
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
    for block_size in None, 32, 64, 128:
        kind = f"4 bits in blocks of {block_size}" if block_size else "8 bits per channel"
        for count in 1, 16, 64, 2048:
            make = functools.partial(float_rows, count, block_size)
            yield row(kind, f"{count}×{SIDE}×{SIDE}", make, calls=CALLS * LINKS * laps(count))
    for case, shapes in {
        "8192×8192×8192": ((SIDE, SIDE), (SIDE, SIDE)),
        "8192×1024×4096": ((SIDE, 1024), (1024, 4096)),
        "3×3, 512×56×56×64 to 64": ((512, 56, 56, 64), (3, 3, 64, 64)),
        "3×3, 512×14×14×256 to 256": ((512, 14, 14, 256), (3, 3, 256, 256)),
        "depthwise 3×3, 128×56×56×144": ((128, 56, 56, 144), (3, 3, 1, 144), 144),
    }.items():
        yield row("codes", case, functools.partial(layer_of_codes, *shapes))
    for name in NETWORKS:
        yield row(f"{name}, batch 128", "converted", functools.partial(inference, name))
    yield row("ResNet, batch 128", "training step", training)
