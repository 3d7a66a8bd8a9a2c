"""A function for each kind of layer, which writes its operators or says why it cannot.

Each takes the file, the layer, its input layers, and by keyword the layer's options.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant.ops._clamp import UNBOUNDED, as_bounds
from jaxquant.ops._window import as_windows
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._lstm import write_lstm
from jaxquant.tflite._schema import CLIP_BOUNDS, FUSED_ACTIVATIONS, OPERATORS, PADDINGS, RESIZES


def _write(file: Builder, layer: Layer, *inputs: Any, operator: Any = None, **options: Any) -> None:
    """Inputs are layers or indices."""
    indices = [file.index(x) if isinstance(x, Layer) else x for x in inputs]
    names = operator or OPERATORS[layer.kind]
    file.operator(*names, inputs=indices, output=file.index(layer), **options)


def _fused(activation: Any) -> dict[str, int]:
    bounds = as_bounds(activation)
    return {
        "fusedActivationFunction": FUSED_ACTIVATIONS.index(None if bounds == UNBOUNDED else bounds)
    }


def _weights_and_bias(file: Builder, layer: Layer, x: Any, order: tuple[int, ...]) -> list[int]:
    w = layer.arrays["w"].unpack()
    is_per_tensor = w.scale.size == w.zero_point.size == 1
    is_symmetric = not np.asarray(w.zero_point).any()
    if layer.dtype == "uint8":
        fits = is_per_tensor
    else:
        fits = is_symmetric or (is_per_tensor and layer.kind == "dense")
    if w.qtype.dtype != layer.dtype or not fits:
        raise ValueError(
            "int8 layers need symmetric int8 weights, and uint8 layers uint8 weights per tensor, "
            f"got a layer of {layer.dtype} with weights of {w.params}"
        )
    scale = np.ravel(np.asarray(w.scale))
    params = w.params._replace(scale=scale, axis=order.index(w.ndim - 1))
    of_bias = params._replace(scale=scale * np.asarray(x.params.scale), zero_point=0, axis=0)
    bias = layer.arrays.get("bias", np.zeros(w.shape[-1], np.int32))
    return [file.constant(np.transpose(w.values, order), params), file.constant(bias, of_bias)]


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
    """The input and the options. Padding that the format has no name for is its own operator."""
    windows, *named = (
        as_windows(x.shape[1:3], window, strides, choice, dilation)
        for choice in (padding, *PADDINGS)
    )
    options = dict(zip(("strideH", "strideW"), windows.strides, strict=True))
    if windows in named:
        return file.index(x), options | {"padding": named.index(windows)}
    widths = np.reshape([0, 0, *windows.padding, 0, 0], (4, 2))
    padded = file.like(x, shape=tuple((widths.sum(1) + x.shape).tolist()))
    return _write_pad(file, x, padded, widths.tolist(), code), options | {"padding": 1}


def _write_pad(file: Builder, x: Layer, output: int, widths: Any, code: int | None) -> int:
    inputs = [file.index(x), file.constant(widths)]
    if code is not None:
        inputs.append(file.constant(np.array(code, x.dtype), x.params))
    return file.operator("PAD" if code is None else "PADV2", inputs=inputs, output=output)


def _conv(
    file: Builder, layer: Layer, x: Layer, *, groups: int, activation: Any, **sliding: Any
) -> None:
    *window, depth, columns = layer.arrays["w"].shape
    images, options = _sliding(file, x, window, None, **sliding)
    options["dilationHFactor"], options["dilationWFactor"] = sliding["dilation"]
    operator, order = ("CONV_2D", "Conv2D"), (3, 0, 1, 2)
    if groups > 1 and depth == 1:
        operator, order = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D"), (2, 0, 1, 3)
        options["depthMultiplier"] = columns // groups
    constants = _weights_and_bias(file, layer, x, order)
    _write(file, layer, images, *constants, operator=operator, **options, **_fused(activation))


def _dense(file: Builder, layer: Layer, x: Layer, *, flattens: bool, activation: Any) -> None:
    constants = _weights_and_bias(file, layer, x, (1, 0))
    keeps = not flattens and len(x.shape) != 2
    _write(file, layer, x, *constants, keepNumDims=keeps, **_fused(activation))


def _pool(
    file: Builder, layer: Layer, x: Layer, *, window: Any, activation: Any = None, **sliding: Any
) -> None:
    images, options = _sliding(file, x, window, np.iinfo(x.dtype).min, **sliding)
    if layer.kind == "avg_pool" and images != file.index(x):
        raise ValueError(f"an average can leave out only SAME padding, got {sliding['padding']}")
    options["filterHeight"], options["filterWidth"] = window
    _write(file, layer, images, **options, **_fused(activation))


def _arithmetic(file: Builder, layer: Layer, *inputs: Layer, activation: Any) -> None:
    _write(file, layer, *inputs, **_fused(activation))


def _renaming(**fields: str) -> Callable[..., None]:
    def write(file: Builder, layer: Layer, *inputs: Layer, **options: Any) -> None:
        _write(file, layer, *inputs, **{fields[name]: value for name, value in options.items()})

    return write


def _clip(file: Builder, layer: Layer, x: Layer, *, min: float, max: float) -> None:
    (name,) = (name for name, bounds in CLIP_BOUNDS.items() if bounds == (min, max))
    _write(file, layer, x, operator=[name])


def _table(file: Builder, layer: Layer, x: Layer) -> None:
    offset = 128 * (x.dtype == "int8")
    codes, places = (file.like(x, dtype=np.int32, params=None) for _ in range(2))
    file.operator("CAST", inputs=[file.index(x)], output=codes)
    file.operator("ADD", "Add", inputs=[codes, file.constant([offset])], output=places)
    table = file.constant(np.roll(layer.arrays["table"], offset), layer.params)
    _write(file, layer, table, places, operator=("GATHER", "Gather"))


def _reduce(file: Builder, layer: Layer, x: Layer, *, axis: Any, keepdims: bool) -> None:
    _write(file, layer, x, file.constant(axis), keepDims=keepdims)


def _resize(file: Builder, layer: Layer, x: Layer, *, size: Any, method: str, **flags: Any) -> None:
    options = {
        "alignCorners": flags["align_corners"],
        "halfPixelCenters": flags["half_pixel_centers"],
    }
    _write(file, layer, x, file.constant(size), operator=RESIZES[method], **options)


def _concatenate(file: Builder, layer: Layer, *inputs: Layer, axis: int) -> None:
    def alike(x: Layer) -> int:
        """The operator itself requantizes only uint8."""
        if x.dtype == "uint8" or x.has_params_of(layer):
            return file.index(x)
        output = file.like(x, params=layer.params)
        return file.operator("QUANTIZE", inputs=[file.index(x)], output=output)

    _write(file, layer, *map(alike, inputs), axis=axis)


def _pad(file: Builder, layer: Layer, x: Layer, *, widths: Any, code: int | None = None) -> None:
    _write_pad(file, x, file.index(layer), widths, code)


def _reshape(file: Builder, layer: Layer, x: Layer | int, *, shape: Any) -> None:
    _write(file, layer, x, file.constant(shape), operator=["RESHAPE"])


def _slice(file: Builder, layer: Layer, x: Layer, *, bounds: Any, shape: Any) -> None:
    sizes = tuple(len(range(n)[slice(*triple)]) for n, triple in zip(x.shape, bounds, strict=True))
    begins, ends, strides = zip(*bounds, strict=True)
    sliced = file.operator(
        "STRIDED_SLICE",
        "StridedSlice",
        inputs=[
            file.index(x),
            *(file.constant([n or 0 for n in v]) for v in (begins, ends, strides)),
        ],
        output=file.index(layer) if sizes == layer.shape else file.like(layer, shape=sizes),
        beginMask=sum(1 << axis for axis, begin in enumerate(begins) if begin is None),
        endMask=sum(1 << axis for axis, end in enumerate(ends) if end is None),
    )
    if sizes != layer.shape:
        _reshape(file, layer, sliced, shape=shape)


def _quantize(file: Builder, layer: Layer, x: Layer) -> None:
    _write(file, layer, x, operator=["QUANTIZE"])


WRITERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("sigmoid", "tanh", "hard_swish", "prelu", "matmul", "dequantize"), _write),
    **dict.fromkeys(("add", "subtract", "multiply"), _arithmetic),
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
    **dict.fromkeys(("mean", "sum", "max"), _reduce),
    **dict.fromkeys(("quantize", "requantize"), _quantize),
    "softmax": _renaming(beta="beta"),
    "leaky_relu": _renaming(negative_slope="alpha"),
    "gelu": _renaming(approximate="approximate"),
    "transpose": lambda file, layer, x, axes: _write(file, layer, x, file.constant(axes)),
    "conv": _conv,
    "dense": _dense,
    "clip": _clip,
    "table": _table,
    "resize": _resize,
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "lstm": write_lstm,
}
