"""Operators with weights, and the product of two activations."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxquant import ops
from jaxquant._graph.passes import fold_padding
from jaxquant._types.arguments import cast
from jaxquant._types.qarray import QArray
from jaxquant._types.qtype import QASYMM8_SIGNED, QSYMM8
from jaxquant.ops._products.layer import max_depth
from jaxquant.ops._products.wide_primitive import WideBias
from jaxquant.ops.formats.quad_panels import QUAD_PANELS
from jaxquant.tflite._operator import OperatorReader, check_shape
from jaxquant.tflite._schema import PADDINGS, transposed_padding
from jaxquant.tflite._tensors import values_of, weights_of


def _weights(op: OperatorReader, order: tuple[int, ...]) -> QArray:
    w = weights_of(op.tensor(1), order, "uint8" if op.output.type == "uint8" else "int8")
    may_have_zero_point = w.ndim == 2 and op.output.type == "int8"
    if w.qtype.signed and not w.qtype.symmetric and not may_have_zero_point:
        raise ValueError(f"its int8 weights must have the zero point 0, got {w.params}")
    # A file does not say whether the code -128 is left out, which allows a few more products a sum.
    is_too_deep = math.prod(w.shape[:-1]) > max_depth(QASYMM8_SIGNED, QSYMM8)
    if is_too_deep and w.qtype == QSYMM8 and np.min(w.values) > QSYMM8.qmin:
        return w._replace(qtype=dataclasses.replace(QSYMM8, narrow=True))
    return w


def _packed(op: OperatorReader, w: QArray, groups: int = 1) -> ops.PackedWeights:
    """The steps of an unrolled loop share theirs."""
    key = op.operator.name, op.operator.inputs[1], groups
    if key not in op.made:
        op.made[key] = ops.pack(w, groups, format=QUAD_PANELS)
    return op.made[key]


def _bias(op: OperatorReader, place: int, is_wide: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its arrays and options. The type of the bias says how wide the sums of 16-bit codes are."""
    if not op.has(place):
        return {}, {
            "has_int32_sums": True
        } if is_wide and op.operator.name == "FULLY_CONNECTED" else {}
    types = ["int32", "int64"] if is_wide else ["int32"]
    bias = values_of(op.tensor(place), *types).ravel()
    if bias.dtype == np.int32:
        has_choice = is_wide and op.operator.name != "DEPTHWISE_CONV_2D"
        return {"bias": cast(bias, np.int32)}, {"has_int32_sums": True} if has_choice else {}
    low, high = WideBias.of(bias)
    return {"bias": low, "bias_high": high if np.asarray(high).any() else None}, {}


def _conv(order: tuple[int, ...], op: OperatorReader) -> None:
    x, w = op.images(), _weights(op, order)
    options: dict[str, Any] = op.sliding | {
        "dilation": (op.option("dilationHFactor"), op.option("dilationWFactor")),
        "groups": max(x.shape[-1] // w.shape[-2], 1),
    }
    x, options = fold_padding(op.graph, x, w.shape[:2], options)
    bias, of_bias = _bias(op, 2, x.dtype == "int16")
    op.gives("conv", [x], {"w": _packed(op, w, options["groups"]), **bias}, **options, **of_bias)


def _conv_transpose(op: OperatorReader) -> None:
    x, w, options = op.images(2), _weights(op, (1, 2, 3, 0)), op.sliding
    is_given = op.operator.inputs[0] in op.file.inputs
    shape = op.output.shape if is_given else op.integers(0).ravel().tolist()
    check_shape(op.output.name, (*shape, *options["strides"]))
    if len(shape) != 4 or max(options["strides"]) > 64:
        raise ValueError(
            f"it must give NHWC, with strides up to 64, got {shape} and {options['strides']}"
        )
    sizes = x.shape[1:3], shape[1:3], w.shape[:2], options["strides"]
    is_same = options["padding"] == PADDINGS[0]
    options["padding"] = tuple(
        transposed_padding(*axis, is_same) for axis in zip(*sizes, strict=True)
    )
    bias, of_bias = _bias(op, 3, x.dtype == "int16")
    arrays = {"w": w._replace(values=cast(np.asarray(w.values)[::-1, ::-1], w.qtype.dtype)), **bias}
    options["computes_shape"] = not op.tensor(0).data.size
    op.gives("conv_transpose", [x], arrays, dilation=(1, 1), groups=1, **options, **of_bias)


def _dense(op: OperatorReader) -> None:
    op.choice("weightsFormat", ["default"], 0)
    x, w, stored = op.codes(0), _weights(op, (1, 0)), op.tensor(1)
    if stored.scale.size > 1 and stored.axis != 0:
        raise ValueError(f"its weights must have their scales along axis 0, got axis {stored.axis}")
    options = {"flattens": not op.option("keepNumDims", False), "activation": op.activation}
    bias, of_bias = _bias(op, 2, x.dtype == "int16")
    op.gives("dense", [x], {"w": _packed(op, w), **bias}, **options, **of_bias)


def _matmul(op: OperatorReader) -> None:
    operands = [op.codes(0), op.codes(1)]
    for place, option in enumerate(("adjX", "adjY")):
        if op.option(option, False):
            x, rank = operands[place], len(operands[place].shape)
            axes = (*range(rank - 2), rank - 1, rank - 2)
            name = f"{x.name}/transposed"
            operands[place] = op.graph.add(name, "transpose", [x], {"to": x.params}, axes=axes)
    op.gives("matmul", operands)


READERS = {
    "CONV_2D": functools.partial(_conv, (1, 2, 3, 0)),
    "DEPTHWISE_CONV_2D": functools.partial(_conv, (1, 2, 0, 3)),
    "TRANSPOSE_CONV": _conv_transpose,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _matmul,
}
