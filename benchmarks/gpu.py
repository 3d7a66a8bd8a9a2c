"""The CUDA kernels at 2**28 elements, beside the jnp lowering, plain jnp, PyTorch and a copy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxquant as jq
from benchmarks.timing import OURS, Contenders, Row

SIDE, CALLS = 2**14, 30
KERNEL, LOWERING, BFLOAT16 = "CUDA kernel", "jnp lowering", "XLA bfloat16"


def queued(
    function: Callable[..., Any], *arguments: Any, backend: str = "auto"
) -> Callable[[], Any]:
    """Several calls for one wait, so that the time is the device's."""
    with jq.use_backend(backend):
        compiled = jax.jit(function).lower(*arguments).compile()

    def run() -> None:
        for _ in range(CALLS):
            result = compiled(*arguments)
        jax.block_until_ready(result)

    return run


def queued_in_torch(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    def run() -> None:
        for _ in range(CALLS):
            function(*arguments)
        torch.cuda.synchronize()

    return run


def ours(function: Callable[..., Any], *arguments: Any) -> Contenders:
    choices = {OURS: "auto", KERNEL: "cuda", LOWERING: "jnp"}
    return {name: queued(function, *arguments, backend=choice) for name, choice in choices.items()}


@functools.cache
def data(dtype: Any) -> jax.Array:
    spread = {"int8": 40, "int32": 9000}.get(dtype, 1)
    return (jax.random.normal(jax.random.key(0), (SIDE, SIDE)) * spread).astype(dtype)


def to_codes(steps: jax.Array, zero_point: Any) -> jax.Array:
    return jnp.clip(jnp.round(steps) + zero_point, -128, 127).astype(np.int8)


def fixed_point(acc: jax.Array, p: jq.QParams) -> jax.Array:
    multiplier, shift = jq.quantize_multiplier(p.scale / 4)
    return jq.output_stage(acc, multiplier, shift, zero_point=p.zero_point)


def plain_dynamic(x: jax.Array, size: int) -> tuple[jax.Array, ...]:
    x = x.reshape(-1, size)
    low, high = (f(x, 1, keepdims=True, initial=0) for f in (jnp.min, jnp.max))
    scale = (high - low) / 255
    zero_point = jnp.round(-128 - low / scale)
    return to_codes(x / scale, zero_point), scale, zero_point


def requantizing(rounding: str) -> tuple[Any, ...]:
    return (
        lambda x, p: jq.requantize(jq.QArray(x, jq.QParams(0.02, 1)), p, rounding=rounding).values,
        lambda x, s, z: to_codes((x - 1.0) * 0.02 / s, z),
    )


# Ours from the data and a QParams, and plain jnp from the data, a scale and a zero point.
QUANTIZE = lambda x, p: jq.quantize(x, p).values, lambda x, s, z: to_codes(x / s, z)
PRIMITIVES = {
    "quantize": ("float32", 5, *QUANTIZE),
    "quantize float16": ("float16", 3, *QUANTIZE),
    "quantize bfloat16": ("bfloat16", 3, *QUANTIZE),
    "dequantize": (
        "int8",
        5,
        lambda x, p: jq.QArray(x, p).dequantize(),
        lambda x, s, z: (x - z) * s,
    ),
    "requantize": ("int8", 2, *requantizing("half_even")),
    "requantize, double": ("int8", 2, *requantizing("double")),
    "output_stage": ("int32", 5, fixed_point, lambda x, s, z: to_codes(x * (s / 4), z)),
    "fake_quantize": ("float32", 8, jq.fake_quantize, lambda x, s, z: (to_codes(x / s, z) - z) * s),
}


def copy(bytes_per_element: int) -> Callable[[], Any]:
    """Moves as many bytes as the kernel reads and writes."""
    source = torch.empty(SIDE**2 * bytes_per_element // 2, dtype=torch.int8, device="cuda")
    return queued_in_torch(torch.empty_like(source).copy_, source)


def primitive(name: str, per_channel: bool, is_fused: bool = False) -> Contenders:
    dtype, moved, function, plain = PRIMITIVES[name]
    scale = np.linspace(0.02, 0.04, SIDE) if per_channel else 0.03
    params, x = jq.QParams(scale, 3, axis=1 if per_channel else None), data(dtype)

    def between(inner: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return (
            (lambda x, *rest: jnp.maximum(inner(jnp.maximum(x, -9), *rest), -9))
            if is_fused
            else inner
        )

    contenders = ours(between(function), x, params)
    contenders["jnp"] = queued(between(plain), x, params.scale, params.zero_point)
    if name in ("quantize", "dequantize", "fake_quantize") and not (per_channel or is_fused):
        floats = torch.randn(SIDE, SIDE, device="cuda")
        calls = {
            "quantize": (torch.quantize_per_tensor, floats, 0.03, 3, torch.qint8),
            "dequantize": (torch.quantize_per_tensor(floats, 0.03, 3, torch.qint8).dequantize,),
            "fake_quantize": (torch.fake_quantize_per_tensor_affine, floats, 0.03, 3, -128, 127),
        }
        contenders["PyTorch"] = queued_in_torch(*calls[name])
    return contenders | {"limit": copy(moved)}


def dynamic(size: int) -> Contenders:
    granularity = {SIDE**2: {}, SIDE: {"axis": 0}}.get(size, {"axis": 1, "block_size": size})
    contenders = ours(lambda x: jq.quantize_dynamic(x, **granularity), data("float32"))
    plain = queued(lambda x: plain_dynamic(x, size), data("float32"))
    return contenders | {"jnp": plain, "limit": copy(5 if granularity else 9)}


def rows() -> Iterator[Row]:
    row = functools.partial(Row, checks_results=False, calls=CALLS)
    for group, options in {
        "per tensor": (False,),
        "per channel": (True,),
        "between jnp operations": (False, True),
    }.items():
        for name in PRIMITIVES:
            yield row(group, name, functools.partial(primitive, name, *options))
    for case, size in {"per tensor": SIDE**2, "per row": SIDE, "per block of 32": 32}.items():
        yield row("quantize_dynamic", case, functools.partial(dynamic, size))
