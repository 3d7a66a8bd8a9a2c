"""Operators on floats, integers and booleans, and those between them and codes."""

import functools

import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant._types.arguments import as_axis, cast
from jaxquant.tflite._operator import OperatorReader
from jaxquant.tflite._readers.elements import axes_of
from jaxquant.tflite._schema import PLAIN_OPERATORS
from jaxquant.tflite._tensors import CODES, PLAIN, params_of, require_type

_NUMBERS, _FLOATS, _BOOLEANS = ("int32", "float32"), ("float32",), ("bool",)
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_UNARY = ("negative", "abs", "floor", "round", "sqrt", "rsqrt", "log", "logical_not", "sign")
_UNARY_OF_FLOATS = ("ceil", "cos", "elu", "exp", "sin", "square")
_ALONG_AXES = ("sum", "prod", "max", "min", "any", "all", "cumsum")
_TYPES = {
    **dict.fromkeys(("divide", "floor", "round", "sqrt", "rsqrt", "log"), _FLOATS),
    **dict.fromkeys(("logical_and", "logical_or", "logical_not", "any", "all"), _BOOLEANS),
    **dict.fromkeys(("equal", "not_equal", "where"), PLAIN),
    **dict.fromkeys((*_UNARY_OF_FLOATS, "power", "arctan2"), _FLOATS),
}


def _operand(op: OperatorReader, place: int, *types: str) -> Layer:
    require_type(op.tensor(place), *types)
    return op.layer(place)


def _operation(name: str, op: OperatorReader) -> None:
    op.choice("fusedActivationFunction", [None], 0)
    x = _operand(op, int(name == "where"), *_TYPES.get(name, _NUMBERS))
    require_type(op.output, "bool" if name in _COMPARISONS else x.dtype)
    if name in _ALONG_AXES:
        return _along_axes(name, op, x)
    inputs = (
        [x]
        if name in _UNARY + _UNARY_OF_FLOATS
        else [x, _operand(op, 1 + (name == "where"), x.dtype)]
    )
    op.add_layer(
        "plain", [_operand(op, 0, "bool"), *inputs] if name == "where" else inputs, operation=name
    )


def _along_axes(name: str, op: OperatorReader, x: Layer) -> None:
    for option in "exclusive", "reverse":
        op.choice(option, [False], 0)
    axes = axes_of(op, len(x.shape))
    if not op.option("keepDims", False):
        return op.add_layer("plain", [x], operation=name, axis=axes)
    reduced = op.graph.add(f"{op.output.name}/reduced", "plain", [x], {}, operation=name, axis=axes)
    op.add_layer(
        "reshape",
        [reduced],
        shape=(-1, *(1 if i in axes else n for i, n in enumerate(x.shape) if i)),
    )


def _cast(op: OperatorReader) -> None:
    require_type(op.output, *PLAIN)
    op.add_layer(
        "plain", [_operand(op, 0, *PLAIN, *CODES, "int64")], operation="cast", dtype=op.output.type
    )


def _argmax_or_argmin(kind: str, op: OperatorReader) -> None:
    require_type(op.output, "int32", "int64")
    x = _operand(op, 0, *CODES, *_NUMBERS)
    options = {"stored_as": "int64"} if op.output.type == "int64" else {}
    op.add_layer(kind, [x], axis=(as_axis("axis", op.integers(1).item(), len(x.shape)),), **options)


def _top_k(op: OperatorReader) -> None:
    (values, places), x = op.by_output(), _operand(op, 0, *_NUMBERS)
    require_type(places.output, "int32")
    places.add_layer("plain", [x], operation="top_k", count=op.integers(1).item())
    values.add_layer("plain", [x, op.made[op.operator.outputs[1]]], operation="take")


def _quantize(op: OperatorReader) -> None:
    params_of(op.output)
    if (x := op.tensor(0)).type == "int32":
        if x.scale.size != 1 or not 0 < x.scale[0] < np.inf:
            raise ValueError(f"tensor {x.name!r} must have one positive scale, got {x.scale}")
        sums = cast(x.scale[0], np.float32), cast(np.array(x.zero_point.sum()), np.int32)
        return op.add_layer("quantize", [op.layer(0)], {"sums": sums})
    if x.type != "float32":
        params_of(x)
    op.add_layer("quantize" if x.type == "float32" else "requantize", [op.layer(0)])


def _dequantize(op: OperatorReader) -> None:
    params_of(op.tensor(0))
    require_type(op.output, "float32")
    op.add_layer("dequantize", [op.layer(0)])


READERS = {
    operator: functools.partial(_operation, name)
    for name, (operator, _) in PLAIN_OPERATORS.items()
    if name != "cast"
} | {"TOPK_V2": _top_k}
CHANGES_OF_TYPE = {
    "CAST": _cast,
    "ARG_MAX": functools.partial(_argmax_or_argmin, "argmax"),
    "ARG_MIN": functools.partial(_argmax_or_argmin, "argmin"),
    "QUANTIZE": _quantize,
    "DEQUANTIZE": _dequantize,
}
