"""Layers without weights that compute: arithmetic, casts, reductions and normalizations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant._exporting.operands import LEAST_EPSILON
from jaxquant._graph.layer import Layer
from jaxquant._graph.passes import is_second_larger
from jaxquant.onnx._builder import Builder, grid_of
from jaxquant.ops._rows.by_floats import MASKED

_MAX_MEAN_FACTOR = 256  # ONNX Runtime refuses an integer mean whose multiplier reaches this.
ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
}
REDUCTIONS = {
    "mean": "ReduceMean",
    "sum": "ReduceSum",
    "max": "ReduceMax",
    "min": "ReduceMin",
    "prod": "ReduceProd",
}


def _binary(
    file: Builder,
    layer: Layer,
    *inputs: Layer,
    activation: Any = None,
    of_codes: bool = False,
    **_: Any,
) -> None:
    # ONNX Runtime's rounding depends on the order, and it swaps a first operand that is broadcast.
    if layer.kind == "add" and is_second_larger(*(x.shape for x in inputs)):
        inputs = inputs[::-1]
    is_nchw = file.has_channels_first(inputs) and len(layer.shape) == 4
    a, b = (
        file.dequantized(file.tensor_of(x, is_nchw), grid_of(layer if of_codes else x))
        for x in inputs
    )
    if layer.kind == "prelu":
        result = file.node("Where", file.node("Less", a, 0.0), file.node("Mul", a, b), a)
    elif layer.kind == "squared_difference":
        result = file.node("Mul", *[file.node("Sub", a, b)] * 2)
    else:
        result = file.node(ARITHMETIC[layer.kind], a, b)
    file.set_result(layer, result, activation, is_nchw)


def _select(file: Builder, layer: Layer, which: Layer, *cases: Layer) -> None:
    reals = (file.unfused(file.dequantized(file.tensor_of(x), grid_of(layer))) for x in cases)
    file.set_result(layer, file.node("Where", file.read(which), *reals))


def _cast(file: Builder, layer: Layer, x: Layer) -> None:
    is_nchw = file.has_channels_first([x])
    if layer.kind == "requantize" and layer.dtype == x.dtype and layer.has_params_of(x):
        return file.set_tensor(layer, file.tensor_of(x, is_nchw), is_nchw)
    reals = file.read(x, is_nchw)
    if "sums" in layer.arrays:
        scale, zero_point = (np.float32(each) for each in layer.arrays["sums"])
        reals = file.node("Mul", file.node("Sub", file.cast(reals, np.float32), zero_point), scale)
    file.set_result(layer, file.unfused(reals) if x.holds_codes else reals, channels_first=is_nchw)


def _softmax(file: Builder, layer: Layer, x: Layer, *mask: Layer, beta: float = 1.0) -> None:
    grid, operator = grid_of(x), "Softmax" if layer.kind == "softmax" else "LogSoftmax"
    # The integer softmax of ONNX Runtime overflows on a row of one element.
    if grid is not None and not mask and x.shape[-1] > 1 and beta > 0:
        logits = file.dequantized(
            file.tensor_of(x), grid._replace(scale=grid.scale * np.float32(beta))
        )
    elif grid is None and beta == 1:
        logits = file.read(x)
    else:
        logits = file.node(
            "Mul", file.read(x) if grid is None else file.unfused(file.read(x)), float(beta)
        )
    if mask:
        logits = file.node("Add", logits, file.node("Max", file.read(mask[0]), float(MASKED)))
    file.set_result(layer, file.node(operator, logits, axis=-1))


def _mean_of_bytes(file: Builder, layer: Layer, x: Layer, axes: tuple[int, ...]) -> None:
    """Writes GlobalAveragePool, which is the one mean that runtimes compute in integers."""
    grid, count = grid_of(x), math.prod(x.shape[axis] for axis in axes)
    if len(x.shape) == 4 and axes == (1, 2):
        codes = file.tensor_of(x, channels_first=True)
    else:
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        codes = file.rearranged(
            file.tensor_of(x), grid, lambda y: file.node("Transpose", y, perm=[*kept, *axes])
        )
        codes = file.reshaped(codes, grid, (1, -1, count))
    means = file.rounded(layer, file.node("GlobalAveragePool", file.dequantized(codes, grid)))
    file.set_tensor(
        layer, file.reshaped(means, grid_of(layer), (-1, *layer.shape[1:]) if layer.shape else ())
    )


def _reduce(file: Builder, layer: Layer, x: Layer, *, axis: Any, keepdims: bool) -> None:
    if layer.kind == "mean" and layer.holds_codes and layer.dtype != "int16":
        count = math.prod(x.shape[i] for i in axis)
        factor = float(x.arrays["to"].scale) / float(layer.arrays["to"].scale) / count
        if 2.0**-31 < factor < 0.99 * _MAX_MEAN_FACTOR and count < 2**23:
            return _mean_of_bytes(file, layer, x, tuple(axis))
    reals = file.dequantized(
        file.tensor_of(x), grid_of(layer if layer.kind in ("max", "min") else x)
    )
    file.set_result(
        layer,
        file.node(
            REDUCTIONS[layer.kind],
            reals,
            np.array(axis, np.int64),
            keepdims=int(keepdims),
            noop_with_empty_axes=1,
        ),
    )


def _argmax_or_argmin(file: Builder, layer: Layer, x: Layer, *, axis: Any, **_: Any) -> None:
    operator = "ArgMax" if layer.kind == "argmax" else "ArgMin"
    values = file.tensor_of(x)
    if x.holds_codes or x.dtype == "bool":
        values = file.cast(values, np.int32)
    indices = file.node(operator, values, axis=axis[0], keepdims=0)
    file.set_tensor(layer, file.cast(indices, np.int32))


def _norm(
    file: Builder,
    layer: Layer,
    x: Layer,
    *,
    inner_epsilon: float,
    outer_epsilon: float,
    groups: int = 0,
) -> None:
    gain, offset = (
        np.broadcast_to(layer.arrays[name], x.shape[-1:]) for name in ("gain", "offset")
    )
    reals = file.read(x)
    axes = [1, 3] if groups else [-1]
    epsilon = max(inner_epsilon, LEAST_EPSILON)
    if layer.kind == "layer_norm" and not outer_epsilon:
        return file.set_result(
            layer, file.node("LayerNormalization", reals, gain, offset, epsilon=float(epsilon))
        )
    if groups:
        reals = file.reshape(reals, (-1, math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups))
    if layer.kind != "rms_norm":
        reals = file.node("Sub", reals, file.node("ReduceMean", reals, axes))
    variance = file.node("ReduceMean", file.node("Mul", reals, reals), axes)
    root = file.node("Sqrt", file.node("Add", variance, float(epsilon)))
    standard = file.node("Div", reals, file.node("Add", root, float(outer_epsilon)))
    standard = file.reshape(standard, (-1, *x.shape[1:])) if groups else standard
    file.set_result(layer, file.node("Add", file.node("Mul", standard, gain), offset))


WRITERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys((*ARITHMETIC, "prelu", "squared_difference"), _binary),
    **dict.fromkeys(("quantize", "requantize", "dequantize"), _cast),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("mean", "sum", "max", "min"), _reduce),
    **dict.fromkeys(("argmax", "argmin"), _argmax_or_argmin),
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm"), _norm),
    "select": _select,
}
