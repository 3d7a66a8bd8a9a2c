"""Layers without weights that compute: arithmetic, activations, reductions and normalizations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxquant import ops
from jaxquant._exporting.formulas import formula_for, is_number, tabulate
from jaxquant._exporting.operands import LEAST_EPSILON
from jaxquant._graph.kinds.activations import RELU, RELU6
from jaxquant._graph.layer import Layer
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import Shape
from jaxquant.ops._elementwise.activations import spanning
from jaxquant.ops._rows.by_floats import MASKED
from jaxquant.ops._shared.clamp import UNBOUNDED, as_bounds
from jaxquant.tflite._builder import Builder, quantization_of
from jaxquant.tflite._idioms import IDIOMS, OPTIONS, operands_of
from jaxquant.tflite._schema import (
    CLIP_BOUNDS,
    FUSED_ACTIVATIONS,
    OPERATORS,
    schema,
)


def activation_option(activation: Any) -> dict[str, Any]:
    """Returns the option that fuses this clamp into an operator."""
    bounds = as_bounds(activation)
    return {
        "fusedActivationFunction": FUSED_ACTIVATIONS.index(None if bounds == UNBOUNDED else bounds)
    }


def _shape_of(file: Builder, operator: str, inputs: Sequence[int]) -> Shape:
    """Returns the shape of the result of an idiom's operator, other than its last one."""
    x, *others = (file.tensors[index] for index in inputs)
    if operator not in ("MEAN", "RESHAPE"):
        return np.broadcast_shapes(x.shape, *(y.shape for y in others))
    numbers = np.frombuffer(others[0].data or b"", np.int32)
    if operator == "RESHAPE":
        return (x.shape[0], *numbers[1:].tolist())
    return tuple(1 if axis in numbers % len(x.shape) else n for axis, n in enumerate(x.shape))


def _idiom(
    file: Builder, layer: Layer, x: Layer, kind: str, dtype: Any = np.float32, **operands: Any
) -> None:
    """Writes an idiom, without casts if the layer is in float. Operands are indices or arrays."""
    lines = IDIOMS[kind] if layer.holds_codes else IDIOMS[kind][1:-1]
    operands |= {
        name: np.array([name], np.float32) for name in operands_of(kind) if is_number(name)
    }
    indices = {name: a if isinstance(a, int) else file.constant(a) for name, a in operands.items()}
    indices["x" if layer.holds_codes else IDIOMS[kind][0].result] = file.index(x)
    for line in lines:
        inputs = [indices[name] for name in line.operands]
        if line is lines[-1]:
            output = file.index(layer)
        else:
            is_resizable = any(file.tensors[index].is_resizable for index in inputs)
            output = file.tensor(
                _shape_of(file, line.operator, inputs), dtype, is_resizable=is_resizable
            )
        table, options = OPTIONS.get(line.operator, (None, {}))
        indices[line.result] = file.operator(
            line.operator, table, inputs=inputs, output=output, **options
        )


def _arithmetic(
    file: Builder, layer: Layer, a: Layer, b: Any, *, activation: Any, is_square: bool = False
) -> None:
    if not is_square and file.target.options_of(layer.kind, [a, b], is_from_file=True):
        sizes = file.constant((-1, *b.shape[1:]))  # The runtime would take this for a square.
        b = file.operator("RESHAPE", inputs=[file.index(b), sizes], output=file.tensor_like(b))
    general = {"potScaleInt16": False} if layer.kind in ("add", "subtract") else {}
    file.write(layer, a, b, **activation_option(activation), **general)


def _maximum_or_minimum(
    file: Builder, layer: Layer, *inputs: Layer, of_codes: bool = False
) -> None:
    file.write(layer, *(x if of_codes else file.with_params_of(x, layer) for x in inputs))


def write_clamp(file: Builder, layer: Layer, x: Layer, bounds: tuple[float, float]) -> None:
    """Writes the layer as a clamp of `x`, which must already have the layer's parameters."""
    if bounds in (RELU, RELU6):
        return file.write(layer, x, operator=["RELU" if bounds == RELU else "RELU6"])
    values: Any = np.array(bounds, np.float32)
    if layer.holds_codes:
        limits = np.iinfo(layer.dtype)
        ends = QArray(np.array([limits.min, limits.max], layer.dtype), layer.arrays["to"])
        values = np.asarray(ops.clip(ends, *bounds, rounding="double").values)
    low, high = (file.constant(value, layer.params) for value in values)
    raised = file.operator("MAXIMUM", inputs=[file.index(x), low], output=file.tensor_like(layer))
    file.write(layer, raised, high, operator=["MINIMUM"])


def _clip(file: Builder, layer: Layer, x: Layer, *, min: float, max: float) -> None:
    (name,) = (name for name, bounds in CLIP_BOUNDS.items() if bounds == (min, max))
    only_clamps = name == "RELU6" and not file.target.requantizes_in_relu6
    if only_clamps or file.target.lacks_operator(name, layer.dtype):
        write_clamp(file, layer, file.with_params_of(x, layer), (min, max))
    elif layer.dtype == "int16" and name not in ("RELU", "RELU6"):
        _table(file, layer, x)
    else:
        file.write(layer, x, operator=[name])


def _table(file: Builder, layer: Layer, x: Layer, **_: Any) -> None:
    limits, table = np.iinfo(x.dtype), tabulate(layer, x)
    is_tabulated = layer.kind == "table" and table.dtype.itemsize == 1 and limits.bits == 8
    may_be_formula = is_tabulated and file.target.tables_by_floats
    if may_be_formula and (formula := formula_for(table, x.arrays["to"], layer.arrays["to"])):
        return _idiom(file, layer, x, formula[0], nudge=np.array(formula[1:]))
    first = np.array([-limits.min], np.int32)
    _idiom(file, layer, x, "table", np.int32, first=first, table=file.constant(table, layer.params))


def _named_or_table(file: Builder, layer: Layer, x: Layer, **options: Any) -> None:
    """Writes an activation as its own operator, or as a table if the target lacks that."""
    is_missing = file.target.lacks_operator(OPERATORS[layer.kind][0], "int8")
    if layer.dtype == "int16" or (is_missing and layer.holds_codes):
        return _table(file, layer, x)
    file.write(layer, x, **options)


def _silu(file: Builder, layer: Layer, x: Layer) -> None:
    gate = file.tensor_like(
        x, params=spanning(x.arrays["to"].qtype, 0, 1) if x.holds_codes else None
    )
    file.operator(*OPERATORS["sigmoid"], inputs=[file.index(x)], output=gate)
    file.write(layer, x, gate, operator=OPERATORS["multiply"])


def _softmax(
    file: Builder, layer: Layer, x: Layer, *mask: Layer, beta: float | None = None
) -> None:
    if mask:
        given = {"beta": np.array([beta], np.float32), "fill": np.array([MASKED], np.float32)}
        _idiom(file, layer, x, "softmax", mask=file.index(*mask), **given)
    elif layer.kind == "softmax" and (layer.holds_codes or beta == 1):
        file.write(layer, x, beta=beta)
    elif layer.kind == "softmax":  # XNNPACK takes no other beta than 1.
        inputs = [file.index(x), file.constant(np.array([beta], np.float32))]
        scaled = file.operator(*OPERATORS["multiply"], inputs=inputs, output=file.tensor_like(x))
        file.write(layer, scaled, beta=1.0)
    elif beta is None:
        file.write(layer, x)
    else:
        _idiom(file, layer, x, layer.kind, beta=np.array([beta], np.float32))


def _norm(
    file: Builder,
    layer: Layer,
    x: Layer,
    *,
    inner_epsilon: float,
    outer_epsilon: float,
    groups: int = 0,
) -> None:
    arrays = {
        name: np.broadcast_to(layer.arrays[name], x.shape[-1:]) for name in ("gain", "offset")
    }
    if groups:
        arrays = {name: vector.reshape(groups, -1) for name, vector in arrays.items()}
        grouped = -1, math.prod(x.shape[1:-1]), *arrays["gain"].shape
        arrays |= {
            "grouped_shape": np.array(grouped, np.int32),
            "shape": np.array((-1, *x.shape[1:]), np.int32),
        }
    inner, outer = np.array([[max(inner_epsilon, LEAST_EPSILON)], [outer_epsilon]], np.float32)
    _idiom(
        file,
        layer,
        x,
        layer.kind,
        axis=np.array([1, 3] if groups else [-1], np.int32),
        inner_epsilon=inner,
        outer_epsilon=outer,
        **arrays,
    )


def _reduce(file: Builder, layer: Layer, x: Layer, *, axis: Any, keepdims: bool) -> None:
    file.write(layer, x, file.constant(axis), keepDims=keepdims)


def _argmax_or_argmin(
    file: Builder, layer: Layer, x: Layer, *, axis: Any, stored_as: str = "int32"
) -> None:
    index = file.index(x)
    if x.dtype == "int16":
        index = file.operator(
            "CAST", inputs=[index], output=file.tensor_like(x, dtype=np.float32, params=None)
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
        ("sigmoid", "tanh", "prelu", "dequantize", "rsqrt", "squared_difference", "select"),
        Builder.write,
    ),
    **dict.fromkeys(("add", "subtract", "multiply", "divide"), _arithmetic),
    **dict.fromkeys(("maximum", "minimum"), _maximum_or_minimum),
    **dict.fromkeys(("mean", "sum", "max", "min"), _reduce),
    **dict.fromkeys(("argmax", "argmin"), _argmax_or_argmin),
    **dict.fromkeys(("quantize", "requantize"), _quantize),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm"), _norm),
    **dict.fromkeys(("gelu", "hard_swish"), _named_or_table),
    "leaky_relu": lambda file, layer, x, negative_slope: file.write(layer, x, alpha=negative_slope),
    "clip": _clip,
    "table": _table,
    "silu": _silu,
}
