"""Layers with weights or a window, and the product of two activations."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant._graph.kinds.products import real_weights
from jaxquant._graph.layer import Layer
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QSYMM16
from jaxquant.ops._products.conv_transpose import Phases, as_phases
from jaxquant.ops._shared.windows import as_windows
from jaxquant.ops.formats.packed import unpacked
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._schema import PADDINGS, schema, transposed_padding
from jaxquant.tflite._writers.elements import activation_option, write_clamp
from jaxquant.tflite._writers.movement import write_pad, write_slice


def _as_wide_as(file: Builder, x: Layer, layer: Layer) -> Layer:
    is_narrower = layer.dtype == "int16" and x.dtype != "int16"
    return file.requantized(x, QParams(x.arrays["to"].scale, 0, QSYMM16)) if is_narrower else x


def _weights(file: Builder, layer: Layer, dynamic: str | None) -> Any:
    """Returns the layer's weights as codes, or as floats if the file is to hold those."""
    w = unpacked(layer.arrays["w"])
    if not layer.holds_codes and not dynamic:
        return w if file.target.has_dynamic_range else real_weights(w)
    is_per_tensor = w.scale.size == w.zero_point.size == 1
    is_symmetric = not np.asarray(w.zero_point).any()
    if layer.dtype == "uint8":
        fits = is_per_tensor
    else:
        fits = is_symmetric or (is_per_tensor and (layer.kind, layer.dtype) == ("dense", "int8"))
    if w.qtype.dtype != ("uint8" if layer.dtype == "uint8" else "int8") or not fits:
        raise ValueError(
            "int8, int16 and dynamic layers need symmetric int8 weights, and uint8 layers uint8 "
            f"weights per tensor, got a layer of {layer.dtype} with weights of {w.params}"
        )
    return w


def _constants(
    file: Builder, layer: Layer, x: Layer, w: Any, order: tuple[int, ...], operator: str
) -> tuple[list[int], dict[str, Any]]:
    """Returns the tensors of the weights, with their axes in `order`, and of the bias.

    It also returns the option that states the type of the bias, if that is not the usual one.
    """
    options = dict(layer.options)
    if not isinstance(w, QArray):
        weights = file.constant(np.transpose(np.asarray(w), order))
    elif layer.holds_codes or "dynamic" in options:
        # The type of the weights selects the kernel, so a loaded layer must keep its INT4.
        is_from_int4 = layer.kind != "conv_transpose" and not options.get("is_delegated", True)
        # CMSIS-NN has no kernel for groups of 4-bit weights.
        is_grouped = (
            operator == "CONV_2D" and options["groups"] > 1 and file.target.may_use_cmsis_nn
        )
        weights = file.weights(w, order, "" if is_grouped else operator, layer.dtype, is_from_int4)
    else:
        weights = file.dequantized(file.weights(w, order, "DEQUANTIZE", layer.dtype))
    if not layer.holds_codes:
        return [weights, file.constant(np.asarray(layer.arrays["bias"]))], {}
    bias, stated = _bias(file, layer, x, w)
    return [weights, bias], stated


def _bias(file: Builder, layer: Layer, x: Layer, w: Any) -> tuple[int, dict[str, Any]]:
    """Returns the bias tensor, and the option that states its type. Only `w.scale` is read."""
    has_int32_sums = dict(layer.options).get("has_int32_sums", False)
    has_int32_sums &= layer.kind != "conv_transpose" or file.target.narrows_transposed_bias
    if has_int32_sums and "bias" not in layer.arrays:
        return -1, {}
    scale = np.ravel(np.asarray(w.scale)) * np.asarray(x.arrays["to"].scale)
    bias = np.asarray(layer.arrays.get("bias", np.zeros(layer.shape[-1], np.int32)))
    if layer.dtype == "int16" and not has_int32_sums:
        bias = bias.astype(np.int64) + (
            np.asarray(layer.arrays.get("bias_high", 0), np.int64) << 32
        )
    stated = {"quantizedBiasType": schema().TensorType.INT32} if has_int32_sums else {}
    return file.constant(bias, QParams(1)._replace(scale=scale, axis=0)), stated


def _sliding(
    file: Builder,
    x: Layer,
    window: Any,
    code: int | None,
    *,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
) -> tuple[int, dict[str, Any]]:
    """Returns the input tensor and the options of a convolution or a pool.

    Padding that is neither SAME nor VALID becomes an operator of its own, which fills with `code`.
    """
    windows = as_windows(x.shape[1:3], window, strides, padding, dilation)
    options = dict(zip(("strideH", "strideW"), windows.strides, strict=True))
    for number, name in enumerate(PADDINGS):
        with contextlib.suppress(ValueError):  # Without padding, the window may not fit.
            if windows == as_windows(x.shape[1:3], window, strides, name, dilation):
                return file.index(x), options | {"padding": number}
    widths = np.reshape([0, 0, *windows.padding, 0, 0], (4, 2))
    padded = file.tensor_like(x, shape=tuple((widths.sum(1) + x.shape).tolist()))
    return write_pad(file, x, padded, widths.tolist(), code), options | {"padding": 1}


def _conv(
    file: Builder,
    layer: Layer,
    x: Layer,
    *,
    groups: int,
    activation: Any,
    has_int32_sums: bool = False,
    dynamic: str | None = None,
    is_delegated: bool = True,
    **sliding: Any,
) -> None:
    *window, depth, columns = (w := _weights(file, layer, dynamic)).shape
    images, options = _sliding(file, x, window, None, **sliding)
    options["dilationHFactor"], options["dilationWFactor"] = sliding["dilation"]
    operator, order = ("CONV_2D", "Conv2D"), (3, 0, 1, 2)
    if groups > 1 and depth == 1 and not has_int32_sums:
        operator, order = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D"), (2, 0, 1, 3)
        options["depthMultiplier"] = columns // groups
    constants, stated = _constants(file, layer, x, w, order, operator[0])
    options |= stated | activation_option(activation)
    file.write(layer, images, *constants, operator=operator, **options)


def _without_dilation_or_groups(
    w: Any, axes: list[Phases], groups: int
) -> tuple[Any, list[Phases]]:
    """Returns the flipped weights and the axes of an equal TRANSPOSE_CONV, which has neither.

    Zero weights fill the gaps of a dilation and those between groups. They also widen the window
    to reach any results that see no pixel.
    """
    extra = [(max(a.after - a.span + 1, 0), max(a.before - a.span + 1, 0)) for a in axes]
    spans = [axis.span + sum(ends) for axis, ends in zip(axes, extra, strict=True)]
    (*_, depth, columns), is_quantized = w.shape, isinstance(w, QArray)
    values, zero = map(np.asarray, (w.values, w.zero_point) if is_quantized else (w, 0))
    codes = np.full((*spans, depth * groups, columns), zero, values.dtype)
    taps = [
        slice(last, last + a.span, a.dilation) for a, (last, _) in zip(axes, extra, strict=True)
    ]
    for group, part in enumerate(np.split(np.arange(columns), groups)):
        codes[taps[0], taps[1], group * depth : (group + 1) * depth, part] = values[..., part]
    widened = [
        Phases(span, a.stride, 1, a.before + last, a.after + first)
        for a, span, (last, first) in zip(axes, spans, extra, strict=True)
    ]
    flipped = codes[::-1, ::-1]
    return w._replace(values=flipped) if is_quantized else flipped, widened


def _conv_transpose(
    file: Builder,
    layer: Layer,
    x: Layer,
    *,
    groups: int,
    activation: Any,
    has_int32_sums: bool = False,
    dynamic: str | None = None,
    is_delegated: bool = True,
    **window: Any,
) -> None:
    w, sizes, results = _weights(file, layer, dynamic), x.shape[1:3], layer.shape[1:3]
    w, axes = _without_dilation_or_groups(
        w,
        as_phases(sizes, w.shape[:2], window["strides"], window["padding"], window["dilation"]),
        groups,
    )

    def is_named(size: int, count: int, axis: Phases, is_same: bool) -> bool:
        forward = -(-count // axis.stride) if is_same else (count - axis.span) // axis.stride + 1
        return (
            forward == size
            and transposed_padding(size, count, axis.span, axis.stride, is_same) == axis[3:]
        )

    named = [all(map(is_named, sizes, results, axes, [same] * 2)) for same in (True, False)]
    whole = [(size - 1) * axis.stride + axis.span for size, axis in zip(sizes, axes, strict=True)]
    shape = layer.shape if any(named) else (x.shape[0], *whole, layer.shape[3])
    clamps_apart = activation is not None and not file.target.clamps_transposed_conv
    output = (
        file.index(layer)
        if any(named) and not clamps_apart
        else file.tensor_like(layer, shape=shape)
    )
    follows_batch = file.target.resizes_transposed_conv and layer.dtype != "int16" and is_delegated
    of_result = (
        file.constant(shape)
        if follows_batch
        else file.shape_at_batch_of(x, shape, not is_delegated)
    )
    (weights, bias), stated = _constants(file, layer, x, w, (3, 0, 1, 2), "TRANSPOSE_CONV")
    file.operator(
        "TRANSPOSE_CONV",
        "TransposeConv",
        inputs=[of_result, weights, file.index(x), bias],
        output=output,
        padding=int(not named[0]),
        strideH=axes[0].stride,
        strideW=axes[1].stride,
        **stated,
        **activation_option(None if clamps_apart else activation),
    )
    if not any(named):
        starts = [axis.span - 1 - axis.before for axis in axes]
        kept = [(start, start + count, 1) for start, count in zip(starts, results, strict=True)]
        sliced = file.tensor_like(layer) if clamps_apart else file.index(layer)
        output = write_slice(file, output, sliced, [(None, None, 1), *kept, (None, None, 1)])
    if clamps_apart:
        write_clamp(file, layer, file.layer_for(output, layer), activation)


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
    x, keeps = _as_wide_as(file, x, layer), not flattens and len(x.shape) != 2
    w = _weights(file, layer, dynamic)
    constants, stated = _constants(file, layer, x, w, (1, 0), "FULLY_CONNECTED")
    options = {"keepNumDims": keeps, "asymmetricQuantizeInputs": dynamic == "asymmetric"}
    file.write(layer, x, *constants, **options, **stated, **activation_option(activation))


def _computed_dense(
    file: Builder, layer: Layer, x: Layer, w: Layer, *, flattens: bool, activation: Any, **_: Any
) -> None:
    bias, stated = _bias(file, layer, x, w.params)
    file.write(
        layer, x, w, bias, keepNumDims=not flattens, **stated, **activation_option(activation)
    )


def _matmul(file: Builder, layer: Layer, a: Layer, b: Layer, *, is_delegated: Any = None) -> None:
    if layer.dtype == "uint8":
        raise ValueError("a product of two activations must be int8 or int16, got uint8")
    file.write(layer, a, _as_wide_as(file, b, layer))


def _pool(
    file: Builder, layer: Layer, x: Layer, *, window: Any, activation: Any = None, **sliding: Any
) -> None:
    lowest: Any = np.iinfo(x.dtype).min if x.holds_codes else -np.inf
    images, options = _sliding(file, x, window, lowest, **sliding)
    if layer.kind == "avg_pool" and images != file.index(x):
        raise ValueError(f"an average can leave out only SAME padding, got {sliding['padding']}")
    options["filterHeight"], options["filterWidth"] = window
    file.write(layer, images, **options, **activation_option(activation))


WRITERS: dict[str, Callable[..., None]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "dense": _dense,
    "computed_dense": _computed_dense,
    "matmul": _matmul,
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
}
