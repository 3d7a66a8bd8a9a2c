"""Layers with weights or a window, and the product of two activations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kinds.products import DYNAMIC_TYPES
from jaxquant._graph.layer import Layer
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import MIN_SCALE
from jaxquant.onnx._builder import Builder, Grid, as_stored, grid_of
from jaxquant.onnx._weights import as_floats, for_integer_product, on_host, stored_codes
from jaxquant.ops._products.conv_transpose import as_phases
from jaxquant.ops._shared.windows import as_windows

_TO_OIHW = 3, 2, 0, 1
_UNIT_GRID = Grid(np.array(1, np.float32), np.array(128, np.uint8))


def _whole_bias(layer: Layer, columns: int) -> np.ndarray:
    """Returns the bias in float64, with the high half that an int64 bias from a file may have."""
    bias = np.asarray(layer.arrays.get("bias", np.zeros(columns)), np.float64)
    if "bias_high" in layer.arrays:
        return bias + 2.0**32 * np.asarray(layer.arrays["bias_high"])
    return bias


def _real_bias(layer: Layer, x: Layer, w: Any) -> np.ndarray:
    bias = _whole_bias(layer, w.shape[-1])
    if layer.holds_codes:
        bias = bias * w.scale.ravel() * float(x.arrays["to"].scale)
    return bias.astype(np.float32)


def _product(
    file: Builder, layer: Layer, x: Layer, w: QArray, operator: str, rows: str, **attributes: Any
) -> str:
    """Returns a Gemm or a Conv of dequantized operands, which runtimes fuse if they have 8 bits."""
    order = _TO_OIHW if operator == "Conv" else (0, 1)
    if x.dtype == "int16":  # ONNX Runtime would round these to 8 bits beside quantized weights.
        rows, weights = file.unfused(rows), as_floats(file, _transposed(w, order))
        return file.node(operator, rows, weights, _real_bias(layer, x, w), **attributes)
    is_depthwise = attributes.get("group", 1) > 1 and w.shape[-2:] == (1, attributes["group"])
    weights = for_integer_product(file, w, order, may_saturate=not is_depthwise)
    scale = w.scale.ravel() * np.asarray(x.arrays["to"].scale)
    codes = np.asarray(layer.arrays.get("bias", np.zeros(w.shape[-1], np.int32)))
    of_bias = (
        (scale, np.zeros(scale.shape, np.int32)) if scale.size > 1 else (scale[0], np.int32(0))
    )
    offsets = file.node("DequantizeLinear", codes, *of_bias, axis=0)
    result = file.node(operator, rows, weights, offsets, **attributes)
    # For 16-bit results, the product is fused with a float result, which is then quantized.
    return file.unfused(result) if layer.dtype == "int16" else result


def _dynamic_parameters(file: Builder, rows: str, dynamic: str) -> tuple[str, Any]:
    """Returns the scale of each row, and its unsigned zero point as a float, as columns."""
    above = file.node("ReduceMax", rows, [-1])
    below = file.node("Neg", file.node("ReduceMin", rows, [-1]))
    qtype = DYNAMIC_TYPES[dynamic]
    if qtype.symmetric:
        magnitude = file.node("Max", above, below, MIN_SCALE * qtype.qmax)
        return file.node("Div", magnitude, float(qtype.qmax)), 128.0
    below = file.node("Relu", below)
    span = file.node("Add", file.node("Relu", above), below)
    scale = file.node("Max", file.node("Div", span, float(qtype.qmax - qtype.qmin)), MIN_SCALE)
    return scale, file.node("Round", file.node("Div", below, scale))


def _dynamic_dense(file: Builder, rows: str, w: QArray, bias: np.ndarray, dynamic: str) -> str:
    """Returns the product of rows, each of which is quantized over its own range.

    DynamicQuantizeLinear has one range for the whole batch, and so would let examples spoil each
    other. The integer product takes only one zero point, and the rest joins the bias.
    """
    is_symmetric = DYNAMIC_TYPES[dynamic].symmetric
    if (key := (rows, dynamic)) not in file.shared:
        scale, zero_point = _dynamic_parameters(file, rows, dynamic)
        steps = file.node("Div", rows, scale)
        shift = file.node("Sub", zero_point, 128.0)
        codes = file.quantized(
            steps if is_symmetric else file.node("Add", steps, shift), _UNIT_GRID
        )
        file.shared[key] = codes, scale, shift
    codes, scale, shift = file.shared[key]
    weights = for_integer_product(file, w, (0, 1), may_saturate=True)
    sums = file.node("MatMul", file.dequantized(codes, _UNIT_GRID), weights)
    if not is_symmetric:
        column_sums = (w.values - w.zero_point).sum(0, np.int64) * w.scale.ravel()
        sums = file.node("Sub", sums, file.node("Mul", shift, column_sums))
    return file.node("Add", file.node("Mul", sums, scale), bias)


def _dense(
    file: Builder,
    layer: Layer,
    x: Layer,
    *,
    flattens: bool,
    activation: Any,
    dynamic: str | None = None,
    **_: Any,
) -> None:
    w = on_host(layer.arrays["w"])
    shape, depth = (-1, *layer.shape[1:]), w.shape[0]
    if layer.holds_codes:  # Only Gemm is fused together with its bias, and it takes matrices.
        codes = (
            file.tensor_of(x)
            if x.shape[1:] == (depth,)
            else file.reshaped(file.tensor_of(x), grid_of(x), (-1, depth))
        )
        codes = file.rounded(
            layer,
            _product(file, layer, x, w, "Gemm", file.dequantized(codes, grid_of(x))),
            activation,
        )
        return file.set_tensor(
            layer, codes if len(shape) == 2 else file.reshaped(codes, grid_of(layer), shape)
        )
    rows, bias = file.read(x), _real_bias(layer, x, w)
    rows = file.reshape(rows, (-1, depth)) if flattens else rows
    if dynamic and w.scale.shape[0] == 1:
        result = _dynamic_dense(file, rows, w, bias, dynamic)
    elif dynamic:  # A Gemm, which MatMul and Add would become, is not fused with its weights.
        result = file.node(
            "Add", file.unfused(file.node("MatMul", rows, _in_blocks(file, w))), bias
        )
    else:
        result = file.node("Add", file.node("MatMul", rows, as_floats(file, w)), bias)
    file.set_result(layer, result, activation)


def _in_blocks(file: Builder, w: QArray) -> str:
    """Returns 4-bit weights in blocks, for which ONNX Runtime quantizes the rows by itself."""
    codes = np.asarray(w.values).astype(jnp.int4)
    return file.node(
        "DequantizeLinear", codes, w.scale, axis=0, block_size=w.shape[0] // len(w.scale)
    )


def _images(file: Builder, x: Layer, dynamic: str | None) -> str:
    """Returns the input of a convolution. A dynamic one rounds each example over its own range."""
    images = file.read(x, channels_first=True)
    if dynamic is None:
        return images
    parameters = _dynamic_parameters(file, file.node("Flatten", images), dynamic)
    scale, zero_point = (file.reshape(each, (-1, 1, 1, 1)) for each in parameters)
    codes = file.node("Add", file.node("Round", file.node("Div", images, scale)), zero_point)
    return file.node(
        "Mul", file.node("Sub", file.node("Clip", codes, 0.0, 255.0), zero_point), scale
    )


def _window(x: Layer, window: Any, strides: Any, padding: Any, dilation: Any = 1) -> dict[str, Any]:
    windows = as_windows(x.shape[1:3], window, strides, padding, dilation)
    pads = windows.padding[::2] + windows.padding[1::2]
    attributes = {"kernel_shape": windows.window, "strides": windows.strides, "pads": pads}
    return attributes | ({"dilations": windows.dilation} if max(windows.dilation) > 1 else {})


def _transposed(w: Any, order: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf.transpose(order), w)


def _conv(
    file: Builder,
    layer: Layer,
    x: Layer,
    *,
    groups: int,
    activation: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    dynamic: str | None = None,
    **_: Any,
) -> None:
    w, images = on_host(layer.arrays["w"]), _images(file, x, dynamic)
    attributes = _window(x, w.shape[:2], strides, padding, dilation) | {"group": groups}
    if layer.holds_codes:
        result = _product(file, layer, x, w, "Conv", images, **attributes)
    else:
        weights = as_floats(file, _transposed(w, _TO_OIHW))
        result = file.node("Conv", images, weights, _real_bias(layer, x, w), **attributes)
    file.set_result(layer, result, activation, channels_first=True)


def _conv_transpose(
    file: Builder,
    layer: Layer,
    x: Layer,
    *,
    groups: int,
    activation: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    dynamic: str | None = None,
    **_: Any,
) -> None:
    """ConvTranspose gives all results that see a pixel, and Pad crops them or adds further ones."""
    w = on_host(layer.arrays["w"])
    axes = as_phases(x.shape[1:3], w.shape[:2], strides, padding, dilation)
    height, width, depth, columns = w.shape
    flipped = as_floats(file, jax.tree.map(lambda leaf: leaf[::-1, ::-1], w))
    by_group = file.reshape(flipped, (height, width, depth, groups, columns // groups))
    weights = file.reshape(
        file.node("Transpose", by_group, perm=(3, 2, 4, 0, 1)), (groups * depth, -1, height, width)
    )
    whole = file.node(
        "ConvTranspose",
        _images(file, x, dynamic),
        weights,
        group=groups,
        strides=[axis.stride for axis in axes],
        dilations=[axis.dilation for axis in axes],
    )
    before = [a.before - a.span + 1 for a in axes]
    after = [a.after - a.span + 1 for a in axes]
    widths = [0, 0, *before, 0, 0, *after]
    result = file.node(
        "Add",
        file.node("Pad", whole, widths) if any(widths) else whole,
        _real_bias(layer, x, w)[:, None, None],
    )
    file.set_result(layer, result, activation, channels_first=True)


def _pool(file: Builder, layer: Layer, x: Layer, *, activation: Any = None, **window: Any) -> None:
    operator = "MaxPool" if layer.kind == "max_pool" else "AveragePool"
    images, attributes = (
        file.dequantized(file.tensor_of(x, True), grid_of(layer)),
        _window(x, **window),
    )
    top, left, bottom, right = attributes["pads"]
    if (
        max(top, bottom) >= attributes["kernel_shape"][0]
        or max(left, right) >= attributes["kernel_shape"][1]
    ):
        raise ValueError(f"its padding must be smaller than its window, got {window['padding']}")
    file.set_result(
        layer, file.node(operator, images, **attributes), activation, channels_first=True
    )


def _matmul(file: Builder, layer: Layer, a: Layer, b: Layer, **_: Any) -> None:
    operands = (
        file.unfused(file.read(x)) if layer.dtype == "int16" else file.read(x) for x in (a, b)
    )
    file.set_result(layer, file.node("MatMul", *operands))


def _computed_dense(
    file: Builder, layer: Layer, x: Layer, w: Layer, *, flattens: bool, activation: Any, **_: Any
) -> None:
    rows = file.reshape(file.read(x), (-1, w.shape[1])) if flattens else file.read(x)
    result = file.node("MatMul", rows, file.node("Transpose", file.unfused(file.read(w))))
    if "bias" in layer.arrays:
        step = float(x.arrays["to"].scale) * float(w.arrays["to"].scale)
        result = file.node("Add", result, _whole_bias(layer, w.shape[0]) * step)
    file.set_result(layer, result, activation)


def _embedding(file: Builder, layer: Layer, ids: Layer) -> None:
    table = on_host(layer.arrays["table"])
    places = file.clipped_indices(file.read(ids), table.shape[0])
    if layer.holds_codes:
        return file.set_tensor(layer, file.node("Gather", as_stored(table, layer.dtype), places))
    if not isinstance(table, QArray):
        return file.set_tensor(layer, file.node("Gather", table, places))
    codes = file.node(
        "Gather", stored_codes(file, np.asarray(table.values), table.values.dtype), places
    )
    floats = file.cast(codes, np.float32)
    for operator, parameter in ("Sub", table.zero_point), ("Mul", table.scale):
        if parameter.any():
            values = parameter.astype(np.float32)
            floats = file.node(
                operator,
                floats,
                file.node("Gather", values, places) if len(values) > 1 else values[0],
            )
    file.set_tensor(layer, floats)


WRITERS: dict[str, Callable[..., None]] = {
    "dense": _dense,
    "computed_dense": _computed_dense,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "matmul": _matmul,
    "embedding": _embedding,
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
}
