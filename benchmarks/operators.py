"""The operators that have kernels, beside dequantize, compute and quantize in jnp."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from onnx.helper import make_node

import jaxquant as jq
from benchmarks.peers import lite_rt, onnx_runtime
from benchmarks.primitives import plain_quantize
from benchmarks.timing import EMPTY, IN_MODEL, OURS, Contenders, Row, empty_call, in_model, jitted
from jaxquant import ops
from tests.support import litert

INPUTS = (jq.QParams(0.043, 9), jq.QParams(0.031, -20))
# With these scales, every other sum is a tie or next to one.
HALVES = {"inputs": (jq.QParams(0.05, 9), jq.QParams(0.05, -20)), "to": jq.QParams(0.1, 4)}
MILLION, UNIT = (1024, 1024), jq.QParams(1 / 256, -128)


class Case(NamedTuple):
    shapes: list[tuple[int, ...]]
    ours: Callable[..., jq.QArray]
    in_float: Callable[..., jax.Array]
    onnx: tuple[str, dict[str, Any]] | None
    lite: tuple[str, dict[str, Any]]
    to: jq.QParams | None = jq.QParams(0.057, 4)
    inputs: tuple[jq.QParams, ...] = INPUTS

    def contenders(self) -> Contenders:
        rng = np.random.default_rng(0)
        qs = [
            jq.QArray(rng.integers(-128, 128, s), p)
            for s, p in zip(self.shapes, self.inputs, strict=False)
        ]
        result = self.ours(*qs, to=self.to)

        def ours(qs: list[jq.QArray], to: jq.QParams | None) -> jax.Array:
            return self.ours(*qs, to=to).values

        def plain(qs: list[jq.QArray], to: jq.QParams) -> jax.Array:
            reals = [(q.values.astype(np.int32) - q.zero_point) * q.scale for q in qs]
            return plain_quantize(self.in_float(*reals), to.scale, to.zero_point)

        model = litert.one_operator(self.lite[0], qs, result, shape=result.shape, **self.lite[1])
        contenders = {
            OURS: jitted(ours, qs, self.to),
            IN_MODEL: in_model(ours, qs, self.to),
            "jnp": jitted(plain, qs, result.params),
            EMPTY: empty_call(),
            "LiteRT": lite_rt(model, *(q.values for q in qs)),
        }
        return contenders | (
            {"ONNX Runtime": self.in_onnx_runtime(qs, result)} if self.onnx else {}
        )

    def in_onnx_runtime(self, qs: list[jq.QArray], result: jq.QArray) -> Callable[[], Any]:
        (operator, attributes), names, constants = self.onnx, [], {}
        for name, q in zip("aby" if len(qs) == 2 else "ay", [*qs, result], strict=True):
            constants |= {
                f"{name}s": np.float32(q.scale.item()),
                f"{name}z": np.int8(q.zero_point.item()),
            }
            names += [name] * (name != "y") + [f"{name}s", f"{name}z"]
        if not operator.startswith("QLinear"):
            names, constants = ["a"], {}
        node = make_node(operator, names, ["y"], domain="com.microsoft", **attributes)
        return onnx_runtime(
            [node], {n: np.asarray(q.values) for n, q in zip("ab", qs, strict=False)}, **constants
        )


def binary(name: str, peer: str, shapes: Any = (MILLION, MILLION), **options: Any) -> Case:
    onnx = (f"QLinear{peer}", {}) if peer in ("Add", "Mul") else None
    fields = {"options": peer} if peer in ("Add", "Sub", "Mul") else {}
    ours = functools.partial(getattr(ops, name), **options)
    return Case(list(shapes), ours, getattr(jnp, name), onnx, (peer.upper(), fields))


def pool(kind: str, size: int, channels: int, window: int, stride: int) -> Case:
    def in_float(x: jax.Array) -> jax.Array:
        start, combine = (-np.inf, jax.lax.max) if kind == "max" else (0.0, jax.lax.add)
        shapes = (1, window, window, 1), (1, stride, stride, 1)
        return jax.lax.reduce_window(x, start, combine, *shapes, "VALID") / (
            1 if kind == "max" else window**2
        )

    attributes = {"kernel_shape": [window] * 2, "strides": [stride] * 2}
    fields = {"options": "Pool2D", "padding": 1, "strideH": stride, "strideW": stride}
    return Case(
        [(1, size, size, channels)],
        functools.partial(getattr(ops, f"{kind}_pool"), window=window, strides=stride),
        in_float,
        ("NhwcMaxPool", attributes)
        if kind == "max"
        else ("QLinearAveragePool", attributes | {"channels_last": 1}),
        (
            "MAX_POOL_2D" if kind == "max" else "AVERAGE_POOL_2D",
            fields | {"filterHeight": window, "filterWidth": window},
        ),
        None,
    )


def softmax(*shape: int) -> Case:
    onnx = ("QLinearSoftmax", {"axis": -1, "opset": 13})
    return Case(
        [shape],
        ops.softmax,
        jax.nn.softmax,
        onnx,
        ("SOFTMAX", {"options": "Softmax", "beta": 1}),
        UNIT,
    )


def mean(*shape: int) -> Case:
    fields = {"options": "Reducer", "constants": [np.int32([1, 2])], "keepDims": True}
    ours, in_float = (
        functools.partial(f, axis=(1, 2), keepdims=True) for f in (ops.mean, jnp.mean)
    )
    return Case(
        [shape],
        ours,
        in_float,
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("MEAN", fields),
    )


def doubled(size: int, channels: int) -> Case:
    fields = {
        "options": "ResizeBilinear",
        "constants": [np.int32([2 * size] * 2)],
        "halfPixelCenters": True,
    }
    return Case(
        [(1, size, size, channels)],
        functools.partial(ops.resize, size=2 * size),
        lambda x: jax.image.resize(x, (1, 2 * size, 2 * size, channels), "bilinear"),
        None,
        ("RESIZE_BILINEAR", fields),
        None,
    )


CASES = {
    "arithmetic": {
        "add, 1M": binary("add", "Add"),
        "add, 1M, double": binary("add", "Add", rounding="double"),
        "add, 1M, with ties": binary("add", "Add")._replace(**HALVES),
        "add, 1M, with ties, double": binary("add", "Add", rounding="double")._replace(**HALVES),
        "add, 1M and a row": binary("add", "Add", (MILLION, (1024,))),
        "subtract, 1M": binary("subtract", "Sub"),
        "multiply, 1M": binary("multiply", "Mul"),
        "multiply, 1M, double": binary("multiply", "Mul", rounding="double"),
    },
    "tables and softmax": {
        "sigmoid, 1M": Case(
            [MILLION], ops.sigmoid, jax.nn.sigmoid, ("QLinearSigmoid", {}), ("LOGISTIC", {}), UNIT
        ),
        "hard_swish, 1M": Case(
            [MILLION], ops.hard_swish, jax.nn.hard_swish, None, ("HARD_SWISH", {})
        ),
        "softmax, 1024×1024": softmax(*MILLION),
        "softmax, 16384×64": softmax(16384, 64),
    },
    "pooling": {
        "max 3×3, 112×112×64, stride 2": pool("max", 112, 64, 3, 2),
        "average 2×2, 112×112×64, stride 2": pool("avg", 112, 64, 2, 2),
        "average 3×3, 56×56×128": pool("avg", 56, 128, 3, 1),
    },
    "mean and resize": {
        "mean, 16×7×7×1280": mean(16, 7, 7, 1280),
        "mean, 128×128×64": mean(1, 128, 128, 64),
        "doubling, 64×64×64": doubled(64, 64),
        "doubling, 256×256×3": doubled(256, 3),
    },
}


def rows() -> Iterator[Row]:
    for group, cases in CASES.items():
        for name, case in cases.items():
            yield Row(group, name, case.contenders, tolerance=1)
