"""Layers without weights that compute: arithmetic, activations, reductions and normalizations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant import ops
from jaxquant._graph.kinds.activations import RELU, RELU6
from jaxquant._graph.layer import Layer, compute
from jaxquant._types.qarray import QArray
from jaxquant.ops._elementwise.activations import spanning
from jaxquant.ops._rows.by_floats import MASKED
from jaxquant.ops._shared.clamp import UNBOUNDED, as_bounds
from jaxquant.tflite._builder import Builder, quantization_of
from jaxquant.tflite._idioms import IDIOMS, OPTIONS
from jaxquant.tflite._schema import (
    CLIP_BOUNDS,
    FUSED_ACTIVATIONS,
    OPERATORS,
    schema,
)

_LEAST_EPSILON = 1e-30  # Without one, a row of equal codes would give NaN.


def fused(activation: Any) -> dict[str, Any]:
    bounds = as_bounds(activation)
    return {
        "fusedActivationFunction": FUSED_ACTIVATIONS.index(None if bounds == UNBOUNDED else bounds)
    }


def _idiom(
    file: Builder, layer: Layer, x: Layer, kind: str, dtype: Any = np.float32, **operands: Any
) -> None:
    """Operands are indices or arrays."""
    indices = {name: a if isinstance(a, int) else file.constant(a) for name, a in operands.items()}
    indices |= {"x": file.index(x)}
    for result, operator, names in IDIOMS[kind]:
        shape = np.broadcast_shapes(
            *(file.tensors[indices[name]].shape for name in names if name != "table")
        )
        shape = (*shape[:-1], 1) if operator == "MEAN" else shape
        is_resizable = any(file.tensors[indices[name]].is_resizable for name in names)
        indices[result] = (
            file.index(layer)
            if result == "y"
            else file.tensor(shape, dtype, is_resizable=is_resizable)
        )
        table, options = OPTIONS.get(operator, (None, {}))
        file.operator(
            operator, table, inputs=[indices[n] for n in names], output=indices[result], **options
        )


def _arithmetic(
    file: Builder, layer: Layer, a: Layer, b: Any, *, activation: Any, is_square: bool = False
) -> None:
    if not is_square and file.target.options_of(layer.kind, [a, b], is_from_file=True):
        sizes = file.constant((-1, *b.shape[1:]))  # The runtime would take this for a square.
        b = file.operator("RESHAPE", inputs=[file.index(b), sizes], output=file.like(b))
    general = {"potScaleInt16": False} if layer.kind in ("add", "subtract") else {}
    file.write(layer, a, b, **fused(activation), **general)


def _extreme(file: Builder, layer: Layer, *inputs: Layer, of_codes: bool = False) -> None:
    file.write(layer, *(x if of_codes else file.converted(x, layer.arrays["to"]) for x in inputs))


def write_clamp(file: Builder, layer: Layer, x: Layer, bounds: tuple[float, float]) -> None:
    """For an `x` that has the layer's parameters."""
    if bounds in (RELU, RELU6):
        return file.write(layer, x, operator=["RELU" if bounds == RELU else "RELU6"])
    limits = np.iinfo(layer.dtype)
    ends = QArray(np.array([limits.min, limits.max], layer.dtype), layer.arrays["to"])
    low, high = (
        file.constant(code, layer.params)
        for code in np.asarray(ops.clip(ends, *bounds, rounding="double").values)
    )
    raised = file.operator("MAXIMUM", inputs=[file.index(x), low], output=file.like(layer))
    file.write(layer, raised, high, operator=["MINIMUM"])


def _clip(file: Builder, layer: Layer, x: Layer, *, min: float, max: float) -> None:
    (name,) = (name for name, bounds in CLIP_BOUNDS.items() if bounds == (min, max))
    only_clamps = name == "RELU6" and not file.target.requantizes_in_relu6
    if only_clamps or file.target.lacks_operator(name, layer.dtype):
        write_clamp(file, layer, file.converted(x, layer.arrays["to"]), (min, max))
    elif layer.dtype == "int16" and name not in ("RELU", "RELU6"):
        _table(file, layer, x)
    else:
        file.write(layer, x, operator=[name])


def _table(file: Builder, layer: Layer, x: Layer, **_: Any) -> None:
    limits = np.iinfo(x.dtype)
    codes = np.arange(limits.min, limits.max + 1, dtype=x.dtype)
    (table,) = compute(
        layer.arrays,
        [(codes, x.params)],
        kind=layer.kind,
        options=layer.options,
        target=layer.target,
    )
    first = np.array([-limits.min], np.int32)
    _idiom(file, layer, x, "table", np.int32, first=first, table=file.constant(table, layer.params))


def _named_or_table(file: Builder, layer: Layer, x: Layer, **options: Any) -> None:
    if layer.dtype == "int16" or file.target.lacks_operator(OPERATORS[layer.kind][0], "int8"):
        return _table(file, layer, x)
    file.write(layer, x, **options)


def _silu(file: Builder, layer: Layer, x: Layer) -> None:
    gate = file.like(x, params=spanning(x.arrays["to"].qtype, 0, 1))
    file.operator(*OPERATORS["sigmoid"], inputs=[file.index(x)], output=gate)
    file.write(layer, x, gate, operator=OPERATORS["multiply"])


def _softmax(
    file: Builder, layer: Layer, x: Layer, *mask: Layer, beta: float | None = None
) -> None:
    if mask:
        given = {"beta": np.array([beta], np.float32), "fill": np.array([MASKED], np.float32)}
        _idiom(file, layer, x, "softmax", mask=file.index(*mask), **given)
    elif layer.kind == "softmax":
        file.write(layer, x, beta=beta)
    elif beta is None:
        file.write(layer, x)
    else:
        _idiom(file, layer, x, layer.kind, beta=np.array([beta], np.float32))


def _norm(
    file: Builder, layer: Layer, x: Layer, *, inner_epsilon: float, outer_epsilon: float
) -> None:
    vectors = {
        name: np.broadcast_to(layer.arrays[name], x.shape[-1:]) for name in ("gain", "offset")
    }
    inner, outer = np.array([[max(inner_epsilon, _LEAST_EPSILON)], [outer_epsilon]], np.float32)
    _idiom(
        file,
        layer,
        x,
        layer.kind,
        axis=np.array([-1], np.int32),
        inner_epsilon=inner,
        outer_epsilon=outer,
        **vectors,
    )


def _reduce(file: Builder, layer: Layer, x: Layer, *, axis: Any, keepdims: bool) -> None:
    file.write(layer, x, file.constant(axis), keepDims=keepdims)


def _place(file: Builder, layer: Layer, x: Layer, *, axis: Any, stored_as: str = "int32") -> None:
    index = file.index(x)
    if x.dtype == "int16":
        index = file.operator(
            "CAST", inputs=[index], output=file.like(x, dtype=np.float32, params=None)
        )
    file.write(
        layer,
        index,
        file.constant(axis),
        outputType=getattr(schema().TensorType, stored_as.upper()),
    )


def _quantize(file: Builder, layer: Layer, x: Layer) -> None:
    if "sums" in layer.arrays:
        file.tensors[file.index(x)].quantization = quantization_of(*layer.arrays["sums"])
    if (x.dtype, layer.dtype) == ("int16", "uint8"):
        raise ValueError("the format cannot take int16 to uint8; use int8")
    file.write(layer, x, operator=["QUANTIZE"])


WRITERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(
        ("sigmoid", "tanh", "prelu", "dequantize", "rsqrt", "squared_difference"), Builder.write
    ),
    **dict.fromkeys(("add", "subtract", "multiply", "divide"), _arithmetic),
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **dict.fromkeys(("mean", "sum", "max", "min"), _reduce),
    **dict.fromkeys(("argmax", "argmin"), _place),
    **dict.fromkeys(("quantize", "requantize"), _quantize),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("gelu", "hard_swish"), _named_or_table),
    "leaky_relu": lambda file, layer, x, negative_slope: file.write(layer, x, alpha=negative_slope),
    "clip": _clip,
    "table": _table,
    "silu": _silu,
}
