"""Single operators on floats, ids and masks."""

import math
from typing import Any

import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant.onnx._builder import Builder, Grid, as_stored
from jaxquant.onnx._writers.elements import ARITHMETIC, REDUCTIONS

_OPERATORS = {
    **ARITHMETIC,
    **{
        name: name.title()
        for name in (
            *("equal", "less", "greater", "where", "abs", "floor", "round", "sqrt"),
            *("log", "ceil", "exp", "sin", "cos", "sign", "elu"),
        )
    },
    **{"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual", "power": "Pow"},
    **{"logical_and": "And", "logical_or": "Or", "logical_not": "Not", "negative": "Neg"},
}


def _arctan2(file: Builder, y: str, x: str) -> str:
    is_zero = file.node("Equal", y, 0.0)
    angle = file.node("Where", is_zero, 0.0, file.node("Atan", file.node("Div", y, x)))
    half_turn = file.node("Where", file.node("Less", y, 0.0), -math.pi, math.pi)
    return file.node("Where", file.node("Less", x, 0.0), file.node("Add", angle, half_turn), angle)


def _quotient_and_remainder(file: Builder, a: str, b: str, is_float: bool) -> tuple[str, str]:
    """Divides as Python does, so that the remainder has the sign of `b`."""
    remainder = file.node("Mod", a, b, fmod=int(is_float))
    if is_float:
        has_other_sign = file.node("Less", file.node("Mul", remainder, file.node("Sign", b)), 0.0)
        remainder = file.node("Where", has_other_sign, file.node("Add", remainder, b), remainder)
    quotient = file.node("Div", file.node("Sub", a, remainder), b)
    return file.node("Round", quotient) if is_float else quotient, remainder


def _take(file: Builder, x: Layer, values: str, indices: str) -> str:
    """GatherElements does not broadcast, so each operand first gets the other's leading axes."""

    def expanded(own: str, other: str) -> str:
        return file.node(
            "Expand", own, file.node("Concat", file.node("Shape", other, end=-1), [1], axis=0)
        )

    clipped = file.clipped_indices(indices, x.shape[-1])
    return file.node(
        "GatherElements", expanded(values, clipped), expanded(clipped, values), axis=-1
    )


def _along_axes(file: Builder, x: str, operation: str, axis: Any) -> str:
    if operation == "cumsum":
        return file.node("CumSum", x, axis[0])
    operator = REDUCTIONS[{"any": "max", "all": "min"}.get(operation, operation)]
    return file.node(operator, x, np.array(axis, np.int64), keepdims=0, noop_with_empty_axes=1)


def _compute(file: Builder, inputs: list[Layer], xs: list[str], operation: str, count: int) -> str:
    match operation:
        case "not_equal":
            return file.node("Not", file.node("Equal", *xs))
        case "square":
            return file.node("Mul", *xs, *xs)
        case "rsqrt":
            return file.node("Reciprocal", file.node("Sqrt", *xs))
        case "arctan2":
            return _arctan2(file, *xs)
        case "floor_divide" | "mod":
            is_float = inputs[0].dtype == "float32"
            return _quotient_and_remainder(file, xs[0], xs[1], is_float)[operation == "mod"]
        case "top_k":
            return file.node("TopK", *xs, [count], result=1)
        case "take":
            return _take(file, inputs[0], xs[0], xs[1])
    return file.node(_OPERATORS[operation], *xs)


def write_plain(
    file: Builder,
    layer: Layer,
    *inputs: Layer,
    operation: str,
    axis: Any = None,
    dtype: Any = None,
    count: int = 0,
) -> None:
    xs = [file.tensor_of(x) for x in inputs]
    if operation == "cast":
        if inputs[0].holds_codes:  # A file may cast codes as they are.
            unit = Grid(np.array(1, np.float32), as_stored(0, inputs[0].dtype))
            xs = [file.dequantized(xs[0], unit)]
        return file.set_tensor(layer, file.cast(xs[0], layer.dtype))
    if not operation.startswith("logical"):  # Runtimes have few kernels for booleans and bytes.
        first = int(operation == "where")
        for index, x in enumerate(inputs[first:], first):
            if x.dtype not in ("float32", "int32"):
                xs[index] = file.cast(xs[index], np.int32)
    if axis is None:
        result = _compute(file, list(inputs), xs, operation, count)
    else:
        result = _along_axes(file, xs[0], operation, axis)
    file.set_tensor(layer, result if layer.dtype == "float32" else file.cast(result, layer.dtype))
